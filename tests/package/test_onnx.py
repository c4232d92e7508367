"""Exported models in onnxruntime, on other inputs than those of the export."""

import onnxruntime
import pytest
import torch
from neuralop.models import FNO

import fredholm as fh
from oracles import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

OPEN = torch.export.Dim.DYNAMIC


class OnDomain(torch.nn.Module):
    def __init__(self, model, domain):
        super().__init__()
        self.model, self.domain = model, domain

    def forward(self, u):
        return self.model(u, self.domain)


class OnMeshes(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, u, points, weights):
        return self.model(u, fh.Points(points, weights, bounds=(0, 1)))


def check(model, example, other, open_axes):
    with torch.no_grad():
        for parameter in model.eval().parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    proto = torch.onnx.export(model, example, dynamic_shapes=open_axes, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feed = {given.name: t.numpy() for given, t in zip(session.get_inputs(), other, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), model(*other), 1e-4)


def operator(basis):
    return fh.nn.NeuralOperator(2, 1, 4, basis, n_layers=1)


def transformer():
    return fh.nn.MeshTransformer(2, 1, 8, dimension=2, n_layers=1, slices=3, heads=2)


ON_GRIDS = {
    "operator": lambda: operator(fh.bases.Fourier((4, 4))),
    "sphere": lambda: OnDomain(operator(fh.bases.Harmonics(3)), fh.Sphere((6, 8), rule="gauss")),
    "accelerated": lambda: fh.interop.accelerate(FNO((4, 4), 2, 1, 4, n_layers=2)),
}


@pytest.mark.parametrize("name", ON_GRIDS)
def test_a_model_on_a_grid_takes_any_batch(name):
    example, other = ((torch.randn(batch, 2, 6, 8),) for batch in (2, 3))
    check(ON_GRIDS[name](), example, other, [{0: OPEN}])


@pytest.mark.parametrize("make", [lambda: operator(fh.bases.Fourier((4, 4))), transformer])
def test_a_model_on_points_takes_any_mesh(make):
    example, other = (
        (torch.randn(batch, 2, count), torch.rand(count, 2), torch.rand(count) / count)
        for batch, count in ((2, 30), (3, 41))
    )
    other[1][7], other[2][7] = torch.nan, 0
    check(OnMeshes(make()), example, other, [{0: OPEN, 2: OPEN}, {0: OPEN}, {0: OPEN}])
