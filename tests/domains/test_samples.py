"""The Voronoi weights of samples, against closed forms and SciPy's own diagram."""

import math

import numpy as np
import pytest
import torch
from scipy import spatial
from torch.testing import assert_close

import fredholm as fh

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def weights_of(points, bounds=(0, 1), **options):
    return fh.Points.from_samples(points, bounds, **options).weights


def random(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def mirrored_volumes(points):
    """In the unit box, whose faces are the bisectors between the points and their images."""
    count, dimension = points.shape
    images = [
        torch.where(torch.arange(dimension) == axis, 2 * side - points, points)
        for axis in range(dimension)
        for side in (0, 1)
    ]
    diagram = spatial.Voronoi(torch.cat([points, *images]))
    corners = [diagram.vertices[diagram.regions[r]] for r in diagram.point_region[:count]]
    return points.new_tensor([spatial.ConvexHull(own).volume for own in corners])


def product_volumes(points):
    """Those of a product grid in the unit box."""
    volumes = 1
    for axis in points.T:
        nodes, places = axis.unique(return_inverse=True)
        walls = torch.cat([nodes.new_zeros(1), (nodes[1:] + nodes[:-1]) / 2, nodes.new_ones(1)])
        volumes = volumes * walls.diff()[places]
    return volumes


@pytest.mark.parametrize("count", [1, 2, 3, 150])
@pytest.mark.parametrize("dimension", [2, 3])
def test_cells_are_those_of_scipy(dimension, count):
    points = 0.001 + 0.99 * random(count, dimension) ** 3
    assert_close(weights_of(points), mirrored_volumes(points), rtol=1e-7, atol=0)


@pytest.mark.parametrize("fills_box", [None, False])
@pytest.mark.parametrize(
    ("shape", "rule"),
    [
        ((256, 8), "gauss"),
        ((1500, 5), "clenshaw_curtis"),
        ((70, 70), "trapezoid"),
        ((9, 8, 7), "trapezoid"),
        ((40, 6, 5), "gauss"),
        ((300,), "midpoint"),
    ],
)
def test_grids_with_their_ties_and_points_on_faces(shape, rule, fills_box):
    points = fh.Grid(shape, rule=rule).points
    points = points[torch.randperm(len(points))]
    expected = product_volumes(points)
    assert_close(weights_of(points, fills_box=fills_box), expected, rtol=1e-7, atol=0)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_turned_grid_in_float32_keeps_its_inner_cells(dimension):
    points = fh.Grid([11] * dimension, rule="trapezoid", bounds=(-1, 1)).points
    turn = torch.linalg.qr(random(dimension, dimension)).Q
    weights = weights_of((points @ turn).float(), None, fills_box=True)[points.abs().amax(1) < 0.7]
    assert_close(weights, torch.full_like(weights, 0.2**dimension), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dimension", [2, 3])
def test_cells_far_smaller_than_the_box(dimension):
    crowd = fh.Grid([7] * dimension, rule="midpoint").points
    weights = weights_of(torch.cat([0.5 + 7e-9 * crowd, random(50, dimension)]))
    inner = weights[: len(crowd)][(crowd - 0.5).abs().amax(1) < 0.4]
    assert_close(inner, torch.full_like(inner, 1e-9**dimension), rtol=1e-5, atol=0)
    assert weights.sum().item() == pytest.approx(1, rel=1e-12)


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_tree_alone_finds_the_same_cells(dimension, monkeypatch):
    def fail(points):
        raise spatial.QhullError("precision error")

    points = random(100, dimension) ** 2
    expected = weights_of(points)
    monkeypatch.setattr(spatial, "Delaunay", fail)
    assert_close(weights_of(points), expected, rtol=1e-10, atol=0)


def test_a_wrong_triangulation_is_noticed(monkeypatch):
    points, triangulate = random(100, 2), spatial.Delaunay
    monkeypatch.setattr(spatial, "Delaunay", lambda places: triangulate(places * [1, 5]))
    assert_close(weights_of(points), mirrored_volumes(points), rtol=1e-7, atol=0)


def test_points_on_a_line_or_a_circle():
    points = fh.Grid((50, 1, 1), rule="midpoint").points
    assert_close(weights_of(points), torch.full((50,), 1 / 50).double())
    angles = torch.arange(300).double() * (2 * math.pi / 300)
    ring = 0.5 + 0.4 * torch.stack([angles.cos(), angles.sin()], 1)
    weights = weights_of(torch.cat([ring, torch.full((1, 2), 0.5)]), fills_box=True)
    assert weights[-1].item() == pytest.approx(300 * 0.2**2 * math.tan(math.pi / 300), rel=1e-12)


@pytest.mark.parametrize("dimension", [1, 2, 3, 4])
def test_repeated_points_share_their_cell(dimension):
    points = random(40, dimension)
    weights = weights_of(torch.cat([points, points[:10], points[:10]]))
    expected = weights_of(points)
    assert_close(weights, torch.cat([expected[:10] / 3, expected[10:], *[expected[:10] / 3] * 2]))


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e20, 0), (64, 2.0**31)])
@pytest.mark.parametrize("fills_box", [True, False])
def test_units_and_origins_do_not_matter(scale, shift, fills_box):
    points = torch.rand(300, 2).double()
    points = points[(points - 0.5).norm(dim=1) > 0.3]
    weights = weights_of(points * scale + shift, (shift, shift + scale), fills_box=fills_box)
    assert_close(weights / scale**2, weights_of(points, fills_box=fills_box), rtol=1e-4, atol=0)


def test_a_cell_too_small_for_float32_stays_present():
    assert (weights_of(torch.tensor([[0], [1e-45], [1]])) > 0).all()


def test_cells_too_stretched_for_float64_raise_rather_than_overlap():
    points = torch.stack([(5 * random(200)).round() * 1e6, random(200) * 1e-6], 1)
    with pytest.raises(ValueError, match=r"times as long as wide.*Rescale"):
        weights_of(points, None, fills_box=True)


def test_four_dimensions_are_estimated():
    points = fh.Grid([3] * 4, rule="gauss").points
    assert_close(weights_of(points), product_volumes(points), rtol=0.05, atol=0)


def test_batches_of_arrays():
    points = random(2, 30, 2).float()
    expected = torch.stack([mirrored_volumes(own.double()) for own in points]).float()
    assert_close(weights_of(points.numpy().astype(">f4")), expected)
    assert not weights_of(points.requires_grad_()).requires_grad


def with_hole(points, radius=0.3):
    return points[(points - 0.5).norm(dim=1) > radius]


def annulus():
    radius, angle = fh.Grid((12, 90), rule="left").points.T
    radius, angle = 0.25 * 2 ** (radius * 12 / 11), 2 * math.pi * angle
    return 0.5 + radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)


def notched(*shape):
    points = fh.Grid(shape, rule="trapezoid").points
    return points[points.amin(1) <= 0.5]


PARTS = {
    "two intervals": (lambda: with_hole(random(1000, 1)), 0.4, 0.02),
    "plate": (lambda: with_hole(random(2000, 2)), 1 - math.pi * 0.09, 0.02),
    "annulus": (annulus, math.pi * (0.5**2 - 0.25**2), 0.04),
    "L": (lambda: notched(33, 33), 0.75, 0.005),
    "notched cube": (lambda: notched(17, 17, 17), 0.875, 0.02),
    "box too wide": (lambda: 0.25 + random(1000, 2) / 2, 0.25, 0.05),
}


@pytest.mark.parametrize("name", PARTS)
def test_points_that_fill_part_of_their_box(name):
    make, volume, tolerance = PARTS[name]
    points = make()
    filled, weights = weights_of(points, fills_box=True), weights_of(points)
    assert filled.sum().item() == pytest.approx(1)
    assert torch.equal(weights, weights_of(points, fills_box=False))
    assert weights.sum().item() == pytest.approx(volume, rel=tolerance)
    assert (weights > 0).all() and (weights <= filled * (1 + 1e-9)).all()


def on_a_sphere(count):
    return torch.nn.functional.normalize(torch.randn(count, 3).double())


def along(turns, *others):
    return torch.stack([(2 * math.pi * turns).cos(), (2 * math.pi * turns).sin(), *others], 1)


def ball(count, dimension):
    points = random(count, dimension) - 0.5
    return points[points.norm(dim=1) < 0.5]


COVERED = {
    "disc": (lambda: ball(400, 2), math.pi / 4, 0.06),
    "disc with a zero column": (
        lambda: np.insert(ball(2000, 2).numpy(), 2, 0, 1),
        math.pi / 4,
        0.03,
    ),
    "disc with a fine rim": (
        lambda: torch.cat([along(torch.arange(3000) / 3000) / 2, 0.98 * ball(900, 2).float()]),
        math.pi / 4,
        0.03,
    ),
    "ball": (lambda: ball(4000, 3), math.pi / 6, 0.06),
    "circle": (lambda: along(random(500)), 2 * math.pi, 0.001),
    "helix": (lambda: along(t := random(500), 2 * math.pi * t), 2**1.5 * math.pi, 0.01),
    "sphere": (lambda: on_a_sphere(500), 4 * math.pi, 0.02),
    "half a sphere": (
        lambda: (
            on_a_sphere(2000).abs() * on_a_sphere(2000).sign().index_fill(1, torch.tensor(2), 1)
        ),
        2 * math.pi,
        0.04,
    ),
    "latitudes": (lambda: fh.Sphere((30, 60), rule="gauss").points, 4 * math.pi, 0.01),
    "stretched tube": (
        lambda: along(*fh.Grid((400, 8), rule=("left", "trapezoid")).points.T),
        2 * math.pi,
        0.01,
    ),
}


@pytest.mark.parametrize("name", COVERED)
def test_samples_weigh_what_they_cover(name):
    make, size, tolerance = COVERED[name]
    weights = weights_of(make(), None)
    assert weights.sum().item() == pytest.approx(size, rel=tolerance) and (weights > 0).all()


def test_the_nodes_on_a_straight_boundary_get_half_a_cell():
    points = notched(33, 33)
    weights = weights_of(points, fills_box=False) * 32**2
    along = weights[(points[:, 0] == 0.5) & (points[:, 1] > 0.7) & (points[:, 1] < 1)]
    assert_close(along, torch.full_like(along, 0.5), rtol=0.02, atol=0)


def clustered(count, dimension, clusters, spread):
    centres = 0.1 + 0.8 * random(clusters, 1, dimension)
    crowds = centres + spread * torch.randn(clusters, count // clusters, dimension)
    return torch.cat([random(count // 10, dimension), crowds.flatten(0, 1).clamp(0, 1)])


FILLING = {
    "random": random,
    "graded": lambda *shape: random(*shape) ** 4,
    "dense at the faces": lambda *shape: (1 + (math.pi * random(*shape)).cos()) / 2,
    "one cluster": lambda *shape: clustered(*shape, clusters=1, spread=0.01),
}


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("name", FILLING)
def test_samples_that_fill_their_box_sum_to_its_volume(name, dimension):
    for count in (20, 100, 300, 1000):
        assert weights_of(FILLING[name](count, dimension)).sum().item() == pytest.approx(1)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_many_clusters_among_enough_other_points_fill_their_box(dimension):
    points = clustered(1000, dimension, clusters=20, spread=0.005)
    assert weights_of(points).sum().item() == pytest.approx(1)


ERRORS = {
    r"points has shape \(2, 50\).*points.mT": lambda: weights_of(random(2, 50)),
    r"points has shape \(4, 3, 50\)": lambda: weights_of(random(4, 3, 50)),
    "points is empty": lambda: weights_of(random(0, 2)),
    r"all lie at \[1.0, 1.0\]": lambda: weights_of(np.ones((5, 2)), None),
    "points contains .*nan": lambda: weights_of(random(5, 2) * math.nan),
    "fills_box must be True or False": lambda: weights_of(random(5, 2), fills_box="no"),
    "fills_box is False.*4 dimensions": lambda: weights_of(random(9, 4), fills_box=False),
    "float32 cannot hold": lambda: weights_of(torch.rand(5, 2) * 1e-30, None),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_samples_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
