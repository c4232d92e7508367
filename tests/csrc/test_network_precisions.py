"""The network kernel on tensor cores, against float64.

It may err twice as much as plain torch that rounds as autocast does, plus a rounding term.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import emulator
from fredholm.ops.dispatch import backend
from fredholm.ops.network import native as network_native
from fredholm.ops.network.arguments import NetworkSum
from fredholm.ops.pairs import Pairs
from precisions import HALVES, assert_as_close_as, on_tensor_cores, rounded

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)

SLOPE = 0.2
ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": F.relu,
    "leaky_relu": lambda z: F.leaky_relu(z, SLOPE),
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
LAYOUTS = ["per_feature", "shared"]
RESULTS = ["out", "query_part", "source_part", "values", "weights"]


def problem(widths, layout, *, sizes=(2, 5, 19, 1), activation="gelu", pairs=None):
    samples, queries, sources, groups = sizes
    matrices = [torch.randn(a + 1, b) / a**0.5 for a, b in itertools.pairwise(widths)]
    last = "identity" if layout == "per_feature" and matrices else activation
    return NetworkSum(
        torch.randn(samples, queries, widths[0]),
        torch.randn(samples, sources, widths[0]),
        torch.randn(samples, sources, groups, *([widths[-1]] if layout == "per_feature" else [])),
        torch.cat([matrix.flatten() for matrix in matrices]) if matrices else None,
        None,
        *(pairs or Pairs())[:5],
        widths,
        " ".join([activation] * len(matrices) + [last]),
        [SLOPE] * len(widths),
    )


def graph(degrees, sources):
    offsets = F.pad(torch.tensor(degrees).cumsum(0), (1, 0))
    indices = torch.randint(sources, (sum(degrees),))
    return Pairs(offsets=offsets, indices=indices, factors=torch.rand(len(indices)))


def keys(meshes, points):
    return torch.cat([torch.randint(6, (meshes, points, 2)), torch.rand(meshes, points, 2)], 2)


def formula(s, grad, precision):
    """The result and its gradients in float64, with autocast's roundings to `precision`."""
    leaves = [t.double().requires_grad_() for t in s[:4] if t is not None]
    s = s._replace(**dict(zip(s._fields, leaves, strict=False)))
    tile = s.pairs.tile(slice(None), s.query_part.shape[1], "cpu")
    z = tile.at_queries(s.query_part) + tile.at_sources(s.source_part)
    for matrix, name in zip(
        [None, *[one.matrix for one in s.later_stages()]], s.activations, strict=True
    ):
        if matrix is not None:
            z = z @ rounded(matrix[:-1], precision) + matrix[-1]
        z = rounded(ACTIVATIONS[name](rounded(z, precision)), precision)
    terms = torch.einsum("sijo,sijgo->sigo", *s.terms(tile, z))
    out = tile.add_to_queries(terms.new_zeros(s.shape), terms)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.double())]


def native(s, grad, precision, device, *, need_values=True):
    def moved(tensors):
        return [None if t is None else t.to(device) for t in tensors]

    s = NetworkSum(*moved(s[:10]), *s[10:])
    shapes = [(0,) if t is None else t.shape for t in s[:4]]
    shapes[2] = shapes[2] if need_values else (0,)
    out = network_native.forward(s, precision)
    grads = network_native.backward(grad.to(device), s, precision, need_values=need_values)[:4]
    assert [t.shape for t in (out, *grads)] == [s.shape, *shapes]
    assert all(t.dtype == torch.float32 and t.is_contiguous() for t in (out, *grads))
    return [t.cpu() for t in (out, *grads)][: 4 if s.weights is None else 5]


def check(s, precision, device, *, given=None, runs_in=None):
    """`given` goes to the kernels in place of `s`."""
    grad = torch.randn(s.shape)
    with on_tensor_cores(device, runs_in or precision):
        results = native(given or s, grad, precision, device)
    exact, plain = formula(s, grad, "full"), formula(s, grad, precision)
    for arguments in zip(RESULTS, results, exact, plain, strict=False):
        assert_as_close_as(*arguments, precision)


@pytest.fixture(params=HALVES)
def half(request):
    return request.param


@pytest.fixture
def large_card(device, monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "large")
    if device.type == "cuda" and not backend.module.cuda_half_backward_fits(
        0, [256, 256, 16], 1, 0
    ):
        pytest.skip("too little shared memory")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["tf32", *HALVES])
@pytest.mark.parametrize(
    ("widths", "sizes"),  # sizes are samples, queries, sources and groups
    [
        ([64, 64, 16], (2, 9, 37, 1)),
        ([1, 1], (1, 7, 16, 2)),
        ([33, 5, 40, 17, 3], (1, 3, 17, 9)),
        ([20, 49], (3, 4, 1, 17)),
        ([100, 70], (1, 4, 15, 3)),
        ([7, 130, 9], (1, 3, 20, 1)),
    ],
    ids=str,
)
def test_all_pairs(device, widths, sizes, precision, layout):
    check(problem(widths, layout, sizes=sizes), precision, device)


@pytest.mark.parametrize("width", [24, 64, 200])
def test_a_single_stage(device, width, half):
    s = problem([width], "shared", sizes=(1, 4, 19, 5))
    check(s, half, device, runs_in="tf32")
    s = problem([width], "per_feature", sizes=(1, 4, 19, 2))
    check(s, half, device, runs_in="full")


@pytest.mark.usefixtures("large_card")
@pytest.mark.parametrize("widths", [[128, 128, 128, 32], [256, 256, 16]], ids=str)
def test_wide_networks_use_the_shared_memory_of_a_large_card(device, widths, half):
    s = problem(widths, "per_feature", sizes=(1, 3, 16, 1))
    before = emulator.products() if device.type == "cpu" else None
    check(s, half, device)
    assert before is None or set(emulator.products() - before) == {half}


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_activations(device, activation, half):
    check(problem([32, 24, 16], "shared", activation=activation), half, device)


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_activations_on_the_whole_line(device, activation, half):
    far = torch.tensor([20, 1e3, 6e4, 1e15])
    z = torch.cat([torch.linspace(-9, 9, 247), far, -far, torch.tensor([math.nan])]).view(1, 8, 32)
    s = problem([32], "per_feature", sizes=(1, 8, 1, 1), activation=activation)
    s = s._replace(query_part=z, source_part=z[:, :1] * 0, values=torch.ones(1, 1, 1, 32))
    grad = torch.ones(s.shape)
    with on_tensor_cores(device, "full"):
        values, slopes = native(s, grad, half, device)[:2]
    exact_values, exact_slopes = formula(s, grad, "full")[:2]
    eps = torch.finfo(getattr(torch, half)).eps
    torch.testing.assert_close(values.double(), exact_values, rtol=eps, atol=eps, equal_nan=True)
    finite = z.isfinite()
    torch.testing.assert_close(slopes[finite].double(), exact_slopes[finite], rtol=0, atol=3 * eps)


@pytest.mark.parametrize("order", ["forward", "reversed", "shuffled"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["all", "causal", "graph"])
def test_many_tiles_per_warp_in_any_order(device, kind, layout, order, half, monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
    pairs = {
        "all": Pairs(),
        "causal": Pairs(keys(2, 23), keys(2, 20)),
        "graph": graph([0, 0, 1, 150, 1, 1, 2, 0, 16, 15, 17, 330, *[0] * 7, 3, 40, 0, 0], 20),
    }[kind]
    check(problem([32, 20, 6], layout, sizes=(2, 23, 20, 2), pairs=pairs), half, device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_causal_graph_with_long_gaps(device, layout, half, monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "large")
    degrees = [*[0] * 300, *[1] * 40, *[0] * 1000, 70, *[0] * 129, 1]
    pairs = graph(degrees, 9)._replace(query_keys=keys(1, len(degrees)), source_keys=keys(1, 9))
    check(problem([40, 160, 8], layout, sizes=(2, len(degrees), 9, 1), pairs=pairs), half, device)


def test_the_weights_gradient_survives_a_flush(device):
    check(problem([8, 8], "per_feature", sizes=(1, 6400, 1, 1)), "bfloat16", device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_absent_pairs_may_hold_nan(device, layout, half):
    pairs = graph([5, 3, 20, 7], 6)
    pairs.indices[pairs.indices == 0] = 1
    pairs.indices[::4] = 0
    pairs.factors[::4] = pairs.factors[5:8] = 0
    s = problem([32, 20, 6], layout, sizes=(1, 4, 6, 2), pairs=pairs)
    given = NetworkSum(*(t.clone() for t in s[:3]), *s[3:])
    given.query_part[:, 1] = given.source_part[:, 0] = given.values[:, 0] = math.nan
    check(s, half, device, given=given)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_stays_with_its_query(device, layout, half):
    s = problem([32, 20], layout, sizes=(1, 4, 6, 2), pairs=graph([3, 3, 3, 3], 6))
    s.query_part[0, 1, 7] = math.nan
    with on_tensor_cores(device, half):
        out, grad = native(s, torch.ones(s.shape), half, device)[:2]
    for result in (out, grad):
        assert result[0].flatten(1).isnan().any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiny_and_huge_weights_keep_their_digits(device, layout, half):
    """Each source's gradient is as accurate as if all quadrature weights were 1."""
    s = problem([32, 32, 16], layout, sizes=(1, 9, 21, 1))
    grad = torch.randn(s.shape)
    sizes = 2.0 ** torch.arange(-60, 24, 4).view(1, -1, 1)
    with on_tensor_cores(device, half):
        usual = native(s, grad, half, device)
        scaled = s._replace(values=(s.values.flatten(2) * sizes).view_as(s.values))
        torch.testing.assert_close(native(scaled, grad, half, device)[2] / sizes, usual[2])
        tiny = native(s._replace(values=s.values * 2**-40), grad * 2**-20, half, device)
    for result, expected, power in zip(tiny, usual, [40, 60, 60, 20, 60], strict=True):
        torch.testing.assert_close(result * 2.0**power, expected, rtol=1e-4, atol=1e-4)
    for arguments in zip(
        RESULTS,
        native(scaled, grad, half, device),
        formula(scaled, grad, "full"),
        formula(scaled._replace(values=scaled.values * 2**-20), grad, half),
        strict=True,
    ):
        name, result, exact, plain = arguments
        assert_as_close_as(name, result, exact, plain * (1 if name == "values" else 2**20), half)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_are_not_rounded(device, layout, half):
    s = problem([16], layout, sizes=(1, 3, 40, 3), activation="relu")
    s = s._replace(query_part=s.query_part.round(), source_part=s.source_part.round())
    grad = torch.ones(s.shape)
    with on_tensor_cores(device, "full" if s.per_feature else "tf32"):
        out = native(s, grad, half, device)[0]
    torch.testing.assert_close(out.double(), formula(s, grad, "full")[0], rtol=0, atol=3e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_no_values_gradient(device, layout, half):
    s = problem([32, 16], layout, sizes=(2, 3, 5, 2))
    grad = torch.randn(s.shape)
    shifted = [F.pad(t.flatten(), (1, 0)).to(device)[1:].view_as(t) for t in (*s[:4], grad)]
    strided = [torch.stack([t, t], -1).to(device)[..., 0] for t in (*s[:4], grad)]
    with on_tensor_cores(device, half):
        expected = native(s, grad, half, device)
    for *arrays, upstream in (shifted, strided):
        results = native(NetworkSum(*arrays, *s[4:]), upstream, half, device, need_values=False)
        torch.testing.assert_close(results[:3] + results[4:], expected[:3] + expected[4:])


def test_networks_that_do_not_fit_take_tf32(device, half):
    s = problem([256, 256, 256, 16], "per_feature", sizes=(1, 2, 16, 1))
    check(s, half, device, runs_in="tf32")


@pytest.mark.parametrize("precision", ["tf32", *HALVES])
def test_old_cards_and_float64_keep_full_precision(device, precision, monkeypatch):
    s = problem([32, 16], "per_feature")
    exact = formula(s, torch.ones(s.shape), "full")[0]
    wide = NetworkSum(*(t.double().to(device) for t in s[:4]), *s[4:])
    torch.testing.assert_close(network_native.forward(wide, precision).cpu(), exact)
    if device.type == "cpu":
        monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "old")
        with on_tensor_cores(device, "full"):
            torch.testing.assert_close(
                native(s, torch.ones(s.shape), precision, device)[0], exact.float()
            )
