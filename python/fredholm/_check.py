"""The `check` command: every native op against its float64 twin, on every back end present."""

import copy
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import (
    Domain,
    Grid,
    Holder,
    Points,
    __version__,
    bases,
    force_path,
    kernels,
    leray_schauder,
    nn,
    record_paths,
    solve,
)
from .ops import availability, backend

_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}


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
    ):
        name = f"{type(basis).__name__} on {type(domain).__name__}{list(domain.shape)}, {path}"
        yield name, nn.NeuralOperator(2, 3, 7, basis, n_layers=2), domain, path
    few = Points(torch.rand(70, 2), torch.rand(70) / 35)
    for kernel, (radius, causal) in itertools.product(
        _kernels(), ((None, False), (None, True), (0.3, False))
    ):
        name = f"{type(kernel).__name__} with radius={radius}, causal={causal}"
        yield name, nn.KernelIntegral(kernel, radius=radius, causal=causal), few, "native"
    for norm in (1, 2, 3, math.inf, Holder(0, 0.5)):
        yield f"leray_schauder with norm={norm}", _Blending(norm), few, "native"
    yield "solve", _Equation(), few, "native"
    yield (
        "solve at low rank",
        _Equation(),
        Points(torch.rand(301, 1), torch.ones(301) / 301),
        "native",
    )


class _Equation(torch.nn.Module):
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        kernel = kernels.Hammerstein(kernels.Gaussian(0.2), lambda v: -10 * v.tanh())
        # This is no contraction, so it converges only if the acceleration is right.
        return solve(kernel, u, domain, method="anderson", throw=False).value


class _Blending(torch.nn.Module):
    def __init__(self, norm: float | Holder) -> None:
        super().__init__()
        self.norm = norm
        self.centers = torch.nn.Parameter(torch.randn(9, 2, 70))
        self.radii = torch.nn.Parameter(torch.rand(9) + 1)

    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        u = torch.cat([u, u.flip(2), self.centers[:2] + u[:2] / 10])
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
    model: torch.nn.Module, u: Tensor, domain: Domain, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    model, u = (
        copy.deepcopy(model).to(device, dtype),
        u.to(device, dtype, copy=True).requires_grad_(),
    )
    out = model(u, domain.to(device) if isinstance(domain, Points) else domain)
    gradients = torch.autograd.grad(out.sin().sum(), [u, *model.parameters()])
    return [t.detach().cpu().double() for t in (out, *gradients)]


def _check_device(label: str, device: torch.device) -> bool:
    torch.manual_seed(0)
    worst, ops, passed = dict.fromkeys(_TOLERANCE, 0.0), set(), True
    for name, model, domain, path in _cases():
        u = torch.randn(3, 2, *domain.shape)
        with force_path("reference"):
            expected = _results(model, u, domain, torch.device("cpu"), torch.float64)
        for dtype, tolerance in _TOLERANCE.items():
            with force_path(path), record_paths() as taken:
                actual = _results(model, u, domain, device, dtype)
            ops |= {op for op, used in taken if used != "reference"}
            errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
            error = torch.stack(errors).max().item()
            worst[dtype] = max(worst[dtype], error)
            if not error < tolerance:
                print(f"{label}: MISMATCH of {error:.1e} in {dtype} for {name}")
                passed = False
    errors_text = ", ".join(f"{error:.1e} in {dtype}" for dtype, error in worst.items())
    print(
        f"{label}: {'ok' if passed else 'FAILED'}; {len(ops)} native ops; largest error "
        f"{errors_text}"
    )
    return passed


def main() -> int:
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
        passed.append(
            _check_device(
                f"cuda:{index} {torch.cuda.get_device_name(index)}", torch.device("cuda", index)
            )
        )
    return 0 if all(passed) else 1
