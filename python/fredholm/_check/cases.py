"""The models that the check runs."""

import itertools
import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from .. import (
    Domain,
    Grid,
    Holder,
    Neighbors,
    Points,
    Sphere,
    bases,
    epsilon_net,
    find_neighbors,
    gradient,
    kernel_integral,
    kernels,
    leray_schauder,
    nn,
    norm,
    record_paths,
    resample,
    solve,
)
from ..ops.spectral.block import Block, block
from ..ops.summation.fast import MISSED


class Case(NamedTuple):
    name: str
    model: torch.nn.Module
    domain: Domain
    path: str = "native"  # on which it reaches its kernels
    sizes: tuple[int, int] = (3, 2)  # its batch and channels

    def input(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(*self.sizes, *self.domain.shape, generator=generator)


def small() -> Iterator[Case]:
    """Between them, forward and backward, these run every kernel."""
    cloud = Points(torch.rand(3, 150, 2), torch.rand(3, 150) / 75, (0, 1))
    for basis, domain, path in (
        (bases.Fourier((6, 8)), Grid((21, 34), rule="left"), "native"),
        (bases.Fourier((12, 9)), Grid((12, 9), rule="left"), "fft"),
        (bases.Cosine((3, 4, 5)), Grid((6, 7, 9), rule="midpoint"), "native"),
        (bases.Legendre(9), Grid(301, rule="gauss"), "native"),
        (bases.Wavelet(12), Grid(64, rule="left"), "native"),
        (bases.Sine((4, 5)), cloud, "native"),
        (bases.Legendre((4, 5)), cloud, "native"),
        (bases.Wavelet((4, 5), "db4"), cloud, "native"),
        (bases.Product(bases.Fourier(6), bases.Sine(5)), cloud, "fft"),
        (bases.Harmonics(11), Sphere((37, 24), rule="gauss"), "native"),
    ):
        if isinstance(basis, bases.Wavelet) and not find_spec("pywt"):
            continue
        name = f"{type(basis).__name__} on {type(domain).__name__}{list(domain.shape)}"
        yield Case(name, nn.NeuralOperator(2, 3, 7, basis, n_layers=2), domain, path)
    few = Points(torch.rand(70, 2), torch.rand(70) / 35)
    for kernel, (radius, causal) in itertools.product(
        _kernels(), ((None, False), (None, True), (0.3, False))
    ):
        form = f" to a {kernel.output}" if hasattr(kernel, "output") else ""
        name = f"{type(kernel).__name__}{form} with radius={radius}, causal={causal}"
        yield Case(name, nn.KernelIntegral(kernel, radius=radius, causal=causal), few)
    for copies, radius in itertools.product((1, 7), (None, 0.4)):
        name = f"a formula on {6 * copies} functions with radius={radius}"
        yield Case(name, _Formula(copies, radius), few)
    for reduce, radius in (("logsumexp", None), ("max", 0.4)):
        layer = nn.KernelIntegral(kernels.Linear(_bump), radius=radius, reduce=reduce)
        yield Case(f"{reduce} with radius={radius}", layer, few)
    yield Case("Softmax", nn.KernelIntegral(kernels.Softmax(kernels.Gaussian(0.2))), few)
    local = nn.KernelIntegral(kernels.Attention(2), count=9, periodic=True)
    yield Case("Attention over the nearest", local, cloud)
    yield Case("messages", _Messages(), few)
    yield Case("the largest message", _Largest(), few)
    for dimension, (count, radius) in itertools.product((1, 2, 3), ((5, None), (60, 0.6))):
        name = f"the {count} nearest in {dimension} dimensions with radius={radius}"
        points = Points(torch.rand(70, dimension), torch.rand(70) / 35)
        yield Case(name, _Nearest(count, radius), points)
    for kind in (1, 2, 3, math.inf, Holder(0, 0.5)):
        yield Case(f"leray_schauder with norm={kind}", _Blending(kind), few)
    shell = torch.nn.functional.normalize(torch.randn(300, 3))
    surface = Points(shell, torch.rand(300) / 12, normals=shell)
    for kernel in (kernels.Laplace(), kernels.Laplace("double")):
        yield Case(str(kernel), nn.KernelIntegral(kernel), surface)
    plane = Points(torch.rand(300, 2), torch.rand(300) / 150)
    for kernel in (
        kernels.Matern(torch.nn.Parameter(torch.tensor(0.3)), 0.5),
        kernels.Linear(_bump),
    ):
        yield Case(f"a fast sum of {type(kernel).__name__}", _FastSum(kernel), plane, "multipole")
    transformer = nn.MeshTransformer(2, 3, 18, dimension=2, n_layers=1, slices=20, heads=2)
    yield Case("MeshTransformer", transformer, cloud)
    yield Case("SliceAttention", nn.SliceAttention(2, slices=5, heads=1), cloud)
    yield Case("an FNO's block", _Block(), Grid((9, 14), rule="left"))
    yield Case("gradient", _Gradient(), few)
    yield Case("gradient on a grid", _Gradient(), Grid((9, 21), rule="trapezoid"))
    nodes = torch.arange(64).view(8, 8)
    quads = torch.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], 2)
    mesh = Points.from_mesh(Grid((8, 8), rule="gauss").points.float(), {"quad": quads.view(-1, 4)})
    yield Case("resample", _Resampled(), mesh)
    yield Case("resample from a grid", _AtPoints(), Grid((7, 3, 9), rule="midpoint"))
    yield Case("a net, and its norms", _Net(), few)
    yield Case("a Gaussian process", _Posterior(), few)
    yield Case("solve", _Equation(), few)
    line = Points(torch.rand(301, 1), torch.ones(301) / 301)
    yield Case("solve at low rank", _Equation(), line)


def at_training_size(shrink: int) -> Iterator[Case]:
    """Only these fill a card, and so make a block of a backward kernel walk over several tiles."""
    grid, count = Grid((128 // shrink,) * 2, rule="left"), 4096 // shrink
    basis, width = bases.Fourier((max(2, 24 // shrink),) * 2), max(4, 64 // shrink)
    operator = nn.NeuralOperator(1, 1, width, basis, n_layers=2)
    yield Case("NeuralOperator", operator, grid, sizes=(8, 1))
    cloud = Points(torch.rand(count, 2), torch.ones(count) / count, (0, 1))
    layer = nn.FiniteRank(16, 16, bases.Cosine(basis.modes))
    yield Case("FiniteRank on Points", layer, cloud, sizes=(8, 16))
    yield Case("Gaussian", nn.KernelIntegral(kernels.Gaussian(0.1)), cloud, sizes=(1, 4))
    linear, gelu = torch.nn.Linear, torch.nn.GELU()
    net = torch.nn.Sequential(linear(36, 64), gelu, linear(64, 64), gelu, linear(64, 16))
    integral = nn.KernelIntegral(kernels.MLP(net, output="diagonal"), radius=0.1)
    yield Case("MLP", integral, cloud, sizes=(1, 16))
    transformer = nn.MeshTransformer(1, 1, width, dimension=2, n_layers=1, heads=2)
    yield Case("MeshTransformer", transformer, grid, sizes=(8, 1))


class _Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = [(5, 2), (5,), (3, 5, 9, 14), (3, 5), (3,), (5, 3), (5,), (5, 2)]
        self.tensors = torch.nn.ParameterList([torch.randn(shape) / 2 for shape in shapes])

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        return block(Block._make((u, *self.tensors, "", "gelu tanh silu", [0.0] * 3)), "float32")


class _Equation(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        kernel = kernels.Hammerstein(kernels.Gaussian(0.2), lambda v: -10 * v.tanh())
        # This is no contraction, so it converges only if the acceleration is right.
        return solve(kernel, u, domain, method="anderson", throw=False).value


class _Net(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        radii = epsilon_net(u.flatten(0, 1).T, None, count=9, return_radii=True)[1]
        return norm(u, domain)[:, None] * radii


class _Posterior(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        process = nn.GaussianProcess(kernels.Matern(0.2, 1.5), noise=0.5)
        return process.posterior(u, domain).mean()


class _Formula(torch.nn.Module):
    """The copies of u and the radius decide which kernel a card generates."""

    def __init__(self, copies: int, radius: float | None) -> None:
        super().__init__()
        self.copies, self.radius = copies, radius
        self.stretch = torch.nn.Parameter(torch.rand(2) + 1)

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        def yukawa(x: Tensor, y: Tensor) -> Tensor:
            r = ((x * self.stretch - y).square().sum(-1) + 0.1).sqrt()
            return torch.exp(-1.7 * r) / r

        u = torch.cat([u.roll(k, 2) for k in range(self.copies)])
        return kernel_integral(kernels.Linear(yukawa), u, domain, causal=True, radius=self.radius)


class _FastSum(torch.nn.Module):
    """A wrong kernel fails the sum's own check, and the exact sum would then hide it."""

    def __init__(self, kernel: kernels.Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        tol = 1e-5 if u.dtype == torch.float32 else 1e-11
        with record_paths() as taken:
            out = kernel_integral(self.kernel, u, domain, tol=tol)
        has_missed = any(getattr(path, "reason", None) == MISSED for _, path in taken)
        return out * math.nan if has_missed else out


def _bump(x: Tensor, y: Tensor) -> Tensor:
    return torch.exp(-3 * (x - y).norm(dim=-1))


class _Gradient(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        return gradient(u, domain) / 30


class _Resampled(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        return resample(u, domain, Grid((9, 7), rule="midpoint"))


class _AtPoints(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        x = (torch.arange(450, device=u.device) ** 2 % 1021).to(u.dtype).view(-1, 3) / 1024
        return resample(u, domain, Points(x, torch.ones_like(x[:, 0])))


class _Nearest(torch.nn.Module):
    def __init__(self, count: int, radius: float | None) -> None:
        super().__init__()
        self.count, self.radius = count, radius

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        found = find_neighbors(domain, self.radius, count=self.count)
        return kernel_integral(kernels.Gaussian(0.5), u, domain, neighbors=found)


class _Messages(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear, norm = torch.nn.Linear, torch.nn.LayerNorm
        net = torch.nn.Sequential(linear(7, 20), norm(20), torch.nn.SiLU(), linear(20, 9), norm(9))
        self.layer = nn.KernelIntegral(kernels.MLP(net, ("x-y", "edge", "u_y")))
        self.values = torch.nn.Parameter(torch.randn(1, 3, 300))

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        steps = torch.arange(300, device=u.device)
        graph = Neighbors.from_edges(torch.stack([steps, steps * steps]) % u.shape[2], domain)
        out: Tensor = self.layer(u, domain, neighbors=graph, edge_values=self.values)
        return out


class _Largest(_Messages):
    """Without products, whose rounding could change a winner."""

    def __init__(self) -> None:
        super().__init__()
        kernel = kernels.MLP(torch.nn.Sequential(torch.nn.Tanh()), ("edge", "u_y"))
        self.layer = nn.KernelIntegral(kernel, reduce="max")

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        return super().forward(u, domain).clamp(min=-2)  # for the queries without an edge


class _Blending(torch.nn.Module):
    def __init__(self, norm: float | Holder) -> None:
        super().__init__()
        self.norm = norm
        self.centers = torch.nn.Parameter(torch.randn(9, 2, 70))
        self.radii = torch.nn.Parameter(torch.rand(9) + 1)
        self.density = torch.nn.Parameter(torch.rand(70) + 0.5) if norm in (1, 2, 3) else 1

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        u = torch.cat([u, u.flip(2), self.centers[:2] + u[:2] / 10])
        domain = Points(domain.points.to(u.dtype), domain.weights * self.density)
        return leray_schauder(u, self.centers, domain, self.radii, norm=self.norm, outside="widen")


def _kernels() -> Iterator[kernels.Kernel]:
    lengths = torch.nn.Parameter(torch.tensor([0.2, 0.4]))
    yield from (kernels.Gaussian(lengths), kernels.Matern(lengths, 1.5), kernels.Wendland(lengths))
    for output, count in (("diagonal", 2), ("matrix", 6)):
        sizes = (torch.nn.Linear(*pair) for pair in ((8, 20), (20, 40), (40, count)))
        net = torch.nn.Sequential(
            next(sizes), torch.nn.GELU(), next(sizes), torch.nn.Tanh(), next(sizes)
        )
        yield kernels.MLP(net, output=output)
