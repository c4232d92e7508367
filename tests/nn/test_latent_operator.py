"""`LatentOperator` is a map between functions, whatever their meshes."""

import math

import pytest
import torch

import fredholm as fh
from oracles import assert_close
from surfaces import at

F64 = torch.float64


def latent_of(kind, size=1.0, origin=0.0):
    grid = fh.Grid((9, 8), rule="midpoint", bounds=(origin - 2 * size, origin + 2 * size))
    return (
        grid
        if kind == "grid"
        else at(grid.points + 0.1 * size * (grid.weights.cumsum(0) / size**2 * 999).sin()[:, None])
    )


def built(kind, *placing, **options):
    torch.manual_seed(1)
    return fh.nn.LatentOperator(1, 2, 8, latent_of(kind, *placing), n_layers=2, **options).double()


def curve(count, power=1.0):
    """An ellipse with graded nodes, and a function on it."""
    ends = 2 * math.pi * torch.linspace(0, 1, count + 1, dtype=F64) ** power
    angle = (ends[1:] + ends[:-1]) / 2
    return (3 * angle).cos()[None, None], fh.Points(
        torch.stack([angle.cos(), angle.sin() / 2], 1), ends.diff()
    )


pytestmark = pytest.mark.parametrize("kind", ["grid", "points"])


def test_it_converges_as_the_mesh_is_refined(kind):
    model, query = built(kind), at(torch.randn(50, 2, dtype=F64))
    limit = model(*curve(6400), query)
    coarse, fine = ((model(*curve(n, 1.5), query) - limit).abs().max() for n in (50, 800))
    assert fine < coarse / 20 and fine < 1e-4


def test_it_is_continuous_and_answers_every_query(kind):
    model, t = built(kind), torch.linspace(-9, 9, 40_001, dtype=F64)
    state = model.encode(*curve(60))
    coarse, fine = (model.decode(state, at(torch.stack([own, own / 3], 1))) for own in (t[::10], t))
    assert fine.diff().abs().max() < coarse.diff().abs().max() / 5
    assert model.decode(state, at(torch.tensor([[1e30, -1e9]], dtype=F64))).abs().max() < 100


def test_pieces_batches_and_absent_points_change_nothing(kind):
    model, (u, mesh), (v, other) = (
        built(kind, query_channels=1, condition_features=2),
        curve(40),
        curve(55, 2),
    )
    x, own, c = (torch.randn(*shape, dtype=F64) for shape in ((2, 30, 2), (2, 1, 30), (2, 2)))
    both = torch.cat([torch.nn.functional.pad(u, (0, 15), value=math.nan), v])
    whole = model(both, fh.Points.stack([mesh, other]), at(x), own, condition=c)
    state = model.encode(u, mesh, condition=c[:1])
    parts = [
        model.decode(state, at(x[0, k : k + 7]), own[:1, :, k : k + 7]) for k in range(0, 30, 7)
    ]
    assert_close(torch.cat(parts, 2), whole[:1], 1e-11)


def test_units_do_not_matter_and_a_checkpoint_brings_its_latent(kind):
    (u, mesh), x, model = curve(60), torch.randn(20, 2, dtype=F64), built(kind, radius=1.1)
    moved = built(kind, 1e4, 3e6, radius=1.1e4)
    given = (u, fh.Points(mesh.points * 1e4 + 3e6, mesh.weights * 1e4), at(x * 1e4 + 3e6))
    assert_close(moved(*given), model(u, mesh, at(x)), 1e-7)
    with pytest.raises(ValueError, match="outside the latent bounds"):
        model(*given)
    model.load_state_dict(moved.state_dict())
    assert torch.equal(model(*given), moved(*given))


def test_gradients_reach_both_meshes(kind):
    (u, mesh), model = curve(12, 1.3), built(kind)
    leaves = [
        t.clone().requires_grad_()
        for t in (u, mesh.points, mesh.weights, torch.randn(5, 2, dtype=F64))
    ]
    assert torch.autograd.gradcheck(
        lambda u, y, w, x: model(u, fh.Points(y, w), at(x)), leaves, fast_mode=True
    )


def test_an_input_that_no_latent_point_reaches_is_refused(kind):
    angles = torch.arange(80) * torch.pi / 40
    ring = fh.Points(torch.stack([angles.cos(), angles.sin()], 1), torch.ones(80))
    middle = fh.Points(0.6 * torch.rand(300, 2) - 0.3, torch.ones(300))
    grid = fh.Grid((5, 5), rule="midpoint", bounds=(-0.5, 0.5))
    latent, radius = (grid, 0.1) if kind == "grid" else (ring, None)
    with pytest.raises(ValueError, match="of every latent point"):
        fh.nn.LatentOperator(1, 1, 8, latent, radius=radius)(torch.ones(1, 1, 300), middle)
