"""Every model takes padded meshes, `channels_last`, and the mixed dtypes that autocast makes."""

import pytest
import torch
from torch.testing import assert_close

import fredholm as fh
from models import FINER, MODELS, call, inputs, trained

ON_ANY_POINTS = [name for name in MODELS if "flow" not in name and name != "spectral_conv"]


@pytest.mark.parametrize(
    "name", [name for name in ON_ANY_POINTS if "atlas" not in name and name != "process"]
)
def test_the_output_is_zero_at_absent_points(name):
    weights = FINER.weights.repeat(3, 1)
    weights[0, -3:] = 0
    out = trained(name)(inputs(), fh.Points(FINER.points, weights, (0, 1)))
    assert not out[0, :, -3:].any() and out[1:, :, -3:].any()


def on_axes(count):
    basis = fh.bases.Fourier((4,) * count)
    yield fh.nn.NeuralOperator(2, 2, 3, basis)
    yield fh.nn.FiniteRank(2, 2, fh.bases.Cosine((3,) * count))
    yield fh.nn.FiniteRank(2, 2, basis, "dense")
    yield fh.nn.BijectiveFiniteRank(2, basis)
    yield fh.interop.SpectralConv(2, 2, (4,) * count)
    grid = fh.Grid((6,) * count, rule="left")
    u = torch.randn(9, 2, *grid.shape)
    yield fh.nn.LeraySchauderOperator.from_data(u, u, grid, count=2, rank=3, out_rank=3)


@pytest.mark.parametrize(
    ("count", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)]
)
def test_models_and_inputs_may_be_channels_last(count, layout):
    u = torch.randn(2, 2, *[6] * count)
    for model in on_axes(count):
        expected, parameters = model(u), list(model.parameters())
        assert_close(model.to(memory_format=layout)(u.to(memory_format=layout)), expected)
        assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_a_users_convolution_inside_a_layer_still_becomes_channels_last():
    layer = fh.nn.Coupling(torch.nn.Conv2d(2, 2, 3, padding=1), [True, True, False, False])
    weight = layer.to(memory_format=torch.channels_last).operator.weight
    assert weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_takes_half_precision_under_autocast(name):
    model, u = trained(name), inputs().bfloat16()
    expected = call(model, u.float())
    with torch.autocast("cpu", torch.bfloat16):
        found = call(model, u)
    assert (found - expected).norm() < 0.05 * expected.norm()


MIXED = {
    "attention": lambda a, b: fh.kernel_integral(
        fh.kernels.Attention(2), a, FINER, query=fh.Grid(20, rule="gauss"), u_query=b
    ),
    "nonlinear": lambda a, b: fh.kernel_integral(
        fh.kernels.Nonlinear(lambda x, y, u_x, u_y: (u_x - u_y).tanh()), a, FINER, u_query=b
    ),
    "solve": lambda a, b: fh.solve(fh.kernels.Gaussian(0.1), a, FINER, initial=b).value,
    "distances": lambda a, b: fh.distances(a, b, FINER),
    "partition": lambda a, b: fh.partition_of_unity(a, b, FINER, 9.0),
    "leray_schauder": lambda a, b: fh.leray_schauder(a, b, FINER, 9.0),
    "blend": lambda a, b: fh.blend(a[:, 0, :3].abs(), b[None]),
}


@pytest.mark.parametrize("name", MIXED)
def test_an_op_takes_half_beside_single_precision(name):
    a, b = inputs().bfloat16(), inputs().bfloat16()
    torch.manual_seed(1)
    expected = MIXED[name](a.float(), b.float())
    for pair in ((a, b.float()), (a.float(), b)):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            assert (MIXED[name](*pair) - expected).norm() < 0.03 * expected.norm()
