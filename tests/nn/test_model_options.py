"""Conditions, padding and the options of a layer, against their formulas in plain torch."""

import itertools

import pytest
import torch
from torch.nn.functional import gelu, layer_norm

import fredholm as fh
from oracles import assert_close

B, F64 = fh.bases, torch.float64
BOUNDS = ((1, 3), (0, 0.5))
GRID = fh.Grid((12, 10), rule=("left", "midpoint"), bounds=BOUNDS)
CLOUD = fh.Points(GRID.points, GRID.weights, BOUNDS)
INTEGRALS = {
    "fourier": lambda: fh.nn.FiniteRank(3, 3, B.Fourier((5, 4))),
    "padded": lambda: fh.nn.FiniteRank(3, 3, B.Product(B.Fourier(5), B.Cosine(3)), padding=0.3),
    "legendre": lambda: fh.nn.FiniteRank(3, 3, B.Legendre((3, 4)), "dense"),
    "sine": lambda: fh.nn.FiniteRank(3, 3, B.Sine((3, 4))),
    "kernel": lambda: fh.nn.KernelIntegral(fh.kernels.Gaussian(0.3), 3),
}


def stirred(module):
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


def same_with_gradients(found, expected, leaves, tolerance=1e-10):
    assert_close(found, expected, tolerance)
    gradients = [torch.autograd.grad(t.sin().sum(), leaves) for t in (found, expected)]
    for own, other in zip(*gradients, strict=True):
        assert_close(own, other, tolerance)


def before_activation(layer, u, domain, c):
    scale, shift = layer.modulation(c).view(len(c), 2, -1, *[1] * (u.dim() - 2)).unbind(1)
    linear = (u.movedim(1, -1) @ layer.weight.T + layer.bias).movedim(-1, 1)
    return linear + (1 + scale) * layer.integral(u, domain) + shift


@pytest.mark.parametrize("name", INTEGRALS)
@pytest.mark.parametrize("domain", [GRID, CLOUD])
def test_a_condition_scales_and_shifts_the_integral(name, domain):
    layer = stirred(fh.nn.OperatorLayer(INTEGRALS[name](), condition_features=2))
    u, c = (
        torch.randn(2, *shape, dtype=F64, requires_grad=True)
        for shape in ((3, *domain.shape), (2,))
    )
    expected = gelu(before_activation(layer, u, domain, c))
    same_with_gradients(layer(u, domain, condition=c), expected, [u, c, *layer.parameters()])


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("domain", [GRID, CLOUD])
def test_a_layer_with_its_options(flags, domain):
    options = dict(zip(("normalize", "residual", "channel_mlp"), flags, strict=True))
    model = fh.nn.NeuralOperator(1, 1, 4, B.Fourier((5, 4)), condition_features=1, **options)
    layer = stirred(model).layers[0]
    u, c = (
        torch.randn(2, *shape, dtype=F64, requires_grad=True)
        for shape in ((4, *domain.shape), (4,))
    )
    given = layer_norm(u.movedim(1, -1), (4,)).movedim(-1, 1) if flags[0] else u
    expected = gelu(before_activation(layer, given, domain, c))
    expected = (layer.network._as_written(expected) if flags[2] else expected) + u * flags[1]
    with fh.record_paths() as taken:
        found = layer(u, domain, condition=c)
    assert not any(path == "reference" for _, path in taken)
    same_with_gradients(found, expected, [u, c, *layer.parameters()])
    on_query = model(u[:, :1], domain, CLOUD, condition=c[:, :1])
    assert_close(on_query, model(u[:, :1], domain, condition=c[:, :1]).flatten(2), 1e-8)


def test_a_conditioned_transformer_on_each_path():
    model = stirred(
        fh.nn.MeshTransformer(1, 2, 8, dimension=2, n_layers=2, heads=2, condition_features=3)
    )
    u, c = (torch.randn(2, *shape, dtype=F64, requires_grad=True) for shape in ((1, 120), (3,)))
    with fh.record_paths() as taken:
        found = model(u, CLOUD, condition=c)
    assert ("slice_block", "native") in taken
    for block in model.layers:
        block.attention.register_forward_hook(lambda *_: None)
    same_with_gradients(found, model(u, CLOUD, condition=c), [u, c, *model.parameters()])
    assert (model(u, CLOUD, condition=c.flip(0)) - found).abs().max() > 1e-3


def test_without_coordinates_a_model_commutes_with_shifts():
    model = stirred(
        fh.nn.NeuralOperator(1, 1, 6, B.Fourier(7), coordinates=False, channel_mlp=True)
    )
    u = torch.randn(2, 1, 20, dtype=F64)
    assert_close(model(u.roll(3, 2)), model(u).roll(3, 2))


def test_the_mesh_may_be_the_only_input():
    meshes = fh.Points(torch.rand(3, 30, 2), torch.ones(30), (0, 1))
    for model in (
        fh.nn.NeuralOperator(0, 2, 8, B.Cosine((3, 3))),
        fh.nn.MeshTransformer(0, 2, 8, dimension=2, n_layers=1),
        fh.nn.LatentOperator(0, 2, 8, fh.Grid((5, 5), rule="midpoint")),
    ):
        out = model(None, meshes)
        assert out.shape == (3, 2, 30) and torch.equal(out, model(torch.empty(3, 0, 30), meshes))


def test_a_padded_convolution_shifts_without_wrapping_around():
    line, layer = (
        fh.Grid(40, rule="midpoint"),
        fh.nn.FiniteRank(1, 1, B.Fourier(49), padding=0.25).double(),
    )
    turns = (-2j * torch.pi * torch.arange(25, dtype=F64) * 0.2 / 1.25).exp()
    layer.weight.data[0, 0] = torch.view_as_real(turns)
    x = line.points.T[None]
    u, moved = (
        (-(((x - 0.3 - d) / 0.06) ** 2)).exp() + (-(((x - 0.85 - d) / 0.05) ** 2)).exp()
        for d in (0, 0.2)
    )
    assert_close(layer(u, line), moved, 1e-3)
    assert_close(layer(u, fh.Points(line.points, line.weights, (0, 1))), layer(u, line), 1e-10)
    assert fh.certify(fh.nn.OperatorLayer(layer, activation="identity").double(), line).upper >= 0.9


@pytest.mark.parametrize(
    ("features", "condition", "message"),
    [
        (2, None, "condition is None"),
        (0, torch.ones(3, 2), "condition_features=0"),
        (2, torch.ones(3), r"\(3, 2\)"),
    ],
)
def test_a_wrong_condition(features, condition, message):
    model = fh.nn.NeuralOperator(1, 1, 4, B.Fourier(3), condition_features=features)
    with pytest.raises(ValueError, match=message):
        model(torch.ones(3, 1, 8), condition=condition)


def test_relative_errors_and_a_length_in_any_unit():
    errors = []
    for size in (1, 1e6):
        line, norm = fh.Grid(30, rule="gauss", bounds=(0, size)), fh.Sobolev(1, length=size)
        x = line.points.T[None] / size
        errors.append(fh.relative_error(x**2, x, line, norm))
        assert_close(fh.distances(x**2, x, line, norm=norm)[0], fh.norm(x**2 - x, line, norm))
    assert_close(torch.cat(errors), torch.full((2,), (11 / 40) ** 0.5, dtype=F64))
    assert fh.relative_error(0 * x, 0 * x, line) == 0


@pytest.mark.parametrize("option", ["residual", "normalize"])
def test_a_checkpoint_records_the_option(option):
    models = [
        fh.nn.NeuralOperator(1, 1, 4, fh.bases.Cosine(3), **{option: k}) for k in (True, False)
    ]
    for own, other in (models, models[::-1]):
        with pytest.raises(RuntimeError, match=option):
            own.load_state_dict(other.state_dict())
