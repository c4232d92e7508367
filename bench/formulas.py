"""The cases for kernels that a user writes, and for losses on slopes."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fredholm as fh

from .case import Baseline, Case, Cases, Forward, Loop, Mode, Options, Source, as_written, both_ways
from .integral import cloud, in_chunks
from .precision import FLOAT32

_CHANNELS = 4
_CORE = 0.01  # keeps Yukawa's potential finite where the points meet


class _Formula(NamedTuple):
    """Each form takes its parameter last. `of_gaps` takes one difference for each axis, which is
    the fastest layout for torch, and `lazy` takes KeOps's difference of the points.
    """

    function: Callable[..., Tensor]
    of_gaps: Callable[..., Tensor]
    lazy: Callable[..., Any]
    parameter: Any


def _screened(squares: Any, decay: Any) -> Any:
    r = (squares + _CORE).sqrt()
    return (-decay * r).exp() / r


def _squares(gaps: list[Tensor]) -> Tensor:
    return sum((gap * gap for gap in gaps[1:]), gaps[0] * gaps[0])


def _mixed(gaps: list[Tensor], matrix: Tensor) -> list[Tensor]:
    return [
        gaps[0] * first + gaps[1] * second + gaps[2] * third for first, second, third in matrix.T
    ]


_FORMULAS = {
    "Yukawa": _Formula(
        lambda x, y, decay: _screened((x - y).square().sum(-1), decay),
        lambda gaps, decay: _screened(_squares(gaps), decay),
        lambda gap, decay: _screened(gap.sqnorm2(), decay),
        3.0,
    ),
    "multiquadric": _Formula(
        lambda x, y, c: ((x - y).square().sum(-1) + c**2).sqrt(),
        lambda gaps, c: (_squares(gaps) + c**2).sqrt(),
        lambda gap, c: (gap.sqnorm2() + c**2).sqrt(),
        0.3,
    ),
    "anisotropic Gaussian": _Formula(
        lambda x, y, matrix: (-((x - y) @ matrix).square().sum(-1)).exp(),
        lambda gaps, matrix: (-_squares(_mixed(gaps, matrix))).exp(),
        lambda gap, matrix: (-gap.vecmatmult(matrix).sqnorm2()).exp(),
        [[3.0, 0.5, 0.2], [0.4, 2.0, 0.3], [0.1, 0.6, 1.5]],
    ),
}


def _gaussian(x: Tensor, y: Tensor, length: Tensor) -> Tensor:
    return (-(x - y).square().sum(-1) / (2 * length**2)).exp()


def _gaussian_of_gaps(gaps: list[Tensor], length: Tensor) -> Tensor:
    return (_squares(gaps) * (-0.5 / length**2)).exp()


class _Problem:
    def __init__(self, count: int, parameter: Any, device: torch.device) -> None:
        self.domain = cloud(count, 3, device)
        # Values of one sign, or the parameter's gradient would be left to cancellation.
        self.u = torch.rand(1, _CHANNELS, count, device=device, requires_grad=True)
        self.parameter = nn.Parameter(torch.tensor(parameter, device=device))
        self.use = both_ways([self.u, self.parameter], torch.rand_like(self.u))

    def kernel(self, function: Callable[..., Tensor]) -> fh.kernels.Kernel:
        return fh.kernels.Linear(lambda x, y: function(x, y, self.parameter))

    def integral(self, kernel: fh.kernels.Kernel) -> Forward:
        return partial(fh.kernel_integral, kernel, self.u, self.domain)

    def values(self) -> Tensor:
        return (self.u[0] * self.domain.weights).T.contiguous()

    def chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(max(1, (1 << (20 if x.is_cpu else 26)) // len(self.domain.points)))

    def chunked(self, of_gaps: Callable[..., Tensor]) -> Loop:
        def drive(body: Forward) -> Tensor:
            y = self.domain.points
            shared = (y.T.contiguous(), self.parameter, self.values())
            return torch.cat(in_chunks(body, self.chunks(y), *shared)).T[None]

        return Loop(drive, partial(_rows, of_gaps))


def _rows(
    of_gaps: Callable[..., Tensor], x: Tensor, y: Tensor, parameter: Tensor, values: Tensor
) -> Tensor:
    return of_gaps([x[:, axis, None] - y[axis] for axis in range(3)], parameter) @ values


def _against_peers(formula: _Formula, count: int, options: Options) -> Case:
    problem = _Problem(count, formula.parameter, options.device)

    def keops() -> Tensor:
        from pykeops.torch import LazyTensor

        points = problem.domain.points
        gap = LazyTensor(points[:, None]) - LazyTensor(points[None])
        k = formula.lazy(gap, LazyTensor(problem.parameter.flatten()))
        return (k * LazyTensor(problem.values()[None])).sum(1).T[None]

    others = [Baseline("chunked torch", problem.chunked(formula.of_gaps))]
    if find_spec("pykeops") and not options.quick:  # it compiles for a minute
        peer = {"source": Source.PEER, "modes": Mode.EAGER, "precisions": [FLOAT32]}
        others.append(Baseline("KeOps", keops, **peer))  # type: ignore[arg-type]
    return Case(problem.integral(problem.kernel(formula.function)), problem.use, others)


def _against_built_in(count: int, options: Options) -> Case:
    problem = _Problem(count, 0.3, options.device)
    built_in = Baseline(
        "fh.kernels.Gaussian",
        problem.integral(fh.kernels.Gaussian(problem.parameter)),
        source=Source.FREDHOLM,
        modes=Mode.EAGER,
    )
    plain = Baseline("chunked torch", problem.chunked(_gaussian_of_gaps))
    return Case(problem.integral(problem.kernel(_gaussian)), problem.use, [plain, built_in])


def formulas(options: Options) -> Cases:
    """A user's function in 3-D, 4 channels, forward and backward with its parameter"""
    count = options.sized(quick=64, cpu=16384, gpu=16384)
    for name, formula in _FORMULAS.items():
        yield f"{name}, {count} points", partial(_against_peers, formula, count, options)
    yield f"Gaussian, {count} points", partial(_against_built_in, count, options)


def _slopes(kind: str, count: int, options: Options) -> Case:
    problem = _Problem(count, 0.3, options.device)
    x = cloud(count, 3, options.device).points.requires_grad_()
    y, inputs = problem.domain.points, [problem.u, problem.parameter]
    kernel = (
        problem.kernel(_gaussian) if kind == "formula" else fh.kernels.Gaussian(problem.parameter)
    )
    if kind == "network":
        layers = (
            nn.Linear(6, 64),
            nn.GELU(),
            nn.Linear(64, 64),
            nn.GELU(),
            nn.Linear(64, _CHANNELS),
        )
        kernel = fh.kernels.MLP(nn.Sequential(*layers), ("x", "y"), "diagonal").to(options.device)
        inputs = [problem.u, *[layer.weight for layer in layers[::2]]]

    def fused(x: Tensor) -> Tensor:
        query = fh.Points(x, torch.ones_like(x[:, 0]))
        return fh.kernel_integral(kernel, problem.u, problem.domain, query=query)

    def plain(x: Tensor) -> Tensor:
        if kind == "network":
            return (kernel(x[:, None], y[None]) * problem.values()).sum(1)
        return _rows(_gaussian_of_gaps, x, y.T.contiguous(), problem.parameter, problem.values())

    def on_slopes(function: Forward, x: Tensor) -> tuple[Tensor, ...]:
        (slopes,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), inputs)

    def in_chunks_of_queries() -> list[Tensor]:
        chunks = (
            x.split(max(1, (1 << 14) // count))
            if kind == "network" and x.is_cpu
            else problem.chunks(x)
        )
        each = [on_slopes(plain, chunk) for chunk in chunks]
        return [torch.stack(grads).sum(0) for grads in zip(*each, strict=True)]

    on_values = Baseline(
        "our loss on the values",
        lambda: torch.autograd.grad(fused(x.detach()).square().sum(), inputs),
        source=Source.FREDHOLM,
        modes=Mode.EAGER,
        compared=False,
    )
    # torch.compile has no double backward.
    chunked = Baseline("chunked torch", in_chunks_of_queries, modes=Mode.EAGER)
    return Case(
        partial(on_slopes, fused, x), as_written, [chunked, on_values], precisions=[FLOAT32]
    )


def slopes(options: Options) -> Cases:
    """A loss on the gradient in the query, in 3-D with 4 channels, and its gradients"""
    many, few = options.sized(quick=(32, 8), cpu=(4096, 512), gpu=(16384, 1024))
    for kind, count in (("radial", many), ("formula", many), ("network", few)):
        yield f"{kind}, {count} points", partial(_slopes, kind, count, options)


GROUPS = {"formulas": formulas, "slopes": slopes}
