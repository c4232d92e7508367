"""`Patches`: a partition of unity over the points of a domain."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.checks import check_count, check_positive, check_real, real_part, widened
from ...domains import Domain, Points
from ...domains.domain import check_domain, check_function, check_same_space
from ..dispatch.torch_state import may_vary
from .boxes import Array, Cover, cover_of

_MOST_ENTRIES = 1 << 31


class _Layout(NamedTuple):
    """Points count through all meshes."""

    indices: Tensor  # (patches, m): each one's points, and then any as padding
    is_real: Tensor
    corners: Tensor  # of `Cover`, for all meshes
    margins: Tensor


class Patches:
    """Cuts a domain into `count` overlapping boxes with about equally many points.

    `split` gives each patch's part of a function, and `blend` joins any results on the patches
    with weights that sum to 1. Those fall to 0 at a patch's rim, have three continuous
    derivatives in space, and are differentiable in the domain's points.

    Args:
        growth: a patch holds about that many times its even share of the points.

    Attributes:
        boxes: (count, d, 2), the patches' bounds within those of the points. A batch of meshes has
            `count` of them for each mesh.

    >>> u, line = torch.arange(8.0).view(1, 1, 8), fh.Grid(8, rule="midpoint")
    >>> patches = fh.Patches(line, 2)
    >>> parts, meshes = patches.split(u)
    >>> parts[:, 0]
    tensor([[0., 1., 2., 3., 4., 5.],
            [2., 3., 4., 5., 6., 7.]])
    >>> torch.allclose(patches.blend(parts), u)
    True
    """

    def __init__(self, domain: Domain, count: int, growth: float = 1.5) -> None:
        check_domain("domain", domain)
        self.count, self.growth = check_count("count", count), check_positive("growth", growth)
        if self.growth < 1:
            raise ValueError(
                f"growth is {growth}, but patches need at least 1 to cover the domain."
            )
        clouds = _clouds(domain)
        if (fewest := min(len(present) for _, present in clouds)) < self.count:
            raise ValueError(
                f"count is {count}, but the domain has a mesh of {fewest} points. Ask for at most "
                "that many patches."
            )
        if (
            entries := min(self.growth, self.count) * len(clouds) * math.prod(domain.shape)
        ) > _MOST_ENTRIES:
            raise ValueError(
                f"growth is {growth}, with which the patches would hold {entries:.2g} points in "
                "all; the limit is 2**31. Use a smaller growth."
            )
        self._covers, members = zip(
            *[cover_of(x, self.count, self.growth) for x, _ in clouds], strict=True
        )
        boxes = [
            cover.grown.clip(x.min(1), x.max(1))
            for cover, (x, _) in zip(self._covers, clouds, strict=True)
        ]
        self.boxes = torch.from_numpy(np.concatenate(boxes)).mT.to(domain.points).detach()
        self._place(domain, clouds, list(self._covers), list(members))

    def on(self, query: Domain) -> "Patches":
        """The same patches and weights on other points, wherever those lie."""
        check_same_space(self.domain, query)
        clouds, covers = _clouds(query), list(self._covers)
        if 1 != len(covers) != len(clouds) != 1:
            raise ValueError(
                f"query has {len(clouds)} meshes, but the patches are of {len(covers)}. Give one "
                "mesh, or as many."
            )
        meshes, other = max(len(covers), len(clouds)), copy.copy(self)
        clouds, covers = clouds * (meshes // len(clouds)), covers * (meshes // len(covers))
        members = [cover.members(x) for cover, (x, _) in zip(covers, clouds, strict=True)]
        other._place(query, clouds, covers, members)
        return other

    def split(self, u: Tensor) -> tuple[Tensor, Points]:
        """From (batch, channels, *domain.shape) to (batch * count, channels, m), and their meshes.

        A sample's patches follow each other. Each has its points' own weights, and the domain's
        bounds. The smaller ones are padded with absent points.
        """
        check_function(real_part(u), self.domain)
        layout, copies = self._layout(u.device), self._copies(len(u), "u", u)
        rows = u.flatten(2).unflatten(0, (copies, self._meshes)).transpose(1, 2).flatten(2)
        parts = rows.index_select(2, layout.indices.flatten()).unflatten(2, layout.indices.shape)
        parts = torch.where(layout.is_real, parts, 0).transpose(1, 2).flatten(0, 1).contiguous()
        return parts, self._kept(("meshes", u.device, copies), lambda: self._parts(layout, copies))

    def blend(self, parts: Tensor) -> Tensor:
        """From (batch * count, channels, m) to (batch, channels, *domain.shape)."""
        m, shape = self._first.indices.shape[1], tuple(getattr(parts, "shape", ()))
        if len(shape) != 3 or shape[0] % self.count != 0 or shape[2] != m:
            raise ValueError(
                f"parts has shape {shape}, but it must be (batch * {self.count}, channels, {m}), "
                "as split gives it. Join the results of all patches with torch.cat."
            )
        if isinstance(parts, Tensor) and parts.is_complex():
            return torch.complex(self.blend(parts.real), self.blend(parts.imag))
        check_real("parts", parts)
        layout, copies = (
            self._layout(parts.device),
            self._copies(shape[0] // self.count, "parts", parts),
        )
        values = widened(parts).unflatten(0, (copies, len(layout.indices))).transpose(1, 2)
        key = ("weights", values.device, values.dtype)
        weights = self._kept(key, lambda: self._weights(layout).to(values.dtype))
        terms = (values.where(weights != 0, 0) * weights).flatten(2)
        out = terms.new_zeros(copies, shape[1], self._meshes * math.prod(self.domain.shape))
        out = out.index_add(2, layout.indices.flatten(), terms)
        out = out.unflatten(2, (self._meshes, *self.domain.shape)).transpose(1, 2)
        return out.flatten(0, 1).contiguous().to(parts.dtype)

    def __repr__(self) -> str:
        return (
            f"Patches({self.domain}, {self.count}, of up to {self._first.indices.shape[1]} points)"
        )

    def _place(
        self,
        domain: Domain,
        clouds: list[tuple[Array, Array]],
        covers: list[Cover],
        members: list[list[Array]],
    ) -> None:
        self.domain, self._meshes, n = domain, len(clouds), math.prod(domain.shape)
        lists = [
            present[own] + k * n for k, (_, present) in enumerate(clouds) for own in members[k]
        ]
        sizes, points = np.array([*map(len, lists)]), np.concatenate(lists)
        is_real = np.arange(max(1, sizes.max())) < sizes[:, None]
        indices = np.zeros(is_real.shape, int)
        indices[is_real] = points
        indices = np.where(is_real, indices, indices[:, :1])
        boxes = [np.concatenate(own) for own in [*zip(*covers, strict=True)][2:]]
        arrays = (indices, is_real, *boxes)
        with torch.inference_mode(False):
            self._first = _Layout(*map(torch.from_numpy, arrays))
        self._known: dict[Any, Any] = {}

    def _copies(self, batch: int, name: str, t: Tensor) -> int:
        """How many samples share each mesh."""
        if 1 != self._meshes != batch:
            raise ValueError(
                f"{name} has shape {tuple(t.shape)}, which is for {batch} samples, but the patches "
                f"are of {self._meshes} meshes. Give one sample for each."
            )
        return batch // self._meshes

    def _layout(self, device: torch.device) -> _Layout:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        layout: _Layout = self._kept(
            device,
            lambda: _Layout(
                *[t.to(device, dtype if t.is_floating_point() else t.dtype) for t in self._first]
            ),
        )
        return layout

    def _kept(self, key: Any, make: Callable[[], Any]) -> Any:
        """What follows from points with derivatives is made anew, and so has a graph of its own."""
        if torch.compiler.is_compiling() or any(
            t.requires_grad or may_vary(t) for t in self.domain._leaves()
        ):
            return make()
        if key not in self._known:
            with torch.inference_mode(False):
                self._known[key] = make()
        return self._known[key]

    def _leaves(self, device: torch.device) -> list[Tensor]:
        """The points, weights and normals of all meshes, each with one row for a point."""
        points, weights, *normals = self.domain._as_points(device)._leaves()
        leaves = (points, weights[..., None], *normals)
        return [t.to(device).expand(self._meshes, -1, -1).flatten(0, 1) for t in leaves]

    def _parts(self, layout: _Layout, copies: int) -> Points:
        points, weights, *normals = (t[layout.indices] for t in self._leaves(layout.indices.device))
        leaves = [points, weights[..., 0].where(layout.is_real, 0), *normals]
        leaves = [t.expand(copies, *t.shape).flatten(0, 1) for t in leaves]
        meshes = self.domain._as_points(points.device)._with_tensors(leaves, None)
        meshes._rounding()
        return meshes

    def _weights(self, layout: _Layout) -> Tensor:
        """Shaped like the indices, with 0 in the padding."""
        points = self._leaves(layout.indices.device)[0]
        margins, bumps = layout.margins[:, None], layout.is_real.to(layout.margins.dtype)
        for x, corners in zip(points.T, layout.corners.permute(2, 1, 0)[..., None], strict=True):
            along = x[layout.indices].to(margins.dtype)
            for depths in (along - corners[0], corners[1] - along):
                bumps = bumps * _step((depths.where(layout.is_real, 0) / margins).clamp(-1, 1))
        totals = bumps.new_zeros(len(points)).index_add(
            0, layout.indices.flatten(), bumps.flatten()
        )
        return bumps / totals[layout.indices].where(layout.is_real, 1)


def _step(t: Tensor) -> Tensor:
    """From 0 at -1 to 1 at 1, with three derivatives that vanish at both."""
    return (1 + t).square().square() * (0.5 + t * (-29 / 32 + t * (5 / 8 - 5 / 32 * t)))


def _clouds(domain: Domain) -> list[tuple[Array, Array]]:
    """Each mesh's present points as (d, n) in float64, and their numbers."""
    mesh = domain._as_points(domain.points.device)
    points = mesh.points.detach().cpu().double().expand(domain._meshes(), -1, -1).numpy()
    present = mesh._present().cpu().expand(len(points), -1).numpy()
    return [(x[own].T.copy(), np.flatnonzero(own)) for x, own in zip(points, present, strict=True)]
