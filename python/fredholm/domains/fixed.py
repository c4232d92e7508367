"""Domains that a shape and a few options describe in full, such as grids and spheres."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._common.checks import is_exporting_to_onnx, working_dtype
from .._common.constants import cached_constants
from .._torch_private import register_pytree
from .domain import Domain, box_key
from .points import Points
from .rounding import Rounding

_CPU = torch.device("cpu")
KINDS: dict[str, type["FixedDomain"]] = {}


class FixedDomain(Domain):
    """It holds no tensor, so it serves every device. Ops rebuild it from its description.

    A subclass has a `_name` of its own, and defines `_options`, `_described` and `_tabulated`. It
    then works in every op, with the derivatives and the interpolation of `Points`.
    """

    _name: ClassVar[str]
    _is_fixed = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_name" not in vars(cls):
            return
        if KINDS.setdefault(cls._name, cls) is not cls:
            raise ValueError(f"_name is {cls._name!r}, like another domain's. Choose a new one.")
        register_pytree(
            cls,
            lambda domain: ({}, [list(domain.shape), domain._options]),
            lambda _, context: cls._described(tuple(context[0]), context[1]),
        )

    @classmethod
    def _described(cls, shape: tuple[int, ...], options: str) -> "FixedDomain":
        """The domain with this `shape` and these `_options`."""
        raise NotImplementedError

    def _tabulated(self, kind: str) -> np.ndarray:
        """The "points" as (n, d), the "weights" as (n,), or a table of its own, in float64."""
        raise NotImplementedError

    def _freeze(self) -> None:
        """Ends its constructor, which has set `shape` and `bounds`."""
        self._box = box_key(self.bounds)

    @property
    def points(self) -> Tensor:  # type: ignore[override]
        """(n, d) in row-major order, as float64 on the CPU."""
        return self._table("points", torch.float64, _CPU).clone()

    @property
    def weights(self) -> Tensor:  # type: ignore[override]
        """(n,), as float64 on the CPU."""
        return self._table("weights", torch.float64, _CPU).clone()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedDomain) and self._description() == other._description()

    def __hash__(self) -> int:
        return hash(self._description())

    def _description(self) -> tuple[str, tuple[int, ...], str]:
        return self._name, self.shape, self._options

    def _table(
        self, kind: str, dtype: torch.dtype, device: torch.device, sizes: Sequence[int] = ()
    ) -> Tensor:
        """`_tabulated(kind)`, cached. A table of its own comes with its `sizes`."""
        if not torch.compiler.is_compiling() or is_exporting_to_onnx():
            shape = tuple(map(int, self.shape))
            return _cached_table(kind, self._name, shape, self._options, dtype, device)
        sizes = sizes or (math.prod(self.shape), *[self._dimension] * (kind == "points"))
        return _traced_table(kind, sizes, self._name, self.shape, self._options, dtype, device)

    def _coordinates(self, like: Tensor) -> Tensor:
        return self._table("points", working_dtype(like.dtype), like.device)[None]

    def _own_points(self, device: torch.device) -> Tensor:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        return self._table("points", dtype, device)[None]

    def _rounding(self) -> Rounding:
        return Rounding()

    def _measure(self, like: Tensor) -> Tensor:
        weights = self._table("weights", working_dtype(like.dtype), like.device)
        return weights.view(1, 1, *self.shape)

    def _as_points(self, device: torch.device) -> Points:
        return _as_points(self, device)

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"kind": self._name, "shape": self.shape, "options": self._options}, {}


@cached_constants
def _as_points(domain: FixedDomain, device: torch.device) -> Points:
    return Points(domain.points, domain.weights, domain.bounds).to(device)


@cached_constants
def _cached_table(
    kind: str,
    name: str,
    shape: tuple[int, ...],
    options: str,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    table = KINDS[name]._described(shape, options)._tabulated(kind)
    return torch.from_numpy(np.ascontiguousarray(table)).to(device, dtype)


# An op, so that a compiled graph holds no table and serves every shape.
@torch.library.custom_op("fredholm::domain_table", mutates_args=())
def _traced_table(
    kind: str,
    sizes: Sequence[int],
    name: str,
    shape: Sequence[int],
    options: str,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return _cached_table(kind, name, tuple(shape), options, dtype, device).clone()


@_traced_table.register_fake
def _(
    kind: str,
    sizes: Sequence[int],
    name: str,
    shape: Sequence[int],
    options: str,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device=device)
