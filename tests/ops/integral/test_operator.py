"""`IntegralOperator`: its values, adjoint, matrix and path, and what it keeps between calls."""

import copy
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn

import fredholm as fh
from fredholm import kernels
from fredholm._common import tiles
from fredholm.domains.kept import kept_for
from fredholm.ops.integral import searching
from integral_oracles import sequential
from kernel_cases import ALL_KERNELS, build, bump
from mesh_cases import polygon
from oracles import assert_close, random_points

F64 = torch.float64
MIXING = torch.tensor([[1.0, 2], [-3, 0.5], [0.2, 1]], dtype=F64)
LINEAR = {
    "radial": lambda: -2 * kernels.Matern(nn.Parameter(torch.tensor(0.3, dtype=F64)), 1.5),
    "skew": lambda: kernels.Linear(lambda x, y: torch.sin(3 * x - y).sum(-1)),
    "channels": lambda: kernels.Linear(lambda x, y: x * (x - y)),
    "matrix": lambda: kernels.Linear(lambda x, y: (x - 2 * y)[..., :1, None] * MIXING.to(x)),
    "complex": lambda: kernels.Linear(lambda x, y: torch.exp(3j * (x - 2 * y).sum(-1))),
    "network times": lambda: LINEAR["network"]() * kernels.Gaussian(0.5),
    "network": lambda: kernels.MLP(sequential([4, 5, 6]).double(), ("x", "y"), "matrix"),
}


def meshes(n):
    """One for each of three samples, with absent points."""
    points, weights = torch.rand(3, n, 2, dtype=F64), torch.rand(3, n, dtype=F64) + 0.1
    points[1, -2:], weights[1, -2:] = torch.nan, 0
    return fh.Points(points, weights)


def nearest():
    domain, query = meshes(9), meshes(7)
    return domain, {"query": query, "neighbors": fh.find_neighbors(domain, query=query, count=3)}


SETTINGS = {
    "square": lambda: (random_points(11, 2), {}),
    "query": lambda: (fh.Grid((3, 4), rule="gauss"), {"query": random_points(7, 2)}),
    "radius": lambda: (meshes(12), {"radius": 0.5}),
    "radius and query": lambda: (meshes(12), {"radius": 0.5, "query": random_points(7, 2)}),
    "causal": lambda: (fh.Grid((3, 4), rule="trapezoid"), {"causal": True}),
    "skip_self": lambda: (random_points(11, 2), {"skip_self": True}),
    "nearest": nearest,
}


def inner(a, b, domain):
    product = a.conj() * b
    parts = (product.real, product.imag if product.is_complex() else 0 * product)
    return torch.stack([fh.integrate(part, domain).sum(1) for part in parts])


def check_adjoint(op, u, tolerance=1e-10):
    image = op(u)
    v = torch.randn_like(image).requires_grad_()
    sides = [inner(v, image, op.query), inner(op.adjoint(v), u, op.domain)]
    assert_close(*sides, tolerance)
    assert_close(*[torch.autograd.grad(s.sum(), v, retain_graph=True)[0] for s in sides], tolerance)
    for parameter in op.parameters():
        grads = [torch.autograd.grad(s.sum(), parameter, retain_graph=True)[0] for s in sides]
        assert_close(*grads, tolerance)


@pytest.fixture
def searches(monkeypatch):
    found, search = [], searching.search
    monkeypatch.setattr(searching, "search", lambda *args: found.append(1) or search(*args))
    return found


@pytest.mark.parametrize("name", ALL_KERNELS)
def test_it_gives_what_kernel_integral_does(name, where):
    (kernel, options), mesh = build(name), random_points(12, 1, dtype=torch.float32)
    op = fh.IntegralOperator(kernel, mesh, **options).to(where)
    for batch in (3, 3, 1):
        u = torch.randn(batch, 2, 12, device=where)
        assert_close(op(u), fh.kernel_integral(kernel, u, mesh.to(where), **options))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", LINEAR)
def test_adjoint_and_matrix(name, setting):
    domain, options = SETTINGS[setting]()
    op = fh.IntegralOperator(LINEAR[name](), domain, **options)
    u = torch.randn(3, 2, *domain.shape, dtype=F64)
    check_adjoint(op, u)
    matrix, expected = op.matrix(), op(u).flatten(2)
    assert matrix.dim() == 2 + (domain._meshes() > 1)
    rows = u.flatten(2) if name in ("radial", "skew", "complex") else u.flatten(1)[:, None]
    found = rows.to(matrix.dtype) @ matrix.mT
    torch.testing.assert_close(found.view(expected.shape), expected)


def test_the_adjoint_of_singular_kernels():
    line = fh.Grid(15, rule="trapezoid")
    abel = fh.IntegralOperator(kernels.Abel(kernels.Gaussian(0.3)), line, causal=True)
    curve = fh.Points.from_mesh(*polygon(20))
    layers = [fh.IntegralOperator(kernels.Laplace(kind), curve) for kind in ("single", "double")]
    for op in (abel, *layers):
        u = torch.randn(2, 1, *op.domain.shape, dtype=F64)
        check_adjoint(op, u)
        assert_close(u @ op.matrix(F64).T, op(u))


@pytest.mark.parametrize("side", [1e-15, 1e15])
def test_the_adjoint_in_odd_units(side):
    grid = fh.Grid((4, 4, 4), rule="gauss", bounds=(0, side))
    kernel = side**-2 * kernels.Linear(lambda x, y: ((2 * x - y) / side).sum(-1).cos())
    op, v = fh.IntegralOperator(kernel, grid), torch.randn(1, 1, 4, 4, 4)
    assert_close(op.adjoint(v) / side, op.adjoint(v.double()).float() / side)


def test_the_adjoint_has_a_graph_only_if_something_needs_one():
    op, v = (
        fh.IntegralOperator(LINEAR["skew"](), random_points(9, 2)),
        torch.randn(2, 1, 9).double(),
    )
    expected = op.adjoint(v)
    assert not expected.requires_grad
    with torch.inference_mode():
        assert_close(op.adjoint(v.clone()), expected)
    assert_close(torch.func.vmap(op.adjoint)(v[:, None])[:, 0], expected)


@pytest.mark.parametrize(
    ("kernel", "options", "path", "reason"),
    [
        (kernels.Gaussian(0.2), {}, "native", ""),
        (kernels.Gaussian(0.2), {"tol": 1e-3, "radius": 0.1}, "native", "no fast plan"),
        (kernels.Gaussian(0.2), {"tol": 1e-3}, "multipole", ""),
        (kernels.Linear(bump), {}, "formula", ""),
        (kernels.Linear(bump), {"tol": 1e-3}, "multipole", ""),
        (kernels.Linear(lambda x, y: (x * y).sum(-1).cos()), {"tol": 1e-3}, "formula", "x - y"),
        (kernels.Linear(lambda x, y: torch.special.i0((x - y)[..., 0])), {}, "tiled", "i0"),
        (kernels.Attention(2), {}, "attention", ""),
    ],
)
def test_the_path_is_known_before_a_call(kernel, options, path, reason):
    found = fh.IntegralOperator(kernel, random_points(30_000, 2), **options).path
    assert found == path and reason in found.reason and bool(reason) == bool(found.reason)


def test_a_fixed_mesh_is_searched_once(searches, where):
    mesh = random_points(40, 2, dtype=torch.float32).to(where)
    u = torch.randn(2, 1, 40, device=where)
    kernel = kernels.Gaussian(nn.Parameter(torch.tensor(0.1))).to(where)
    op = fh.IntegralOperator(kernel, mesh, radius=0.3)
    layers = [fh.nn.KernelIntegral(kernel, radius=0.3) for _ in range(2)]
    equation = fh.nn.IntegralEquation(kernel, radius=0.3)
    with torch.inference_mode():
        op(u)
    for _ in range(2):
        outputs = [op(u), *[layer(u, mesh) for layer in (*layers, equation)]]
        sum(outputs).sum().backward()
    assert len(searches) == 1
    fh.clear_caches()
    assert_close(op(u), outputs[0])
    assert len(searches) == 2


@pytest.mark.dense
@pytest.mark.parametrize("radius", [None, 0.4])
@pytest.mark.parametrize("leaf", ["points", "weights"])
def test_a_change_to_the_mesh_is_seen(leaf, radius):
    mesh, u, kernel = random_points(20, 2), torch.randn(1, 1, 20).double(), kernels.Gaussian(0.3)
    op, layer = fh.IntegralOperator(kernel, mesh, radius=radius), fh.nn.KernelIntegral(kernel)
    layer.radius = radius
    for _ in range(2):
        with fh.force_path("reference"):
            fresh = fh.Points(mesh.points.clone(), mesh.weights.clone())
            expected = fh.kernel_integral(kernel, u, fresh, radius=radius)
        assert_close(op(u), expected)
        assert_close(layer(u, mesh), expected)
        getattr(mesh, leaf).numpy()[:9] *= 0.5  # which counts no version


def test_gradients_reach_points_that_are_trained(searches):
    mesh, u, kernel = random_points(20, 2), torch.randn(1, 1, 20).double(), kernels.Gaussian(0.3)
    op = fh.IntegralOperator(kernel, mesh, radius=0.4)
    op(u)
    x = mesh.points.requires_grad_()
    (expected,) = torch.autograd.grad(fh.kernel_integral(kernel, u, mesh, radius=0.4).sum(), x)
    for _ in range(3):
        with torch.no_grad():
            op(u)
        assert_close(torch.autograd.grad(op(u).sum(), x)[0], expected)
    assert len(searches) == 3


def test_it_is_a_module_whose_search_is_neither_copied_nor_kept_alive():
    kernel = kernels.Gaussian(nn.Parameter(torch.tensor(0.3, dtype=F64)))
    op, u = fh.IntegralOperator(kernel, random_points(300, 2), radius=0.5), torch.randn(1, 1, 300)
    size, expected = len(pickle.dumps(op)), op(u.double())
    saved = pickle.dumps(op)
    assert len(saved) < size + 200
    for other in (pickle.loads(saved), copy.deepcopy(op)):
        assert_close(other(u.double()), expected)
    assert list(op.parameters()) == [kernel.lengthscale]
    with pytest.raises(RuntimeError, match=r"radius is 0\.5 in the checkpoint"):
        fh.IntegralOperator(kernel, op.domain).load_state_dict(op.state_dict())
    alive = weakref.ref(op)
    del op
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_it_compiles_whole():
    op, u = fh.IntegralOperator(kernels.Cauchy(0.3), random_points(9, 2)), torch.randn(2, 1, 9)
    assert_close(torch.compile(op, backend="aot_eager", fullgraph=True)(u), op(u))


def test_refusals():
    grid, large = fh.Grid(5, rule="gauss"), fh.Grid(1 << 20, rule="left")
    nonlinear = fh.IntegralOperator(kernels.Hammerstein(kernels.Gaussian(1.0), torch.tanh), grid)
    with pytest.raises(ValueError, match="not linear in u, so it has no matrix"):
        nonlinear.matrix()
    with pytest.raises(ValueError, match="not linear in u, so it has no adjoint"):
        nonlinear.adjoint(torch.ones(1, 1, 5))
    with pytest.raises(ValueError, match=r"more than 2\*\*30"):
        fh.IntegralOperator(kernels.Gaussian(1.0), large).matrix()
    with pytest.raises(ValueError, match="radius is -1"):
        fh.IntegralOperator(kernels.Gaussian(1.0), grid, radius=-1)
    mesh = random_points(5, 2)
    with pytest.raises(ValueError, match="v has 2 channels"):
        fh.IntegralOperator(LINEAR["matrix"](), mesh).adjoint(torch.ones(1, 2, 5, dtype=F64))
    network = fh.IntegralOperator(LINEAR["network"](), mesh)
    with pytest.raises(ValueError, match="Pass channels"):
        network.matrix()
    assert network.matrix(channels=3).shape == (10, 15)


def test_clearing_the_caches_frees_the_stencils_of_a_mesh():
    mesh, u = random_points(50, 2), torch.randn(1, 1, 50, dtype=F64)
    expected, kept = fh.gradient(u, mesh), weakref.ref(kept_for(mesh))
    assert kept() is not None and mesh._shelves[0][0].results
    fh.clear_caches()
    gc.collect()
    assert kept() is None and not mesh._shelves[0][0].results
    assert torch.equal(fh.gradient(u, mesh), expected)


def test_a_vector_kernel_on_one_channel():
    op = fh.IntegralOperator(kernels.Linear(lambda x, y: x - y), random_points(9, 2))
    u = torch.randn(2, 1, 9, dtype=F64)
    assert op.matrix().shape == (18, 18) and op.matrix(channels=1).shape == (18, 9)
    check_adjoint(op, u)
    assert op.adjoint(op(u)).shape == u.shape and op.adjoint(op(u), channels=2).shape == (2, 2, 9)
    assert_close(u.flatten(1) @ op.matrix().T, op(u).flatten(1))


def test_the_adjoint_from_an_empty_query():
    query = fh.Points(torch.zeros(0, 2, dtype=F64), torch.zeros(0, dtype=F64))
    op = fh.IntegralOperator(LINEAR["matrix"](), random_points(9, 2), query=query)
    assert torch.equal(op.adjoint(torch.zeros(1, 3, 0, dtype=F64)), torch.zeros(1, 2, 9, dtype=F64))


@pytest.mark.dense
def test_autocast_does_not_round_the_adjoint():
    op, v = fh.IntegralOperator(LINEAR["skew"](), random_points(9, 2)), torch.randn(1, 1, 9)
    with torch.autocast("cpu"):
        found = op.adjoint(v)
    assert_close(found, op.adjoint(v))


@pytest.mark.parametrize(
    "function", [lambda k, mesh: fh.IntegralOperator(k, mesh).matrix(), fh.logdet]
)
def test_a_change_before_backward_spoils_no_large_matrix(function, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_ENTRIES", 1000)
    rate, mesh = torch.tensor(2.0, dtype=F64, requires_grad=True), random_points(20, 2)
    width, options = 0.5, types.SimpleNamespace(height=0.3)
    kernel = kernels.Linear(lambda x, y: options.height * bump(rate * x / width, y))
    expected = torch.autograd.grad(function(kernel, mesh).sum(), rate)
    assert_close(
        torch.func.grad(lambda s: fh.IntegralOperator(s * kernel, mesh).matrix().sum())(
            rate.detach()
        ),
        fh.IntegralOperator(kernel, mesh).matrix().sum().detach(),
    )
    first, second = (function(kernel, mesh).sum() for _ in range(2))
    width = 0.1
    mesh.points.mul_(2)
    torch.testing.assert_close(torch.autograd.grad(first, rate), expected)
    options.height = 0.6  # which no copy holds
    with pytest.raises(RuntimeError, match="other values in backward"):
        second.backward()


def test_what_is_bound_cannot_be_set():
    op = fh.IntegralOperator(kernels.Gaussian(0.2), random_points(9, 2), radius=0.3)
    for name in ("domain", "radius"):
        with pytest.raises(AttributeError, match="Build a new"):
            setattr(op, name, getattr(op, name))
