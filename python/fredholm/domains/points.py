"""Scattered points with weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .cells import Cells
from .checks import (
    Bounds,
    BoundsLike,
    check_bounds,
    check_real,
    holds,
    holds_without_waiting,
    widened,
    working_dtype,
)
from .domain import Domain, box_from_key, box_key
from .rounding import Rounding, points_rounding
from .volumes import mesh_weights, voronoi_volumes


class Points(Domain):
    """Scattered points with quadrature weights, differentiable in both.

    Args:
        points: (n, d), or (batch, n, d) for a mesh per sample.
        weights: (n,) or (batch, n). A weight of 0 marks an absent point, whose coordinates and
            values are ignored; pad unequal meshes with such points.
        bounds: the box that holds the points: one (low, high) pair, or one per axis. Spectral ops
            need it.

    >>> y = torch.tensor([[0.0], [0.25], [1.0]])
    >>> fh.integrate(y.T[None], fh.Points(y, torch.tensor([0.125, 0.5, 0.375])))
    tensor([[0.5000]])
    """

    _decided: Rounding | None = None
    _cells: tuple[Cells | None, ...] = (None,)  # shared by all meshes, or one entry for each
    _has_first_fit: bool = False  # set on domains from old checkpoints

    def __init__(self, points: Tensor, weights: Tensor, bounds: BoundsLike | None = None) -> None:
        _check_points("points", points)
        check_real("weights", weights)
        if (
            weights.dim() not in (1, 2)
            or weights.shape[-1] != points.shape[-2]
            or (
                points.dim() == 3
                and weights.dim() == 2
                and points.shape[0] not in (1, weights.shape[0])
            )
        ):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)} but points has {tuple(points.shape)}. "
                "Give one weight per point, as (n,) or (batch, n)."
            )
        if weights.device != points.device:
            raise ValueError(
                f"weights is on {weights.device} but points is on {points.device}. Move one of "
                "them."
            )
        box = None if bounds is None else check_bounds(bounds, points.shape[-1])
        self._fill(widened(points), _checked_weights(points, widened(weights), box), box)
        self._rounding()  # now, since a compiled function cannot read the points

    @classmethod
    def from_samples(cls, points: Tensor, bounds: BoundsLike | None = None) -> "Points":
        """Weights each point by the volume of its Voronoi cell, for samples that fill a box.

        The cells are cut to `bounds`, or else to the smallest box around the points. They are exact
        in one dimension and within a few percent otherwise; they always sum to the box's volume.
        The weights are constants. The cost grows with the square of the number of points.

        >>> fh.Points.from_samples(torch.tensor([[0.0], [0.25], [1.0]])).weights
        tensor([0.1250, 0.5000, 0.3750])
        """
        _check_points("points", points)
        checked = cls(points, points.new_ones(points.shape[:-1]), bounds)
        volumes = torch.empty_like(checked.weights)
        meshes = checked.points.detach()
        for out, mesh in zip(
            *((volumes, meshes) if points.dim() == 3 else ([volumes], [meshes])), strict=True
        ):
            out.copy_(voronoi_volumes(mesh, checked.bounds))
        return cls(points, volumes, bounds)

    @classmethod
    def from_mesh(
        cls, vertices: Tensor, cells: Tensor, bounds: BoundsLike | None = None
    ) -> "Points":
        """Shares each simplex's length, area or volume equally among its vertices.

        `vertices` is (n, d) or (batch, n, d), and `cells` is (count, k) indices with k = 2 for
        segments, 3 for triangles and 4 for tetrahedra. The weights are differentiable.

        >>> corners = torch.tensor([[0.0, 0.0], [3.0, 0.0], [0.0, 2.0]])
        >>> fh.Points.from_mesh(corners, torch.tensor([[0, 1, 2]])).weights
        tensor([1., 1., 1.])
        """
        _check_points("vertices", vertices)
        mesh = cls(vertices, mesh_weights(widened(vertices), cells), bounds)
        if holds(cells >= 0):
            block = np.array(cells.cpu().tolist(), dtype=np.int64).reshape(cells.shape)
            object.__setattr__(mesh, "_cells", (Cells(cells.shape[1] - 1, (block,)),))
        return mesh

    def to(self, *args: Any, **kwargs: Any) -> "Points":
        """These points on another device or in another dtype, never below float32."""
        points, weights = (t.to(*args, **kwargs) for t in (self.points, self.weights))
        check_real("the result of to()", points)
        if points.dtype != working_dtype(points.dtype):
            return self.to(points.device, torch.float32)
        moved = self._with_tensors((points, weights), self._cells)
        if points.dtype == self.points.dtype:
            object.__setattr__(moved, "_decided", self._decided)
        return moved

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.points.shape[-2],)

    @property
    def _dimension(self) -> int:  # type: ignore[override]
        return self.points.shape[-1]

    def __repr__(self) -> str:
        return f"Points({tuple(self.points.shape)}, bounds={self.bounds})"

    def _fill(self, points: Tensor, weights: Tensor, bounds: Bounds | None) -> None:
        self.points = points
        self.weights = weights
        self.bounds = bounds
        self._box = box_key(bounds)

    def _present(self) -> Tensor:
        """(1 or batch, n)"""
        return torch.atleast_2d(self.weights != 0)

    def _finite_points(self) -> Tensor:
        """(1 or batch, n, d) at their own precision. An absent point takes a present one's place,
        so whatever is finite on the present points is finite on all.
        """
        points = self.points if self.points.dim() == 3 else self.points[None]
        present = self._present()[..., None]
        if holds_without_waiting(present):
            return points
        if len(points) == 1:  # a shared point stays if any sample has it
            present = present.any(0, keepdim=True)
        if self.bounds is None:
            return filled(points, present)
        corner = torch.cat([points.new_full((1,), low) for low, _ in self.bounds])
        return filled(points, present, corner)

    def _coordinates(self, like: Tensor) -> Tensor:
        return self._finite_points().to(working_dtype(like.dtype))

    def _rounding(self) -> Rounding:
        if self._decided is not None:
            return self._decided
        if self.points.dtype != torch.float64 or torch.compiler.is_compiling():
            return Rounding()
        decided = points_rounding(self._finite_points().detach())
        object.__setattr__(self, "_decided", decided)
        return decided or Rounding()

    def _measure(self, like: Tensor) -> Tensor:
        return torch.atleast_2d(self.weights)[:, None].to(working_dtype(like.dtype))

    def _scaled_measure(self, like: Tensor, p: float = 1) -> tuple[Tensor, Tensor | None]:
        dtype = working_dtype(like.dtype)
        weights = torch.atleast_2d(self.weights).to(torch.promote_types(self.weights.dtype, dtype))
        limits = torch.finfo(weights.dtype)
        volume = weights.detach().sum(1, keepdim=True).clamp(limits.tiny, limits.max)
        return (weights / volume)[:, None].to(dtype), volume ** (1 / p)

    def _masked(self, u: Tensor) -> Tensor:
        present = self._present()
        if holds_without_waiting(present) and len(present) in (1, len(u)):
            return u
        return torch.where(present[:, None], u, 0)

    def _meshes(self) -> int:
        return torch.broadcast_shapes((1,), self.points.shape[:-2], self.weights.shape[:-1])[0]

    def _of_samples(self, rows: Tensor) -> "Points":
        pairs = ((self.points, 3), (self.weights, 2))
        if self._meshes() == 1:
            return self
        cells = self._cells
        if len(cells) > 1:
            cells = tuple(cells[i] for i in torch.arange(len(cells))[rows.cpu()].tolist())
        return self._with_tensors(
            [t[rows] if t.dim() == d and len(t) != 1 else t for t, d in pairs], cells
        )

    def _with_tensors(self, leaves: Iterable[Tensor], cells: tuple[Cells | None, ...]) -> "Points":
        domain = unchecked_points(leaves, self._box)
        object.__setattr__(domain, "_cells", cells)
        object.__setattr__(domain, "_has_first_fit", self._has_first_fit)
        return domain

    def _check_serves(self, u: Tensor, name: str, role: str) -> None:
        if self.points.device != u.device:
            raise ValueError(
                f"{name} is on {u.device} but the {role} is on {self.points.device}. "
                f"Use {role}.to({name}.device)."
            )
        for meshes in (*self.points.shape[:-2], *self.weights.shape[:-1]):
            if meshes != 1 and meshes != u.shape[0]:
                raise ValueError(
                    f"{name} has a batch of {u.shape[0]} but the {role} has {meshes} meshes. "
                    "Give one mesh, or one per sample."
                )


def filled(t: Tensor, present: Tensor | None, otherwise: Tensor | float = 0.0) -> Tensor:
    """(samples, n, features) with a constant at the absent points: the features of the sample's
    first present point, or `otherwise` where those are missing or not finite.
    """
    if present is None or t.shape[1] == 0:
        return t
    samples = present.shape[0] if t.shape[0] == 1 else t.shape[0]
    is_found, first = present.to(torch.uint8).max(1, keepdim=True)
    stand_in = t.detach().expand(samples, -1, -1).gather(1, first.expand(samples, 1, t.shape[2]))
    return torch.where(present, t, stand_in.where(stand_in.isfinite() & (is_found != 0), otherwise))


def _check_points(name: str, points: Tensor) -> None:
    check_real(name, points)
    if points.dim() not in (2, 3) or points.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, but it must be (n, d) or (batch, n, d). "
            f"On a line, pass {name}[..., None]."
        )


def _checked_weights(points: Tensor, weights: Tensor, bounds: Bounds | None) -> Tensor:
    """Raises on bad values. Where they cannot be read, it gives the bad points NaN weights."""
    usable = (weights >= 0) & weights.isfinite()
    placed = points.isfinite().all(-1)
    for axis, (low, high) in enumerate(bounds or ()):
        slack = 4 * max(torch.finfo(points.dtype).eps, 1.2e-7) * max(abs(low), abs(high))
        placed = placed & (points[..., axis] >= low - slack) & (points[..., axis] <= high + slack)
    placed = placed | (weights == 0)
    verdict = holds(usable & placed)
    if verdict is None:
        return torch.where(usable & placed, weights, torch.nan)
    if verdict:
        return weights
    if not usable.all():
        raise ValueError(
            f"weights contains {weights[~usable][0].item()}, but weights must be finite and at "
            "least 0. Use 0 for an absent point."
        )
    stray = points.expand(*placed.shape, -1)[~placed][0].tolist()
    raise ValueError(
        f"points contains {stray}, which is not finite or lies outside bounds={bounds}. Widen the "
        "bounds, or give that point the weight 0."
    )


def unchecked_points(leaves: Iterable[Any], box: str) -> Points:
    domain = Points.__new__(Points)
    points, weights = leaves
    domain._fill(points, weights, box_from_key(box) or None)
    return domain


def _flatten_with_keys(domain: Points) -> tuple[list[tuple[Any, Tensor]], str]:
    leaves = [(pytree.GetAttrKey(name), getattr(domain, name)) for name in ("points", "weights")]
    return leaves, domain._box


pytree.register_pytree_node(
    Points,
    lambda domain: ([domain.points, domain.weights], domain._box),
    unchecked_points,
    flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="fredholm.Points",
)
