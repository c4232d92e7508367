"""The cases for the spectral ops."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import fredholm as fh

from . import baselines
from .timing import Case, Contestant, Options, Work, both_ways

# (batch, channels, grid, modes)
Shape = tuple[int, int, tuple[int, ...], tuple[int, ...]]
SHAPES: list[Shape] = [
    (32, 64, (4096,), (32,)),
    (16, 32, (128, 128), (24, 24)),
    (16, 32, (85, 85), (24, 24)),
    (2, 16, (64, 64, 64), (16, 16, 16)),
]
QUICK_SHAPE: Shape = (2, 4, (32, 32), (8, 8))


def _label(shape: Shape) -> str:
    batch, channels, grid, modes = shape
    return f"{batch}, {channels}, {'x'.join(map(str, grid))}; {'x'.join(map(str, modes))}"


class _Problem:
    """A FiniteRank layer, forward and backward, and its competitors on the same tensors."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        batch, channels, grid, modes = shape
        self.layer = fh.nn.FiniteRank(channels, channels, fh.bases.Fourier(modes)).to(device)
        self.u = torch.randn(batch, channels, *grid, device=device, requires_grad=True)
        self.grad = torch.randn_like(self.u)

    def plain(self, build: Callable[..., baselines.Convolution], compiled: bool = False) -> Work:
        weight = self.layer.weight
        convolve = build(self.shape[2], weight.shape[2:-1], self.device)
        if compiled:
            torch.compiler.reset()
            convolve = torch.compile(convolve, dynamic=False)
        return both_ways(lambda: convolve(self.u, weight), [self.u, weight], self.grad)

    def peer(self) -> Work:
        from neuralop.layers.spectral_convolution import SpectralConv

        # It keeps one frequency fewer on the leading axes, so its values differ; the tests compare.
        conv = SpectralConv(self.shape[1], self.shape[1], self.shape[3], bias=False).to(self.device)
        return both_ways(
            lambda: conv(self.u), [self.u, *conv.parameters()], self.grad, same_map=False
        )

    def case(self, contestants: list[Contestant], counted: bool) -> Case:
        batch, _, grid, _ = self.shape
        ours = both_ways(lambda: self.layer(self.u), [self.u, self.layer.weight], self.grad)
        transform, size = 0.0, float(self.u.numel())
        for nodes, functions in zip(grid, self.layer.basis.shape, strict=True):
            transform += size * functions / 2
            size *= functions / nodes
        operations = 4 * transform + 3 * 2 * batch * self.layer.weight.numel()
        traffic = 4 * self.u.nbytes + 3 * self.layer.weight.nbytes
        return Case(_label(self.shape), ours, contestants, operations if counted else 0, traffic)


def finite_rank(options: Options) -> Iterator[Case]:
    """FiniteRank, forward and backward"""
    on_cpu = options.device.type == "cpu"
    for shape in [QUICK_SHAPE] if options.quick else SHAPES:
        problem = _Problem(shape, options.device)
        matmul_target = 1.5 if on_cpu else None
        contestants = [
            Contestant("torch.matmul", problem.plain(baselines.truncated_matmul), matmul_target)
        ]
        if options.compiled:
            work = problem.plain(baselines.truncated_matmul, compiled=True)
            contestants.append(Contestant("torch.matmul, compiled", work, matmul_target))
        if options.has_neuralop:
            contestants.append(Contestant("SpectralConv", problem.peer(), 4 if on_cpu else 2.5))
        yield problem.case(contestants, counted=True)


def modes(options: Options) -> Iterator[Case]:
    """FiniteRank with up to all modes, forward and backward"""
    sweeps = [
        (32, 16, (4096,), (8, 64, 128, 256, 512, 1024, 4095)),
        (16, 16, (128, 128), (8, 32, 64, 96, 127)),
        (4, 8, (512, 512), (64, 128, 256, 511)),
        (2, 8, (64, 64, 64), (8, 32, 63)),
    ]
    for batch, channels, grid, counts in [(2, 2, (512,), (8, 511))] if options.quick else sweeps:
        for count in counts:
            problem = _Problem((batch, channels, grid, (count,) * len(grid)), options.device)
            contestants = [Contestant("torch.fft, by axis", problem.plain(baselines.full_fft), 0.9)]
            if len(grid) > 1:
                contestants.append(
                    Contestant("torch.fft, whole", problem.plain(baselines.whole_fft), 0.9)
                )
            yield problem.case(contestants, counted=False)


def _training_step(
    model: torch.nn.Module, forward: Callable[[Tensor], Tensor], u: Tensor, target: Tensor
) -> Work:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> Sequence[Tensor]:
        torch.nn.functional.mse_loss(forward(u), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        return ()

    return step


def training(options: Options) -> Iterator[Case]:
    """NeuralOperator of four layers, one AdamW step"""
    if not options.has_neuralop:
        return
    from neuralop.models import FNO

    batch, width, grid, counts = shape = QUICK_SHAPE if options.quick else SHAPES[1]
    u, target = torch.randn(2, batch, 1, *grid, device=options.device)
    model = fh.nn.NeuralOperator(1, 1, width, fh.bases.Fourier(counts)).to(options.device)
    contestants = []
    for name in ["FNO", "FNO, compiled"][: 1 + options.compiled]:
        fno = FNO(counts, 1, 1, width, use_channel_mlp=False).to(options.device)
        step = _training_step(fno, fno if name == "FNO" else torch.compile(fno), u, target)
        contestants.append(Contestant(name, step, 3 if options.device.type == "cpu" else None))
    yield Case(_label(shape), _training_step(model, model, u, target), contestants)

    fno, faster = (FNO(counts, 1, 1, width).to(options.device) for _ in range(2))
    fh.interop.accelerate(faster)
    original = Contestant("FNO with channel MLPs", _training_step(fno, fno, u, target))
    yield Case(
        "the same FNO after accelerate", _training_step(faster, faster, u, target), [original]
    )


def scattered(options: Options) -> Iterator[Case]:
    """analyze and synthesize on scattered points, forward and backward"""
    batch, channels, count, degree = (2, 4, 500, 5) if options.quick else (8, 32, 16384, 16)
    basis = fh.bases.Cosine((degree, degree))
    k = torch.arange(degree, device=options.device)
    u = torch.randn(batch, channels, count, device=options.device, requires_grad=True)

    def ours(domain: fh.Points) -> Tensor:
        return fh.synthesize(fh.analyze(u, basis, domain), basis, domain)

    def stored_matrix(domain: fh.Points) -> Tensor:
        x, y = (torch.cos(math.pi * k * domain.points[..., None]) * (1 + k.sign()).sqrt()).unbind(
            -2
        )
        matrix = (x[..., None] * y[..., None, :]).flatten(-2)
        return (u * domain.weights[..., None, :]) @ matrix @ matrix.mT

    for name, meshes in (("one mesh", ()), ("a mesh per sample", (batch,))):
        points = torch.rand(*meshes, count, 2, device=options.device)
        domain = fh.Points(points, torch.full_like(points[..., 0], 1 / count), (0, 1))
        works = [
            both_ways(functools.partial(f, domain), [u], u.detach()) for f in (ours, stored_matrix)
        ]
        label = f"{_label((batch, channels, (count,), basis.shape))}, {name}"
        yield Case(
            label,
            works[0],
            [Contestant("stored matrix", works[1])],
            4 * u.numel() * degree**2,
            4 * u.nbytes,
        )


GROUPS = {group.__name__: group for group in (finite_rank, modes, training, scattered)}
