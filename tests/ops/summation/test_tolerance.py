"""Delivered against requested error, and which plan a tolerance gets."""

import itertools
import math

import pytest
import torch

import fredholm as fh
from fredholm.kernels import MLP, Cauchy, Gaussian, Laplace, Linear, Matern, Urysohn, Wendland
from fredholm.ops.summation import fast as fast_module
from fredholm.ops.summation import layout, tree
from summation_cases import F64, KERNELS, SETS, exact, fast, mesh_of, plans_in, relative

TOLERANCES = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10)


def sweep(dimension, tolerances):
    """Each kernel on each set, with the tolerances in turn."""
    for (i, name), (j, kind) in itertools.product(enumerate(KERNELS), enumerate(SETS)):
        if dimension > 1 or not isinstance(KERNELS[name][0], Laplace):
            yield dimension, name, kind, tolerances[(i + j) % len(tolerances)]


def assert_delivered(dimension, name, kind, tol, count):
    (kernel, options), mesh = KERNELS[name], mesh_of(kind, count, dimension)
    u = torch.stack([torch.randn(count, dtype=F64), torch.rand(count, dtype=F64)])[None]
    out, (plan,) = fast(kernel, u, mesh, tol, **options)
    expected = fh.kernel_integral(kernel, u, mesh, **options)
    assert plan != "exact" or name == "wendland"
    assert relative(out, expected, dim=2) <= tol
    if name != "narrow":  # which leaves most of a sample with nothing but its own term
        sample = torch.randperm(count)[:100]
        assert relative(out[..., sample], expected[..., sample], dim=2) <= tol


@pytest.mark.parametrize("case", [*sweep(1, TOLERANCES), *sweep(2, TOLERANCES)], ids=str)
def test_the_error_is_below_the_tolerance(case):
    assert_delivered(*case, count=2000)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*sweep(3, (1e-2, 1e-3, 1e-4))][::2], ids=str)
def test_the_error_is_below_the_tolerance_in_space(case):
    assert_delivered(*case, count=3000)


@pytest.mark.release
@pytest.mark.parametrize("case", [*sweep(3, (1e-6, 1e-8, 1e-10))][::5], ids=str)
def test_high_accuracy_in_space(case):
    assert_delivered(*case, count=1000)


@pytest.mark.slow
def test_ten_digits_in_space():
    assert_delivered(3, "single", "sphere", 1e-10, count=1500)


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-6), (F64, 1e-13)])
def test_the_least_tolerance_of_a_dtype_is_met_and_a_lower_one_is_exact(dtype, tol):
    mesh, u = mesh_of("cube", 1500, 2).to(dtype), torch.randn(1, 2, 1500, dtype=dtype)
    out, plans = fast(Laplace(), u, mesh, tol)
    assert plans == ["multipole"] and relative(out, exact(Laplace(), u.double(), mesh)) <= tol
    out, (plan,) = fast(Laplace(), u, mesh, tol / 2)
    assert plan == "exact" and "reaches no tolerance" in plan.reason
    assert torch.equal(out, fh.kernel_integral(Laplace(), u, mesh))


@pytest.mark.parametrize(
    ("kernel", "plan"),
    [(Gaussian(1e-3), "cutoff"), (Gaussian(1.0), "low_rank"), (Laplace(), "multipole")],
)
def test_large_sums_choose_their_plan(kernel, plan):
    mesh, u = mesh_of("cube", 60_000, 2).to(torch.float32), torch.randn(1, 1, 60_000)
    with fh.record_paths() as taken:
        out = fh.kernel_integral(kernel, u, mesh, tol=1e-3)
    assert taken == [("summation", plan)]
    query = fh.Points(mesh.points[:300], mesh.weights[:300])
    assert relative(out[..., :300], fh.kernel_integral(kernel, u, mesh, query=query)) <= 1e-3


def untraced(x, y):
    return torch.special.i0((x - y).norm(dim=-1))


@pytest.mark.parametrize(
    ("kernel", "options", "reason"),
    [
        (Gaussian(0.1), {"causal": True}, "causal"),
        (Gaussian(0.1), {"radius": 0.2}, "neighbours"),
        (Urysohn(lambda x, y, u: (x - y).sum(-1, True) * u.sin()), {}, "Urysohn has no fast"),
        (MLP(torch.nn.Linear(4, 1).double(), ("x", "y"), "diagonal"), {}, "MLP has no fast"),
        (Linear(lambda x, y: (x * y).sum(-1)), {}, "no function of x - y"),
        (Linear(lambda x, y: x[..., 0] * (x - y).norm(dim=-1)), {}, "no function of x - y"),
        (Linear(lambda x, y: 1), {}, "no function of x - y"),
        (Linear(untraced), {}, "i0"),
        (Linear(lambda x, y: 1 / (x - y).norm(dim=-1)), {}, "not finite"),
        (Linear(lambda x, y: (2 * x - y).norm(dim=-1)), {"skip_self": True}, "as they are"),
    ],
)
def test_a_kernel_without_a_fast_plan_is_exact_and_says_why(kernel, options, reason):
    mesh, u = mesh_of("cube", 200, 2), torch.randn(1, 1, 200, dtype=F64)
    out, (plan,) = fast(kernel, u, mesh, 1e-2, **options)
    assert plan == "exact" and reason in plan.reason
    torch.testing.assert_close(out, fh.kernel_integral(kernel, u, mesh, **options))


@pytest.mark.parametrize(
    ("kernel", "count", "dimension", "reason"),
    [
        (Gaussian(0.1), 3000, 3, "so few points"),
        (Gaussian(0.1), 100, 4, "4 axes"),
        (Wendland(0.01), 60_000, 2, "already skips"),
    ],
)
def test_the_direct_sum_serves_where_it_is_better(kernel, count, dimension, reason):
    mesh, u = mesh_of("cube", count, dimension), torch.randn(1, 1, count, dtype=F64)
    with fh.record_paths() as taken:
        out = fh.kernel_integral(kernel, u, mesh, tol=1e-3)
    (plan,) = plans_in(taken)
    assert reason in plan.reason and torch.equal(out, fh.kernel_integral(kernel, u, mesh))


def test_without_a_tolerance_nothing_is_approximated():
    mesh, u = mesh_of("cube", 500, 2), torch.randn(1, 1, 500, dtype=F64)
    out, plans = fast(Gaussian(0.1), u, mesh, None)
    assert not plans and torch.equal(out, fh.kernel_integral(Gaussian(0.1), u, mesh))


@pytest.mark.parametrize(
    "k",
    [
        lambda x, y: torch.cos(400 * (x - y).norm(dim=-1)),
        lambda x, y: ((x - y).norm(dim=-1) < 0.37).double(),
        lambda x, y: torch.exp(-((((x - y).norm(dim=-1) - 0.4) / 1e-3) ** 2)),
    ],
    ids=["waves", "jump", "ring"],
)
def test_a_kernel_that_polynomials_miss_is_still_right(k):
    mesh, u = mesh_of("cube", 2000, 2), torch.randn(1, 1, 2000, dtype=F64)
    assert relative(fast(Linear(k), u, mesh, 1e-3)[0], exact(Linear(k), u, mesh)) <= 1e-3


@pytest.mark.parametrize("shift", [1e-3, 1e-6])
def test_a_cancelling_sum_keeps_its_relative_error(shift):
    """The two halves have nearly the same points, with opposite values."""
    half, values = mesh_of("cube", 1000, 2), torch.randn(1, 1, 1000, dtype=F64)
    mesh = fh.Points(torch.cat([half.points, half.points + shift]), half.weights.repeat(2))
    u, kernel = torch.cat([values, -values], 2), Cauchy(0.1)
    out, plans = fast(kernel, u, mesh, 1e-4)
    assert plans != ["exact"] and relative(out, exact(kernel, u, mesh)) <= 1e-4


def test_a_smooth_kernel_on_a_wave_keeps_its_relative_error():
    grid = fh.Grid(3000, rule="midpoint")
    x = grid.points.T[None]
    u, kernel = (40 * x).sin() * (math.pi * x).sin() ** 6, Gaussian(0.2)
    assert relative(fast(kernel, u, grid, 1e-3)[0], exact(kernel, u, grid)) <= 1e-3


def test_channels_of_any_size_each_meet_the_tolerance():
    mesh = mesh_of("cube", 2000, 2).to(torch.float32)
    u = torch.randn(1, 4, 2000) * torch.tensor([1e-25, 1, 1e25, 0])[:, None]
    out, plans = fast(Matern(0.1, 0.5), u, mesh, 1e-4)
    expected = exact(Matern(0.1, 0.5), u.double(), mesh)
    assert plans != ["exact"] and not out[:, 3].any()
    assert relative(out[:, :3].double(), expected[:, :3], dim=2) <= 1e-4


def test_a_lax_layout_is_caught_and_tightened(monkeypatch):
    mesh, u = mesh_of("cube", 2000, 2), torch.randn(1, 1, 2000, dtype=F64)
    monkeypatch.setitem(layout._SHARE_OF_LEVEL, 2, 30.0)
    out, plans = fast(Laplace(), u, mesh, 1e-5)
    assert plans == ["multipole"] and relative(out, exact(Laplace(), u, mesh)) <= 1e-5
    fh.clear_caches()


def test_a_wrong_far_field_gives_way_to_the_exact_sum(monkeypatch):
    mesh, u = mesh_of("cube", 500, 2), torch.randn(1, 1, 500, dtype=F64)
    monkeypatch.setattr(fast_module, "add_far_field", lambda *args: None)
    out, (plan,) = fast(Laplace(), u, mesh, 1e-3)
    assert plan.reason == fast_module.MISSED
    assert relative(out, exact(Laplace(), u, mesh)) < 1e-12


def test_a_fixed_mesh_builds_its_tree_once_and_a_changed_one_again(monkeypatch):
    built, original = [], tree._sorted
    monkeypatch.setattr(tree, "_sorted", lambda *args: built.append(1) or original(*args))
    fh.clear_caches()
    mesh, u = mesh_of("cube", 800, 2), torch.randn(1, 1, 800, dtype=F64, requires_grad=True)
    first = fast(Matern(0.1, 0.5), u, mesh, 1e-4)[0]
    with fh.force_path("multipole"):
        fh.kernel_integral(Matern(0.2, 0.5), u, mesh, tol=1e-3).sum().backward()
    assert len(built) == 1 and torch.equal(first, fast(Matern(0.1, 0.5), u, mesh, 1e-4)[0])
    mesh.points[[3, 4]] = mesh.points[[4, 3]]  # which no checksum sees
    out = fast(Matern(0.1, 0.5), u, mesh, 1e-4)[0]
    assert len(built) == 2 and relative(out, exact(Matern(0.1, 0.5), u, mesh)) <= 1e-4


@pytest.mark.parametrize(
    ("tol", "error"),
    [
        (0, ValueError),
        (1, ValueError),
        (math.nan, ValueError),
        ("1e-3", TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_tolerance_is_named(tol, error):
    with pytest.raises(error, match="tol"):
        fh.kernel_integral(Gaussian(1.0), torch.ones(1, 1, 3), fh.Grid(3, rule="left"), tol=tol)
    with pytest.raises(error, match="tol"):
        fh.nn.KernelIntegral(Gaussian(1.0), tol=tol)


def wrapped(gap):
    return gap - gap.round()


def bell(t, width):
    return torch.exp(-(t / width).square().sum(-1))


HIDDEN = {
    "seam": lambda gap: bell(wrapped(gap), 2e-3),
    "remainder": lambda gap: bell((gap + 0.5) % 1 - 0.5, 2e-3),
    "sine": lambda gap: bell((math.pi * gap).sin(), 5e-3),
    "nearer way": lambda gap: bell(torch.minimum(gap.abs(), 1 - gap.abs()), 2e-3),
    "delay": lambda gap: bell(gap, 0.3) + 3 * bell(gap - 0.83, 1e-2),
    "ring": lambda gap: bell(gap, 0.5) + bell(gap.norm(dim=-1, keepdim=True) - 0.9, 1e-3),
    "band": lambda gap: bell(gap, 0.5) + ((gap.norm(dim=-1) - 0.95).abs() < 2e-3),
    "tent": lambda gap: bell(gap, 0.5) + (1 - 300 * (gap[..., 0] - 0.96).abs()).relu(),
    "resonance": lambda gap: 1 / (1 + (1e3 * (gap - 0.9)).square().sum(-1)) ** 4 + bell(gap, 2e-3),
}


@pytest.mark.parametrize("dimension", [1, 2])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_narrow_feature_is_found_without_the_probes(name, dimension, monkeypatch):
    monkeypatch.setattr(
        fast_module.accuracy.Check, "_relative", lambda _, errors, size: errors.new_zeros(())
    )
    mesh, kernel = mesh_of("cube", 3000, dimension), Linear(lambda x, y: HIDDEN[name](x - y))
    u = torch.rand(1, 1, 3000, dtype=F64)
    found, expected = fast(kernel, u, mesh, 1e-4)[0], fh.kernel_integral(kernel, u, mesh)
    assert ((found - expected).abs() <= 1e-3 * expected.square().mean().sqrt()).all()
    assert relative(found, expected) <= 1e-4


def test_a_wide_periodic_kernel_stays_fast():
    mesh, kernel = mesh_of("cube", 3000, 1), Linear(lambda x, y: bell(wrapped(x - y), 0.08))
    u = torch.randn(1, 1, 3000, dtype=F64)
    out, plans = fast(kernel, u, mesh, 1e-5)
    assert plans != ["exact"] and relative(out, exact(kernel, u, mesh)) <= 1e-5


@pytest.mark.parametrize("kernel", [Matern(0.05, 1.5), Gaussian(0.1), Cauchy(0.01)])
@pytest.mark.parametrize("shift", [0.35, 0.6, 1.0])
def test_the_error_is_relative_far_from_a_localised_source(kernel, shift, dtype):
    mesh = mesh_of("cube", 3000, 2).to(dtype)
    sensors = fh.Points(mesh.points + torch.tensor([shift, 0]), mesh.weights)
    u = (mesh.points[:, 0] < 0.3).to(dtype)[None, None]
    found = fast(kernel, u, mesh, 1e-3, query=sensors)[0].double()
    assert relative(found, fh.kernel_integral(kernel, u.double(), mesh, query=sensors)) <= 1e-3
