import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from neuralop.layers import neighbor_search
from neuralop.layers.gno_block import GNOBlock
from neuralop.layers.gno_weighting_functions import dispatch_weighting_fn
from neuralop.layers.integral_transform import IntegralTransform
from neuralop.layers.neighbor_search import NeighborSearch
from neuralop.models import GINO

import fredholm as fh
from oracles import assert_close

PLAIN = {"use_torch_scatter_reduce": False, "use_open3d_neighbor_search": False}


def assert_same(model, call, inputs, ops=("network", "network_backward", "search")):
    faster = fh.interop.accelerate(copy.deepcopy(model))
    assert faster.state_dict().keys() == model.state_dict().keys()
    expected = call(model)
    cotangent = torch.randn_like(expected)
    with fh.record_paths() as taken:
        out = call(faster)
        gradients = torch.autograd.grad(out, [*inputs, *faster.parameters()], cotangent)
    assert {(op, "native") for op in ops} <= set(taken)
    assert_close(out, expected, 1e-4)
    for pair in zip(
        gradients,
        torch.autograd.grad(expected, [*inputs, *model.parameters()], cotangent),
        strict=True,
    ):
        assert_close(*[torch.view_as_real(t) if t.is_complex() else t for t in pair], 2e-4)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "kind", ["linear", "linear_kernelonly", "nonlinear", "nonlinear_kernelonly"]
)
def test_every_transform_type(kind, batch, reduction):
    block = GNOBlock(
        4,
        4,
        2,
        0.2,
        kind,
        reduction=reduction,
        pos_embedding_channels=3,
        channel_mlp_layers=[20, 9],
        **PLAIN,
    )
    y, x, f = (
        torch.rand(shape, requires_grad=True) for shape in ((40, 2), (30, 2), (*batch, 40, 4))
    )
    assert_same(block, lambda b: b(y, 2 * x, f), [y, x, f])


def test_the_default_network_without_a_function():
    y = torch.rand(30, 3)
    assert_same(GNOBlock(1, 5, 3, 0.4, **PLAIN), lambda b: b(y, y), [])


@pytest.mark.parametrize("moving", [False, True])
def test_a_weighting_function(moving):
    weighting = dispatch_weighting_fn("half_cos", 0.09, 1.0)
    block = GNOBlock(2, 2, 2, 0.3, weighting_fn=weighting, channel_mlp_layers=[8], **PLAIN)
    y, x, f = (
        torch.rand(40, 2),
        torch.rand(30, 2, requires_grad=moving),
        torch.randn(2, 40, 2, requires_grad=True),
    )
    assert_same(
        block, lambda b: b(y, x, f), [f, x][: 1 + moving], ["search", "network"][: 2 - moving]
    )


def test_gino():
    model = GINO(
        3,
        2,
        in_gno_radius=0.3,
        out_gno_radius=0.4,
        fno_n_modes=(4, 4, 4),
        fno_hidden_channels=8,
        fno_n_layers=2,
        gno_use_open3d=False,
        gno_use_torch_scatter=False,
    )
    latent = fh.Grid((4, 4, 4), rule="trapezoid").points.float().view(1, 4, 4, 4, 3)
    geometry, queries, f = (
        torch.rand(1, 50, 3),
        torch.rand(1, 20, 3),
        torch.randn(2, 50, 3, requires_grad=True),
    )
    assert_same(model, lambda m: m(geometry, latent, queries, f), [f])


@pytest.mark.parametrize("shift", [0, 3, 100])
@pytest.mark.parametrize("nodes", [4, 11, 40])
def test_pairs_at_the_radius_fall_as_they_did(nodes, shift, where):
    points = fh.Grid((nodes, nodes), rule="trapezoid").points.float().to(where) + shift
    original = NeighborSearch(use_open3d=False)
    ours, theirs = (
        search(points, points, 2 / (nodes - 1))
        for search in (fh.interop.accelerate(copy.deepcopy(original)), original)
    )
    assert torch.equal(ours["neighbors_row_splits"], theirs["neighbors_row_splits"])
    rows = torch.repeat_interleave(ours["neighbors_row_splits"].diff()) * len(points)
    assert torch.equal((rows + ours["neighbors_index"]).sort()[0], rows + theirs["neighbors_index"])


def test_the_default_gino_leaves_no_layer_behind():
    model = GINO(3, 1, fno_n_modes=(2, 2, 2), in_gno_radius=0.3, out_gno_radius=0.3)
    latent = fh.Grid((4, 4, 4), rule="trapezoid").points.float().view(1, 4, 4, 4, 3)
    points, f = torch.rand(1, 30, 3), torch.randn(1, 30, 3)
    expected = model(points, latent, points, f)
    with warnings.catch_warnings(), fh.record_paths() as taken:
        warnings.filterwarnings("error", ".*(accelerate|differs)")
        out = fh.interop.accelerate(model)(points, latent, points, f)
    assert_close(out, expected, 1e-4)
    ops = [op for op, _ in taken]
    assert (ops.count("network"), ops.count("block"), ops.count("mlp")) == (2, 4, 2)


class FixedRadiusSearch(torch.nn.Module):
    """Open3D's interface. Each of its wheels serves only one version of torch."""

    metric, ignore_query_point = "L2", False

    def forward(self, points, queries, radius):
        near = (queries[:, None] - points).square().sum(2) <= radius**2
        splits = torch.nn.functional.pad(near.sum(1).cumsum(0), (1, 0))
        return SimpleNamespace(
            neighbors_index=near.nonzero()[:, 1].int(), neighbors_row_splits=splits
        )


def test_the_search_of_open3d_is_replaced(monkeypatch):
    monkeypatch.setattr(neighbor_search, "open3d_built", True)
    monkeypatch.setattr(neighbor_search, "FixedRadiusSearch", FixedRadiusSearch, raising=False)
    block = GNOBlock(2, 2, 3, 0.3, channel_mlp_layers=[8], use_torch_scatter_reduce=False)
    y, x, f = torch.rand(60, 3), torch.rand(20, 3), torch.randn(1, 60, 2, requires_grad=True)
    assert_same(block, lambda m: m(y, x, f), [f])
    block.neighbor_search.search_fn.metric = "L1"
    with pytest.warns(UserWarning, match="neighbor_search: its search is neither"):
        fh.interop.accelerate(block)


def test_a_network_that_cannot_be_fused_is_reported():
    layer = IntegralTransform(channel_mlp_layers=[4, 3, 1], channel_mlp_non_linearity=torch.sin)
    with pytest.warns(UserWarning, match="the model: its network is not one"):
        fh.interop.accelerate(layer)
    assert type(layer) is IntegralTransform


def test_a_graph_of_other_points_is_refused():
    layer = fh.interop.accelerate(IntegralTransform(channel_mlp_layers=[4, 3, 1]))
    neighbors = {"neighbors_index": torch.tensor([0, 2]), "neighbors_row_splits": torch.arange(3)}
    with pytest.raises(ValueError, match="no graph from 2 queries to 2 points"):
        layer(torch.rand(2, 2), neighbors)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("indices", "splits"),
    [([0, 1 << 40], [0, 1, 2]), ([0, -1], [0, 1, 2]), ([0, 1], [0, 9, 2]), ([0, 1], [0, 1, 9])],
)
def test_on_cuda_a_graph_of_other_points_gives_nan(indices, splits):
    layer = fh.interop.accelerate(IntegralTransform(channel_mlp_layers=[4, 3, 1])).cuda()
    neighbors = {
        "neighbors_index": torch.tensor(indices, device="cuda"),
        "neighbors_row_splits": torch.tensor(splits, device="cuda"),
    }
    out = layer(torch.rand(2, 2, device="cuda"), neighbors)
    out.sum().backward()
    assert out.isnan().all() and all(p.grad.isnan().all() for p in layer.parameters())
