"""One sample's NaN reaches no other sample, and an absent point's coordinates reach nothing."""

import math

import pytest
import torch

import fredholm as fh
from oracles import assert_close

NORMS = [1, 2, 3, math.inf, fh.Sobolev(1), fh.Holder(0, 0.5)]


def measures(u, centers, domain, norm):
    distances = fh.distances(u, centers, domain, norm=norm)
    return [fh.norm(u, domain, norm), distances, fh.blend(distances, centers[None])]


@pytest.mark.parametrize("path", ["native", "matmul", "reference"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_a_bad_sample_stays_by_itself(norm, bad, path, where):
    grid, u = fh.Grid(12, rule="left"), torch.randn(7, 1, 12, device=where)
    centers = torch.randn(6, 1, 12, device=where)

    def results(u):
        u = u.clone().requires_grad_()
        with fh.force_path(path):
            outputs = measures(u, centers, grid, norm)
            return [*outputs, torch.autograd.grad(sum(out.sum() for out in outputs), u)[0]]

    expected = results(u)
    u[0, 0, 3] = bad
    found = results(u)
    assert not any(values[0].isfinite().any() for values in found[:2])
    for values, clean in zip(found, expected, strict=True):
        assert_close(values[1:], clean[1:])


@pytest.mark.parametrize("place", [math.nan, -999.0, 1e30])
@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_an_absent_point_changes_no_value_or_gradient(norm, place):
    given = [torch.randn(3, 1, 21), torch.randn(2, 1, 21), torch.rand(2, 21), torch.rand(21) + 0.1]
    for t, value in zip(given, (math.nan, math.nan, place, 0), strict=True):
        t[..., 0] = value

    def results(start):
        leaves = u, centers, points, weights = [t.clone().requires_grad_() for t in given]
        domain = fh.Points(points.T[start:], weights[start:])
        outputs = measures(u[..., start:], centers[..., start:], domain, norm)[:2]
        total = sum(out.sum() for out in outputs)
        *gradients, of_weights = torch.autograd.grad(total, leaves, materialize_grads=True)
        return [*outputs, *gradients, of_weights[1:]]

    for pair in zip(results(0), results(1), strict=True):
        assert_close(*pair)
