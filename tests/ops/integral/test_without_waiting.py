"""On CUDA, integrals neither read their checks nor list their pairs. They agree with the CPU."""

import copy

import pytest
import torch
from torch import nn

import fredholm as fh
from fredholm.ops.integral import select
from integral_oracles import sequential
from oracles import assert_close

pytestmark = pytest.mark.gpu


class Singular(nn.Module):
    """It and its gradients are finite only for y < x."""

    def __init__(self):
        super().__init__()
        self.power = nn.Parameter(torch.tensor(0.3))

    def forward(self, x, y):
        return (x - y) ** -self.power


@pytest.fixture(autouse=True, params=["formula", "tiled"])
def _path_of_functions(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(select, "why_no_back_end", lambda like: "a test")


def trained(value):
    return nn.Parameter(torch.tensor(value))


# For two channels on a line.
CASES = {
    "singular": (lambda: fh.kernels.Linear(Singular()), "strict"),
    "matrix": (lambda: fh.kernels.MLP(sequential([2, 3, 6], nn.ELU), ("x", "y"), "matrix"), True),
    "nonlinear": (lambda: fh.kernels.Nonlinear(lambda x, y, u_x, u_y: y * u_x / u_y), True),
    "abel": (lambda: fh.kernels.Abel(fh.kernels.Gaussian(trained(0.4)), trained(0.3)), True),
    "attention": (lambda: fh.kernels.Attention(2, heads=2), "strict"),
}


def results(kernel, u, domain, device, **options):
    kernel, u = copy.deepcopy(kernel).to(device, u.dtype), u.to(device).requires_grad_()
    inputs = [u, *kernel.parameters()]
    if isinstance(domain, fh.Points):
        domain = domain.to(device)
        inputs.append(domain.points)
    out = fh.kernel_integral(kernel, u, domain, **options)
    return out, *torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)


def assert_as_on_the_cpu(kernel, u, domain, **options):
    on_cuda, on_cpu = (results(kernel, u, domain, device, **options) for device in ("cuda", "cpu"))
    for actual, expected in zip(on_cuda, on_cpu, strict=True):
        assert expected.isfinite().all()
        assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize("entries", [100, 1 << 22], ids=["many_tiles", "one_tile"])
@pytest.mark.parametrize("radius", [None, 0.4])
@pytest.mark.parametrize("layout", ["grid", "points", "meshes"])
@pytest.mark.parametrize("name", CASES)
def test_pairs_that_are_left_out_reach_no_result(name, layout, radius, entries, monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", entries)
    make, causal = CASES[name]
    u, domain = torch.rand(2, 2, 13).double() + 1, fh.Grid(13, rule="gauss")
    if layout != "grid":
        shape = (2, 13) if layout == "meshes" else (13,)
        weights = torch.rand(shape).double() * (torch.rand(shape) > 0.3)
        points = torch.rand(*shape, 1).double().where(weights[..., None] > 0, torch.nan)
        domain = fh.Points(points.requires_grad_(), weights)
        u = u.where(weights[..., None, :] > 0, torch.nan)
    assert_as_on_the_cpu(make(), u, domain, causal=causal, radius=radius)


@pytest.mark.parametrize("name", ["matrix", "nonlinear", "attention"])
def test_a_graph_that_is_not_causal(name):
    weights = torch.rand(2, 13).double() * (torch.rand(2, 13) > 0.3)
    domain = fh.Points(torch.rand(13, 1).double().requires_grad_(), weights)
    u = (torch.rand(2, 2, 13).double() + 1).where(weights[:, None] > 0, torch.nan)
    assert_as_on_the_cpu(CASES[name][0](), u, domain, radius=0.3)


@pytest.mark.parametrize("radius", [None, 0.4])
@pytest.mark.parametrize("name", ["singular", "attention"])
def test_a_sum_without_any_pair_is_zero_with_its_gradients(name, radius):
    domain = fh.Points(torch.zeros(3, 1).double().requires_grad_(), torch.ones(3).double())
    u = torch.ones(1, 2, 3).double()
    for t in results(CASES[name][0](), u, domain, "cuda", causal="strict", radius=radius):
        assert t.eq(0).all()


def test_nan_at_the_substitute_reaches_only_its_own_neighbours():
    u, grid = torch.ones(1, 1, 9, device="cuda"), fh.Grid(9, rule="left")
    u[..., 0] = torch.nan
    kernel = fh.kernels.Urysohn(lambda x, y, u_y: u_y / (x - y))
    out = fh.kernel_integral(kernel, u, grid, causal="strict", radius=0.15)
    assert out.isnan().flatten().tolist() == [i == 1 for i in range(9)]


def test_a_closure_that_changes_before_backward_gives_nan():
    scale, held = torch.ones((), device="cuda", requires_grad=True), [1]
    kernel = fh.kernels.Linear(lambda x, y: (held[0] * scale * x * y).sin().cumsum(-1))
    out = fh.kernel_integral(kernel, torch.ones(1, 1, 9, device="cuda"), fh.Grid(9, rule="left"))
    held[0] = 2
    assert torch.autograd.grad(out.sum(), scale)[0].isnan()


RADIAL = {
    "gaussian": fh.kernels.Gaussian,
    "matern": lambda length: fh.kernels.Matern(length, 0.5),
    "cauchy": fh.kernels.Cauchy,
    "wendland": fh.kernels.Wendland,
}


@pytest.mark.parametrize("path", [None, "native", "reference"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"radius": 0.3}], ids=str)
@pytest.mark.parametrize(
    ("name", "value"), [*zip(RADIAL, [0.0, -0.3, torch.inf, 0.0], strict=True)]
)
def test_a_bad_lengthscale_is_refused_at_first_and_gives_nan_later(name, value, options, path):
    with pytest.raises(ValueError, match="must be finite and above 0"):
        RADIAL[name](torch.tensor(value, device="cuda"))
    kernel, u = RADIAL[name](torch.tensor([0.3, 0.3])).cuda(), torch.ones(1, 1, 9, 9).cuda()
    kernel.lengthscale[1] = value
    with fh.force_path(path):
        assert fh.kernel_integral(kernel, u, fh.Grid((9, 9), rule="gauss"), **options).isnan().all()


@pytest.mark.parametrize("value", [-0.1, 1.0])
def test_a_bad_exponent_is_refused_at_first_and_gives_nan_later(value):
    smooth, u = fh.kernels.Gaussian(0.3), torch.ones(1, 1, 9, device="cuda")
    with pytest.raises(ValueError, match="at least 0 and below 1"):
        fh.kernels.Abel(smooth, torch.tensor(value, device="cuda"))
    kernel = fh.kernels.Abel(smooth, torch.tensor(0.5)).cuda()
    kernel.alpha.fill_(value)
    assert fh.kernel_integral(kernel, u, fh.Grid(9, rule="gauss"), causal=True).isnan().all()
