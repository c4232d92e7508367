import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import oracles
from fredholm.bases import Cosine, Custom, Fourier, Legendre, Sine, Wavelet
from oracles import assert_close, assert_matches, random_points

BOUNDS = (-1.0, 3.0)


@st.composite
def problems(draw):
    rank = draw(st.integers(1, 4))
    modes = [draw(st.integers(1, [70, 10, 5, 3][rank - 1])) for _ in range(rank)]
    basis = draw(st.sampled_from([Fourier, Cosine, Sine, Legendre]))(modes)
    batch = draw(st.integers(1, 3))
    meshes = draw(st.sampled_from([(), (batch,)]))
    return basis, (batch, draw(st.integers(1, 19))), (*meshes, draw(st.integers(1, 200)), rank)


@given(problems())
def test_matches_the_formula_in_values_points_and_weights(device, dtype, problem):
    basis, leading, shape = problem
    points = torch.randint(0, 4096, shape) / 1024 - 1  # whose place in the box is exact in float32
    weights = torch.rand(shape[:-1]) + 0.1

    def on_points(op):
        return lambda x, points, weights: (
            op(x, basis, fh.Points(points, weights, BOUNDS)) * weights.mean()
        )

    u, c = torch.randn(*leading, shape[-2]), torch.randn(*leading, *basis.shape)
    for op, oracle, x in ((fh.analyze, oracles.analyze, u), (fh.synthesize, oracles.synthesize, c)):
        tolerance = 1e-4 if dtype == torch.float32 else 1e-11
        assert assert_matches(
            on_points(op), on_points(oracle), [x, points, weights], dtype, device, tolerance
        ) == {"native"}


@pytest.mark.parametrize(
    "basis",
    [Wavelet((8, 5), "db3"), Wavelet((3, 4), "haar"), Legendre((5, 4)), Fourier((4, 6))],
    ids=str,
)
def test_matches_the_twin_to_second_order(device, basis):
    inputs = [torch.randn(2, 3, 70), torch.rand(2, 70, 2)]

    def slope(u, points):
        domain = fh.Points(points, torch.ones_like(points[..., 0]), (0, 1))
        out = fh.synthesize(fh.analyze(u, basis, domain), basis, domain)
        return torch.autograd.grad(out.square().sum(), points, create_graph=True)[0]

    def twin(*args):
        with fh.force_path("reference"):
            return slope(*args)

    assert_matches(slope, twin, inputs, torch.float64, device, 1e-9)


def test_points_of_a_grid_give_the_grid_result(device):
    grid = fh.Grid((12, 9), rule="gauss", bounds=[(0, 2), (-1, 1)])
    domain = fh.Points(grid.points, grid.weights, grid.bounds).to(device)
    u = torch.randn(2, 3, 12, 9, dtype=torch.float64, device=device)
    for basis in (Wavelet((8, 4), "db2"), Sine((3, 4))):
        assert_close(fh.analyze(u.flatten(2), basis, domain), fh.analyze(u, basis, grid), 1e-10)


def test_absent_points_are_ignored_even_if_nan(device):
    points, weights = torch.rand(2, 9, 2), torch.rand(2, 9)
    u = torch.randn(2, 3, 9)
    weights[0, 6:], points[0, 6:], u[0, :, 6:] = 0, math.nan, math.nan
    inputs = [t.to(device).requires_grad_() for t in (u, points, weights)]
    basis = Legendre((3, 3))
    out = fh.analyze(inputs[0], basis, fh.Points(*inputs[1:], (0, 1)))
    assert_close(
        out[:1], fh.analyze(u[:1, :, :6], basis, fh.Points(points[0, :6], weights[0, :6], (0, 1)))
    )
    grad_u, grad_points, grad_weights = torch.autograd.grad(out.square().sum(), inputs)
    for absent in (grad_u[0, :, 6:], grad_points[0, 6:], grad_weights[0, 6:]):
        assert (absent == 0).all()


def test_no_points_and_no_samples():
    basis = Fourier((4, 4))
    nothing = fh.Points(torch.zeros(0, 2), torch.zeros(0), (0, 1))
    assert torch.equal(fh.analyze(torch.zeros(2, 3, 0), basis, nothing), torch.zeros(2, 3, 5, 5))
    assert fh.synthesize(torch.ones(2, 3, 5, 5), basis, nothing).shape == (2, 3, 0)
    assert fh.analyze(torch.zeros(0, 3, 7), basis, random_points(7, 2)).shape == (0, 3, 5, 5)


def test_float64_points_far_from_the_origin_keep_their_digits():
    near = random_points(50, 1)
    far = fh.Points(near.points + 1e6, near.weights, (1e6, 1e6 + 1))
    u = torch.randn(1, 1, 50)
    assert_close(fh.analyze(u, Fourier(20), far), fh.analyze(u, Fourier(20), near))


def test_long_sums_keep_float32_accuracy(threads):
    threads(3)
    domain, u = random_points(400_000, 1), 1 + torch.rand(1, 1, 400_000)
    assert_close(
        fh.analyze(u, Legendre(2), domain), oracles.analyze(u.double(), Legendre(2), domain), 1e-6
    )


@pytest.mark.parametrize(
    "basis",
    [Fourier((30, 30)), Custom(961, lambda x: torch.sin(x[..., :1] * torch.arange(961.0)))],
    ids=["native", "custom"],
)
def test_backward_keeps_no_points_by_modes_matrix(basis):
    count, saved = 2000, []
    points = torch.rand(count, 2, requires_grad=True)
    domain = fh.Points(points, torch.ones(count), (0, 1))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        out = fh.synthesize(
            fh.analyze(torch.randn(1, 1, count, requires_grad=True), basis, domain), basis, domain
        )
    out.sum().backward()
    assert sum(saved) < 30 * count
    assert points.grad.abs().sum() > 0
