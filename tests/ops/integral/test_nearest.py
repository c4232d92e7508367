"""`find_neighbors(count=)`: the lists, and integrals over them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import cKDTree

import fredholm as fh
from oracles import assert_close


def even(points):
    return fh.Points(points, points.new_ones(points.shape[-2]))


def as_lists(found):
    return [part.tolist() for part in found.indices.split(found.offsets.diff().tolist())]


def by_sorting(x, y, x_present, y_present, count, radius=None):
    """In Python's own numbers, for tensors with a mesh per sample."""
    lists = []
    for mesh, (queries, sources) in enumerate(zip(x.tolist(), y.tolist(), strict=True)):
        present = y_present[mesh].nonzero()[:, 0].tolist()
        for query, is_present in zip(queries, x_present[mesh].tolist(), strict=True):
            ranked = sorted(
                (sum((a - b) ** 2 for a, b in zip(query, sources[j], strict=True)), j)
                for j in (present if is_present else [])
            )
            kept = [j for square, j in ranked[:count] if square <= (radius or math.inf) ** 2]
            lists.append([mesh * len(sources) + j for j in kept])
    return lists


@given(
    st.integers(1, 3),
    st.integers(0, 40),
    st.integers(0, 150),
    st.integers(1, 5),
    st.sampled_from([1, 2, 7, 16, 48, 49, 10**30]),  # a card keeps up to 48 in shared memory
    st.sampled_from([None, 0.1, 3, 1e300]),
    st.sampled_from([3, 12, 2**20]),
    st.sampled_from([None, None, "reference"]),
)
def test_the_lists_match_a_sort(device, meshes, m, n, d, count, radius, values, path):
    """Whole numbers from a short range give ties, repeats, and points exactly a radius apart."""
    x, y = (torch.randint(values, (meshes, size, d)).float() for size in (m, n))
    masks = [torch.rand(p.shape[:2]) > torch.rand(meshes, 1) ** 2 for p in (x, y)]
    query, domain = (
        fh.Points(p.where(mask[..., None], torch.nan), mask.float()).to(device)
        for p, mask in zip((x, y), masks, strict=True)
    )
    with fh.force_path(path):
        found = fh.find_neighbors(domain, radius, query=query, count=count)
    assert found.offsets.dtype == found.indices.dtype == torch.int64
    assert as_lists(found) == by_sorting(x, y, *masks, count, radius and min(radius, 1e100))


@pytest.mark.parametrize("dimension", [2, 3, 6])
def test_clusters_of_all_sizes_match_scipy(dimension, device):
    points = torch.randn(1500, dimension).double() * 10.0 ** -torch.randint(9, (1500, 1))
    points[::100] += 1e6
    with fh.record_paths() as taken:
        found = fh.find_neighbors(even(points).to(device), count=9)
    assert taken == [("nearest", "native")]
    distances = (points[found.indices.cpu().view(-1, 9)] - points[:, None]).norm(dim=2)
    expected = torch.from_numpy(cKDTree(points).query(points, 9)[0])
    torch.testing.assert_close(distances, expected, rtol=1e-14, atol=0)


def test_ties_that_rounding_decides_fall_alike_on_every_path(device, threads):
    domain = even(fh.Grid((7, 9, 11), rule="midpoint", bounds=(0.1, 1.7)).points.double())
    with fh.force_path("reference"):
        expected = fh.find_neighbors(domain, count=12).indices
    for count in (1, 3):
        threads(count)
        assert torch.equal(fh.find_neighbors(domain.to(device), count=12).indices.cpu(), expected)


def test_copies_of_one_point_list_the_earliest():
    """A search that looked at every tie would have 10**11 of them."""
    found = fh.find_neighbors(even(torch.full((320_000, 3), 0.1)), count=3)
    assert found.indices.view(-1, 3).eq(torch.arange(3)).all()


@pytest.mark.parametrize("path", [None, "reference"])
@pytest.mark.parametrize("size", [1e-310, 1e-200, 1e200, 1e307])
def test_any_scale(size, path, where):
    domain = even(torch.tensor([[0], [7], [1], [3], [-9]], dtype=torch.float64) * size).to(where)
    with fh.force_path(path):
        nearest = as_lists(fh.find_neighbors(domain, count=2))
        within = as_lists(fh.find_neighbors(domain, 2.5 * size, count=2))
    assert nearest == [[0, 2], [1, 3], [2, 0], [3, 2], [4, 0]]
    assert within == [[0, 2], [1], [2, 0], [3, 2], [4]]


def test_the_radius_keeps_what_a_radius_search_keeps():
    grid = fh.Grid((11, 11), rule="trapezoid", bounds=(1000, 1001))
    both, within = fh.find_neighbors(grid, 0.1, count=9), fh.find_neighbors(grid, 0.1)
    assert [sorted(own) for own in as_lists(both)] == [sorted(own) for own in as_lists(within)]


def test_a_large_count_within_a_small_radius_is_served():
    found = fh.find_neighbors(even(torch.arange(70_000.0)[:, None]), 1.5, count=70_000)
    assert len(found.indices) == 3 * 70_000 - 2


@pytest.mark.parametrize("radius", [None, 5])
def test_too_many_pairs_are_refused_before_they_are_counted(radius):
    with pytest.raises(ValueError, match=r"count is 100000, which joins 2e\+10 pairs"):
        fh.find_neighbors(even(torch.rand(200_000, 2)), radius, count=100_000)


@pytest.mark.parametrize("radius", [None, 0.3])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("side", ["domain", "query"])
def test_a_point_that_is_not_finite_is_refused(side, value, radius, where):
    sides = {name: even(torch.rand(40, 2)).to(where) for name in ("domain", "query")}
    sides[side].points[4, 1] = value
    with pytest.raises(ValueError, match=f"the {side} has a point that"):
        fh.find_neighbors(radius=radius, count=3, **sides)


def test_weights_for_other_samples_are_refused():
    domain, query = (fh.Points(torch.rand(9, 2), torch.ones(samples, 9)) for samples in (2, 3))
    with pytest.raises(ValueError, match="domain has weights for 2 samples and query for 3"):
        fh.find_neighbors(domain, query=query, count=3)


def kernel_and_values(name):
    """A kernel, and the same as a function of x and y."""
    if name == "radial":
        return fh.kernels.Cauchy(0.3), lambda x, y: 1 / (1 + (x - y).square().sum(-1) / 0.09)
    if name == "formula":

        def skew(x, y):
            return (x[..., 0] - 2 * y[..., 1]).sin()

        return fh.kernels.Linear(skew), skew
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    net = torch.nn.Sequential(*layers).double()
    kernel = fh.kernels.MLP(net, inputs=("x", "y"), output="diagonal")
    return kernel, lambda x, y: net(torch.cat(torch.broadcast_tensors(x, y), -1))[..., 0]


@pytest.mark.parametrize("name", ["radial", "formula", "network"])
@pytest.mark.parametrize(("meshes", "masks"), [(1, 1), (2, 2), (1, 2)])
def test_an_integral_over_the_nearest_and_its_gradients(name, meshes, masks, where):
    """The graph is not its own reverse, although the queries are the sources."""
    kernel, function = kernel_and_values(name)
    present = torch.rand(masks, 30) > 0.3
    points, weights = torch.rand(meshes, 30, 2).double(), torch.rand(masks, 30).double() + 1
    leaves = [t.requires_grad_() for t in (points, weights, torch.randn(2, 1, 30).double())]
    u, cotangent = leaves[2], torch.randn(2, 1, 30).double()

    each = points.expand(masks, -1, -1)
    joined = torch.zeros(masks * 30, 30)
    for row, own in zip(joined, by_sorting(each, each, present, present, 4), strict=True):
        row[[j % 30 for j in own]] = 1
    joined = joined.view(masks, 30, 30)
    assert not torch.equal(joined, joined.mT)
    expected = (u * weights[:, None]) @ (joined * function(each[:, :, None], each[:, None])).mT
    wanted = torch.autograd.grad(expected, leaves, cotangent)

    domain = fh.Points(points.squeeze(0), (weights * present).squeeze(0)).to(where)
    found = fh.find_neighbors(domain, count=4)
    out = fh.kernel_integral(kernel.to(where), u.to(where), domain, neighbors=found).cpu()
    gradients = torch.autograd.grad(out, leaves, cotangent)
    for actual, exact in zip((out, *gradients), (expected, *wanted), strict=True):
        assert_close(actual, exact)


def test_a_shared_query_of_a_mesh_with_weights_per_sample():
    domain = fh.Points(torch.tensor([[0.0], [1], [2]]), torch.tensor([[1.0, 1, 1], [0, 1, 1]]))
    query = even(torch.tensor([[0.1], [1.9]]))
    found = fh.find_neighbors(domain, query=query, count=1)
    assert as_lists(found) == [[0], [2], [4], [5]]
    u, one = torch.arange(6.0).view(2, 1, 3), fh.kernels.Linear(lambda x, y: 1)
    out = fh.kernel_integral(one, u, domain, query=query, neighbors=found)
    assert out.flatten().tolist() == [0, 2, 4, 5]


def test_a_query_with_weights_per_sample_shares_the_lists_of_one_mesh():
    grid = fh.Grid(4, rule="left")
    query = fh.Points(torch.tensor([[0.2], [0.7]]), torch.tensor([[1.0, 0], [1, 1]]))
    found = fh.find_neighbors(grid, query=query, count=1)
    assert as_lists(found) == [[1], [3]]
    u, one = 4 * torch.arange(8.0).view(2, 1, 4), fh.kernels.Linear(lambda x, y: 1)
    out = fh.kernel_integral(one, u, grid, query=query, neighbors=found)
    assert out.flatten().tolist() == [1, 0, 5, 7]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"count": 4}, {"count": 4, "radius": 0.2}, {"radius": 0.2}])
def test_a_search_inside_a_compiled_function(options):
    def smooth(u, domain):
        found = fh.find_neighbors(domain, **options)
        return fh.kernel_integral(kernel, u, domain, neighbors=found)

    kernel, compiled = fh.kernels.Cauchy(0.1), torch.compile(smooth, backend="aot_eager")
    for count in (40, 50):
        u, domain = torch.randn(2, 3, count), fh.Points(torch.rand(count, 2), torch.rand(2, count))
        assert_close(compiled(u, domain), smooth(u, domain))
