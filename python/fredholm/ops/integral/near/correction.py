"""What is added to a sum that leaves out x = y: sparse entries, or a stencil on a grid."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._common.tiles import map_tiles

CLASSES = 5  # of sources on an axis: two at each end, and the inner ones


def summed_at(places: Tensor, values: Tensor, count: int) -> Tensor:
    """From (samples, places, ...) to (samples, count, ...). `index_add` is slow on short rows."""
    index = places.view(-1, *[1] * (values.dim() - 2)).expand_as(values)
    return values.new_zeros(len(values), count, *values.shape[2:]).scatter_add(1, index, values)


class Entries(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor  # (1 or batch, entries, *features), with the features of `kernel_matrix`
    meshes: Tensor | None = None  # each entry's sample, if those have their own

    def applied(self, u: Tensor, count: int) -> Tensor:
        """From (batch, channels, sources) to (batch, count, outputs)."""
        sources, rows, columns = u.mT.contiguous(), self.rows, self.columns
        if self.meshes is not None:
            sources = sources.flatten(0, 1)[None]
            rows, columns = rows + self.meshes * count, columns + self.meshes * u.shape[2]

        def some(piece: slice) -> Tensor:
            k, own = self.values[:, piece], sources.take_along_dim(columns[None, piece, None], 1)
            terms = k * own if k.dim() == 3 else (k * own[:, :, None]).sum(3)
            return summed_at(rows[piece], terms, len(u) * count // len(terms))

        each = len(sources) * max(u.shape[1], math.prod(self.values.shape[2:]))
        first, *others = map_tiles(some, len(rows), each, count)
        return sum(others, first).view(len(u), count, -1)

    def dense(self, rows: slice, shape: tuple[int, int, int]) -> Tensor:
        """Those rows of the matrices, whose shape begins with (meshes, queries, sources)."""
        own = self.part(rows, slice(None), slice(None), shape)
        count, features = len(range(shape[1])[rows]), own.values.shape[2:]
        places, meshes = own.rows * shape[2] + own.columns, 1 if own.meshes is None else shape[0]
        places = places if own.meshes is None else places + own.meshes * count * shape[2]
        whole = summed_at(places, own.values, meshes * count * shape[2])
        return whole.view(max(meshes, len(whole)), count, shape[2], *features)

    def part(
        self,
        rows: slice | Tensor,
        columns: slice | Tensor,
        meshes: slice,
        shape: tuple[int, int, int],
    ) -> "Entries":
        """Indices are (1, count), without repeats."""
        found = []
        for own, index, count in zip(
            (self.meshes, self.rows, self.columns), (meshes, rows, columns), shape, strict=True
        ):
            if own is not None:
                chosen = torch.arange(count, device=own.device)[index].flatten()
                numbers = torch.arange(len(chosen), device=own.device)
                found.append(own.new_full((count,), -1).index_copy(0, chosen, numbers)[own])
        kept = (torch.stack(found) >= 0).all(0).nonzero()[:, 0]
        *samples, rows, columns = [own[kept] for own in found]
        values = self.values if len(self.values) == 1 else self.values[meshes]
        return Entries(rows, columns, values[:, kept], *samples)

    def detached(self) -> "Entries":
        return self._replace(values=self.values.detach())

    def entries(self, rows: slice | Tensor | None = None) -> "Entries":
        return self


class Stencil(NamedTuple):
    """For a `GapForm` on a grid with equal steps. Its factors stay outside the integrals."""

    table: Tensor  # (1 or batch, g, o, l, b, r, classes, offsets), each flat over the axes
    reaches: tuple[int, ...]  # of the offsets from the source to the query
    shape: tuple[int, ...]
    periodic: tuple[bool, ...]
    weights: Tensor  # of each class
    is_matrix: bool
    left: Tensor | None
    right: Tensor | None

    @property
    def inner(self) -> Tensor:
        """What a convolution of the weighted values adds to its table."""
        middle = len(self.weights) // 2
        own = self.table[..., middle, :] / self.weights[middle]
        return own.unflatten(-1, [2 * reach + 1 for reach in self.reaches])

    def entries(self, rows: slice | Tensor | None = None) -> Entries:
        """For those queries at least."""
        every = torch.arange(math.prod(self.shape), device=self.table.device)
        rows = every if rows is None else every[rows].flatten()
        columns, is_inside = self._moved(rows, -1)
        return self._listed(self.table, rows[:, None], columns, is_inside)

    def rest(self) -> Entries:
        """What `inner` leaves, at the sources near the ends."""
        every = torch.arange(math.prod(self.shape), device=self.table.device)
        middle = len(self.weights) // 2
        columns = every[self._classes(every) != middle]
        table = self.table - self.inner.flatten(6)[..., None, :] * self.weights[:, None]
        rows, is_inside = self._moved(columns, 1)
        return self._listed(table, rows, columns[:, None], is_inside)

    def detached(self) -> "Stencil":
        return Stencil(*[t.detach() if isinstance(t, Tensor) else t for t in self])  # type: ignore[arg-type]

    def _moved(self, nodes: Tensor, sign: int) -> tuple[Tensor, Tensor]:
        """By each offset, as (nodes, offsets); and whether that is a node."""
        moved, is_inside = nodes.new_zeros(len(nodes), 1), nodes.new_ones(len(nodes), 1).bool()
        for own, n, reach, wraps in zip(
            self._indices(nodes), self.shape, self.reaches, self.periodic, strict=True
        ):
            index = own[:, None, None] + sign * torch.arange(-reach, reach + 1, device=nodes.device)
            moved = (moved[..., None] * n + index % n).flatten(1)
            is_inside = (is_inside[..., None] & (wraps | (index % n == index))).flatten(1)
        return moved, is_inside

    def _indices(self, nodes: Tensor) -> list[Tensor]:
        return [nodes // math.prod(self.shape[k + 1 :]) % n for k, n in enumerate(self.shape)]

    def _classes(self, nodes: Tensor) -> Tensor:
        classes = torch.zeros_like(nodes)
        for own, n, wraps in zip(self._indices(nodes), self.shape, self.periodic, strict=True):
            classes = classes * CLASSES + (
                2 if wraps else own.clamp(max=2) + (own - n + 3).clamp(min=0)
            )
        return classes

    def _listed(self, table: Tensor, rows: Tensor, columns: Tensor, is_inside: Tensor) -> Entries:
        is_used = (table != 0).flatten(0, 6).any(0)
        own, offsets = (is_inside & is_used).nonzero().T
        rows, columns = (t.expand_as(is_inside)[own, offsets] for t in (rows, columns))
        k = table[..., self._classes(columns), offsets]
        if self.left is not None:
            k = k * self.left[:, None, None, :, None, None, rows]
        if self.right is not None:
            k = k * self.right[:, None, None, None, None, :, columns]
        k = k.sum((3, 5)).movedim(-1, 1)
        return Entries(rows, columns, k[:, :, 0] if self.is_matrix else k[..., 0, 0])
