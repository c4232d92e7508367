"""All cached tables of a device share one budget in bytes."""

import weakref

import pytest
import torch

import fredholm as fh
import standin
from fredholm._common import constants
from fredholm.ops.coefficients.modes import Modes
from fredholm.ops.dispatch import replay
from fredholm.ops.spectral.plan import plan_for
from oracles import assert_close

BUDGET = 2 << 20


@pytest.fixture(autouse=True)
def _small_cache(monkeypatch):
    monkeypatch.setattr(constants, "BUDGET", BUDGET)
    monkeypatch.setattr(constants, "_entries", {})


def fill(device):
    like = torch.empty(0, device=device)
    for nodes in range(20_000, 20_040):
        fh.Grid(nodes, rule="midpoint")._measure(like)


def recorded_tables():
    found = [one for one in replay.known.values() if isinstance(one, tuple)]
    assert found
    return [weakref.ref(table) for one in found for table in one.tables]


def test_all_kinds_of_table_stay_within_one_budget():
    like, alive = torch.empty(0), []
    for nodes in range(4000, 4030):
        grid = fh.Grid(nodes, rule="left")
        plans = [
            plan_for(path, "fourier 9|left|0.0,1.0|0.0,1.0|measure", grid.shape, like)
            for path in ("native", "matmul")
        ]
        tables = [
            plans[0].axes[0][0],
            plans[1].last,
            grid._table("points", like.dtype, like.device),
        ]
        alive += map(weakref.ref, tables)
    held = sum(table().nbytes for table in alive if table() is not None)
    assert BUDGET / 4 < held <= BUDGET


def test_a_table_in_use_stays_and_so_does_one_above_the_budget():
    like, small, large = torch.empty(0), fh.Grid(7, rule="gauss"), fh.Grid(BUDGET, rule="left")
    first = small._measure(like)
    for nodes in range(20_000, 20_040):
        fh.Grid(nodes, rule="midpoint")._measure(like)
        assert small._measure(like).data_ptr() == first.data_ptr()
    step = [large._measure(like), large._coordinates(like)]
    again = [large._measure(like), large._coordinates(like)]
    assert [t.data_ptr() for t in again] == [t.data_ptr() for t in step]


def test_a_recording_lets_go_of_dropped_tables(where):
    layer = fh.nn.FiniteRank(2, 2, fh.bases.Fourier(4)).to(where)
    u = torch.randn(1, 2, 14, device=where)
    with fh.force_path("native"), torch.no_grad():
        expected, *_ = [layer(u) for _ in range(3)]
        tables = recorded_tables()
        fill(where)
        assert all(table() is None for table in tables)
        assert torch.equal(layer(u), expected)


@pytest.mark.standin
def test_only_what_a_captured_graph_uses_is_kept():
    layer = fh.nn.FiniteRank(2, 2, fh.bases.Fourier(4)).cuda()
    u, grids = torch.randn(1, 2, 14, device="cuda"), [fh.Grid(n, rule="gauss") for n in (14, 15)]
    with fh.force_path("native"), torch.no_grad():
        for _ in range(3):
            layer(u)
        used, unused = [weakref.ref(g._table("weights", u.dtype, u.device)) for g in grids]
        with standin.capturing():
            layer(u)  # a replay, which looks up no table
            fh.integrate(u, grids[0])
    tables = recorded_tables()
    replay.known.clear()
    fill("cuda")
    assert unused() is None
    assert all(table() is not None for table in (used, *tables))


def test_the_factor_of_a_mesh_goes_with_the_mesh_or_the_budget():
    like, basis = torch.empty(0), fh.bases.Cosine(3)
    meshes = [fh.Points(torch.rand(20, 1), torch.ones(20) / 20, (0, 1)) for _ in range(2)]
    factors = [weakref.ref(Modes(basis, mesh, like)._whole) for mesh in meshes]
    expected = factors[0]().clone()
    assert Modes(basis, meshes[0], like)._whole is factors[0]()
    del meshes[1]
    assert factors[1]() is None
    fill("cpu")
    assert factors[0]() is None
    assert_close(Modes(basis, meshes[0], like)._whole, expected)
