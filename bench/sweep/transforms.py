"""analyze and synthesize, in each basis."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fredholm as fh

from .. import ducc
from ..case import Case
from ..transforms import there_and_back
from .rows import Draw, Rows, versus

rows = Rows()
_GRID, _POINTS, _SPHERE = (400, 160_000), (200, 60_000), (300, 60_000)


def _functions(basis: fh.bases.Basis, domain: fh.Domain, d: Draw) -> Tensor:
    units = torch.eye(math.prod(basis.shape), device=d.device).view(1, -1, *basis.shape)
    return fh.synthesize(units, basis, domain)[0].flatten(1)


@rows.add(
    "{}, a few modes on a grid",
    _GRID,
    covers="analyze synthesize",
    each=("Fourier", "Cosine", "Sine", "Legendre", "Product"),
)
def _few_modes(name: str, d: Draw) -> Case:
    kind, modes = getattr(fh.bases, name.replace("Product", "Cosine")), min(20, d.side // 2)
    basis = fh.bases.Product(kind(modes), kind(modes)) if name == "Product" else kind((modes,) * 2)
    rule = {"Fourier": "left", "Legendre": "gauss"}.get(name, "midpoint")
    u, line = d.function(grid := d.grid(rule)), fh.Grid(d.side, rule=rule)
    table = _functions(kind(modes), line, d)
    weighted = table * d.here(line.weights)
    ours = partial(there_and_back, u, basis, grid)
    return versus(ours, "matmul", lambda: table.T @ (weighted @ (u @ weighted.T)) @ table)


@rows.add("{}, all modes", (256, 360_000), each=("Cosine", "Sine"), peer="scipy")
def _all_modes(name: str, d: Draw) -> Case:
    from scipy.fft import dctn, dstn

    u, basis = d.function(d.grid("midpoint")), getattr(fh.bases, name)((d.side,) * 2)
    own = {"axes": (2, 3), "norm": "ortho", "workers": torch.get_num_threads()}
    other = partial(dctn if name == "Cosine" else dstn, u.numpy(), **own)
    return versus(
        partial(fh.analyze, u, basis), "SciPy", lambda: torch.from_numpy(other()), same=False
    )


@rows.add("Fourier, all modes", (256, 360_000))
def _all_waves(d: Draw) -> Case:
    u, basis = d.function(d.grid("left")), fh.bases.Fourier((d.side - 1,) * 2)
    return versus(
        partial(fh.analyze, u, basis), "torch.fft", partial(torch.fft.rfft2, u), same=False
    )


@rows.add("Wavelet, all modes", (256, 200_000), peer="pywt")
def _wavelets(d: Draw) -> Case:
    import pywt

    n = 1 << round(math.log2(d.side))
    u, basis = d.randn(4, d.channels, n, n), fh.bases.Wavelet((n, n))

    def other() -> Tensor:
        levels = pywt.fswavedecn(u.numpy(), "db2", "periodization", axes=(2, 3))
        return torch.from_numpy(levels.coeffs)

    return versus(partial(fh.analyze, u, basis), "PyWavelets", other, same=False)


@rows.add("{}, 64 functions on points", _POINTS, each=("Cosine", "Custom"))
def _stored(name: str, d: Draw) -> Case:
    u = d.function(mesh := d.cloud())
    basis: Any = fh.bases.Cosine((8, 8))
    table = _functions(basis, mesh, d)
    if name == "Custom":
        basis = fh.bases.Custom.from_values(table, mesh, orthonormalize=False)
    weighted = (table * mesh.weights).T.contiguous()
    return versus(
        partial(there_and_back, u, basis, mesh), "a stored matrix", lambda: u @ weighted @ table
    )


@rows.add("Fourier, many modes on points", _POINTS, peer="finufft")
def _nonuniform(d: Draw) -> Case:
    """FINUFFT keeps its plans, and takes two real channels at once."""
    import finufft

    u, basis = d.function(mesh := d.cloud(), 1), fh.bases.Fourier((d.side // 3,) * 2)
    own = {
        "eps": max(5e-6, 1e-7 * basis.shape[0]),
        "dtype": "complex64",
        "nthreads": torch.get_num_threads(),
    }
    count = max(1, d.channels // 2)
    plans = [finufft.Plan(kind, basis.shape, count, isign=2 * kind - 3, **own) for kind in (1, 2)]
    for plan in plans:
        plan.setpts(*(2 * math.pi * mesh.points).T.contiguous().numpy())

    def other() -> Tensor:
        x = u[0] * mesh.weights
        paired = torch.complex(x[:count], x[-count:]).squeeze(0).numpy()
        out = torch.from_numpy(plans[1].execute(plans[0].execute(paired))).view(count, -1)
        return torch.cat([out.real, out.imag])[None, : d.channels]

    return versus(partial(there_and_back, u, basis, mesh), "FINUFFT", other)


@rows.add("Harmonics on a Gauss sphere", (300, 200_000), peer="ducc0")
def _harmonics(d: Draw) -> Case:
    u = d.function(sphere := d.sphere(), 1)
    ours = partial(there_and_back, u, fh.bases.Harmonics(degree := sphere.shape[0]), sphere)
    return versus(
        ours,
        "ducc0",
        lambda: ducc.synthesized(ducc.analyzed(u), degree, sphere.shape).view(u.shape),
    )


@rows.add("Harmonics on points", _SPHERE, peer="ducc0")
def _harmonics_on_points(d: Draw) -> Case:
    u, degree = d.function(mesh := d.stations(), 1), d.side // 2

    def other() -> Tensor:
        terms = ducc.from_points(u * mesh.weights, degree, mesh.points)
        return ducc.at_points(terms, degree, mesh.points).view(u.shape)

    return versus(partial(there_and_back, u, fh.bases.Harmonics(degree), mesh), "ducc0", other)
