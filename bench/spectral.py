"""The cases for the spectral ops."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fredholm as fh

from . import baselines
from .case import Baseline, Case, Cases, Mode, Options, Source, Use, both_ways, training_step
from .precision import DEFAULT, FLOAT32, TF32


class Shape(NamedTuple):
    batch: int
    channels: int
    grid: tuple[int, ...]
    modes: tuple[int, ...]

    def __str__(self) -> str:
        grid, modes = ("x".join(map(str, sizes)) for sizes in (self.grid, self.modes))
        return f"{self.batch}, {self.channels}, {grid}; {modes}"


_QUICK = Shape(2, 4, (32, 32), (8, 8))
_USUAL = Shape(16, 32, (128, 128), (24, 24))
_LARGE = Shape(32, 64, (256, 256), (32, 32))
_WIDE = Shape(16, 256, (128, 128), (16, 16))

# neuraloperator's FNO hands its FFTs whatever autocast gives, and torch has none in bfloat16.
FNO_PRECISIONS = (FLOAT32, DEFAULT, TF32)


class FiniteRankProblem:
    """A FiniteRank layer, forward and backward, and its competitors on the same tensors."""

    def __init__(self, shape: Shape, options: Options) -> None:
        self.shape, self.options = shape, options
        batch, channels, grid, modes = shape
        self.layer = fh.nn.FiniteRank(channels, channels, fh.bases.Fourier(modes))
        self.layer.to(options.device)
        self.u = torch.randn(batch, channels, *grid, device=options.device, requires_grad=True)
        self.grad = torch.randn_like(self.u)

    def plain(self, transform: baselines.Transform) -> Callable[[], Tensor]:
        u, weight = self.u, self.layer.weight
        convolve = transform(self.shape.grid, weight.shape[2:-1], self.options.device)
        return lambda: convolve(u, weight)

    def matmul(self) -> Baseline:
        forward = self.plain(baselines.truncated_matmul)
        return Baseline("torch.matmul", forward)

    def spectral_convs(self) -> list[Baseline]:
        forward = self.plain(baselines.whole_fft)
        stand_in = Baseline("torch SpectralConv", forward)
        if not self.options.has_neuralop:
            return [stand_in]
        from neuralop.layers.spectral_convolution import SpectralConv

        _, channels, _, modes = self.shape
        conv = SpectralConv(channels, channels, modes, bias=False).to(self.options.device)
        peer = Baseline(
            "SpectralConv",
            partial(conv, self.u),
            source=Source.PEER,
            modes=Mode.EAGER,
            use=both_ways([self.u, *conv.parameters()], self.grad),
            compared=False,  # it keeps one frequency fewer on the leading axes; the tests compare
        )
        return [stand_in, peer]

    def case(self, others: list[Baseline]) -> Case:
        use = both_ways([self.u, self.layer.weight], self.grad)
        traffic = 4 * self.u.nbytes + 3 * self.layer.weight.nbytes
        return Case(partial(self.layer, self.u), use, others, traffic=traffic)

    def operations(self) -> float:
        transform, size = 0.0, float(self.u.numel())
        for nodes, functions in zip(self.shape.grid, self.layer.basis.shape, strict=True):
            transform += size * functions / 2
            size *= functions / nodes
        return 4 * transform + 3 * 2 * self.shape.batch * self.layer.weight.numel()


def finite_rank(options: Options) -> Cases:
    """FiniteRank, forward and backward"""

    def build(shape: Shape) -> Case:
        problem = FiniteRankProblem(shape, options)
        matmul = problem.matmul()
        case = problem.case([matmul, *problem.spectral_convs()])
        return dataclasses.replace(case, operations=problem.operations())

    for shape in options.sized(
        quick=[_QUICK],
        cpu=[
            Shape(32, 64, (4096,), (32,)),
            _USUAL,
            Shape(16, 32, (85, 85), (24, 24)),
            Shape(2, 16, (64, 64, 64), (16, 16, 16)),
            Shape(20, 24, (3000,), (40,)),
            Shape(12, 48, (100, 150), (20, 30)),
        ],
        gpu=[
            _LARGE,
            _USUAL,
            Shape(64, 64, (16384,), (64,)),
            Shape(2, 32, (128, 128, 128), (16, 16, 16)),
        ],
    ):
        yield str(shape), partial(build, shape)


def modes(options: Options) -> Cases:
    """FiniteRank with up to all modes, forward and backward"""

    def build(shape: Shape) -> Case:
        problem = FiniteRankProblem(shape, options)
        forms: dict[str, baselines.Transform] = {"torch.fft, by axis": baselines.full_fft}
        if len(shape.grid) > 1:
            forms["torch.fft, whole"] = baselines.whole_fft
        # These are complex throughout, and inductor generates no code for complex tensors.
        ffts = [Baseline(n, problem.plain(f), modes=Mode.EAGER) for n, f in forms.items()]
        return problem.case([*ffts, problem.matmul()])

    sweeps = [
        (32, 16, (4096,), (8, 64, 128, 256, 512, 1024, 4095)),
        (16, 16, (128, 128), (8, 32, 64, 96, 127)),
        (4, 8, (512, 512), (64, 128, 256, 511)),
        (2, 8, (64, 64, 64), (8, 32, 63)),
    ]
    factor = options.sized(quick=1, cpu=1, gpu=16)
    for batch, channels, grid, counts in [(2, 2, (512,), (8, 511))] if options.quick else sweeps:
        for count in counts:
            shape = Shape(factor * batch, channels, grid, (count,) * len(grid))
            yield str(shape), partial(build, shape)


def operator_case(
    shape: Shape, u: Tensor, use: Callable[[nn.Module], Use], options: Options
) -> Case:
    """A NeuralOperator against FNOs of the same layers."""
    model = fh.nn.NeuralOperator(1, 1, shape.channels, fh.bases.Fourier(shape.modes)).to(u.device)
    fft, matmul = (
        partial(baselines.fno(transform, shape.grid, shape.modes, u.device), model, u)
        for transform in (baselines.whole_fft, baselines.truncated_matmul)
    )
    others = [
        Baseline("torch FNO", fft),
        Baseline("torch FNO by matmul", matmul),
    ]
    if options.has_neuralop:
        from neuralop.models import FNO

        fno = FNO(shape.modes, 1, 1, shape.channels, use_channel_mlp=False).to(u.device)
        peer = Baseline(
            "FNO",
            lambda: fno(u),
            source=Source.PEER,
            precisions=FNO_PRECISIONS,
            use=use(fno),
            compared=False,
        )
        others.append(peer)
    return Case(partial(model, u), use(model), others)


def training_case(shape: Shape, options: Options) -> Case:
    u, truth = torch.randn(2, shape.batch, 1, *shape.grid, device=options.device)
    return operator_case(shape, u, partial(training_step, target=truth), options)


def training_shapes(options: Options) -> list[Shape]:
    return options.sized(quick=[_QUICK], cpu=[_USUAL], gpu=[_LARGE, _USUAL])


def training(options: Options) -> Cases:
    """NeuralOperator of four layers, one AdamW step"""
    for shape in training_shapes(options):
        yield str(shape), partial(training_case, shape, options)


def _layer(shape: Shape, options: Options) -> Case:
    problem = FiniteRankProblem(shape, options)
    layer, u = fh.nn.OperatorLayer(problem.layer).to(options.device), problem.u
    weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
    integral = problem.plain(baselines.truncated_matmul)

    def plain() -> Tensor:
        return nn.functional.gelu(baselines.pointwise(u, weight, bias) + integral())

    use = both_ways([u, *layer.parameters()], problem.grad)
    operations = problem.operations() + 3 * shape.channels * u.numel()
    return Case(partial(layer, u), use, [Baseline("torch.matmul", plain)], operations, 5 * u.nbytes)


def layer(options: Options) -> Cases:
    """OperatorLayer of a FiniteRank, from narrow to wide, forward and backward"""
    for shape in options.sized(
        quick=[_QUICK],
        cpu=[_USUAL, _WIDE._replace(batch=4, channels=128)],
        gpu=[_LARGE._replace(channels=32), _WIDE._replace(batch=32, channels=128), _WIDE],
    ):
        yield str(shape), partial(_layer, shape, options)


def _scattered(shape: Shape, meshes: tuple[int, ...], device: torch.device) -> Case:
    basis, (count,) = fh.bases.Cosine(shape.modes), shape.grid
    k = torch.arange(shape.modes[0], device=device)
    u = torch.randn(shape.batch, shape.channels, count, device=device, requires_grad=True)
    points = torch.rand(*meshes, count, 2, device=device)
    weights = torch.full_like(points[..., 0], 1 / count)
    domain = fh.Points(points, weights, (0, 1))

    def ours() -> Tensor:
        return fh.synthesize(fh.analyze(u, basis, domain), basis, domain)

    def stored_matrix() -> Tensor:
        x, y = (torch.cos(math.pi * k * points[..., None]) * (1 + k.sign()).sqrt()).unbind(-2)
        matrix = (x[..., None] * y[..., None, :]).flatten(-2)
        return (u * weights[..., None, :]) @ matrix @ matrix.mT

    return Case(
        ours,
        both_ways([u], u.detach()),
        [Baseline("stored matrix", stored_matrix)],
        operations=4 * u.numel() * math.prod(shape.modes),
        traffic=4 * u.nbytes,
    )


def scattered(options: Options) -> Cases:
    """analyze and synthesize on scattered points, forward and backward"""
    shape = options.sized(
        quick=Shape(2, 4, (500,), (5, 5)),
        cpu=Shape(8, 32, (16384,), (16, 16)),
        gpu=Shape(16, 32, (131072,), (16, 16)),
    )
    for name, meshes in (("one mesh", ()), ("a mesh per sample", (shape.batch,))):
        yield f"{shape}, {name}", partial(_scattered, shape, meshes, options.device)


GROUPS = {group.__name__: group for group in (finite_rank, modes, training, layer, scattered)}
