"""In many dimensions, the nearest points are those of the twin, in its order."""

import pytest
import torch

import fredholm as fh
from fredholm.ops.search import screening

CLOUDS = {
    "even": lambda: torch.rand(2, 1500, 20),
    "ties": lambda: torch.randint(2, (2, 400, 12)).float(),
    "repeats": lambda: torch.rand(2, 4, 30).repeat(1, 100, 1),
    "far": lambda: 1e9 + torch.rand(2, 300, 40, dtype=torch.float64),
    "clusters": lambda: torch.randn(2, 5, 30).repeat(1, 80, 1) + 1e-5 * torch.rand(2, 400, 30),
    "outlier": lambda: torch.rand(2, 300, 30) * torch.tensor([1e30] + [1.0] * 299)[:, None],
}


@pytest.mark.parametrize("radius", [None, 1.3])
@pytest.mark.parametrize("name", CLOUDS)
def test_it_equals_the_twin(name, radius, monkeypatch):
    monkeypatch.setattr(screening, "pays", lambda *_: True)
    x = CLOUDS[name]()
    weights = (torch.rand(x.shape[:2]) > 0.1).to(x.dtype)
    weights[1, 3:] *= name != "far"  # fewer sources than the count
    mesh = fh.Points(x, weights)
    found = fh.find_neighbors(mesh, radius, count=7)
    with fh.force_path("reference"):
        expected = fh.find_neighbors(mesh, radius, count=7)
    assert found.offsets.equal(expected.offsets) and found.indices.equal(expected.indices)


def test_a_sheet_in_many_dimensions_keeps_the_tree():
    sheet, solid = torch.rand(5000, 2) @ torch.randn(2, 30), torch.rand(5000, 30)
    assert screening.pays(solid, solid, 8) and not screening.pays(sheet, sheet, 8)
