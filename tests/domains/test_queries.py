"""Interpolants: their derivatives in the query, their reach, and long lines."""

import math

import pytest
import torch

import fredholm as fh
from fredholm.ops.fitting import entry
from fredholm.ops.grids import interpolation
from hard_meshes import bare, error, exact
from oracles import assert_close


def smooth(x, y):
    return torch.sin(3 * x + 1) * torch.cos(2 * y)


def through_the_query(function, x):
    """The values, the gradient and the Laplacian, by autograd."""
    return exact(lambda *axes: function(bare(torch.stack(axes, 1))).flatten(), x)


def test_derivatives_of_resample_converge():
    x, found = torch.rand(300, 2).double(), []
    for count in (500, 8000):
        mesh = bare(torch.rand(count, 2).double())
        u = exact(smooth, mesh.points)[0]
        results = through_the_query(lambda query, u=u, mesh=mesh: fh.resample(u, mesh, query), x)
        found.append([error(*pair) for pair in zip(results, exact(smooth, x), strict=True)])
    for before, after, gain, most in zip(*found, (60, 25, 8), (1e-5, 1e-3, 2e-2), strict=True):
        assert after < before / gain and after < most


def test_derivatives_of_a_model_converge():
    model = fh.nn.NeuralOperator(1, 1, 8, fh.bases.Cosine((4, 4)), n_layers=2).double()
    x = torch.rand(100, 2).double()

    def on(domain):
        u = exact(smooth, domain.points)[0].view(1, 1, *domain.shape)
        return through_the_query(lambda query: model(u, domain, query), x)

    def mesh(n):
        grid = fh.Grid((n, n), rule="midpoint")
        return fh.Points(grid.points + 1e-3 / n * torch.randn(n * n, 2), grid.weights, (0, 1))

    expected = on(fh.Grid((40, 40), rule="gauss"))
    for coarse, fine, limit in zip(on(mesh(20)), on(mesh(60)), expected, strict=True):
        assert error(fine, limit) < min(0.02, error(coarse, limit) / 4)


def test_the_same_values_with_and_without_derivatives():
    mesh, x, u = bare(torch.rand(3, 80, 2)), torch.rand(20, 2), torch.randn(3, 2, 80)
    plain = fh.resample(u, mesh, bare(x))
    assert_close(fh.resample(u, mesh, bare(x.clone().requires_grad_())), plain)
    assert_close(fh.resample(u, bare(mesh.points.clone().requires_grad_()), bare(x)), plain)
    x += 0.01
    assert_close(fh.resample(u, mesh, bare(x)), fh.resample(u, mesh, bare(x.clone())))


def test_far_from_the_points_it_keeps_to_the_data():
    mesh, u = bare(torch.rand(200, 2).double()), torch.rand(1, 9, 200).double()
    far = bare(torch.tensor([[100.0, 0.5], [-3, 7], [1e200, -1e200]], dtype=torch.float64))
    assert (fh.resample(u, mesh, far) - 0.5).abs().max() < 0.5


def test_new_stored_functions_have_this_interpolant_also_after_loading():
    mesh, query = bare(torch.rand(60, 2).double()), bare(torch.rand(9, 2).double())
    u, loaded = torch.randn(1, 60).double(), fh.bases.Custom(1).double()
    loaded.load_state_dict(fh.bases.Custom.from_values(u, mesh, orthonormalize=False).state_dict())
    found = fh.synthesize(torch.ones(1, 1, 1).double(), loaded, query)
    assert_close(found, fh.resample(u[None], mesh, query))


@pytest.mark.parametrize("nodes", [512, 601])
@pytest.mark.parametrize("rule", ["left", "clenshaw_curtis"])
def test_a_long_line_has_the_same_interpolant(rule, nodes, dtype, monkeypatch):
    grid, u = fh.Grid(nodes, rule=rule), torch.randn(2, 2, nodes, dtype=dtype)
    x = torch.cat(
        [torch.rand(2, 600, 1).double(), grid.points[[0, 1, 99, -1]].expand(2, -1, -1)], 1
    )
    x = (3 * x - 1 if rule == "left" else x).requires_grad_()

    def results(u):
        out = fh.resample(u, grid, bare(x))
        return (
            out,
            *torch.autograd.grad(out.sum(), x),
            fh.resample(u, grid, fh.Grid(700, rule="gauss")),
        )

    found = results(u)
    monkeypatch.setattr(interpolation, "_LONG", math.inf)
    for pair in zip(found, results(u.double()), strict=True):
        assert_close(*pair, 2e-8 if dtype == torch.float64 else 2e-5)


def test_a_whole_graph_searches_a_mesh_once_and_notices_when_it_moves(monkeypatch):
    searches, sites_of = [], entry.Sites
    monkeypatch.setattr(entry, "Sites", lambda *args: searches.append(1) or sites_of(*args))
    points, query = torch.rand(60, 2), fh.Points(torch.rand(9, 2), torch.ones(9))

    @torch.compile(fullgraph=True, backend="eager")
    def plane_at_query(x):
        return fh.resample(x.sum(1)[None, None], fh.Points(x, torch.ones(60)), query)[0, 0]

    for moves, count in ((False, 1), (False, 1), (True, 2)):
        points = points.flip(0) if moves else points.clone()
        torch.testing.assert_close(plane_at_query(points), query.points.sum(1))
        assert len(searches) == count
