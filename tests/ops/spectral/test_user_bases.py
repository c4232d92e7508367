"""Bases under users' habits: padding, subclasses and in-place code."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fredholm as fh

B = fh.bases
LINE = fh.Grid(9, rule="gauss", bounds=(5, 6))
BASES = {
    "fourier": lambda: B.Fourier(6),
    "cosine": lambda: B.Cosine(6),
    "sine": lambda: B.Sine(6),
    "legendre": lambda: B.Legendre(40),
    "wavelet": lambda: B.Wavelet(6),
    "function": lambda: B.Custom(2, lambda x: torch.cat([(x - 4).log(), (x - 5).exp()], -1)),
    "values": lambda: B.Custom.from_values(torch.randn(3, 9), LINE),
}


def padded_and_plain(run, filler):
    """run(u, mesh)'s values and gradients with two absent points in front, and without them."""
    points, weights, u = 5 + torch.rand(20, 1), torch.rand(20), torch.randn(2, 2, 20)
    results = []
    for count in (2, 0):
        leaves = [
            torch.cat([torch.full((count, 1), filler), points]).requires_grad_(),
            torch.cat([torch.full((2, 2, count), torch.nan), u], 2).requires_grad_(),
        ]
        mesh = fh.Points(leaves[0], torch.cat([torch.zeros(count), weights]), bounds=(5, 6))
        out = run(leaves[1], mesh)
        grad_x, grad_u = torch.autograd.grad(out.sin().sum(), leaves)
        on_points = (out, grad_x.T, grad_u)
        assert all(t[..., :count].eq(0).all() for t in on_points)
        results.append([t[..., count:] for t in on_points])
    return results


@pytest.mark.parametrize("filler", [-999.0, 0.0, 1e30, torch.nan])
@pytest.mark.parametrize("name", BASES)
def test_absent_coordinates_reach_no_transform(name, filler):
    basis = BASES[name]()

    def run(u, mesh):
        return fh.synthesize(fh.analyze(u, basis, mesh), basis, mesh)

    assert_close(*padded_and_plain(run, filler), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("filler", [-999.0, 1e30, torch.inf])
@pytest.mark.parametrize("rule", ["left", "midpoint", "gauss", "clenshaw_curtis"])
def test_absent_coordinates_reach_no_resampling(rule, filler):
    grid = fh.Grid(30, rule=rule, bounds=(5, 6))

    def run(u, mesh):
        return fh.resample(fh.resample(u, mesh, grid), grid, mesh)

    assert_close(*padded_and_plain(run, filler), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("coupling", [None, "dense"])
@pytest.mark.parametrize("kind", [B.Fourier, B.Cosine, B.Legendre, B.Wavelet])
def test_a_subclass_with_its_own_functions_is_evaluated_as_written(kind, coupling):
    class Scaled(kind):
        def __init__(self, modes):
            super().__init__(modes)
            self.gain = nn.Parameter(torch.tensor(2.0))

        def _values(self, axis, x, order=0):
            return self.gain * super()._values(axis, x, order)

    plain, changed = (fh.nn.FiniteRank(2, 2, own((3, 4)), coupling) for own in (kind, Scaled))
    changed.weight = plain.weight
    grid = fh.Grid((9, 7), rule="midpoint", bounds=(0, 2))
    mesh = fh.Points(2 * torch.rand(2, 30, 2), torch.rand(30), bounds=(0, 2))
    for domain in (grid, mesh):
        u = torch.randn(2, 2, *domain.shape)
        out = changed(u, domain)
        assert_close(out, 16 * plain(u, domain), atol=1e-4, rtol=1e-4)
        (slope,) = torch.autograd.grad(out.square().sum(), changed.basis.gain)
        assert_close(slope, 4 * out.square().sum(), atol=1e-4, rtol=1e-4)


def test_a_function_that_works_in_place_changes_no_grid():
    grid, u = fh.Grid(14, rule="left"), torch.randn(1, 1, 14)
    expected = fh.analyze(u, B.Custom.from_callables([lambda x: x - 0.5] * 2), grid)
    for basis in (
        B.Custom.from_callables([lambda x: x.sub_(0.5)] * 2),
        B.Custom(2, lambda x: x.sub_(0.5).expand(-1, -1, 2)),
    ):
        assert_close([fh.analyze(u, basis, grid) for _ in range(2)], [expected] * 2)
