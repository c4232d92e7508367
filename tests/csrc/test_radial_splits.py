"""With few queries, a radial sum still fills a card of 132 multiprocessors, and still repeats."""

import pytest
import torch
import torch.nn.functional as F

import emulator
import fredholm as fh
from fredholm.ops.pairs import Pairs
from fredholm.ops.radial.native import run_radial
from integral_oracles import check_radial
from oracles import assert_close

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)

MULTIPROCESSORS = 132


@pytest.fixture(autouse=True)
def _large_card(monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "large")


def check_split(device, monkeypatch, counts, pairs, rows, result):
    """`counts` says how often each source is summed for each query."""
    (queries, sources), scale = counts.shape, torch.tensor([2.0, 3.0])
    x, y = torch.rand(1, queries, 2), torch.rand(1, sources, 2)
    values, grad = torch.randn(1, sources, rows), torch.randn(1, queries, rows)
    d = x[0, :, None].double() - y[0].double()
    k = counts * torch.exp(-(d * scale).square().sum(2) / 2)
    if result == "sum":
        grad, expected = None, k @ values.double()
    else:
        first = (-k / 2 * (grad[0].double() @ values[0].double().T))[..., None] * d
        expected = torch.cat([first.sum(1), (first * d).sum(1)], 1)[None]
    given = [None if t is None else t.to(device) for t in (grad, x, y, scale, values, *pairs)]
    found = []
    for order in ("forward", "shuffled"):
        monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
        before = emulator.launches() if device.type == "cpu" else None
        found.append(run_radial(*given[:5], Pairs(*given[5:]), "gaussian").cpu())
        assert before is None or emulator.blocks_since(before)[0] >= MULTIPROCESSORS
    assert torch.equal(*found)
    assert_close(found[0], expected, 5e-6)


@pytest.mark.parametrize(("rows", "result"), [(3, "sum"), (5, "sum"), (2, "moments")])
def test_all_pairs(device, monkeypatch, rows, result):
    check_split(device, monkeypatch, torch.ones(70, 17_000), Pairs(), rows, result)


@pytest.mark.parametrize(("rows", "result"), [(3, "sum"), (33, "sum"), (2, "moments")])
def test_a_graph_of_uneven_degrees(device, monkeypatch, rows, result):
    degrees = torch.tensor([40_001, 0, 1, 31, 28_000, 33, 0])
    indices = torch.randint(500, (int(degrees.sum()),))
    counts = torch.stack([own.bincount(minlength=500) for own in indices.split(degrees.tolist())])
    pairs = Pairs(offsets=F.pad(degrees.cumsum(0), (1, 0)), indices=indices)
    check_split(device, monkeypatch, counts, pairs, rows, result)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"radius": 0.6}], ids=str)
@pytest.mark.parametrize("points", [(3, 1300), (1300, 3)], ids=str)  # backward exchanges the two
def test_all_gradients(device, dtype, points, options):
    with fh.force_path("native"):
        check_radial("matern32", dtype, device, sizes=(1, 2, *points, 2), **options)
