"""The cases for kernel integrals."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
)
from .precision import FLOAT32


def cloud(count: int, dimension: int, device: torch.device) -> fh.Points:
    points = torch.rand(count, dimension, device=device)
    return fh.Points(points, torch.full_like(points[:, 0], 1 / count))


def in_chunks(body: Forward, chunks: Sequence[Tensor], *shared: Tensor) -> list[Tensor]:
    """Backward computes each chunk again, so that only one is stored at a time."""
    if len(chunks) > 1 and torch.is_grad_enabled():
        body = partial(checkpoint, body, use_reentrant=False)
    return [body(chunk, *shared) for chunk in chunks]


def gaussian_factors(x: Tensor, y: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """The exponent as one product, which is the fastest form and the least accurate.

    The points lie in the unit box. Moving its centre to 0 quarters the cancellation.
    """
    x, y = x - 0.5, y - 0.5
    x_half, y_half = (-p.square().sum(1, keepdim=True) / 2 for p in (x, y))
    left = torch.cat([x, x_half, torch.ones_like(x_half)], 1) / length**2
    return left, torch.cat([y, torch.ones_like(y_half), y_half], 1).T.contiguous()


def gaussian_rows(left: Tensor, right: Tensor, values: Tensor) -> Tensor:
    return (left @ right).exp_() @ values


def chunked_gaussian(body: Forward, x: Tensor, y: Tensor, length: Tensor, values: Tensor) -> Tensor:
    """`body` is `gaussian_rows`, or its compiled form. `values` is (sources, channels)."""
    left, right = gaussian_factors(x, y, length)
    rows = max(1, (1 << (20 if x.is_cpu else 28)) // len(y))
    return torch.cat(in_chunks(body, left.split(rows), right, values.contiguous()))


def _gaussian(queries: int, sources: int, passes: str, options: Options) -> Case:
    domain = cloud(sources, 3, options.device)
    query = domain if queries == sources else cloud(queries, 3, options.device)
    # Values of one sign, as a random sign would leave the lengthscale's gradient to cancellation.
    u = torch.rand(1, 4, sources, device=options.device, requires_grad=True)
    grad = torch.rand(1, 4, queries, device=options.device)
    length = nn.Parameter(torch.tensor(0.3, device=options.device))
    kernel, x, y, weights = fh.kernels.Gaussian(length), query.points, domain.points, domain.weights

    def keops() -> Tensor:
        from pykeops.torch import LazyTensor

        squares = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
        values = LazyTensor((u[0] * weights).T.contiguous()[None])
        return ((squares * LazyTensor((-0.5 / length**2).view(1))).exp() * values).sum(1).T[None]

    def chunked(body: Forward) -> Tensor:
        return chunked_gaussian(body, x, y, length, (u[0] * weights).T).T[None]

    def broadcast() -> Tensor:
        axes = zip(x.T.contiguous(), y.T.contiguous(), strict=True)
        squares = torch.stack([(a[:, None] - b).square() for a, b in axes]).sum(0)
        pairs = (squares * (-0.5 / length**2)).exp()
        return torch.stack([(pairs * values).sum(1) for values in u[0] * weights])[None]

    others = [
        Baseline("chunked torch", Loop(chunked, gaussian_rows)),
        # Only a compiler can run this without several tensors of all pairs.
        Baseline("broadcast, compiled", broadcast, modes=Mode.COMPILED),
    ]
    # Per pair: 3 differences, 3 products, 3 + 4 multiply-adds and an exponential counted as one.
    use, operations = {
        "forward": (forward_only, 14),
        "forward and backward": (both_ways([u, length], grad), 2 * 14 + 27),
    }[passes]
    if find_spec("pykeops") and not options.quick:  # it compiles for a minute
        peer = Baseline(
            "KeOps",
            keops,
            source=Source.PEER,
            modes=Mode.EAGER,
            precisions=[FLOAT32],  # it ignores torch's settings
        )
        others.append(peer)
    ours = partial(fh.kernel_integral, kernel, u, domain, query=query)
    return Case(ours, use, others, operations * queries * sources)


def gaussian(options: Options) -> Cases:
    """Gaussian kernel in 3-D, 4 channels; backward includes the lengthscale"""
    count = options.sized(quick=256, cpu=16384, gpu=32768)
    few, many = options.sized(quick=(8, 512), cpu=(512, 262144), gpu=(512, 1048576))
    for name, queries, sources in (
        (f"{count} points", count, count),
        (f"{few} from {many} points", few, many),
    ):
        for passes in ("forward", "forward and backward"):
            yield f"{name}, {passes}", partial(_gaussian, queries, sources, passes, options)


class _Network:
    """The kernel network of 16 channels with all four inputs, and one batch of functions."""

    def __init__(self, batch: int, count: int, dimension: int, device: torch.device) -> None:
        self.domain = cloud(count, dimension, device)
        self.points, self.weights = self.domain.points, self.domain.weights
        self.u = torch.randn(batch, 16, count, device=device, requires_grad=True)
        self.first = nn.Linear(2 * dimension + 32, 64)
        self.rest = nn.Sequential(nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
        self.net = nn.Sequential(self.first, *self.rest).to(device)
        self.kernel = fh.kernels.MLP(self.net, ("x", "u_x", "y", "u_y"), "diagonal")
        self.ours = partial(fh.kernel_integral, self.kernel, self.u, self.domain)
        self.use = both_ways([self.u, *self.net.parameters()], torch.randn_like(self.u))
        self.operations_per_pair = 4 * batch * (64 * 64 + 64 * 16)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Each point's features, and its weighted values."""
        u = self.u.mT
        return torch.cat([self.points.expand(len(u), -1, -1), u], 2), u * self.weights[:, None]

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        own, other = self.first.weight.chunk(2, 1)
        return nn.functional.linear(features, own, self.first.bias), features @ other.T

    def dense(self) -> Tensor:
        features, values = self.tensors()
        pairs = torch.cat(torch.broadcast_tensors(features[:, :, None], features[:, None]), 3)
        return (self.net(pairs) * values[:, None]).sum(2).mT

    def rows(self, own: Tensor, other: Tensor, values: Tensor) -> Tensor:
        return (self.rest(own[:, :, None] + other[:, None]) * values[:, None]).sum(2)

    def chunked(self, body: Forward) -> Tensor:
        features, values = self.tensors()
        own, other = self.split(features)
        batch, count, _ = own.shape
        # What stays in a CPU's cache, and what a card can hold at once.
        size = max(1, (1 << (14 if values.is_cpu else 22)) // (batch * count))
        chunks = [chunk.contiguous() for chunk in own.split(size, 1)]
        return torch.cat(in_chunks(body, chunks, other, values), 1).mT

    def gathered(self, rows: Tensor, columns: Tensor) -> Tensor:
        features, values = self.tensors()
        own, other = (part.flatten(0, 1) for part in self.split(features))
        k = self.rest(own.index_select(0, rows) + other.index_select(0, columns))
        terms = k * values.flatten(0, 1).index_select(0, columns)
        return terms.new_zeros(len(own), 16).index_add(0, rows, terms).view_as(values).mT


def _integral_transform(problem: _Network) -> Baseline:
    """neuraloperator's layer on the list of all pairs. Its network does not read u at the query."""
    from neuralop.layers.integral_transform import IntegralTransform

    u, (count, dimension) = problem.u, problem.points.shape
    layer = IntegralTransform(
        channel_mlp_layers=[2 * dimension + 16, 64, 64, 16],
        transform_type="nonlinear",
        use_torch_scatter=bool(find_spec("torch_scatter")),
    ).to(u.device)
    sources = torch.arange(count, device=u.device).repeat(count)
    splits = count * torch.arange(count + 1, device=u.device)
    pairs = {"neighbors_index": sources, "neighbors_row_splits": splits}
    return Baseline(
        "IntegralTransform",
        lambda: layer(problem.points, pairs, f_y=u.mT, weights=problem.weights[sources]),
        source=Source.PEER,
        modes=Mode.EAGER,
        use=both_ways([u, *layer.parameters()], torch.randn_like(u.mT)),
        compared=False,
    )


def mlp_sizes(options: Options) -> tuple[int, int]:
    return options.sized(quick=(4, 6), cpu=(512, 5120), gpu=(1024, 4096))


def mlp_case(count: int, options: Options) -> Case:
    problem = _Network(4, count, 2, options.device)
    split = Baseline("split, chunked torch", Loop(problem.chunked, problem.rows))
    dense = Baseline("dense torch", problem.dense)
    # At the larger size the dense form needs 100 GB, and a CPU a minute for the chunks.
    others = [] if options.on_cpu else [split]
    if count == mlp_sizes(options)[0]:
        others = [split, dense]
        # Its backward is cubic in the points, which on a CPU takes half a minute.
        if options.has_neuralop and (options.quick or not options.on_cpu):
            others.append(_integral_transform(problem))
    return Case(problem.ours, problem.use, others, problem.operations_per_pair * count**2)


def mlp(options: Options) -> Cases:
    """MLP kernel 36-64-64-16 on all pairs, batch 4, forward and backward"""
    for count in mlp_sizes(options):
        yield f"{count} points", partial(mlp_case, count, options)


def _radius_for(count: int) -> float:
    return (44 / count * 3 / (4 * math.pi)) ** (1 / 3)  # points near the faces have fewer


def _gno_block(count: int, device: torch.device) -> Case:
    """This is for neuraloperator's users, so its one baseline is what they have now."""
    from neuralop.layers.gno_block import GNOBlock

    y = torch.rand(count, 3, device=device)
    f = torch.randn(1, count, 16, device=device, requires_grad=True)
    block = GNOBlock(
        16,
        16,
        3,
        _radius_for(count),
        "nonlinear",
        pos_embedding_type=None,
        channel_mlp_layers=[64, 64],
        use_torch_scatter_reduce=False,
        use_open3d_neighbor_search=False,
    ).to(device)
    faster = fh.interop.accelerate(copy.deepcopy(block))
    own, theirs = (both_ways([f, *b.parameters()], f.detach()) for b in (faster, block))
    original = Baseline(
        "GNOBlock", partial(block, y, y, f), source=Source.PEER, modes=Mode.EAGER, use=theirs
    )
    # Its search is a matrix product, so at a lower precision it finds other neighbours.
    return Case(partial(faster, y, y, f), own, [original], precisions=[FLOAT32])


def graph(options: Options) -> Cases:
    """MLP kernel 38-64-64-16 on about 40 neighbours in 3-D, batch 1, forward and backward"""
    count = options.sized(quick=16, cpu=32768, gpu=131072)
    radius = _radius_for(count)

    def build(how: str) -> Case:
        problem = _Network(1, count, 3, options.device)
        found = fh.find_neighbors(problem.domain, radius)
        rows = torch.repeat_interleave(found.offsets.diff())
        plain = Baseline("gather and index_add", partial(problem.gathered, rows, found.indices))
        if how == "searched":
            return Case(partial(problem.ours, radius=radius), problem.use, [plain])
        return Case(
            partial(problem.ours, neighbors=found),
            problem.use,
            [plain],
            problem.operations_per_pair * len(rows),
            note=f", {len(rows)} pairs",
        )

    yield f"{count} points", partial(build, "given")
    yield "the same, with our search", partial(build, "searched")
    if options.has_neuralop:
        # Its search is quadratic in memory and its sum in time, so it gets fewer points.
        fewer = 64 if options.quick else 1024
        yield f"{fewer} points, after accelerate", partial(_gno_block, fewer, options.device)


def attention(options: Options) -> Cases:
    """Attention with 4 heads and quadrature weights, forward and backward"""
    batch, channels, count = options.sized(
        quick=(2, 16, 40), cpu=(2, 128, 2048), gpu=(4, 256, 8192)
    )

    def build() -> Case:
        points, weights = cloud(count, 2, options.device).points, (0.5 + torch.rand(count)) / count
        domain = fh.Points(points, weights.to(points))
        kernel = fh.kernels.Attention(channels, heads=4).to(options.device)
        u = torch.randn(batch, channels, count, device=options.device, requires_grad=True)
        bias = (count * domain.weights).log()[None, None, None]

        def plain() -> Tensor:
            q, k, v = (
                linear(u.mT).unflatten(2, (4, -1)).transpose(1, 2)
                for linear in (kernel.query, kernel.key, kernel.value)
            )
            out = nn.functional.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
            return out.mT.flatten(1, 2)

        return Case(
            partial(fh.kernel_integral, kernel, u, domain),
            both_ways([u, *kernel.parameters()], torch.randn_like(u)),
            [Baseline("torch attention, masked", plain)],
            7 * u.numel() * count,
        )

    yield f"{batch}, {channels}, {count}", build


GROUPS = {group.__name__: group for group in (gaussian, mlp, graph, attention)}
