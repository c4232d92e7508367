import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
from fredholm.ops.search.cell_list import CellList
from oracles import assert_close


def as_matrix(found, sources):
    counts = found.offsets.diff().cpu()
    matrix = torch.zeros(len(counts), sources, dtype=torch.int64)
    index = (torch.repeat_interleave(counts), found.indices.cpu())
    return matrix.index_put_(index, torch.tensor(1), accumulate=True)


@given(
    st.integers(1, 3),
    st.integers(0, 150),
    st.integers(0, 150),
    st.integers(1, 6),
    st.sampled_from([1e-9, 0.05, 0.3, 50.0]),
    st.sampled_from([None, "reference"]),
)
def test_search_matches_all_pairs(device, meshes, m, n, d, radius, path):
    stretch = torch.rand(d) ** 3 * 4
    x, y = (torch.rand(meshes, count, d) * stretch for count in (m, n))
    x[:, : min(m, n) // 2] = y[:, : min(m, n) // 2]
    query, domain = (fh.Points(p, (torch.rand(p.shape[:2]) > 0.2).float()) for p in (x, y))
    near = (x.double()[:, :, None] - y[:, None]).norm(dim=3) <= radius
    near = near & (query.weights[:, :, None] * domain.weights[:, None] > 0)
    with fh.force_path(path):
        found = fh.find_neighbors(domain.to(device), radius, query=query.to(device))
    assert found.offsets.dtype == found.indices.dtype == torch.int64
    assert torch.equal(as_matrix(found, meshes * n), torch.block_diag(*near.long()))


@pytest.mark.parametrize("shift", [0, 100, 1000])
def test_far_from_the_origin(shift, device):
    points = torch.arange(64.0, device=device)[:, None] / 64 + shift
    assert len(fh.find_neighbors(fh.Points(points, points.new_ones(64)), 0.02).indices) == 190


def test_an_outlier_needs_no_table_of_cells(device):
    points = torch.tensor([[0, 0, 0], [0, 1e-4, 0], [1e30, -1e30, 1e30]], device=device)
    found = fh.find_neighbors(fh.Points(points, points.new_ones(3)), 1e-3)
    assert as_matrix(found, 3).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]


def test_grid_nodes_exactly_a_radius_apart_are_all_neighbours():
    counts = fh.find_neighbors(fh.Grid((11, 11), rule="trapezoid"), 0.1).offsets.diff()
    assert counts.view(11, 11)[1:-1, 1:-1].eq(5).all()


def test_a_search_is_reused():
    u, domain = torch.randn(2, 3, 50), fh.Points.from_samples(torch.rand(2, 50, 2))
    kernel, found = fh.kernels.Cauchy(0.1), fh.find_neighbors(domain, 0.3)
    with fh.record_paths() as taken:
        out = fh.kernel_integral(kernel, u, domain, neighbors=found.to("cpu"))
    assert taken == [("radial", "native")]
    assert torch.equal(out, fh.kernel_integral(kernel, u, domain, radius=0.3))
    compiled = torch.compile(fh.nn.KernelIntegral(kernel), fullgraph=True, backend="aot_eager")
    assert_close(compiled(u, domain, neighbors=found), out)


def test_too_many_pairs_are_refused_before_they_are_counted(where):
    domain = fh.Points(torch.rand(400_000, 3), torch.ones(400_000)).to(where)
    with pytest.raises(ValueError, match=r"radius is 5.*1.6e\+11 pairs"):
        fh.find_neighbors(domain, 5)


@pytest.mark.parametrize("path", [None, "reference"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", ["domain", "query"])
def test_a_point_that_is_not_finite_is_refused(side, value, path, where):
    sides = {
        name: fh.Points(torch.rand(9, 2), torch.ones(9)).to(where) for name in ("domain", "query")
    }
    sides[side].points[4, 1] = value
    with pytest.raises(ValueError, match=f"the {side} has a point that"), fh.force_path(path):
        fh.find_neighbors(radius=0.3, **sides)


def test_a_search_just_past_the_limit_counts_only_a_sample(where, monkeypatch):
    asked, counts = [], CellList.counts

    def counted(self, radius):
        asked.append(int((found := counts(self, radius)).sum()))
        return found

    monkeypatch.setattr(CellList, "counts", counted)
    with pytest.raises(ValueError, match=r"about 4\.9e\+09 pairs"):
        fh.find_neighbors(fh.Points(torch.rand(70_000, 2), torch.ones(70_000)).to(where), 2.0)
    assert asked[-1] == 0
