"""Float64 coordinates keep their spacing under float32 values, at any place and scale."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fredholm as fh
from integral_oracles import RADIAL, sequential
from kernel_cases import KERNELS, build, bump

LINE = torch.arange(64).double()[:, None] / 64


def mesh(points):
    return fh.Points(points, points.new_full(points.shape[:-1], 1 / points.shape[-2]))


def error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"radius": 0.25}])
@pytest.mark.parametrize("name", [name for name in KERNELS if "network" not in name])
def test_a_shift_changes_nothing(name, options):
    kernel, needed = build(name)
    u, options = torch.randn(2, 2, 64), options | needed
    for at in (
        lambda shift: mesh(LINE + shift),
        lambda shift: fh.Grid(64, rule="left", bounds=(shift, shift + 1)),
    ):
        near, far = (
            (
                fh.kernel_integral(kernel, u, domain, **options),
                fh.solve(kernel, u, domain, **options).value,
                fh.logdet(kernel, domain, u, **options),
            )
            for domain in (at(0), at(1.7e9))
        )
        assert_close(far, near, atol=3e-5, rtol=1e-4)


def test_a_fused_network_of_the_difference_works_far_away():
    net, u = sequential([2, 8, 2]), torch.randn(2, 2, 64)
    with torch.no_grad():
        net[0].weight[:, 1] = -net[0].weight[:, 0]
    kernel = fh.kernels.MLP(net, ("x", "y"), "diagonal")
    near, far = (fh.kernel_integral(kernel, u, mesh(LINE + shift)) for shift in (0, 1.7e9))
    assert error(far, near) < 1e-5


@pytest.mark.parametrize(
    "domain",
    [
        fh.Grid(1 << 17, rule="midpoint"),
        fh.Grid((5, 300), rule="gauss", bounds=(-3, 7)),
        fh.Grid(64, rule="left", bounds=(10, 11)),
        mesh(torch.rand(50_000, 1, generator=torch.Generator().manual_seed(0)).double() / 3),
        mesh(torch.cat([LINE / 3, LINE.new_full((1, 1), 1e6 / 3)])),
        mesh((LINE + 1.7e9).float()),
    ],
)
def test_elsewhere_callables_get_float32(domain):
    seen = set()
    kernel = fh.kernels.Linear(lambda x, y: seen.update({x.dtype, y.dtype}) or 1)
    query = fh.Grid([1] * domain.points.shape[1], rule="left")
    fh.kernel_integral(kernel, torch.ones(1, 1, *domain.shape), domain, query=query)
    assert seen == {torch.float32}


def test_a_callable_with_float32_weights_keeps_the_spacing():
    layer, u = nn.Linear(1, 1), torch.randn(1, 1, 64, requires_grad=True)
    kernel, found = fh.kernels.Linear(lambda x, y: layer(x - y).tanh() / 9), []
    for domain in (mesh(LINE + 1e6), mesh(LINE)):
        out = fh.solve(kernel, u, domain).value + fh.kernel_integral(kernel, u, domain)
        found.append((out, *torch.autograd.grad(out.square().sum(), (u, layer.weight))))
    for far, near in zip(*found, strict=True):
        assert_close(far, near)


def test_a_callable_that_cannot_take_float64_is_refused():
    kernel = fh.kernels.Linear(
        lambda x, y: torch.matmul(x - y, torch.ones(1, 1), out=torch.empty(0))
    )
    with pytest.raises(RuntimeError, match="float32 would lose their spacing"):
        fh.kernel_integral(kernel, torch.ones(1, 1, 64), mesh(LINE + 1e6))


class Wave(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return (x - self.shift).cos()


def test_a_layers_fields_get_float64_far_away():
    def output(shift):
        integral = fh.nn.KernelIntegral(fh.kernels.Gaussian(0.1), 1)
        layer = fh.nn.OperatorLayer(integral, weight=Wave(shift), bias=Wave(shift))
        return layer(LINE.T[None].float(), mesh(LINE + shift))

    assert_close(output(1.7e9), output(0))


def test_a_custom_basis_gets_float64_far_away():
    def coefficients(shift):
        basis = fh.bases.Custom(2, lambda x: torch.cat([x - shift, (x - shift).cos()], -1))
        found = fh.analyze(LINE.T[None].float(), basis, mesh(LINE + shift))
        return found, fh.synthesize(found, basis, mesh(LINE + shift))

    assert_close(coefficients(1.7e9), coefficients(0))


@pytest.mark.slow
def test_compiled_code_keeps_the_decision():
    kernel, u = fh.kernels.Linear(bump), torch.randn(1, 1, 64)
    compiled = torch.compile(lambda u, d: fh.kernel_integral(kernel, u, d), backend="aot_eager")
    assert_close(compiled(u, mesh(LINE + 1.7e9)), compiled(u, mesh(LINE)))


@pytest.mark.parametrize("far", [1, 60, 100, 140])
def test_far_points_cost_the_others_no_digits(far):
    points, u = torch.rand(200, 2).double(), torch.randn(2, 1, 200)
    points[:far] += 1e6
    kernel = fh.kernels.Gaussian(0.05)
    exact = fh.kernel_integral(kernel, u.double(), mesh(points))
    assert error(fh.kernel_integral(kernel, u, mesh(points)), exact) < 1e-6
    assert (
        error(
            fh.solve(kernel, u, mesh(points)).value,
            fh.solve(kernel, u.double(), mesh(points)).value,
        )
        < 2e-5
    )


@pytest.mark.parametrize("causal", [True, "strict"])
@pytest.mark.parametrize("name", ["gaussian", "linear", "network"])
def test_graded_points_keep_their_order(name, causal):
    steps = 0.5 ** torch.arange(1, 41).double()
    domain = mesh(torch.cat([steps, 1 - steps[1:]])[torch.randperm(79), None])
    kernel, u = build(name)[0], torch.randn(1, 2, 79)
    found = fh.kernel_integral(kernel, u, domain, causal=causal)
    exact = fh.kernel_integral(kernel.double(), u.double(), domain, causal=causal)
    assert error(found, exact) < 1e-5


@pytest.mark.parametrize("low", [0, 1e4, -3e6, 1.7e9])
def test_nodes_a_radius_apart_are_neighbours_on_a_shifted_grid(low):
    grid = fh.Grid(100, rule="left", bounds=(low, low + 1))
    for domain in (grid, mesh(grid.points)):
        assert len(fh.find_neighbors(domain, 0.01).indices) == 298
    kernel, f = fh.kernels.Linear(lambda x, y: 9), torch.ones(1, 1, 100).double()
    u = fh.solve(kernel, f, grid, radius=0.01, method="direct").value
    assert_close(u, f + fh.kernel_integral(kernel, u, grid, radius=0.01))


@pytest.mark.parametrize("size", [1e-250, 1e250])
def test_the_search_works_at_any_scale(size):
    grid = fh.Grid(100, rule="left", bounds=(0, size))
    assert len(fh.find_neighbors(grid, size / 100).indices) == 298


@pytest.mark.parametrize("options", [{}, {"radius": 0.5}])
@pytest.mark.parametrize("power", [-90, -50, 80])
@pytest.mark.parametrize("name", RADIAL)
def test_radial_gradients_scale_with_the_box(name, power, options, device):
    points, u = torch.rand(30, 1, device=device), torch.randn(2, 1, 30, device=device)

    def results(size):
        x, length = (points * size).requires_grad_(), nn.Parameter(u.new_tensor(0.3 * size))
        domain = fh.Points(x, u.new_full((30,), size / 30))
        scaled = {key: value * size for key, value in options.items()}
        out = fh.kernel_integral(RADIAL[name][0](length), u, domain, **scaled)
        return out / size, *torch.autograd.grad(out, (x, length), u)

    assert_close(results(2.0**power), results(1.0), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("length", [1e-20, 1e-36, 1e-60])
@pytest.mark.parametrize("name", RADIAL)
def test_a_tiny_lengthscale_leaves_each_point_alone(name, length, device):
    x, u = LINE.float().to(device).requires_grad_(), torch.randn(1, 1, 64, device=device)
    out = fh.kernel_integral(RADIAL[name][0](length), u, mesh(x))
    assert_close(out, u / 64)
    assert_close(torch.autograd.grad(out.sum(), x)[0], torch.zeros_like(x))


def test_tiny_cells_keep_their_weights():
    line = fh.Points.from_mesh(torch.tensor([[0.0, 0.0], [3e-30, 4e-30]]), torch.tensor([[0, 1]]))
    assert math.isclose(line.weights.sum(), 5e-30, rel_tol=1e-6)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_far_points_that_are_built_in_compiled_code_are_never_rounded(fullgraph):
    torch.compiler.reset()
    kernel, u = fh.kernels.Linear(bump), torch.randn(1, 1, 64)
    compiled = torch.compile(
        lambda x: fh.kernel_integral(kernel, u, mesh(x)), backend="eager", fullgraph=fullgraph
    )
    far, near = compiled(LINE + 1.7e9), compiled(LINE)
    assert_close(near, fh.kernel_integral(kernel, u, mesh(LINE)))
    assert far.isnan().all() if fullgraph else torch.allclose(far, near, atol=1e-5)


def test_a_short_wave_on_sparse_far_points_keeps_its_phase():
    times, u = 1.7e9 + 3e7 * torch.rand(100, 1, dtype=torch.float64), torch.randn(1, 1, 100)
    kernel = fh.kernels.Linear(lambda x, y: torch.cos((x - y) / 600))
    assert_close(*[fh.kernel_integral(kernel, v, mesh(times)).float() for v in (u, u.double())])
