"""`fh.distances` against dense float64 formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import partition_oracles
from fredholm._common import tiles
from fredholm.bench.timing import peak_megabytes
from oracles import assert_close, assert_matches, random_points
from partition_oracles import bumps

EXPONENTS = [1, 2, math.inf, 1.5, 7]
SMOOTH = [fh.Sobolev(1), fh.Sobolev(2, 1), fh.Holder(0, 0.5), fh.Holder(1, 1.0)]


def on_line(module, norm):
    def call(u, centers, weights):
        domain = fh.Points(torch.zeros_like(weights)[:, None], weights)
        out = module.distances(u, centers, domain, norm=norm)
        return out + 0 * weights.sum()

    return call


@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 70, 37), (13, 5, 300), (67, 66, 19)], ids=str)
def test_values_and_gradients(sizes, p, device, dtype):
    batch, count, n = sizes
    inputs = [torch.randn(batch, 1, n), torch.randn(count, 1, n), torch.rand(n) + 0.1]
    functions = on_line(fh, p), on_line(partition_oracles, p)
    assert assert_matches(*functions, inputs, dtype, device) == {"native"}


@pytest.mark.parametrize("p", [1, 2, math.inf])
@pytest.mark.parametrize("sizes", [(600, 7, 150), (7, 600, 150), (6, 5, 9000)], ids=str)
def test_many_tiles_at_each_thread_count(sizes, p, threads):
    batch, count, n = sizes
    inputs = [torch.randn(batch, 1, n), torch.randn(count, 1, n), torch.rand(n) + 0.1]
    for workers in (1, 3):
        threads(workers)
        assert_matches(on_line(fh, p), on_line(partition_oracles, p), inputs, torch.float32, "cpu")


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_cuda_kernels_on_long_sums_in_any_thread_order(p, emulated_module, monkeypatch):
    monkeypatch.setattr(fh.ops.dispatch.backend, "module", emulated_module)
    monkeypatch.setattr(fh.ops.dispatch.backend, "instruction_set", "cuda")
    for batch, n in ((6, 4500), (290, 40)):
        inputs = [torch.randn(batch, 1, n), torch.randn(5, 1, n), torch.rand(n) + 0.1]
        results = []
        for order in ("forward", "reversed", "shuffled"):
            monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
            results.append(on_line(fh, p)(*inputs))
        assert all(torch.equal(result, results[0]) for result in results)
        assert_matches(on_line(fh, p), on_line(partition_oracles, p), inputs, torch.float32, "cpu")


@given(st.data())
def test_any_shape_and_strides_on_both_paths(data):
    batch, count, channels = (data.draw(st.integers(1, most)) for most in (20, 80, 3))
    grid = fh.Grid(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=2)), rule="gauss")
    p, path = data.draw(st.sampled_from(EXPONENTS)), data.draw(st.sampled_from([None, "reference"]))
    inputs = [torch.randn(*grid.shape, channels, n, 2) for n in (batch, count)]

    def strided(module):
        def call(*tensors):
            u, centers = (t[..., 1].movedim((-1, -2), (0, 1)) for t in tensors)
            return module.distances(u, centers, grid, norm=p).T

        return call

    with fh.force_path(path):
        assert_matches(strided(fh), strided(partition_oracles), inputs, torch.float64, "cpu")


@pytest.mark.parametrize("norm", SMOOTH, ids=str)
@pytest.mark.parametrize("kind", ["line", "plane", "points"])
def test_sobolev_and_holder_norms_equal_fh_norm(kind, norm, device, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_ENTRIES", 3000)
    domain = {
        "line": fh.Grid(17, rule="trapezoid"),
        "plane": fh.Grid((5, 4), rule="gauss"),
        "points": random_points(19, 2),
    }[kind]
    there = domain.to(device) if kind == "points" else domain
    assert assert_matches(
        lambda u, c: fh.distances(u, c, there, norm=norm),
        lambda u, c: partition_oracles.distances(u, c, domain, norm=norm),
        [torch.randn(count, 2, *domain.shape) for count in (6, 5)],
        dtype,
        device,
    ) == {"native"}


@pytest.mark.parametrize("offset", [0, 100])
def test_near_equal_functions_keep_their_digits(offset, device):
    grid = fh.Grid(200, rule="gauss")
    centers = bumps(12, grid, torch.float32) + offset
    u = torch.cat([centers + 10.0**-k * torch.randn_like(centers) for k in range(5)])
    exact = partition_oracles.distances(u.double(), centers.double(), grid)
    actual = fh.distances(u.to(device), centers.to(device), grid).cpu()
    assert ((actual - exact).abs() / exact).max() < 5e-6


def test_a_million_points_lose_no_digits():
    u, centers = torch.rand(2, 5, 1 << 20)
    for p in (1, 2):
        exact = torch.cdist(u.double(), centers.double(), p)
        assert_close(fh.distances(u, centers, None, norm=p), exact, 1e-6)


@pytest.mark.parametrize("p", [*EXPONENTS, 2000])
def test_distance_to_itself_is_zero_with_a_finite_gradient(p, device):
    x = (torch.rand(64, 3) + 100).to(device).requires_grad_()
    d = fh.distances(x, x, None, norm=p)
    assert not d.diagonal().any() and (d + torch.eye(64, device=device) > 0).all()
    assert torch.autograd.grad(d.sum(), x, retain_graph=True)[0].isfinite().all()
    assert not torch.autograd.grad(d.trace(), x)[0].any()


@pytest.mark.parametrize("p", [2, 7])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_powers_neither_overflow_nor_vanish(scale, p, device):
    u, centers = torch.randn(2, 6, 20)
    actual = fh.distances((u * scale).to(device), (centers * scale).to(device), None, norm=p)
    assert_close(actual.double() / scale, torch.cdist(u.double(), centers.double(), p), 1e-6)


@pytest.mark.parametrize("path", ["native", "reference"])
@pytest.mark.parametrize("p", [1, math.inf])
def test_ties_share_the_gradient_and_equal_values_get_none(p, path, device):
    inputs = [torch.randint(4, (count, 9)).float() for count in (70, 20)]
    with fh.force_path(path):
        assert_matches(
            lambda u, c: fh.distances(u, c, None, norm=p),
            lambda u, c: partition_oracles.distances(u, c, None, norm=p),
            inputs,
            torch.float32,
            device,
        )


@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_spoils_only_its_own_distances(bad, p, device):
    u, centers = torch.randn(2, 9, 40)
    expected = torch.cdist(u, centers, p)
    u[2, 33] = centers[5, 1] = expected[2] = expected[:, 5] = bad
    actual = fh.distances(u.to(device), centers.to(device), None, norm=p).cpu()
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("norm", [*EXPONENTS, *SMOOTH[::2]], ids=str)
def test_absent_points_are_ignored(norm):
    points, weights = torch.rand(14, 1), torch.rand(14)
    tensors = [torch.randn(6, 2, 14), torch.randn(5, 2, 14), weights]
    short = [t[..., :11].clone().requires_grad_() for t in tensors]
    points[11:], weights[11:] = math.nan, 0
    tensors[0][..., 11:], tensors[1][..., 11:] = math.nan, math.inf
    padded, exact = (
        fh.distances(u, c, fh.Points(points[: len(w)], w), norm=norm) + 0 * w.sum()
        for u, c, w in ([t.requires_grad_() for t in tensors], short)
    )
    assert_close(padded, exact)
    for long, cut in zip(
        torch.autograd.grad(padded.sum(), tensors),
        torch.autograd.grad(exact.sum(), short),
        strict=True,
    ):
        assert_close(long, torch.nn.functional.pad(cut, (0, 3)))


@pytest.mark.parametrize("norm", [2, fh.Sobolev(1)], ids=str)
@pytest.mark.parametrize("shared_points", [False, True])
def test_a_mesh_per_sample(shared_points, norm):
    domain = random_points(3, 12, 1)
    if shared_points:
        domain = fh.Points(domain.points[0], domain.weights)
    u, centers = torch.randn(3, 2, 12).double(), torch.randn(4, 2, 12).double()
    expected = torch.stack([fh.norm(u - center, domain, norm) for center in centers], 1)
    assert_close(fh.distances(u, centers, domain, norm=norm), expected)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_sum_in_float32(half):
    u, centers, grid = (
        torch.zeros(2, 1, 70000),
        torch.ones(1, 1, 70000),
        fh.Grid(70000, rule="left"),
    )
    out = fh.distances(u.to(half), centers.to(half), grid)
    assert out.dtype == half and (out == 1).all()
    with torch.autocast("cpu", half):
        assert_close(fh.distances(u, centers / 3, grid), torch.full((2, 1), 1 / 3))


@pytest.mark.parametrize("norm", [1, 2, math.inf, 3, fh.Sobolev(1)], ids=str)
def test_memory_holds_nothing_per_pair_and_point(norm):
    u, centers = (torch.randn(256, 1, 256, requires_grad=True) for _ in range(2))
    grid = fh.Grid(256, rule="left")

    def work():
        return torch.autograd.grad(fh.distances(u, centers, grid, norm=norm).sum(), [u, centers])

    assert peak_megabytes(work, u.device) < 12  # all differences take 67


def test_an_empty_batch():
    u, grid = torch.ones(0, 2, 5, requires_grad=True), fh.Grid(5, rule="gauss")
    for norm in (2, fh.Holder(1, 0.5)):
        out = fh.leray_schauder(u, torch.ones(3, 2, 5), grid, 1.0, norm=norm)
        assert out.shape == torch.autograd.grad(out.sum(), u)[0].shape == u.shape


@pytest.mark.parametrize(
    ("centers", "options", "error", "message"),
    [
        (torch.ones(0, 1, 4), {}, ValueError, r"centers has shape \(0, 1, 4\), so it is empty"),
        (torch.ones(3, 1, 5), {}, ValueError, r"centers has shape \(3, 1, 5\) but u has"),
        (torch.ones(3, 4), {}, ValueError, r"centers has shape \(3, 4\) but u has"),
        (torch.ones(3, 1, 4).double(), {}, TypeError, "centers is torch.float64 but u is"),
        (torch.ones(3, 1, 4, device="meta"), {}, ValueError, "centers is on meta"),
        ([[1.0]], {}, TypeError, "centers must be a torch.Tensor"),
        (torch.ones(3, 1, 4), {"norm": 0.5}, ValueError, "norm is 0.5"),
        (torch.ones(3, 1, 4), {"norm": fh.Sobolev(1)}, ValueError, "domain is None"),
    ],
)
def test_bad_input(centers, options, error, message):
    with pytest.raises(error, match=message):
        fh.distances(torch.ones(2, 1, 4), centers, None, **options)
