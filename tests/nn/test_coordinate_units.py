"""Models whose results do not depend on the unit or the origin of the coordinates."""

import pytest
import torch
from torch.testing import assert_close

import fredholm as fh

BOXES = [[(0, 1000), (0, 250)], [(1.7e9, 1.7e9 + 60), (-1e-6, 1e-6)]]


def scattered(bounds):
    grid = fh.Grid((6, 5), rule="gauss", bounds=bounds)
    return fh.Points(grid.points, grid.weights, bounds)


def operator(**options):
    torch.manual_seed(1)
    return fh.nn.NeuralOperator(1, 1, 4, fh.bases.Cosine((3, 3)), 2, **options)


@pytest.mark.parametrize("bounds", BOXES)
@pytest.mark.parametrize("make", [scattered, lambda box: fh.Grid((6, 5), rule="left", bounds=box)])
def test_an_operator_is_the_same_on_any_box(make, bounds):
    plain, scaled = operator(scale_coordinates=False), operator()
    unit, domain = make((0, 1)), make(bounds)
    u = torch.randn(2, 1, *unit.shape)
    expected, out = plain(u, unit), scaled(u, domain)
    assert_close(out, expected)
    assert not torch.allclose(plain(u, domain), expected, atol=0.1)
    gradients = [
        torch.autograd.grad(result.square().sum(), list(model.parameters()))
        for model, result in ((scaled, out), (plain, expected))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_scaled_operator_compiles():
    model, domain, u = operator(), scattered(BOXES[0]), torch.randn(2, 1, 30)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(u, domain), model(u, domain))


@pytest.mark.parametrize("center_kind", ["fixed", "network"])
def test_a_transformer_takes_the_scale_of_its_coordinates_from_the_data(center_kind):
    u, outputs = torch.randn(8, 1, 30).double(), []
    for domain in (scattered((0, 1)), scattered((0, 1024))):
        torch.manual_seed(1)
        model = fh.nn.GeneralizedTransformer.from_data(u, u.tanh(), domain, center_kind=center_kind)
        outputs.append(model(u, domain))
    assert_close(*outputs, rtol=1e-4, atol=1e-4)


def test_scaling_needs_a_box():
    basis = fh.bases.Custom(2, torch.sin)
    model = fh.nn.NeuralOperator(1, 1, 4, basis, dimension=2, scale_coordinates=True)
    with pytest.raises(ValueError, match="bounds=None, but scale_coordinates"):
        model(torch.ones(1, 1, 5), fh.Points(torch.rand(5, 2), torch.ones(5)))
    with pytest.raises(TypeError, match="scale_coordinates must be True or False"):
        operator(scale_coordinates="box")


def transformer(**options):
    return fh.nn.MeshTransformer(1, 1, 8, dimension=2, n_layers=1, **options)


def unbounded(bounds):
    return fh.Points(scattered(bounds).points, torch.ones(30))


def test_without_bounds_coordinates_that_would_swamp_the_input_are_refused():
    model, u, far = transformer(), torch.randn(2, 1, 30), unbounded(BOXES[1])
    with pytest.raises(ValueError, match=r"coordinates up to 1\.7e\+09.*bounds="):
        model(u, far)
    assert torch.compile(model.eval(), backend="eager", fullgraph=True)(u, far).isnan().all()
    for values, bounds in ((0 * u, (-180, 180)), (1e5 * u, (0, 1e6))):
        assert model(values, unbounded(bounds)).isfinite().all()
    assert transformer(scale_coordinates=False)(u, far).isfinite().all()


def test_training_fixes_whether_coordinates_are_scaled():
    u, box = torch.randn(2, 1, 30), fh.Points(unbounded((-1, 2)).points, torch.ones(30), (-1, 2))
    raw, scaled = transformer(), transformer()
    assert_close(raw(u, unbounded((-1, 2))), raw(u, box))
    scaled(u, scattered((0, 1)))
    assert scaled.scale_coordinates is None
    scaled(u, box)
    with pytest.raises(ValueError, match="from training on a box"):
        scaled(u, unbounded((-1, 2)))


def test_a_model_of_harmonics_is_the_same_on_a_sphere_and_on_its_points():
    sphere, model = (
        fh.Sphere((6, 12), rule="gauss"),
        fh.nn.NeuralOperator(1, 1, 4, fh.bases.Harmonics(3)),
    )
    u = torch.randn(2, 1, 6, 12)
    with torch.no_grad():
        on_points = model(u.flatten(2), fh.Points(sphere.points, sphere.weights))
        assert_close(on_points, model(u, sphere).flatten(2), atol=1e-4, rtol=1e-4)
