"""Scattered points with weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.arrays import copied, real_tensor
from .._common.checks import (
    Bounds,
    BoundsLike,
    check_bounds,
    check_flag,
    check_real,
    holds,
    is_readable,
    widened,
    working_dtype,
)
from .._common.nested import tensors_in
from .._torch_private import may_break_graph, register_pytree
from .domain import Domain, box_from_key, box_key
from .kept import Shelf, shelf_named
from .meshes.cells import as_digits, as_given, moved_cells, packed
from .meshes.normals import mesh_normals
from .meshes.reading import read_cells
from .meshes.volumes import mesh_weights
from .padding import filled, padded_stack
from .point_checks import (
    check_box_has_every_axis,
    check_not_transposed,
    check_points,
    check_stackable,
    checked_normals,
    checked_subset,
    checked_weights,
)
from .rounding import Rounding, points_rounding
from .samples.weights import sample_weights


class Points(Domain):
    """Scattered points with quadrature weights, differentiable in both.

    Args:
        points: (n, d), or (batch, n, d) for a mesh per sample.
        weights: (n,) or (batch, n). A weight of 0 marks an absent point, whose coordinates and
            values are ignored; pad unequal meshes with such points.
        bounds: the box that holds the points: one (low, high) pair, or one per axis. Spectral ops
            need it.
        normals: unit vectors of the shape of `points`, on a curve or a surface. They are kept as
            `.normals`, which is None without them.

    Each may be a tensor or a numpy array. A batch of meshes is indexed like the first axis of a
    tensor, as in `meshes[3]` or `meshes[rows]`.

    >>> y = torch.tensor([[0.0], [0.25], [1.0]])
    >>> fh.integrate(y.T[None], fh.Points(y, torch.tensor([0.125, 0.5, 0.375])))
    tensor([[0.5000]])
    """

    normals: Tensor | None = None
    _decided: Rounding | None = None
    _cells: Tensor | None = None  # as meshes/cells.py packs them, with any batch axis of the points
    _shelves: tuple[tuple[Shelf, int], ...] = ()  # for each mesh, one and its number there

    def __init__(
        self,
        points: Tensor | np.ndarray,
        weights: Tensor | np.ndarray,
        bounds: BoundsLike | None = None,
        *,
        normals: Tensor | np.ndarray | None = None,
    ) -> None:
        points = real_tensor("points", points, beside=weights)
        weights = real_tensor("weights", weights, beside=points)
        check_points("points", points)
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
        self._bounds_need_gradient = any([t.requires_grad for t in tensors_in(bounds)])
        weights = checked_weights(points, widened(weights), box)
        if normals is not None:
            normals = real_tensor("normals", normals, beside=points)
            self.normals = checked_normals(normals, widened(points), weights)
            self._is_plane_curve = _are_flat(weights, points, normals)
        self._fill(widened(points), weights, box)
        if not torch.compiler.is_compiling():
            self._rounding()  # now, since a compiled function cannot read the points
            shelf = shelf_named()
            object.__setattr__(self, "_shelves", tuple([(shelf, k) for k in range(self._meshes())]))

    @classmethod
    def from_samples(
        cls,
        points: Tensor | np.ndarray,
        bounds: BoundsLike | None = None,
        *,
        fills_box: bool | None = None,
    ) -> "Points":
        """Weights each point by the size of its Voronoi cell. The weights are constants.

        The cells cover what the points cover within `bounds`: holes and empty corners are left
        out, and a curve or a surface gets lengths or areas. Equal points share their cell. In up to
        three dimensions this takes n log n time. In more, the cells fill the box and are estimates,
        at a cost that grows with the square of the number of points.

        Args:
            fills_box: with True, the weights sum to the volume of `bounds`, or else of the smallest
                box around the points. With False, even voids that may be chance are left out.

        >>> fh.Points.from_samples(torch.tensor([[0.0], [0.25], [1.0]])).weights
        tensor([0.1250, 0.5000, 0.3750])
        >>> square = fh.Grid((41, 41), rule="trapezoid").points
        >>> corner = square[square.amin(1) <= 0.5]  # an L of area 0.75
        >>> round(fh.Points.from_samples(corner).weights.sum().item(), 2)
        0.75
        """
        points = widened(real_tensor("points", points))
        check_points("points", points)
        check_not_transposed("points", points)
        check_box_has_every_axis("points", points, bounds)
        if fills_box is not None:
            check_flag("fills_box", fills_box)
        box = Points(points, points.new_ones(points.shape[:-1]), bounds).bounds
        weights, dimension = sample_weights(points, box, fills_box=fills_box)
        samples = cls(points, weights, bounds)
        object.__setattr__(
            samples, "_is_plane_curve", dimension == 1 and _are_flat(weights, points)
        )
        return samples

    @classmethod
    def from_mesh(
        cls,
        vertices: Tensor | np.ndarray,
        cells: Tensor | np.ndarray | Mapping[str, Tensor | np.ndarray],
        bounds: BoundsLike | None = None,
    ) -> "Points":
        """Shares each cell's length, area or volume among its nodes, differentiably.

        Curves in the plane and surfaces in space also get `normals`. They point outward where the
        mesh is closed, and otherwise follow the order of the cells' corners.

        Args:
            vertices: (n, d) or (batch, n, d). Those in no cell become absent points.
            cells: (count, k) indices of simplices, with k = 2 for segments, 3 for triangles and 4
                for tetrahedra. Or {type: indices}, as in meshio's `cells_dict`, with line,
                triangle, quad, tetra, hexahedron, wedge, pyramid, their forms up to the third
                order, polygon, pixel and voxel. Only the cells of the highest dimension count, and
                a repeated one counts once.

        >>> corners = torch.tensor([[0.0, 0.0], [3.0, 0.0], [3.0, 2.0], [0.0, 2.0]])
        >>> fh.Points.from_mesh(corners, torch.tensor([[0, 1, 3]])).weights
        tensor([1., 1., 0., 1.])
        >>> fh.Points.from_mesh(corners, {"quad": torch.tensor([[0, 1, 2, 3]])}).weights
        tensor([1.5000, 1.5000, 1.5000, 1.5000])
        """
        masked = _masked_rows(vertices)
        vertices = widened(real_tensor("vertices", vertices))
        check_points("vertices", vertices)
        check_box_has_every_axis("vertices", vertices, bounds)
        blocks = read_cells(cells, vertices, masked)
        weights, normals = mesh_weights(vertices, blocks), mesh_normals(vertices, blocks)
        mesh = cls(vertices, weights, bounds)
        # Not through the constructor, which a subclass may have written without normals.
        object.__setattr__(mesh, "normals", normals)
        own = packed(blocks, is_bare=not isinstance(cells, Mapping))
        object.__setattr__(mesh, "_cells", own.expand(*vertices.shape[:-2], -1))
        is_curve = blocks[0].dimension == 1
        object.__setattr__(mesh, "_is_plane_curve", is_curve and _are_flat(weights, vertices))
        return mesh

    @classmethod
    def stack(cls, domains: Sequence["Points"]) -> "Points":
        """A mesh per sample, each padded at its end with absent points.

        The meshes must have the same bounds, and either all or none of them have normals.

        >>> meshes = [fh.Points(torch.rand(n, 2), torch.ones(n)) for n in (1, 3)]
        >>> fh.Points.stack(meshes).weights
        tensor([[1., 0., 0.],
                [1., 1., 1.]])
        """
        check_stackable(domains, Points)
        own = [domain._at(0) for domain in domains]
        columns = zip(*[mesh._leaves() for mesh in own], strict=True)
        leaves = [padded_stack(column, axis=0) for column in columns]
        cells = None
        if given := [mesh._cells for mesh in own if mesh._cells is not None]:
            none = given[0].new_zeros(1)
            cells = padded_stack([none if m._cells is None else m._cells for m in own], axis=0)
        stacked = own[0]._with_tensors(leaves, cells, [k for mesh in own for k in mesh._origins()])
        object.__setattr__(stacked, "_is_plane_curve", all([m._is_plane_curve for m in own]))
        stacked._rounding()
        return stacked

    @property
    def cells(self) -> Any:
        """The cells that `from_mesh` took, as its argument of that name takes them, or None.

        A batch of meshes with different cells gives a list.
        """
        if self._cells is None:
            return None
        rows = torch.atleast_2d(self._cells)
        return as_given(rows[0]) if (rows == rows[0]).all() else [as_given(row) for row in rows]

    def subset(self, indices: slice | Sequence[int] | Tensor | np.ndarray) -> "Points":
        """Some of the points, with their weights, normals and bounds, but without cells.

        `indices` chooses as in `u[..., indices]`. A (batch, count) tensor chooses for each sample.

        >>> line = fh.Points.from_samples(torch.tensor([[0.0], [0.25], [1.0]]))
        >>> line.subset([2, 0]).weights
        tensor([0.3750, 0.1250])
        """
        chosen = checked_subset(indices, self.points, self._meshes())

        def some(t: Tensor) -> Tensor:
            if chosen.dim() == 1:
                return t[..., chosen, :]
            return t.expand(len(chosen), -1, -1).take_along_dim(chosen[..., None], 1)

        points, weights, *normals = self._leaves()
        leaves = [some(points), some(weights[..., None])[..., 0], *map(some, normals)]
        subset = self._with_tensors(leaves, None)
        subset._rounding()
        return subset

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor | np.ndarray) -> "Points":
        if self.points.dim() == 2 and self.weights.dim() == 1:
            raise TypeError(
                f"{self} is one mesh, but only a batch of meshes can be indexed. All samples can "
                "share it as it is. For some of its points, use .subset()."
            )
        if isinstance(index, np.ndarray):
            index = copied(index)
        rows = torch.arange(self._meshes(), device="cpu")
        if isinstance(index, tuple) or (rows := rows[_on_cpu(index)]).dim() > 1:
            raise IndexError(
                f"index is {index!r}, but a batch of meshes has one axis. Use an integer, a slice, "
                "a list of integers or a mask."
            )
        chosen = self._at(int(rows) if rows.dim() == 0 else rows)
        chosen._rounding()
        return chosen

    def to(self, *args: Any, **kwargs: Any) -> "Points":
        """These points on another device or in another dtype, never below float32."""
        leaves = [t.to(*args, **kwargs) for t in self._leaves()]
        points = leaves[0]
        check_real("the result of to()", points)
        if points.dtype != working_dtype(points.dtype):
            return self.to(points.device, torch.float32)
        return self._moved(leaves)

    def pin_memory(self) -> "Points":
        """These points in page-locked memory. A DataLoader calls it if it has pin_memory=True."""
        return self._moved([t.contiguous().pin_memory() for t in self._leaves()])

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """(n,), the trailing shape of a function on the points."""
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

    def _has_all(self) -> bool:
        """Whether it is known without a wait that no point is absent."""
        weights = self.weights
        if weights.is_cuda or not is_readable(weights):
            return False
        return weights.numel() == 0 or weights.amin().item() > 0 or bool(weights.all())

    def _finite_points(self) -> Tensor:
        """(1 or batch, n, d) at their own precision. An absent point takes a present one's place,
        so whatever is finite on the present points is finite on all.
        """
        points = self.points if self.points.dim() == 3 else self.points[None]
        if self._has_all():
            return points
        present = self._present()[..., None]
        if len(points) == 1 != len(present):  # a shared point stays if any sample has it
            present = present.any(0, keepdim=True)
        if self.bounds is None:
            return filled(points, present)
        corner = torch.cat([points.new_full((1,), low) for low, _ in self.bounds])
        return filled(points, present, corner)

    def _coordinates(self, like: Tensor) -> Tensor:
        return self._finite_points().to(working_dtype(like.dtype))

    def _own_points(self, device: torch.device) -> Tensor:
        return self._finite_points()

    def _presence(self) -> Tensor:
        return self._present()

    def _normals(self, device: torch.device) -> Tensor | None:
        return (
            self.normals if self.normals is None or self.normals.dim() == 3 else self.normals[None]
        )

    def _as_points(self, device: torch.device) -> "Points":
        return self

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        cells = {} if self._cells is None else {"cells": as_digits(self._cells)}
        return {"bounds": self.bounds}, self._named_leaves() | cells

    def _named_leaves(self) -> dict[str, Tensor]:
        return dict(zip(("points", "weights", "normals"), self._leaves(), strict=False))

    def _origins(self) -> tuple[tuple[Shelf, int], ...]:
        """`_shelves`, which a compiled function must not depend on."""
        return () if torch.compiler.is_compiling() else self._shelves

    def _rounding(self) -> Rounding:
        if self._decided is not None:
            return self._decided
        if self.points.dtype != torch.float64:
            return Rounding()
        if torch.compiler.is_dynamo_compiling() and may_break_graph():
            return torch.compiler.disable(self._rounding)()
        if torch.compiler.is_compiling():
            return Rounding(is_guess=True)
        decided = points_rounding(self._finite_points().detach())
        object.__setattr__(self, "_decided", decided)
        return decided or Rounding(is_guess=True)

    def _measure(self, like: Tensor) -> Tensor:
        return torch.atleast_2d(self.weights)[:, None].to(working_dtype(like.dtype))

    def _scaled_measure(self, like: Tensor, p: float = 1) -> tuple[Tensor, Tensor | None]:
        dtype = working_dtype(like.dtype)
        weights = torch.atleast_2d(self.weights).to(torch.promote_types(self.weights.dtype, dtype))
        limits, volume = torch.finfo(weights.dtype), weights.detach().sum(1, keepdim=True)
        is_one_number = volume.is_cpu and is_readable(volume) and len(volume) == 1
        if is_one_number and 1e-3 < volume.item() < 1e3:
            return weights[:, None].to(dtype), None
        volume = volume.clamp(limits.tiny, limits.max)
        return (weights / volume)[:, None].to(dtype), volume ** (1 / p)

    def _masked(self, u: Tensor) -> Tensor:
        if self.weights.shape[:-1] in ((), (1,), u.shape[:1]) and self._has_all():
            return u
        return torch.where(self._present()[:, None], u, 0)

    def _meshes(self) -> int:
        sizes = (*self.points.shape[:-2], *self.weights.shape[:-1])
        return next(iter([size for size in sizes if size != 1]), 1)

    def _of_samples(self, rows: Tensor) -> "Points":
        return self if self._meshes() == 1 else self._at(rows)

    def _at(self, rows: int | Tensor) -> "Points":
        """One mesh without its batch axis, or a batch of some. What all meshes share stays so."""
        leaves, meshes = [], self._meshes()
        for t, axes in zip(self._leaves(), (3, 2, 3), strict=False):
            if t.dim() == axes and len(t) == meshes:
                t = t[rows]
            elif t.dim() == axes and isinstance(rows, int):
                t = t[0]
            leaves.append(t)
        cells, origins = self._cells, self._origins()
        if cells is not None and cells.dim() == 2:
            cells = cells.expand(meshes, -1)[_on_cpu(rows)]
        if origins:
            places = [rows] if isinstance(rows, int) else torch.arange(meshes)[rows.cpu()].tolist()
            origins = tuple([origins[place] for place in places])
        return self._with_tensors(leaves, cells, origins)

    def _leaves(self) -> list[Tensor]:
        return [self.points, self.weights, *([] if self.normals is None else [self.normals])]

    def _moved(self, leaves: list[Tensor]) -> "Points":
        cells = None if self._cells is None else moved_cells(self._cells, leaves[0].device)
        moved = self._with_tensors(leaves, cells, self._origins())
        if moved.points.dtype == self.points.dtype:
            object.__setattr__(moved, "_decided", self._decided)
        return moved

    def _in_box(self, bounds: Bounds) -> "Points":
        return unchecked_points(self._leaves(), None, box_key(bounds))

    def _with_tensors(
        self, leaves: list[Tensor], cells: Tensor | None, shelves: Sequence[tuple[Shelf, int]] = ()
    ) -> "Points":
        domain = unchecked_points(leaves, cells, self._box, is_plane_curve=self._is_plane_curve)
        object.__setattr__(domain, "_bounds_need_gradient", self._bounds_need_gradient)
        if shelves and len(shelves) == domain._meshes():
            object.__setattr__(domain, "_shelves", tuple(shelves))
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


def _on_cpu(index: Any) -> Any:
    return index.cpu() if isinstance(index, Tensor) else index


def _masked_rows(vertices: Any) -> np.ndarray | None:
    if torch.compiler.is_compiling() or not np.ma.is_masked(vertices) or vertices.ndim < 2:
        return None
    return vertices.mask.any(-1).reshape(-1, vertices.shape[-2]).any(0)


def _are_flat(weights: Tensor, *vectors: Tensor) -> bool | None:
    """Whether they have a third coordinate, which is 0 at all present points."""
    if vectors[0].shape[-1] != 3:
        return False
    return holds((torch.stack([t[..., 2] for t in vectors]) == 0).all(0) | (weights == 0))


def unchecked_points(
    leaves: Sequence[Any], cells: Any, box: str = "", *, is_plane_curve: bool | None = False
) -> Points:
    domain = Points.__new__(Points)
    points, weights, *normals = leaves
    if normals:
        (domain.normals,) = normals
    domain._cells, domain._is_plane_curve = cells, is_plane_curve
    domain._fill(points, weights, box_from_key(box) or None)
    return domain


def _flattened(domain: Points) -> tuple[dict[str, Tensor], list[Any]]:
    cells = {} if domain._cells is None else {"_cells": domain._cells}
    return domain._named_leaves() | cells, [domain._box, bool(cells), domain._is_plane_curve]


def _unflattened(leaves: Iterable[Any], context: list[Any]) -> Points:
    (box, has_cells, is_plane_curve), own = context, list(leaves)
    cells = own.pop() if has_cells else None
    return unchecked_points(own, cells, box, is_plane_curve=is_plane_curve)


register_pytree(Points, _flattened, _unflattened)
