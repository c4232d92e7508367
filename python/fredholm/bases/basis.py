"""What the ops ask of a basis."""

import math
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from .._user_code import overrides
from ..domains import Domain
from ..domains.checks import check_counts
from ..domains.grid import unit_grid

MAX_AXES = 4
MAX_FUNCTIONS = 1 << 26
_DEFINING = ("_values", "_on_grid", "_frequencies", "_gains")  # the methods that give the functions


class Basis(nn.Module):
    """The base class of every basis. For a basis of your own, see `Custom`.

    Attributes:
        shape: the trailing shape of its coefficients.
    """

    shape: tuple[int, ...]

    def _default_domain(self, u: Tensor) -> Domain:
        raise ValueError(
            f"domain is None, but {type(self).__name__} has no grid of its own. Pass the domain "
            "that u was sampled on, such as fh.Grid(u.shape[2:], rule='gauss')."
        )


class ProductBasis(Basis):
    """Products of one family of functions per axis.

    Ops receive it as `_key`, the text "name size,size [option]", and rebuild it with `from_key`.
    The key is empty for a subclass that changes the functions, which is then evaluated as written.
    """

    _name: ClassVar[str]
    _code: ClassVar[int]  # in the enum Family of csrc/spectral/args.h
    _rule: ClassVar[str | None] = None  # of its own grid

    def __init__(self, modes: int | Sequence[int]) -> None:
        super().__init__()
        self.modes = check_counts("modes", modes)
        self.shape = tuple(self._functions(count) for count in self.modes)
        if len(self.shape) > MAX_AXES or math.prod(self.shape) > MAX_FUNCTIONS:
            raise ValueError(
                f"modes is {modes!r}, but a basis has at most {MAX_AXES} axes and 2**26 functions. "
                "Keep fewer modes; for more axes, use Custom."
            )
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith(__package__))
        methods = [name for name in _DEFINING if hasattr(ours, name)]
        is_known = not overrides(self, ours, methods) and hasattr(ours, "_name")
        self._key = f"{self._name} {','.join(map(str, self.shape))}" if is_known else ""

    def extra_repr(self) -> str:
        return str(self.modes)

    def _functions(self, modes: int) -> int:
        return modes

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        """Derivative `order` of one axis's functions on [0, 1], as (*x.shape, functions)."""
        raise NotImplementedError

    def _on_grid(self, axis: int, x: Tensor, rule: str | None, measuring: bool) -> Tensor:
        """The same on a grid's nodes. `rule` is None unless the grid spans the box exactly."""
        return self._values(axis, x)

    def _default_domain(self, u: Tensor) -> Domain:
        if self._rule is None:
            return super()._default_domain(u)
        if u.dim() != len(self.shape) + 2 or 0 in u.shape[2:]:
            raise ValueError(
                f"u has shape {tuple(u.shape)}, but with a basis of shape {self.shape} and no "
                f"domain it must be (batch, channels) and {len(self.shape)} non-empty grid axes. "
                "Give the basis one mode count per axis, or pass a domain."
            )
        return unit_grid(u.shape[2:], self._rule)
