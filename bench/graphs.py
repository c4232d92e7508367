"""The cases for reductions, for attention and messages on graphs, and for patches."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import fredholm as fh

from .case import (
    Baseline,
    Case,
    Cases,
    Forward,
    Loop,
    Mode,
    Options,
    Source,
    both_ways,
    forward_only,
    our_other_call,
)
from .integral import cloud, in_chunks
from .precision import FLOAT32

_PEER: dict[str, Any] = {"source": Source.PEER, "modes": Mode.EAGER, "precisions": [FLOAT32]}
_HEADS = 4


def _reduction(name: str, count: int, options: Options) -> Case:
    """The log-sum-exp is a step of Sinkhorn's iteration, and the softmax a kernel regression."""
    mesh, is_softmax = cloud(count, 3, options.device), name == "Softmax"
    # About another mean than 0, torch's own gradient of the rate errs by 1e-4.
    u = torch.randn(1, 4 if is_softmax else 1, count, device=options.device, requires_grad=True)
    rate, points = nn.Parameter(torch.tensor(20.0, device=options.device)), mesh.points

    def score(x: Tensor, y: Tensor) -> Tensor:
        return -rate * (x - y).square().sum(-1, keepdim=True)

    def rows(x: Tensor, y: Tensor, rate: Tensor, logs: Tensor, values: Tensor) -> Tensor:
        gaps = [x[:, axis, None] - y[axis] for axis in range(3)]
        scores = logs - rate * (gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2])
        return scores.softmax(1) @ values if is_softmax else scores.logsumexp(1, keepdim=True)

    def drive(body: Forward) -> Tensor:
        logs = mesh.weights.log() + (0 if is_softmax else u[0, 0])
        chunks = points.split(max(1, (1 << (20 if points.is_cpu else 26)) // count))
        return torch.cat(in_chunks(body, chunks, points.T.contiguous(), rate, logs, u[0].T)).T[None]

    def keops() -> Tensor:
        from pykeops.torch import LazyTensor

        squares = LazyTensor(points[:, None]).sqdist(LazyTensor(points[None]))
        logs = mesh.weights.log() + (0 if is_softmax else u[0, 0])
        scores = LazyTensor(logs[None, :, None]) - LazyTensor(rate[None]) * squares
        if is_softmax:
            return scores.sumsoftmaxweight(LazyTensor(u.mT.contiguous()), 1).T[None]
        return scores.logsumexp(1).T[None]

    summed: fh.kernels.Kernel
    if is_softmax:
        ours = partial(fh.kernel_integral, fh.kernels.Softmax(score), u, mesh)
        summed = fh.kernels.Linear(lambda x, y: score(x, y).exp())
    else:
        kernel = fh.kernels.Urysohn(lambda x, y, v: score(x, y) + v)
        ours = partial(fh.kernel_integral, kernel, u, mesh, reduce="logsumexp")
        summed = fh.kernels.Urysohn(lambda x, y, v: (score(x, y) + v).exp())
    others = [
        Baseline("chunked torch", Loop(drive, rows)),
        our_other_call("our plain sum", partial(fh.kernel_integral, summed, u, mesh)),
    ]
    if find_spec("pykeops") and not options.quick:  # it compiles for a minute
        others.append(Baseline("KeOps", keops, **_PEER))
    return Case(ours, both_ways([u, rate], torch.rand_like(u)), others)


def reductions(options: Options) -> Cases:
    """Other reductions than the sum in 3-D, forward and backward with a parameter"""
    count = options.sized(quick=64, cpu=16384, gpu=16384)
    for name in ("logsumexp", "Softmax"):
        yield f"{name}, {count} points", partial(_reduction, name, count, options)


def _gathered(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """With equally many neighbours for each point, which is the best case for torch."""
    scores = (q[:, None] * k[table]).sum(3) * q.shape[2] ** -0.5
    return (scores.softmax(1)[..., None] * v[table]).sum(1).flatten(1)


def _attention(count: int, nearest: int, channels: int, is_layer: bool, options: Options) -> Case:
    from fredholm.ops.attention import attention
    from fredholm.ops.dispatch.precision import requested_precision

    mesh = cloud(count, 3, options.device)
    graph, kernel = (
        fh.find_neighbors(mesh, count=nearest),
        fh.kernels.Attention(channels, heads=_HEADS),
    )
    table, layers = graph.indices.view(count, nearest), [*kernel.to(options.device).children()]
    shapes = [(1, channels, count)] if is_layer else [(count, _HEADS, channels // _HEADS)] * 3
    inputs = [torch.randn(shape, device=options.device, requires_grad=True) for shape in shapes]

    def drive(body: Forward) -> Tensor:
        q, k, v = (
            [one(inputs[0][0].T).unflatten(1, (_HEADS, -1)) for one in layers]
            if is_layer
            else inputs
        )
        out: Tensor = body(q, k, v, table)
        return out.T[None] if is_layer else out

    def core() -> Tensor:
        q, k, v = (t[None] for t in inputs)
        given = (q, k, v, mesh.weights[None], None, None)
        precision = requested_precision(inputs[0])
        return attention(*given, graph.offsets, graph.indices, None, precision)[0][0].flatten(1)

    # Eager gathers would hold 13 GB.
    others = [Baseline("compiled gathers", Loop(drive, _gathered), modes=Mode.COMPILED)]
    if not is_layer:
        return Case(
            core, both_ways(inputs, torch.randn(count, channels, device=options.device)), others
        )
    grad = torch.randn_like(inputs[0])
    weights = [one.get_parameter("weight") for one in layers]
    if find_spec("torch_geometric") and count * nearest <= 1 << 21:
        from torch_geometric.nn import TransformerConv

        peer = TransformerConv(channels, channels // _HEADS, _HEADS, bias=False, root_weight=False)
        for own, weight in zip(
            (peer.lin_query, peer.lin_key, peer.lin_value), weights, strict=True
        ):
            own.weight = weight
        edges = graph.edges
        others.append(
            Baseline("TransformerConv", lambda: peer(inputs[0][0].T, edges).T[None], **_PEER)
        )
    ours = partial(fh.kernel_integral, kernel, inputs[0], mesh, neighbors=graph)
    return Case(ours, both_ways([*inputs, *weights], grad), others)


def _messages(count: int, width: int, options: Options) -> Case:
    """MeshGraphNets' network on the edges, with 4 values for each."""
    mesh = cloud(count, 3, options.device)
    graph, sizes = fh.find_neighbors(mesh, count=16), (2 * width + 7, width, width)
    linears = [nn.Linear(size, width) for size in sizes]
    net = nn.Sequential(
        linears[0], nn.SiLU(), linears[1], nn.SiLU(), linears[2], nn.LayerNorm(width)
    )
    kernel = fh.kernels.MLP(net, ("x-y", "edge", "u_x", "u_y")).to(options.device)
    u = torch.randn(1, width, count, device=options.device, requires_grad=True)
    values, (j, i) = torch.randn(1, 4, 16 * count, device=options.device), graph.edges

    def gathered(splits: bool) -> Tensor:
        nodes, own = u[0].T, torch.cat([mesh.points[i] - mesh.points[j], values[0].T], 1)
        if splits:
            first, at_query, at_source = linears[0].weight.split([7, width, width], 1)
            parts = (nodes @ at_query.T + linears[0].bias)[i] + (nodes @ at_source.T)[j]
            terms = net[1:](own @ first.T + parts)
        else:
            terms = net(torch.cat([own, nodes[i], nodes[j]], 1))
        terms = terms * mesh.weights[j, None]
        return terms.new_zeros(count, width).index_add(0, i, terms).T[None]

    ours = partial(fh.kernel_integral, kernel, u, mesh, neighbors=graph, edge_values=values)
    others = [
        Baseline("gather and index_add", partial(gathered, False)),
        Baseline("with a split first layer", partial(gathered, True), modes=Mode.COMPILED),
    ]
    return Case(ours, both_ways([u, *net.parameters()], torch.randn_like(u)), others)


def graphs(options: Options) -> Cases:
    """Attention with 4 heads and messages over the nearest points in 3-D, forward and backward"""
    count, channels = options.sized(quick=(80, 8), cpu=(100_000, 128), gpu=(100_000, 128))
    for is_layer, name in ((True, "Attention"), (False, "its softmax alone")):
        for nearest in (16, 64):
            build = partial(_attention, count, nearest, channels, is_layer, options)
            yield f"{name}, {count} x {nearest}, {channels} channels", build
    count //= 2
    for width in (channels // 2, channels):
        yield f"messages, {count} x 16, width {width}", partial(_messages, count, width, options)


def _patches(count: int, options: Options) -> Case:
    mesh, u = cloud(count, 3, options.device), torch.randn(1, 4, count, device=options.device)

    def ours() -> Tensor:
        parts = fh.Patches(mesh, 64)
        return parts.blend(parts.split(u)[0])

    return Case(ours, forward_only, [], precisions=[FLOAT32])


def patches(options: Options) -> Cases:
    """64 patches in 3-D, with set-up, split and blend of 4 channels"""
    count = options.sized(quick=300, cpu=1_000_000, gpu=1_000_000)
    yield f"{count} points", partial(_patches, count, options)


GROUPS = {"reductions": reductions, "graphs": graphs, "patches": patches}
