import copy
import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fredholm as fh
from fredholm.ops.dispatch import backend
from fredholm.ops.integral import fused_mlp
from fredholm.ops.network.op import network
from integral_oracles import PAIRS, check_mlp, sequential
from oracles import assert_close

INPUTS = ("x", "y", "u_x", "u_y")
OUTPUTS = ("integrand", "diagonal", "matrix")
ACTIVATIONS = [
    nn.ReLU,
    functools.partial(nn.LeakyReLU, 0.2),
    nn.GELU,
    functools.partial(nn.GELU, "tanh"),
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
]


@pytest.mark.parametrize("output", OUTPUTS)
def test_every_subset_of_the_inputs(output):
    for count in range(1, 5):
        for inputs in itertools.combinations(INPUTS, count):
            assert check_mlp([7], inputs[::-1], output, torch.float64, "cpu", meshes="w") == {
                "native"
            }


def test_every_activation(device, dtype):
    for activation in ACTIVATIONS:
        assert check_mlp([5, 6], INPUTS, "diagonal", dtype, device, activation) == {"native"}


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([1, 15, 16, 17, 33, 70]), min_size=1, max_size=4),
    st.sampled_from([INPUTS, ("y", "x")]),
    st.sampled_from(OUTPUTS),
    st.tuples(
        st.integers(1, 3),
        st.sampled_from([1, 3, 17]),
        st.none() | st.integers(1, 9),
        st.sampled_from([1, 7, 33, 49]),
        st.integers(1, 3),
    ),
    st.sets(st.sampled_from("xyw")),
    st.sampled_from(PAIRS),
)
def test_tile_edges_meshes_and_pairs(device, dtype, hidden, inputs, output, sizes, meshes, options):
    assert check_mlp(
        hidden, inputs, output, dtype, device, sizes=sizes, meshes=meshes, **options
    ) == {"native"}


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_widest_network(device, dtype, output):
    assert check_mlp([256] * 4, INPUTS, output, dtype, device, sizes=(2, 3, 5, 8, 2)) == {"native"}


@pytest.mark.parametrize(("channels", "outputs"), [(4, 1), (1, 4)])
def test_a_diagonal_broadcasts(channels, outputs):
    check_mlp(
        [5], INPUTS, "diagonal", torch.float64, "cpu", sizes=(2, channels, 3, 4, 1), outputs=outputs
    )


@pytest.mark.parametrize("options", PAIRS, ids=str)
@pytest.mark.parametrize("output", OUTPUTS)
def test_twin(output, options, monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 2000)
    with fh.force_path("reference"):
        for hidden, inputs in (([5], INPUTS), ([4, 6], ("x", "y"))):
            assert check_mlp(hidden, inputs, output, torch.float64, "cpu", **options) == {
                "reference"
            }


@pytest.mark.parametrize("order", ["forward", "reversed", "shuffled"])
@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_cuda_threads_in_any_order_and_many_tiles_per_block(device, order, monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
    check_mlp([20, 40], INPUTS, "diagonal", torch.float32, device, sizes=(2, 3, 60, 61, 1))
    check_mlp([70, 9], INPUTS, "matrix", torch.float64, device, sizes=(2, 2, 90, 20, 3), radius=0.3)


@pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)
def test_tensor_cores_only_when_torch_allows_tf32(device, request, monkeypatch):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no TF32")
    check = functools.partial(
        check_mlp, [40, 33], INPUTS, "diagonal", torch.float32, device, sizes=(1, 3, 5, 9, 2)
    )
    check()
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "tf32"
    check(tolerance=5e-3)

    def alone_with_tf32(*args):  # so that torch's own products cannot explain the error
        matmul.fp32_precision = "tf32"
        out = network(*args)
        matmul.fp32_precision = "ieee"
        return out

    matmul.fp32_precision = "ieee"
    check(tolerance=2e-6)
    monkeypatch.setattr(fused_mlp, "network", alone_with_tf32)
    with pytest.raises(AssertionError):
        check(tolerance=2e-6)


@pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)
def test_cuda_leaves_deterministic_mode_to_torch(device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert check_mlp([5], INPUTS, "diagonal", torch.float32, device) == {"matmul"}
    finally:
        torch.use_deterministic_algorithms(False)


def gradients(kernel, u, domain, **options):
    u = u.clone().requires_grad_()
    out = fh.kernel_integral(kernel, u, domain, **options)
    return out, *torch.autograd.grad(out.sum(), [u, *kernel.parameters()])


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_any_thread_count_repeats_bit_for_bit(count, threads):
    kernel = fh.kernels.MLP(sequential([8, 16, 16, 3]), output="diagonal")
    arguments = (kernel, torch.randn(2, 3, 700), fh.Grid(700, rule="midpoint"))
    expected = gradients(*arguments, causal=True)
    threads(count)
    first, second = (gradients(*arguments, causal=True) for _ in range(2))
    for a, b, c in zip(first, second, expected, strict=True):
        assert torch.equal(a, b)
        assert_close(a, c)


@pytest.mark.parametrize("sizes", [(2, 1_000_000), (1_000_000, 2)])
def test_long_sums_keep_float32_accuracy(sizes):
    query, domain = (fh.Grid(count, rule="midpoint") for count in sizes)
    kernel = fh.kernels.MLP(sequential([3, 4, 4, 1], nn.Sigmoid), ("x", "y", "u_y"), "diagonal")
    single = gradients(kernel, torch.ones(1, 1, sizes[1]), domain, query=query)
    double = gradients(
        copy.deepcopy(kernel).double(), torch.ones(1, 1, sizes[1]).double(), domain, query=query
    )
    for a, b in zip(single, double, strict=True):
        assert (a - b).abs().max() < 1e-5 * b.abs().max()


def test_a_kernel_that_ignores_u_is_shared_by_the_batch(monkeypatch):
    call, seen = backend.call, []

    def watched(*args, **options):
        seen.append(args[2][6:9:2])
        call(*args, **options)

    monkeypatch.setattr(backend, "call", watched)
    kernel = fh.kernels.MLP(sequential([2, 8, 3]), ("x", "y"), "diagonal")
    fh.kernel_integral(kernel, torch.ones(5, 3, 9), fh.Grid(9, rule="left"))
    assert seen == [(1, 5)]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    net = sequential([2, 4, 1])
    net[0].register_forward_hook(lambda module, args, out: 2 * out)
    return net


@pytest.mark.parametrize(
    ("build", "path"),
    [
        (
            lambda: nn.Sequential(
                nn.Linear(2, 4, bias=False),
                nn.ReLU(True),
                nn.Linear(4, 4),
                nn.Tanh(),
                nn.Linear(4, 1, bias=False),
            ),
            "native",
        ),
        (
            lambda: nn.Sequential(
                nn.utils.parametrizations.weight_norm(nn.Linear(2, 4)), nn.Tanh(), nn.Linear(4, 1)
            ),
            "native",
        ),
        (lambda: sequential([2, 257, 1]), "matmul"),
        (lambda: sequential([2, *[3] * 13, 1]), "native"),
        (lambda: sequential([2, *[3] * 14, 1]), "tiled"),
        (lambda: sequential([2, 4, 1], nn.Softplus), "tiled"),
        (lambda: sequential([2, 4, 1]).append(nn.Tanh()), "native"),
        (lambda: nn.Sequential(Doubled(2, 4), nn.Tanh(), nn.Linear(4, 1)), "tiled"),
        (lambda: nn.Linear(2, 1), "native"),
        (hooked, "tiled"),
    ],
)
def test_any_network_computes_what_calling_it_does(build, path):
    net, grid = build(), fh.Grid(6, rule="gauss")
    with fh.record_paths() as taken:
        out = fh.kernel_integral(fh.kernels.MLP(net, ("x", "y")), torch.ones(1, 1, 6), grid)
    assert {used for _, used in taken} == {path}
    x = grid.points[:, 0].float()
    expected = net(torch.cartesian_prod(x, x)).view(6, 6) @ grid.weights.float()
    assert_close(out[0, 0], expected)
    for pair in zip(
        *(torch.autograd.grad(y.square().sum(), list(net.parameters())) for y in (out, expected)),
        strict=True,
    ):
        assert_close(*pair)
