"""A mesh whose points are spread over the ranks of a process group."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .collectives import broadcast, summed
from .domain import Domain
from .points import Points
from .rounding import Rounding


class Sharded(Domain):
    """This rank's part of a mesh. A function on it holds only this rank's points.

    Every rank must build it, and then make the same calls in the same order, with the same batch
    and with the same tensors needing gradients. The gradients are those of the sum of all ranks'
    losses, so those of shared parameters still have to be added up, as DDP does for their mean.

    Args:
        local: this rank's points, with their weights in the whole mesh and the whole mesh's bounds.
            The ranks may have different numbers of them.
        group: by default, all ranks.
    """

    _is_sharded = True

    def __init__(self, local: Points, group: "dist.ProcessGroup | None" = None) -> None:
        if not isinstance(local, Points):
            raise TypeError(
                f"local is a {type(local).__name__}, but it must be fh.Points. For a part of a "
                "Grid or a Sphere, pass the same rows of its points and weights."
            )
        if not dist.is_initialized():
            raise RuntimeError(
                "torch.distributed has no process group. Call init_process_group first."
            )
        tensors = local._leaves()
        own = {
            "bounds": local.bounds,
            "dimension": local._dimension,
            "batch axes": (tuple(local.points.shape[:-2]), tuple(local.weights.shape[:-1])),
            "normals": None if local.normals is None else "a tensor",
            "dtypes": [t.dtype for t in tensors],
            "requires_grad": [t.requires_grad for t in tensors],
        }
        found: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(found, (local.shape[0], own, local._is_plane_curve), group)
        _check_alike(found)
        self.local, self.group = local, group
        self._counts = [count for count, *_ in found]
        self.points, self.weights, self.normals = local.points, local.weights, local.normals
        self.shape, self._is_plane_curve = local.shape, all(is_curve for *_, is_curve in found)
        self.bounds, self._dimension, self._box = local.bounds, local._dimension, local._box

    def __repr__(self) -> str:
        return f"Sharded({self.local}, of {sum(self._counts)} points)"

    def _own(self) -> Points:
        return self.local

    def _summed(self, t: Tensor) -> Tensor:
        return summed(t, self.group)

    def _coordinates(self, like: Tensor) -> Tensor:
        return self.local._coordinates(like)

    def _own_points(self, device: torch.device) -> Tensor:
        return self.local._own_points(device)

    def _presence(self) -> Tensor:
        return self.local._present()

    def _leaves(self) -> list[Tensor]:
        return self.local._leaves()

    def _rounding(self) -> Rounding:
        return self.local._rounding()

    def _measure(self, like: Tensor) -> Tensor:
        return self.local._measure(like)

    def _masked(self, u: Tensor) -> Tensor:
        return self.local._masked(u)

    def _meshes(self) -> int:
        return self.local._meshes()

    def _check_serves(self, u: Tensor, name: str, role: str) -> None:
        self.local._check_serves(u, name, role)

    def _own_part(self, t: Tensor) -> Tensor:
        """Of values at all ranks' points, on the last axis."""
        return t.split(self._counts, -1)[dist.get_rank(self.group)]

    def _fetched(self, u: Tensor, ranks: range) -> tuple[Tensor, Points]:
        """The function and the points of those ranks together, on every rank."""
        values, *leaves = (
            torch.cat([broadcast(t, axis, self._counts[r], r, self.group) for r in ranks], axis)
            for t, axis in zip((u, *self.local._leaves()), (-1, -2, -1, -2), strict=False)
        )
        return values, self.local._with_tensors(leaves, None)


def _check_alike(found: list[tuple[int, dict[str, Any], bool]]) -> None:
    """Every rank raises, so that none is left waiting."""
    for rank, (count, theirs, _) in enumerate(found):
        if count == 0:
            raise ValueError(f"local has no points on rank {rank}. Give it one of weight 0.")
        for name, value in found[0][1].items():
            if theirs[name] != value:
                raise ValueError(
                    f"local has the {name} {theirs[name]} on rank {rank}, but {value} on rank 0. "
                    "Make them alike."
                )
