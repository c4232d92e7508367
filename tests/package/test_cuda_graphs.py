"""Capture in a CUDA graph, which only a GPU can test."""

import pytest
import torch

import fredholm as fh
from integral_oracles import INTEGRALS
from oracles import assert_close

pytestmark = pytest.mark.hardware


def test_cuda_graph_capture_on_a_side_stream():
    model = fh.nn.NeuralOperator(1, 1, 8, fh.bases.Fourier((6, 6))).cuda()
    u = torch.randn(2, 1, 24, 24, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(
        lambda x: model(x), (u.detach().clone().requires_grad_(),)
    )
    results = [graphed(u), model(u)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), u)[0] for y in results))


@pytest.mark.parametrize("name", ["gaussian", "diagonal"])
def test_cuda_graph_capture_of_an_integral(name):
    layer = fh.nn.KernelIntegral(INTEGRALS[name](), causal=True).cuda()
    u, grid = torch.randn(2, 3, 9, 9, device="cuda"), fh.Grid((9, 9), rule="gauss")
    expected = layer(2 * u, grid)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(u, grid)
    u.mul_(2)
    graph.replay()
    assert_close(out, expected)


def test_cuda_graph_capture_of_the_leray_schauder_map():
    u, grid = torch.randn(40, 1, 99, device="cuda"), fh.Grid(99, rule="gauss")
    centers = u[:9].clone()
    expected = fh.leray_schauder(2 * u, centers, grid, 9.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fh.leray_schauder(u, centers, grid, 9.0)
    u.mul_(2)
    graph.replay()
    assert_close(out, expected)
