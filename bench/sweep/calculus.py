"""Integrals, norms, derivatives and resampling."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import fredholm as fh

from .. import ducc
from ..case import Case
from .rows import Draw, Rows, sparse_matrix, versus

rows = Rows()
_GRID, _MESH, _SPHERE = (256, 160_000), (200, 30_000), (300, 40_000)
_DERIVATIVES = ("gradient", "divergence", "curl", "laplacian")


@rows.add("integrate on {}", _GRID, each=("trapezoid", "sphere", "points"))
def _integrate(kind: str, d: Draw) -> Case:
    domain = d.domain(kind)
    u, weights = d.function(domain), d.here(domain.weights).flatten()
    return versus(partial(fh.integrate, u, domain), "a product", lambda: u.flatten(2) @ weights)


@rows.add("norm on {}, with backward", _GRID, each=("trapezoid", "sphere", "points"))
def _norm(kind: str, d: Draw) -> Case:
    u = d.function(domain := d.domain(kind))
    ours, other = partial(fh.norm, u, domain), lambda: u.flatten(1).norm(dim=1)
    return versus(ours, "Tensor.norm", other, does_less=True, trained=[u])


@rows.add("norm of order {}, with backward", _GRID, each=("1", "inf"))
def _other_norm(p: str, d: Draw) -> Case:
    u = d.function(grid := d.grid("trapezoid"))
    ours, other = partial(fh.norm, u, grid, float(p)), lambda: u.flatten(1).norm(float(p), dim=1)
    return versus(ours, "Tensor.norm", other, does_less=True, trained=[u])


@rows.add("relative_error, with backward", _GRID)
def _relative_error(d: Draw) -> Case:
    grid = d.grid("left")
    u, truth = d.function(grid), d.function(grid)

    def other() -> Tensor:
        out: Tensor = (u - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)
        return out

    ours = partial(fh.relative_error, u, truth, grid)
    return versus(ours, "Tensor.norm", other, does_less=True, trained=[u])


def _differences(u: Tensor, *axes: int) -> tuple[Tensor, ...]:
    return torch.gradient(u, spacing=1 / (u.shape[-1] - 1), dim=axes, edge_order=2)


@rows.add("Sobolev norm, with backward", _GRID)
def _sobolev(d: Draw) -> Case:
    u = d.function(grid := d.grid("trapezoid"))

    def other() -> Tensor:
        parts = [t.flatten(1).norm(dim=1) for t in (u, *_differences(u, 2, 3))]
        out: Tensor = torch.stack(parts).norm(dim=0)
        return out

    ours = partial(fh.norm, u, grid, fh.Sobolev(1))
    return versus(ours, "torch.gradient", other, does_less=True, trained=[u])


@rows.add("Holder norm", (60, 1500))
def _holder(d: Draw) -> Case:
    u = d.function(mesh := d.cloud(), 1)

    def other() -> Tensor:
        gaps = torch.cdist(mesh.points, mesh.points).sqrt().fill_diagonal_(1)
        return (torch.cdist(u.mT, u.mT, math.inf) / gaps).amax((1, 2)) + u.abs().amax((1, 2))

    return versus(partial(fh.norm, u, mesh, fh.Holder(0, 0.5)), "cdist", other, same=False)


def _operand(name: str, domain: fh.Domain, d: Draw, batch: int) -> Tensor:
    components = (domain.points.shape[-1],) * (name in ("divergence", "curl"))
    return d.randn(batch, d.channels, *components, *domain.shape)


@rows.add("{} on trapezoid", _GRID, each=_DERIVATIVES)
def _on_grid(name: str, d: Draw) -> Case:
    u = _operand(name, grid := d.grid("trapezoid"), d, 4)
    star = d.here(torch.tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]])).repeat(d.channels, 1, 1, 1)
    other = {
        "gradient": lambda: torch.stack(_differences(u, 2, 3), 2),
        "divergence": lambda: _differences(u[:, :, 0], 2)[0] + _differences(u[:, :, 1], 3)[0],
        "curl": lambda: _differences(u[:, :, 1], 2)[0] - _differences(u[:, :, 0], 3)[0],
        "laplacian": lambda: functional.conv2d(u, star, padding=1, groups=d.channels),
    }[name]
    return versus(partial(getattr(fh, name), u, grid), "differences", other, does_less=True)


@rows.add("{} on a periodic grid", _GRID, each=_DERIVATIVES)
def _on_periodic(name: str, d: Draw) -> Case:
    u, n = _operand(name, grid := d.grid("left"), d, 4), d.side
    k = 2 * math.pi * n * torch.fft.fftfreq(n, device=d.device)
    slopes = 1j * k * (2 * torch.arange(n, device=d.device) != n)
    x, y = slopes[:, None], slopes[: n // 2 + 1]
    both, square = torch.stack(torch.broadcast_tensors(x, y)), -(k[:, None] ** 2) - k[: len(y)] ** 2
    change = {
        "gradient": lambda s: s[:, :, None] * both,
        "divergence": lambda s: (s[:, :, 0] * x).addcmul_(s[:, :, 1], y),
        "curl": lambda s: (s[:, :, 1] * x).addcmul_(s[:, :, 0], -y),
        "laplacian": lambda s: s * square,
    }[name]
    ours = partial(getattr(fh, name), u, grid)
    return versus(ours, "torch.fft", lambda: torch.fft.irfft2(change(torch.fft.rfft2(u)), (n, n)))


@rows.add("{} on fixed points", _MESH, each=_DERIVATIVES)
def _on_points(name: str, d: Draw) -> Case:
    """The alternative has the fewest neighbours that a stable fit of second order takes."""
    u, near = _operand(name, mesh := d.cloud(), d, 4), fh.find_neighbors(mesh, count=12)
    x, y = (sparse_matrix(near, d.randn(12 * d.nodes), d.nodes) for _ in range(2))
    other = {"gradient": lambda: torch.stack([x(u), y(u)], 2), "laplacian": lambda: x(u)}.get(
        name, lambda: x(u[:, :, 0]) + y(u[:, :, 1])
    )
    return versus(partial(getattr(fh, name), u, mesh), "a sparse matrix", other, does_less=True)


@rows.add("{} on a sphere", _SPHERE, each=_DERIVATIVES, peer="ducc0")
def _on_sphere(name: str, d: Draw) -> Case:
    u = _operand(name, sphere := d.sphere(), d, 1)

    def other() -> Tensor:
        terms = ducc.analyzed(u) if u.dim() == 4 else ducc.analyzed(u[:, :, :2], spin=1)[:, :1]
        return ducc.synthesized(terms, sphere.shape[0], sphere.shape, slopes=name == "gradient")

    return versus(partial(getattr(fh, name), u, sphere), "ducc0", other, same=False)


@rows.add("resample between grids", (256, 90_000))
def _between_grids(d: Draw) -> Case:
    u, wanted = d.function(grid := d.grid("midpoint")), (d.side * 8 // 5,) * 2
    ours = partial(fh.resample, u, grid, fh.Grid(wanted, rule="midpoint"))
    other = partial(functional.interpolate, u, wanted, mode="bicubic")
    return versus(ours, "bicubic interpolate", other, same=False)


@rows.add("resample conservatively", _GRID)
def _conservative(d: Draw) -> Case:
    u, wanted = d.function(grid := d.grid("midpoint")), (d.side * 2 // 5,) * 2
    ours = partial(fh.resample, u, grid, fh.Grid(wanted, rule="midpoint"), method="conservative")
    other = partial(functional.interpolate, u, wanted, mode="area")
    return versus(ours, "interpolate by area", other, does_less=True)


@rows.add("resample between periodic grids", (256, 90_000))
def _between_periodic(d: Draw) -> Case:
    n = d.side | 1  # so that no mode is split
    u, m = d.function(grid := fh.Grid((n, n), rule="left")), n * 8 // 5

    def other() -> Tensor:
        low, high = torch.fft.rfft2(u, norm="forward").tensor_split([n // 2 + 1], 2)
        padded = torch.cat([functional.pad(low, (0, 0, 0, m - n)), high], 2)
        out: Tensor = torch.fft.irfft2(padded, (m, m), norm="forward")
        return out

    return versus(partial(fh.resample, u, grid, fh.Grid((m, m), rule="left")), "torch.fft", other)


@rows.add("resample a grid to points, {}", (256, 90_000), each=("cubic", "linear"))
def _from_grid(kind: str, d: Draw) -> Case:
    u, query = d.function(grid := d.grid("midpoint"), 1), d.cloud()
    places = (2 * query.points - 1).flip(1)[None, None]
    other = partial(functional.grid_sample, u, places, f"bi{kind}", "border", align_corners=False)
    ours = partial(fh.resample, u, grid, query, method=kind.replace("cubic", "auto"))
    return versus(ours, f"bi{kind} grid_sample", other, same=False)


@rows.add("resample a periodic grid to points", (256, 60_000), peer="finufft")
def _from_periodic(d: Draw) -> Case:
    import finufft

    n = d.side | 1
    u = d.function(grid := fh.Grid((n, n), rule="left"), 1)
    query = d._replace(nodes=2 * d.nodes).cloud()
    angles = (2 * math.pi * query.points.T).contiguous().numpy()
    options = {"eps": 2e-7 * max(n, 10), "isign": 1, "modeord": 1}

    def other() -> Tensor:
        modes = torch.fft.fft2(u[0], norm="forward").numpy()
        out = finufft.nufft2d2(*angles, modes, nthreads=torch.get_num_threads(), **options)
        return torch.from_numpy(out).real[None]

    return versus(partial(fh.resample, u, grid, query), "an FFT and FINUFFT", other)


@rows.add("resample a sphere to {}", _SPHERE, each=("points", "a sphere"), peer="ducc0")
def _from_sphere(kind: str, d: Draw) -> Case:
    u, more = d.function(sphere := d.sphere(), 1), d._replace(nodes=2 * d.nodes)
    query = more.stations() if kind == "points" else more.sphere()

    def other() -> Tensor:
        if kind == "points":
            return ducc.at_points(ducc.analyzed(u), sphere.shape[0], query.points)
        return ducc.synthesized(ducc.analyzed(u), sphere.shape[0], query.shape)

    return versus(partial(fh.resample, u, sphere, query), "ducc0", other, same=False)


@rows.add("resample fixed points to new ones", _MESH, peer="scipy")
def _from_points(d: Draw) -> Case:
    from scipy.interpolate import LinearNDInterpolator
    from scipy.spatial import Delaunay

    u, x = d.function(mesh := d.cloud(), 1), d.rand(d.nodes, 2)
    triangles = Delaunay(mesh.points.numpy())
    return versus(
        lambda: fh.resample(u, mesh, fh.Points(x.clone(), mesh.weights)),
        "SciPy on kept triangles",
        lambda: torch.from_numpy(LinearNDInterpolator(triangles, u[0].T.numpy())(x.numpy())),
        does_less=True,
    )
