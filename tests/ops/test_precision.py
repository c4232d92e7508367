"""Under CUDA autocast the layers' products are rounded, and nothing else is."""

import copy
import threading

import pytest
import torch
from torch import nn

import fredholm as fh
import standin
from fredholm.ops.dispatch.precision import full_precision
from integral_oracles import sequential
from oracles import assert_close

pytestmark = pytest.mark.gpu
HALVES = [torch.bfloat16, torch.float16]


def error(found, expected):
    return float((found.cpu().double() - expected.cpu()).norm() / expected.norm())


def graded_mesh(count=60, offset=0.0, total=1.0):
    weights = torch.logspace(-4, 0, count)[torch.randperm(count)]
    return fh.Points(offset + torch.rand(count, 2), total * weights / weights.sum())


def results(model, u, domain, autocast):
    u = u.clone().requires_grad_()
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        out = model(u, domain)
    cotangent = torch.linspace(0.5, 1.5, out.numel()).view(out.shape).to(out)
    return [out, *torch.autograd.grad(out, [u, *model.parameters()], cotangent)]


def errors(model, domain, half, channels=2):
    """Of the output and each gradient under autocast, against float64 on the CPU."""
    u = torch.randn(2, channels, *domain.shape)
    expected = results(copy.deepcopy(model).double(), u.double(), domain, None)
    domain = domain.to("cuda") if isinstance(domain, fh.Points) else domain
    found = results(model.cuda(), u.cuda(), domain, half)
    assert all(t.dtype == torch.float32 for t in found)
    return [error(*pair) for pair in zip(found, expected, strict=True) if pair[1].norm() > 1e-13]


def network(**options):
    kernel = fh.kernels.MLP(sequential([8, 32, 32, 2]), output="diagonal")
    return fh.nn.KernelIntegral(kernel, **options)


@pytest.mark.parametrize("path", ["native", "matmul"])
@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("name", ["operator", "network", "graph"])
def test_the_layers_products_are_rounded(name, half, path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card keeps float32")
    model, domain = {
        "operator": (
            fh.nn.NeuralOperator(2, 2, 32, fh.bases.Fourier((4, 4)), 2),
            fh.Grid((8, 8), rule="left"),
        ),
        # Such weights are 0 in float16.
        "network": (network(), graded_mesh(24, total=1e-8)),
        "graph": (network(radius=0.4), graded_mesh(24, total=1e-8)),
    }[name]
    with fh.force_path(path):
        found = errors(model, domain, half)
    assert found[0] > 1e-5 and max(found) < 8 * torch.finfo(half).eps


@pytest.mark.parametrize("path", ["native", "matmul"])
def test_coordinates_are_not_rounded(path):
    """The network reads x - y, which bfloat16 loses at 100."""
    layer = network()
    first = layer.kernel.net[0].weight.data
    first[:, 2:4] = -first[:, :2]
    with fh.force_path(path):
        assert errors(layer, graded_mesh(24, offset=100), torch.bfloat16)[0] < 2e-2


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, u, domain):
        return self.function(u, domain)


COSINE = fh.bases.Cosine((4, 3))
UNROUNDED = {
    "analyze": lambda u, domain: fh.analyze(u, COSINE, domain),
    "radial": lambda u, domain: fh.kernel_integral(fh.kernels.Gaussian(0.3), u, domain),
    "callable": lambda u, domain: fh.kernel_integral(
        fh.kernels.Linear(lambda x, y: (x - y) @ x.new_ones(2, 1)), u, domain
    ),
}


@pytest.mark.parametrize("path", ["native", "matmul"])
@pytest.mark.parametrize("name", UNROUNDED)
def test_sums_over_points_stay_in_float32(name, path):
    with fh.force_path(path):
        found = errors(Calling(UNROUNDED[name]), fh.Grid((7, 6), rule="gauss"), torch.bfloat16)
    assert max(found) < 1e-5


def test_the_matmul_path_obeys_the_tf32_setting(allow_tf32):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no TF32")
    u, basis = torch.randn(16, 16, 256), fh.bases.Cosine(32)
    expected = fh.analyze(u.double(), basis)
    with fh.force_path("matmul"):
        assert error(fh.analyze(u.cuda(), basis), expected) < 2e-6
        allow_tf32()
        assert 2e-5 < error(fh.analyze(u.cuda(), basis), expected) < 2e-3


def solved(u, grid):
    torch.manual_seed(1)
    kernel = fh.kernels.MLP(sequential([8, 32, 32, 2]), output="diagonal").to(u)
    return fh.solve(kernel, u, grid, tol=1e-6).value


def inverted(u, grid):
    torch.manual_seed(1)
    return fh.nn.BijectiveFiniteRank(2, COSINE).to(u).inverse(u, grid)


PROMISES = {
    "solve": solved,
    "inverse": inverted,
    "logdet": lambda u, grid: fh.logdet(fh.kernels.Gaussian(0.3), grid, u),
    "norm": lambda u, grid: fh.norm(u, grid, fh.Sobolev(1)),
    "distances": lambda u, grid: fh.distances(u, u.flip(2), grid),
}


@pytest.mark.parametrize("path", ["native", "matmul"])
@pytest.mark.parametrize("name", PROMISES)
def test_what_promises_a_tolerance_ignores_autocast_and_tf32(name, path, allow_tf32):
    u, grid = torch.randn(2, 2, 5, 4), fh.Grid((5, 4), rule="gauss")
    expected = PROMISES[name](u.double(), grid).detach()
    allow_tf32()
    with fh.force_path(path), torch.autocast("cuda", torch.bfloat16):
        found = PROMISES[name](u.cuda(), grid).detach()
    assert found.dtype == torch.float32 and error(found, expected) < 5e-6
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_compiled_inverse_ignores_tf32(allow_tf32):
    layer, v = fh.nn.BijectiveFiniteRank(4, COSINE), torch.randn(2, 4, 6, 5)
    expected = layer.inverse(v).detach()
    allow_tf32()
    with fh.force_path("matmul"):
        found = torch.compile(layer.cuda().inverse, backend="eager")(v.cuda()).detach()
    assert error(found, expected) < 5e-6


@pytest.mark.parametrize("level", ["high", "medium"])
def test_torchs_setting_returns_after_the_last_thread(level, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(level)
    card, entered, left = torch.device("cuda"), threading.Event(), threading.Event()

    def stay():
        with full_precision(card):
            entered.set()
            left.wait()

    thread = threading.Thread(target=stay)
    with full_precision(card):
        thread.start()
        entered.wait()
    meanwhile = torch.backends.cuda.matmul.allow_tf32
    left.set()
    thread.join()
    assert not meanwhile and torch.get_float32_matmul_precision() == level


def test_a_compiled_layer_keeps_its_precision_in_backward():
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(4, 4, fh.bases.Cosine(4))).cuda()
    u = torch.randn(2, 4, 16, device="cuda")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with fh.force_path("matmul"):
        for half in (torch.bfloat16, None):
            found, expected = (results(f, u, None, half) for f in (compiled, layer))
            for pair in zip(found, expected, strict=True):
                assert_close(*pair, 1e-6)


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_keeps_its_weights_accurate(half, causal):
    """With no scores, the output is the weighted mean of the values, which here are 0 or 1."""
    kernel = fh.kernels.Attention(8)
    for layer, weight in ((kernel.query, 0), (kernel.value, 1)):
        layer.weight.data = weight * torch.eye(8)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    weights = torch.cat([torch.logspace(-12, -7, 8), torch.zeros(2)])
    mesh, u = fh.Points(torch.arange(10.0)[:, None], weights), torch.eye(8, 10)[None]
    expected = fh.kernel_integral(kernel, u, mesh, causal=causal).detach()
    u[..., 8:] = torch.nan
    with torch.autocast("cuda", half):
        found = fh.kernel_integral(kernel.cuda(), u.cuda(), mesh.to("cuda"), causal=causal)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.cpu(), expected, rtol=2 * torch.finfo(half).eps, atol=1e-7)


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_has_its_gradients_beside_absent_points(half, causal):
    mesh = graded_mesh()
    mesh = fh.Points(mesh.points, mesh.weights * (torch.arange(60) % 7 > 0))
    layer = fh.nn.KernelIntegral(fh.kernels.Attention(8, heads=2), causal=causal)
    assert max(errors(layer, mesh, half, channels=8)) < 8 * torch.finfo(half).eps


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_attention_is_eligible_for_the_flash_kernel(half):
    kernel, mesh = fh.kernels.Attention(12, heads=2).cuda(), graded_mesh().to("cuda")
    u = torch.randn(2, 12, 60, device="cuda", requires_grad=True)

    def step():
        with torch.autocast("cuda", half):
            out = fh.kernel_integral(kernel, u, mesh)
        return torch.autograd.grad(out.sum(), u)[0]

    if standin.is_active():
        with standin.watch() as seen:
            step()
        assert seen.attention == ["flash"]
    elif torch.cuda.get_device_capability() >= (8, 0):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
            assert step().isfinite().all()
