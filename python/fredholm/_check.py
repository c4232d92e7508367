"""The `check` command: each op against its float64 twin on each back end, and a card's choices."""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from . import (
    Domain,
    Grid,
    Holder,
    Points,
    Sphere,
    __version__,
    bases,
    find_neighbors,
    force_path,
    gradient,
    kernel_integral,
    kernels,
    leray_schauder,
    nn,
    record_paths,
    solve,
)
from .ops.dispatch import availability, backend, trial
from .ops.spectral.block import Block, block
from .ops.summation.fast import MISSED


class _Precision(NamedTuple):
    name: str
    dtype: torch.dtype
    tolerance: float
    autocast: torch.dtype | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        setting = torch.backends.cuda.matmul
        previous = setting.fp32_precision
        setting.fp32_precision = "tf32" if self.name == "tf32" else "ieee"
        try:
            with torch.autocast("cuda", self.autocast) if self.autocast else nullcontext():
                yield
        finally:
            setting.fp32_precision = previous


_EXACT = [_Precision("float32", torch.float32, 1e-4), _Precision("float64", torch.float64, 1e-10)]
_ROUNDED = [  # on tensor cores
    _Precision("tf32", torch.float32, 2e-2),
    _Precision("bfloat16", torch.float32, 1e-1, torch.bfloat16),
    _Precision("float16", torch.float32, 2e-2, torch.float16),
]


def _cases() -> Iterator[tuple[str, torch.nn.Module, Domain, str]]:
    """Between them, forward and backward, these models run every kernel."""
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
        name = f"{type(basis).__name__} on {type(domain).__name__}{list(domain.shape)}"
        yield name, nn.NeuralOperator(2, 3, 7, basis, n_layers=2), domain, path
    few = Points(torch.rand(70, 2), torch.rand(70) / 35)
    for kernel, (radius, causal) in itertools.product(
        _kernels(), ((None, False), (None, True), (0.3, False))
    ):
        name = f"{type(kernel).__name__} with radius={radius}, causal={causal}"
        yield name, nn.KernelIntegral(kernel, radius=radius, causal=causal), few, "native"
    for copies, radius in itertools.product((1, 7), (None, 0.4)):
        name = f"a formula on {6 * copies} functions with radius={radius}"
        yield name, _Formula(copies, radius), few, "native"
    for dimension, (count, radius) in itertools.product((1, 2, 3), ((5, None), (60, 0.6))):
        name = f"the {count} nearest in {dimension} dimensions with radius={radius}"
        points = Points(torch.rand(70, dimension), torch.rand(70) / 35)
        yield name, _Nearest(count, radius), points, "native"
    for norm in (1, 2, 3, math.inf, Holder(0, 0.5)):
        yield f"leray_schauder with norm={norm}", _Blending(norm), few, "native"
    shell = torch.nn.functional.normalize(torch.randn(300, 3))
    surface = Points(shell, torch.rand(300) / 12, normals=shell)
    for kernel in (kernels.Laplace(), kernels.Laplace("double")):
        yield str(kernel), nn.KernelIntegral(kernel), surface, "native"
    plane = Points(torch.rand(300, 2), torch.rand(300) / 150)
    for kernel in (
        kernels.Matern(torch.nn.Parameter(torch.tensor(0.3)), 0.5),
        kernels.Linear(_bump),
    ):
        yield f"a fast sum of {type(kernel).__name__}", _FastSum(kernel), plane, "multipole"
    transformer = nn.MeshTransformer(2, 3, 18, dimension=2, n_layers=1, slices=20, heads=2)
    yield "MeshTransformer", transformer, cloud, "native"
    yield "SliceAttention", nn.SliceAttention(2, slices=5, heads=1), cloud, "native"
    yield "an FNO's block", _Block(), Grid((9, 14), rule="left"), "native"
    yield "gradient", _Gradient(), few, "native"
    yield "solve", _Equation(), few, "native"
    yield (
        "solve at low rank",
        _Equation(),
        Points(torch.rand(301, 1), torch.ones(301) / 301),
        "native",
    )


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


class _Nearest(torch.nn.Module):
    def __init__(self, count: int, radius: float | None) -> None:
        super().__init__()
        self.count, self.radius = count, radius

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        found = find_neighbors(domain, self.radius, count=self.count)
        return kernel_integral(kernels.Gaussian(0.5), u, domain, neighbors=found)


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


def _results(
    model: torch.nn.Module, u: Tensor, domain: Domain, device: torch.device, precision: _Precision
) -> list[Tensor]:
    model = copy.deepcopy(model).to(device, precision.dtype)
    u = u.to(device, precision.dtype, copy=True).requires_grad_()
    with precision.applied():
        out = model(u, domain.to(device) if isinstance(domain, Points) else domain)
        gradients = torch.autograd.grad(out.sin().sum(), [u, *model.parameters()])
    return [t.detach().cpu().double() for t in (out, *gradients)]


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _rounds(model: torch.nn.Module) -> bool:
    """Whether it has kernels with a form for tensor cores."""
    return any(isinstance(part, nn.OperatorLayer | torch.nn.Linear) for part in model.modules())


def _check_device(label: str, device: torch.device) -> bool:
    torch.manual_seed(0)
    worst: dict[str, float] = {}
    ops, passed = set(), True
    for name, model, domain, own_path in _cases():
        u = torch.randn(3, 2, *domain.shape)
        with force_path("reference"):
            expected = _results(model, u, domain, torch.device("cpu"), _EXACT[-1])
        precisions = _EXACT + (_ROUNDED if _has_tensor_cores(device) and _rounds(model) else [])
        paths = [own_path, "matmul"] if device.type == "cuda" else [own_path]
        for path, precision in itertools.product(paths, precisions):
            with force_path(path), record_paths() as taken:
                actual = _results(model, u, domain, device, precision)
            ops |= {op for op, used in taken if used not in ("matmul", "reference")}
            errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
            error = torch.stack(errors).max().item()
            worst[precision.name] = max(worst.get(precision.name, 0), error)
            if not error < precision.tolerance:
                print(f"{label}: MISMATCH of {error:.1e} in {precision.name} for {name}, {path}")
                passed = False
    errors_text = ", ".join(f"{error:.1e} in {name}" for name, error in worst.items())
    print(
        f"{label}: {'ok' if passed else 'FAILED'}; {len(ops)} native ops; largest error "
        f"{errors_text}",
        flush=True,
    )
    return passed


def _usual_calls(shrink: int) -> Iterator[tuple[torch.nn.Module, Domain, tuple[int, int]]]:
    """Models at the sizes of training, with their batch size and channels."""
    grid = Grid((128 // shrink,) * 2, rule="left")
    basis = bases.Fourier((max(2, 24 // shrink),) * 2)
    yield nn.NeuralOperator(1, 1, max(4, 64 // shrink), basis, n_layers=2), grid, (8, 1)
    count = 4096 // shrink
    cloud = Points(torch.rand(count, 2), torch.ones(count) / count, (0, 1))
    yield nn.FiniteRank(16, 16, bases.Cosine(basis.modes)), cloud, (8, 16)
    yield nn.KernelIntegral(kernels.Gaussian(0.1)), cloud, (1, 4)
    linear, gelu = torch.nn.Linear, torch.nn.GELU()
    net = torch.nn.Sequential(linear(36, 64), gelu, linear(64, 64), gelu, linear(64, 16))
    yield nn.KernelIntegral(kernels.MLP(net, output="diagonal"), radius=0.1), cloud, (1, 16)


def _print_choices(device: torch.device, shrink: int) -> None:
    precisions = [_EXACT[0], *(_ROUNDED[:2] if _has_tensor_cores(device) else [])]
    for (model, domain, sizes), precision in itertools.product(_usual_calls(shrink), precisions):
        _results(model, torch.randn(*sizes, *domain.shape), domain, device, precision)
    print(f"The trials' choices on {device}, with each path's milliseconds on a slice:")
    for outcome in trial.outcomes.values():
        if outcome.device == device:
            shape = "x".join(map(str, outcome.shapes[0]))
            times = ", ".join(f"{path} {1e3 * s:.3g}" for path, s in outcome.seconds.items())
            chosen = (*outcome.ranking, "reference")[0]
            print(f"  {outcome.op:<17}{outcome.precision:<10}{shape:<18}{chosen:<10}{times}")


def main(*, is_quick: bool = False) -> int:
    """With `is_quick`, the trials get tiny sizes."""
    sets, chosen = backend.module.instruction_sets(), backend.instruction_set
    print(f"fredholm {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"CPU kernels: {', '.join(sets)}; using {chosen}")
    print(
        f"CUDA kernels: {backend.module.cuda_architectures or 'not built'}; "
        f"{torch.cuda.device_count()} GPUs"
    )
    for problem in availability.problems(backend.module):
        print(f"CUDA is unavailable. {problem}")
    passed = []
    try:
        for backend.instruction_set in sets:
            passed.append(_check_device(f"cpu {backend.instruction_set}", torch.device("cpu")))
    finally:
        backend.instruction_set = chosen
    for index in range(torch.cuda.device_count()):
        card = torch.device("cuda", index)
        passed.append(_check_device(f"{card} {torch.cuda.get_device_name(index)}", card))
        _print_choices(card, shrink=32 if is_quick else 1)
    return 0 if all(passed) else 1
