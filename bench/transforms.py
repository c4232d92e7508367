"""The cases for the transforms that have libraries of their own: on the sphere, and non-uniform."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

import fredholm as fh

from . import ducc
from .case import Baseline, Case, Cases, Mode, Options, Source, as_written, both_ways
from .precision import FLOAT32


def there_and_back(u: Tensor, basis: fh.bases.Basis, domain: fh.Domain) -> Tensor:
    return fh.synthesize(fh.analyze(u, basis, domain), basis, domain)


def _by_tables(u: Tensor, sphere: fh.Sphere) -> Callable[[], Tensor]:
    """An FFT around the circles, and a batched product with one stored table for each order."""
    (degree, count), device = sphere.shape, u.device
    meridian, table = fh.Sphere((degree, 1), rule=sphere.rule), torch.zeros(degree, degree, degree)
    for n in range(degree):
        cosines = functional.pad(torch.eye(n + 1), (n * n + n, 0))[None]
        table[: n + 1, n] = fh.synthesize(cosines, fh.bases.Harmonics(n + 1), meridian)[0, :, :, 0]
    table[1:] /= math.sqrt(2)
    table, weighted = table.to(device), (table * meridian.weights).float().to(device)

    def forward() -> Tensor:
        waves = torch.view_as_real(torch.fft.rfft(u.flatten(0, 1), norm="forward")[..., :degree])
        by_order = waves.permute(2, 1, 0, 3).flatten(2)
        out = (table.mT @ (weighted @ by_order)).float().unflatten(2, (-1, 2)).permute(2, 1, 0, 3)
        waves = torch.view_as_complex(out.contiguous())
        return torch.fft.irfft(waves, count, norm="forward").view(u.shape)

    return forward


def _by_ducc(u: Tensor, grad: Tensor, sphere: fh.Sphere) -> Baseline:
    """It has no autograd, but the projection is its own adjoint under the weights."""
    weights = sphere.weights.float().view(sphere.shape)

    def projected(x: Tensor) -> Tensor:
        return ducc.synthesized(ducc.analyzed(x), sphere.shape[0], sphere.shape).view(x.shape)

    return Baseline(
        "ducc0",
        lambda: [projected(u), projected(grad / weights).mul_(weights)],
        source=Source.PEER,
        modes=Mode.EAGER,
        precisions=[FLOAT32],
        use=as_written,
    )


def _on_sphere(batch: int, channels: int, degree: int, options: Options) -> Case:
    domain = fh.Sphere((degree, 2 * degree), rule="gauss")
    u = torch.randn(batch, channels, *domain.shape, device=options.device, requires_grad=True)
    # Inductor generates no code for complex tensors.
    others = [Baseline("FFT and stored tables", _by_tables(u, domain), modes=Mode.EAGER)]
    if find_spec("torch_harmonics"):
        from torch_harmonics import InverseRealSHT, RealSHT

        there, back = (
            kind(*domain.shape, degree, degree, grid="legendre-gauss").to(options.device, u.dtype)
            for kind in (RealSHT, InverseRealSHT)
        )
        peer = Baseline(
            "torch-harmonics",
            lambda: back(there(u)),
            source=Source.PEER,
            modes=Mode.EAGER,
            precisions=[FLOAT32],
        )
        others.append(peer)
    grad = torch.randn_like(u)
    if find_spec("ducc0") and options.on_cpu:
        others.append(_by_ducc(u.detach(), grad, domain))
    ours = partial(there_and_back, u, fh.bases.Harmonics(degree), domain)
    return Case(ours, both_ways([u], grad), others, traffic=4 * u.nbytes)


def sphere(options: Options) -> Cases:
    """analyze and synthesize on a Gauss sphere at its full degree, forward and backward"""
    for batch, channels, degree in options.sized(
        quick=[(1, 2, 6)], cpu=[(1, 64, 128), (4, 64, 128), (2, 48, 90)], gpu=[(8, 64, 128)]
    ):
        name = f"{batch}, {channels}, {degree}x{2 * degree}"
        yield name, partial(_on_sphere, batch, channels, degree, options)


def _by_finufft(u: Tensor, grad: Tensor, domain: fh.Points, shape: tuple[int, ...]) -> Baseline:
    """Near its least error in float32, which is above ours.

    Its plans are kept, and each transform takes two channels.
    """
    import finufft

    angles = (2 * math.pi * domain.points).T.contiguous().numpy()
    settings = {"eps": 5e-6, "dtype": "complex64", "nthreads": torch.get_num_threads()}
    plans = [
        finufft.Plan(kind, shape, u.shape[1] // 2, isign=sign, **settings)
        for kind, sign in ((1, -1), (2, 1))
    ]
    for plan in plans:
        plan.setpts(*angles)

    def both(x: Tensor) -> Tensor:
        paired = torch.complex(*x[0].chunk(2)).squeeze(0).numpy()
        out = torch.from_numpy(plans[1].execute(plans[0].execute(paired)))
        return torch.cat([out.real, out.imag]).view(x.shape)

    return Baseline(
        "FINUFFT",
        lambda: [both(u.detach() * domain.weights), both(grad) * domain.weights],
        source=Source.PEER,
        modes=Mode.EAGER,
        use=as_written,
    )


def _on_points(channels: int, modes: tuple[int, ...], count: int, options: Options) -> Case:
    points = torch.rand(count, len(modes), device=options.device)
    domain = fh.Points(points, torch.full_like(points[:, 0], 1 / count), (0, 1))
    u, grad = torch.randn(2, 1, channels, count, device=options.device)
    basis = fh.bases.Fourier(modes)
    ours, use = partial(there_and_back, u.requires_grad_(), basis, domain), both_ways([u], grad)

    def directly(forward: Callable[[], Tensor]) -> Callable[[], list[Tensor | None]]:
        def work() -> list[Tensor | None]:
            with fh.force_path("native"):
                return list(use(forward)())

        return work

    others = [
        Baseline("our direct sum", ours, source=Source.FREDHOLM, modes=Mode.EAGER, use=directly)
    ]
    if find_spec("finufft") and options.on_cpu:
        others.append(_by_finufft(u, grad, domain, basis.shape))
    return Case(ours, use, others, precisions=[FLOAT32])


def nonuniform(options: Options) -> Cases:
    """analyze and synthesize with many Fourier modes on scattered points, forward and backward"""
    count = options.sized(quick=300, cpu=100_000, gpu=1_000_000)
    for modes in [(8, 8)] if options.quick else [(64, 64), (32, 32, 32)]:
        for channels in (2, 16):
            name = f"{channels} channels, {count} points; {'x'.join(map(str, modes))}"
            yield name, partial(_on_points, channels, modes, count, options)


GROUPS = {"sphere": sphere, "nonuniform": nonuniform}
