"""Hat weights, blending, the Leray-Schauder map, covers and the Gavurin integral."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import partition_oracles
from oracles import assert_close, assert_matches
from partition_oracles import bumps

NORMS = [1, 2, 3, math.inf, fh.Sobolev(1), fh.Holder(0, 0.5), fh.Holder(1, 1.0)]
ENDS = torch.tensor([[0.0], [1.0]])


def test_hat_weights_of_two_plain_centres(device):
    u, centers = torch.tensor([[0.4], [0.0]], device=device, requires_grad=True), ENDS.to(device)
    weights = fh.partition_of_unity(u, centers, None, 0.75)
    assert_close(weights, torch.tensor([[0.7, 0.3], [1, 0]]))
    assert_close(torch.autograd.grad(weights[:, 0].sum(), u)[0], torch.tensor([[-2.0], [0]]))
    with pytest.raises(ValueError, match=r"u\[1\] lies outside.*centers\[1\] is 4, .*widen"):
        fh.partition_of_unity(torch.tensor([[0.4], [5.0]], device=device), centers, None, 0.75)


def test_the_map_is_no_projection_but_fixes_separated_centres():
    once = fh.leray_schauder(ENDS[:1], ENDS, None, 1.5)
    assert (once.item(), fh.leray_schauder(once, ENDS, None, 1.5).item()) == (0.25, 0.375)
    assert torch.equal(fh.leray_schauder(ENDS, ENDS, None, 1.0), ENDS)


@pytest.mark.parametrize("outside", ["raise", "widen"])
@pytest.mark.parametrize("radii", [(), (40,)], ids=["one", "each"])
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_values_and_gradients_of_the_map(p, radii, outside, device, dtype):
    grid = fh.Grid(33, rule="simpson")
    u, centers = bumps(9, grid), bumps(40, grid)
    reach = fh.distances(u, centers, grid, norm=p).amin(1).max()
    radius = reach * (1.3 + torch.rand(radii) / 3) * (1 if outside == "raise" else 0.6)
    ours, formula = (
        lambda u, c, r, m=m: m.leray_schauder(u, c, grid, r, norm=p, outside=outside)
        for m in (fh, partition_oracles)
    )
    tolerance = 1e-4 if dtype == torch.float32 else 1e-11
    assert assert_matches(ours, formula, [u, centers, radius], dtype, device, tolerance) == {
        "native"
    }


@pytest.mark.parametrize("norm", NORMS, ids=str)
@given(seed=st.integers(0, 1000), share=st.floats(0.05, 1.5))
def test_weights_sum_to_one_and_the_map_moves_less_than_the_radius(norm, seed, share):
    torch.manual_seed(seed)
    grid = fh.Grid(12, rule="gauss")
    u = bumps(30, grid)
    radius = share * float(fh.norm(u - u[0], grid, norm).max())
    centers = u[fh.epsilon_net(u, grid, radius, norm=norm)]
    weights = fh.partition_of_unity(u, centers, grid, radius, norm=norm)
    assert (weights >= 0).all()
    assert_close(weights.sum(1), torch.ones(30, dtype=torch.float64))
    moved = fh.leray_schauder(u, centers, grid, radius, norm=norm) - u
    assert (fh.norm(moved, grid, norm) < radius).all()


def test_widening_is_continuous_and_changes_nothing_well_inside():
    u = torch.linspace(-9, 9, 18001, dtype=torch.float64)[:, None]
    centers = torch.tensor([[0.0], [1.0], [4.0]], dtype=torch.float64)
    weights = fh.partition_of_unity(u, centers, None, 1.0, outside="widen")
    assert weights.diff(dim=0).abs().max() < 0.01
    nearest = (u - centers.T).abs().amin(1)
    inside = nearest <= 0.8
    assert torch.equal(weights[inside], fh.partition_of_unity(u[inside], centers, None, 1.0))
    assert ((weights @ centers - u)[:, 0].abs() < (1.25 * nearest).clamp(min=1)).all()


def test_duplicate_centres_share_a_weight():
    weights = fh.partition_of_unity(torch.tensor([[0.4]]), ENDS[[0, 1, 0]], None, [0.75] * 3)
    assert_close(weights, torch.tensor([[0.35, 0.15, 0.35]]) / 0.85)


def test_the_map_ignores_absent_points():
    domain = fh.Points(torch.rand(3, 1), torch.tensor([1.0, 0.0, 0.0]))
    u = torch.tensor([[[0.4, math.nan, 1.0]]], requires_grad=True)
    centers = torch.tensor([[[0.0, 1.0, math.nan]], [[1.0, math.inf, 1.0]]], requires_grad=True)
    out = fh.leray_schauder(u, centers, domain, 0.75)
    assert_close(out, torch.tensor([[[0.3, 0, 0]]]))
    for gradient in torch.autograd.grad(out.sum(), [u, centers]):
        assert gradient[..., 0].isfinite().all() and not gradient[..., 1:].any()


def test_results_repeat_bit_for_bit():
    u, centers = (torch.randn(count, 300, requires_grad=True) for count in (500, 90))

    def run():
        out = fh.leray_schauder(u, centers, None, 24.0, outside="widen")
        return out, *torch.autograd.grad(out.square().sum(), [u, centers])

    assert all(map(torch.equal, run(), run()))


@pytest.mark.parametrize(
    ("u", "radius", "options", "error", "message"),
    [
        (0.4, 0, {}, ValueError, "radius is 0, but"),
        (0.4, math.inf, {}, ValueError, "radius is inf, but"),
        (0.4, 1e-60, {}, ValueError, "radius contains 0 in torch.float32"),
        (0.4, torch.tensor([1.0, -2.0]), {}, ValueError, "radius contains -2"),
        (0.4, torch.ones(3), {}, ValueError, r"radius has shape \(3,\) but there are 2 centres"),
        (0.4, "1", {}, TypeError, "radius must be a number"),
        (0.4, 1, {"outside": "zero"}, ValueError, "outside is 'zero'"),
        (2.0, 1, {}, ValueError, "outside every ball"),
        (math.nan, 1, {}, ValueError, r"u\[0\] has the distance nan"),
        (math.inf, 1, {"outside": "widen"}, ValueError, r"u\[0\] has the distance inf"),
    ],
)
def test_bad_input(u, radius, options, error, message):
    with pytest.raises(error, match=message):
        fh.leray_schauder(torch.tensor([[u]]), ENDS, None, radius, **options)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("batch", "count", "n", "density"), [(1, 1, 1, 1), (70, 70, 137, 1), (5, 530, 37, 0.05)]
)
def test_blend_values_and_gradients(batch, count, n, density, shared, device, dtype):
    mask = torch.rand(batch, count) < density
    inputs = [torch.randn(batch, count) * mask, torch.randn(1 if shared else batch, count, n)]
    assert assert_matches(
        fh.blend, lambda w, v: ((w * mask)[..., None] * v).sum(1), inputs, dtype, device
    ) == {"native"}


@given(st.data())
def test_blend_takes_any_shape_and_strides(data):
    batch, count = data.draw(st.integers(0, 9)), data.draw(st.integers(0, 9))
    shape = data.draw(st.lists(st.integers(0, 5), max_size=3))
    weights = torch.randn(count, 2 * batch).T[::2]
    values = torch.randn(*shape, count).movedim(-1, 0)
    expected = torch.tensordot(weights, values, 1)
    assert_close(fh.blend(weights, values[None]), expected)
    assert_close(fh.blend(weights, values.expand(batch, *values.shape)), expected)


@pytest.mark.parametrize("path", ["native", "reference"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_zero_weight_hides_its_value(rows, path, device):
    weights = torch.tensor([[0.5, 0, 2], [0, 0, 1]], device=device, requires_grad=True)
    values = torch.tensor([2, math.nan, 3], device=device).repeat(rows, 1).requires_grad_()
    with fh.force_path(path):
        out = fh.blend(weights, values)
        of_weights, of_values = torch.autograd.grad(out.sum(), [weights, values])
    assert out.tolist() == [7, 3] and of_weights.tolist() == [[2, 0, 3], [0, 0, 3]]
    assert of_values.sum(0).tolist() == [0.5, 0, 3]


def test_blend_refuses_values_without_a_batch_axis():
    with pytest.raises(ValueError, match=r"values\[None\]"):
        fh.blend(torch.ones(2, 3), torch.ones(3, 5))
    with pytest.raises(TypeError, match=r"weights is torch\.float32 but values"):
        fh.blend(torch.ones(2, 3), torch.ones(1, 3).double())


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_the_net_takes_farthest_points_and_reports_its_radii(norm):
    grid = fh.Grid(14, rule="midpoint")
    u = bumps(50, grid)
    chosen, radii = fh.epsilon_net(u, grid, norm=norm, count=12, start=3, return_radii=True)
    nearest = partition_oracles.distances(u, u[chosen], grid, norm=norm).cummin(1).values
    assert chosen.tolist() == [3, *nearest.argmax(0)[:-1].tolist()]
    assert_close(radii, nearest.amax(0))
    for radius, count in ((float(radii[7]) * 1.0001, 8), (float(radii[7]), 9)):
        assert torch.equal(fh.epsilon_net(u, grid, radius, norm=norm, start=3), chosen[:count])


def test_the_net_stops_at_duplicates():
    assert fh.epsilon_net(ENDS.repeat(4, 1), None, 1e-9).tolist() == [0, 1]
    assert fh.epsilon_net(ENDS.repeat(4, 1), None, count=5).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (ENDS[:0], {}, "at least one sample"),
        (ENDS.log(), {}, r"samples\[0\] contains NaN or infinity"),
        (ENDS, {"radius": -1}, "radius is -1"),
        (ENDS, {"count": 0}, "count is 0"),
        (ENDS, {"start": 2}, "start is 2"),
    ],
)
def test_the_net_refuses_bad_input(samples, options, message):
    with pytest.raises(ValueError, match=message):
        fh.epsilon_net(samples, None, **options)


def test_the_gavurin_integral_of_a_derivative_is_a_difference():
    grid, kernel = (
        fh.Grid(9, rule="gauss"),
        fh.kernels.Hammerstein(fh.kernels.Cauchy(0.3), torch.sin),
    )

    def operator(u):
        return fh.kernel_integral(kernel, u, grid)

    def integral(start, end):
        return fh.gavurin_integral(lambda u, h: torch.func.jvp(operator, (u,), (h,))[1], start, end)

    inputs = [torch.rand(1, 2, 9), torch.rand(3, 2, 9)]
    assert_matches(integral, lambda a, b: operator(b) - operator(a), inputs, torch.float64, "cpu")


def test_taylors_remainder_runs_forwards_along_the_segment():
    rule = fh.Grid(2, rule="gauss")
    weighted = fh.Points(rule.points, rule.weights * (1 - rule.points[:, 0]))
    remainder = fh.gavurin_integral(lambda u, h: 6 * u * h * h, *ENDS, quadrature=weighted)
    assert remainder.item() == pytest.approx(1)  # backwards it would be 2
    with pytest.raises(ValueError, match=r"start is \(2, 1\)"):
        fh.gavurin_integral(torch.mul, ENDS, torch.ones(3, 1))


@pytest.mark.parametrize(("far", "radius"), [(math.inf, 1.0), (5.0, 1e-25)])
def test_widening_keeps_gradients_finite_beside_a_ball_that_is_out_of_reach(far, radius):
    def gradients(count):
        u = torch.tensor([[2.0]], requires_grad=True)
        radii = torch.tensor([1.0, 0.7, radius][:count], requires_grad=True)
        centers = torch.tensor([[0.0], [0.5], [far]])[:count]
        weights = fh.partition_of_unity(u, centers, None, radii, norm=1, outside="widen")
        of_u, of_radii = torch.autograd.grad(weights[0, 0], (u, radii))
        return of_u, torch.nn.functional.pad(of_radii, (0, 3 - count))

    torch.testing.assert_close(gradients(3), gradients(2))


def test_a_smooth_window_has_its_formulas_derivatives_at_a_centre_and_a_rim(device):
    centers = torch.tensor([[0.0, 0], [1, 0], [0, 0.5]], dtype=torch.float64, device=device)
    u = torch.cat([centers, centers.new_tensor([[0.75, 0], [0.3, 0.2]])]).requires_grad_()
    bumps = (1 - (u[:, None] - centers).square().sum(2) / 0.75**2).clamp(min=0) ** 4
    results = []
    for weights in (
        fh.partition_of_unity(u, centers, None, 0.75, window="smooth"),
        bumps / bumps.sum(1, keepdim=True),
    ):
        (slopes,) = torch.autograd.grad(weights[:, 0].sum(), u, create_graph=True)
        results.append([weights, slopes, *torch.autograd.grad(slopes[:, 0].sum(), u)])
    torch.testing.assert_close(*results)


def test_a_smooth_window_widens_or_refuses_outside():
    u, centers = torch.tensor([[0.1], [1e20], [0.5]]), torch.tensor([[0.0], [1.0]])
    with pytest.raises(ValueError, match=r"u\[1\] lies outside"):
        fh.partition_of_unity(u, centers, None, 0.6, window="smooth")
    found = fh.partition_of_unity(u, centers, None, 0.3, window="smooth", outside="widen")
    torch.testing.assert_close(found, torch.tensor([[1, 0], [0.5, 0.5], [0.5, 0.5]]))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("options", [{"count": 40}, {"radius": 0.3}, {"count": 10**9}])
def test_a_net_of_short_samples_equals_the_twins(options, scale, dtype):
    grid = fh.Grid(3, rule="gauss")
    samples = scale * torch.rand(
        2500 if options.get("count") == 40 else 90, 2, 3, dtype=dtype
    ).repeat(2, 1, 1)
    options = {k: v * scale if k == "radius" else v for k, v in options.items()}
    with fh.record_paths() as taken:
        indices, radii = fh.epsilon_net(samples, grid, start=5, return_radii=True, **options)
    with fh.force_path("reference"):
        expected = fh.epsilon_net(samples, grid, start=5, return_radii=True, **options)
    assert taken == [("farthest", "native")] and indices.equal(expected[0])
    torch.testing.assert_close(radii / scale, expected[1] / scale)
