"""The cases for kernel integrals."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fredholm as fh

from .timing import Case, Contestant, Options, Work, both_ways


def _cloud(count: int, dimension: int, device: torch.device) -> fh.Points:
    points = torch.rand(count, dimension, device=device)
    return fh.Points(points, torch.full_like(points[:, 0], 1 / count))


def _chunked(function: Callable[[slice], Tensor], count: int, size: int, axis: int) -> Tensor:
    pieces = [slice(start, start + size) for start in range(0, count, size)]
    run = (
        functools.partial(checkpoint, function, use_reentrant=False)
        if torch.is_grad_enabled()
        else function
    )
    return torch.cat([run(piece) for piece in pieces], axis)


def gaussian(options: Options) -> Iterator[Case]:
    """Gaussian kernel in 3-D, 4 channels; backward includes the lengthscale"""
    count, on_cpu = 256 if options.quick else 16384, options.device.type == "cpu"
    domain = _cloud(count, 3, options.device)
    u = torch.randn(1, 4, count, device=options.device, requires_grad=True)
    length = nn.Parameter(torch.tensor(0.3, device=options.device))
    kernel, y = fh.kernels.Gaussian(length), domain.points

    def keops() -> Tensor:
        from pykeops.torch import LazyTensor

        squares = LazyTensor(y[:, None]).sqdist(LazyTensor(y[None]))
        values = LazyTensor((u[0] * domain.weights).T.contiguous()[None])
        return ((squares * LazyTensor((-0.5 / length**2).view(1))).exp() * values).sum(1).T[None]

    def chunked() -> Tensor:
        # The exponent as one product, which is the fastest form and the least accurate.
        squares, ones = y.square().sum(1, keepdim=True), y.new_ones(count, 1)
        left = torch.cat([y, -squares / 2, ones], 1) / length**2
        right = torch.cat([y, ones, -squares / 2], 1).T.contiguous()
        values = (u[0] * domain.weights).T.contiguous()
        return _chunked(
            lambda rows: (left[rows] @ right).exp_() @ values, count, 64 if on_cpu else 4096, 0
        ).T[None]

    grad = u.detach()  # a random one would leave the lengthscale's gradient to cancellation

    def forward_only(forward: Callable[[], Tensor]) -> Work:
        return torch.no_grad()(lambda: [forward()])

    def with_backward(forward: Callable[[], Tensor]) -> Work:
        return both_ways(forward, [u, length], grad)

    # Per pair: 3 differences, 3 products, 3 + 4 multiply-adds and an exponential counted as one.
    for name, work, target, operations in (
        ("forward", forward_only, 20, 14),
        ("forward and backward", with_backward, 15, 2 * 14 + 27),
    ):
        contestants = [Contestant("chunked torch", work(chunked))]
        if find_spec("pykeops") and not options.quick:  # it compiles for a minute
            contestants.append(Contestant("KeOps", work(keops), target if on_cpu else None))
        ours = work(lambda: fh.kernel_integral(kernel, u, domain))
        yield Case(f"{count} points, {name}", ours, contestants, operations * count**2)


class _Network:
    """The kernel network of 16 channels with all four inputs, and one batch of functions."""

    def __init__(self, batch: int, count: int, dimension: int, device: torch.device) -> None:
        self.domain = _cloud(count, dimension, device)
        self.u = torch.randn(batch, 16, count, device=device, requires_grad=True)
        self.grad = torch.randn_like(self.u)
        self.net = nn.Sequential(
            nn.Linear(2 * dimension + 32, 64),
            nn.GELU(),
            nn.Linear(64, 64),
            nn.GELU(),
            nn.Linear(64, 16),
        ).to(device)
        self.kernel = fh.kernels.MLP(self.net, ("x", "u_x", "y", "u_y"), "diagonal")
        self.operations_per_pair = 4 * batch * (64 * 64 + 64 * 16)

    def work(self, forward: Callable[[], Tensor]) -> Work:
        return both_ways(forward, [self.u, *self.net.parameters()], self.grad)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Each point's features, and its weighted values."""
        u = self.u.mT
        return torch.cat(
            [self.domain.points.expand(len(u), -1, -1), u], 2
        ), u * self.domain.weights[:, None]

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        first = self.net[0]
        assert isinstance(first, nn.Linear)
        own, other = first.weight.chunk(2, 1)
        return nn.functional.linear(features, own, first.bias), features @ other.T

    def dense(self) -> Tensor:
        features, values = self.tensors()
        pairs = torch.cat(torch.broadcast_tensors(features[:, :, None], features[:, None]), 3)
        return (self.net(pairs) * values[:, None]).sum(2).mT

    def chunked(self) -> Tensor:
        features, values = self.tensors()
        (own, other), rest = self.split(features), self.net[1:]
        pairs = 1 << (14 if values.is_cpu else 20)
        return _chunked(
            lambda rows: (rest(own[:, rows, None] + other[:, None]) * values[:, None]).sum(2),
            own.shape[1],
            max(1, pairs // (own.shape[0] * own.shape[1])),
            1,
        ).mT

    def gathered(self, rows: Tensor, columns: Tensor) -> Tensor:
        features, values = self.tensors()
        own, other = (part.flatten(0, 1) for part in self.split(features))
        k = self.net[1:](own.index_select(0, rows) + other.index_select(0, columns))
        terms = k * values.flatten(0, 1).index_select(0, columns)
        return terms.new_zeros(len(own), 16).index_add(0, rows, terms).view_as(values).mT


def mlp(options: Options) -> Iterator[Case]:
    """MLP kernel 36-64-64-16 on all pairs, batch 4, forward and backward"""
    on_cpu = options.device.type == "cpu"
    for count in (16,) if options.quick else (512, 5120):
        problem = _Network(4, count, 2, options.device)
        ours = problem.work(
            functools.partial(fh.kernel_integral, problem.kernel, problem.u, problem.domain)
        )
        case = Case(f"{count} points", ours, [], problem.operations_per_pair * count**2)
        if count <= 512:  # beyond, only our memory is of interest
            case.baselines.append(
                Contestant(
                    "split, chunked torch", problem.work(problem.chunked), 2 if on_cpu else None
                )
            )
            case.baselines.append(Contestant("dense torch", problem.work(problem.dense)))
            if options.compiled:
                torch.compiler.reset()
                case.baselines.append(
                    Contestant(
                        "dense torch, compiled", problem.work(torch.compile(problem.dense)), 3
                    )
                )
        yield case


def graph(options: Options) -> Iterator[Case]:
    """MLP kernel 38-64-64-16 on about 40 neighbours in 3-D, batch 1, forward and backward"""

    def radius_for(count: int) -> float:
        return (44 / count * 3 / (4 * math.pi)) ** (1 / 3)  # points near the faces have fewer

    count = 256 if options.quick else 32768
    problem = _Network(1, count, 3, options.device)
    found = fh.find_neighbors(problem.domain, radius_for(count))
    rows = torch.repeat_interleave(found.offsets.diff())
    target = 3 if options.device.type == "cpu" else None
    baseline = Contestant(
        "gather and index_add", problem.work(lambda: problem.gathered(rows, found.indices)), target
    )
    integral = functools.partial(fh.kernel_integral, problem.kernel, problem.u, problem.domain)
    ours = problem.work(functools.partial(integral, neighbors=found))
    yield Case(
        f"{count} points, {len(rows)} pairs",
        ours,
        [baseline],
        problem.operations_per_pair * len(rows),
    )
    yield Case(
        "the same, with our search",
        problem.work(functools.partial(integral, radius=radius_for(count))),
        [Contestant(baseline.name, baseline.work)],
    )

    if options.has_neuralop:
        from neuralop.layers.gno_block import GNOBlock

        # Its search is quadratic in memory and its sum in time, so it gets fewer points.
        count = 64 if options.quick else 1024
        y, f = (
            torch.rand(count, 3, device=options.device),
            torch.randn(1, count, 16, device=options.device, requires_grad=True),
        )
        block = GNOBlock(
            16,
            16,
            3,
            radius_for(count),
            "nonlinear",
            pos_embedding_type=None,
            channel_mlp_layers=[64, 64],
            use_torch_scatter_reduce=False,
            use_open3d_neighbor_search=False,
        ).to(options.device)
        works = [
            both_ways(functools.partial(b, y, y, f), [f, *b.parameters()], f.detach())
            for b in (fh.interop.accelerate(copy.deepcopy(block)), block)
        ]
        yield Case(
            f"{count} points, after accelerate", works[0], [Contestant("GNOBlock", works[1])]
        )


GROUPS = {group.__name__: group for group in (gaussian, mlp, graph)}
