"""What the ops ask of a basis."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._common.checks import check_counts
from .._common.module import Module, kind_of
from .._common.user_code import overrides
from ..domains import Domain
from ..domains.grid import unit_grid

MAX_AXES = 4
MAX_FUNCTIONS = 1 << 26
FAMILIES: dict[str, type["ProductBasis"]] = {}
_DEFINING = ("_values", "_on_grid", "_frequencies", "_gains")  # the methods that give the functions


class Basis(Module):
    """The base class of every basis. For a basis of your own, see `Custom`.

    Attributes:
        shape: the trailing shape of its coefficients.
    """

    shape: tuple[int, ...]

    # Ops ask these and the methods below, and never for the class.
    _form = ""  # which pair of transforms in ops/coefficients/analysis.py serves it
    _key = ""  # the text from which ops rebuild it, if nothing else can change its functions
    _dimension: int | None = None  # of its points, if it tells
    # What a convolution commutes with: shifts along these axes, or rotations that keep each of
    # these runs of functions to itself.
    _periodic_axes: tuple[int, ...] = ()
    _multiplicities: tuple[int, ...] = ()
    # Of the grid with one node for each function, if that tells them apart.
    _square_rules: tuple[str, ...] = ()

    def _meaning(self) -> dict[str, Any]:
        return {"basis": kind_of(self), "shape": self.shape}

    def _default_domain(self, u: Tensor) -> Domain:
        raise ValueError(
            f"domain is None, but {type(self).__name__} has no grid of its own. Pass the domain "
            "that u was sampled on, such as fh.Grid(u.shape[2:], rule='gauss')."
        )

    def _check_suits(self, domain: Domain) -> None:
        """Raises unless it can live on the domain."""

    def _is_orthonormal_on(self, domain: Domain) -> bool:
        """True only if that is known without computing it."""
        return False


class ValuedBasis(Basis):
    """Functions of the domain's own coordinates, which ops know only by their values."""

    _form = "values"

    def _evaluate(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """From (meshes, n, d) to (meshes, functions, n) in `dtype`."""
        raise NotImplementedError

    def _samples(self, like: Tensor) -> tuple[Tensor, Domain] | None:
        """(functions, *domain.shape) and that domain, if it has samples instead of a formula."""
        return None


class ProductBasis(Basis):
    """Products of one function on [0, 1] per axis, mapped to the domain's box.

    A family of such functions has a `_name` of its own, and defines `_values`. Ops receive it as
    `_key`, the text "name size,size [option]", and rebuild it from that. The key is empty for a
    subclass that changes the functions, which is then evaluated as written.
    """

    _name: ClassVar[str]
    _rule: ClassVar[str | None] = None  # of its own grid
    _code: ClassVar[int | None] = None  # in csrc/spectral/args.h, if it is native on points
    _is_periodic = False  # whether it is 1, cos, sin, ... of whole cycles
    _is_complex = False
    _is_square = True  # whether as many nodes of its rule, or of Gauss's, tell its functions apart
    _alternates = False  # whether its functions are even and odd in turn about the middle
    _filter: str | None = None  # the name of its wavelet

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_name" in vars(cls) and FAMILIES.setdefault(cls._name, cls) is not cls:
            raise ValueError(f"_name is {cls._name!r}, like another basis's. Choose a new one.")

    def __init__(self, modes: int | Sequence[int]) -> None:
        super().__init__()
        self.modes = check_counts("modes", modes)
        self.shape = tuple(self._functions(count) for count in self.modes)
        if len(self.shape) > MAX_AXES or math.prod(self.shape) > MAX_FUNCTIONS:
            raise ValueError(
                f"modes is {modes!r}, but a basis has at most {MAX_AXES} axes and 2**26 functions. "
                "Keep fewer modes; for more axes, use Custom."
            )
        family = FAMILIES.get(getattr(self, "_name", ""))
        methods = [name for name in _DEFINING if hasattr(family, name)]
        is_known = family is not None and not overrides(self, family, methods)
        self._key = self._key_for(self.shape) if is_known else ""

    def extra_repr(self) -> str:
        return str(self.modes)

    def _meaning(self) -> dict[str, Any]:
        """A family's name is also that of a user's own."""
        return {"basis": getattr(self, "_name", ""), "shape": self.shape}

    def _functions(self, modes: int) -> int:
        return modes

    def _key_for(self, sizes: Sequence[int]) -> str:
        return f"{self._name} {','.join([f'{size}' for size in sizes])}"

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        """Derivative `order` of one axis's functions on [0, 1], as (*x.shape, functions)."""
        raise NotImplementedError

    def _on_grid(self, axis: int, x: Tensor, rule: str | None, measuring: bool) -> Tensor:
        """The same on a grid's nodes. `rule` is None unless the grid spans the box exactly."""
        return self._values(axis, x)

    def _families(self) -> list[tuple["ProductBasis", int]]:
        """For each axis, the basis of one family that has its functions, and its axis there."""
        return [(self, axis) for axis in range(len(self.shape))]

    @property
    def _form(self) -> str:  # type: ignore[override]
        return "axes" if self._key else "subclassed"

    @property
    def _dimension(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def _periodic_axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple([axis for axis, (own, _) in enumerate(self._families()) if own._is_periodic])

    @property
    def _square_rules(self) -> tuple[str, ...]:  # type: ignore[override]
        families = [own for own, _ in self._families()]
        rules = tuple([own._rule or "gauss" for own in families])
        return rules if all(own._is_square for own in families) else ()

    def _check_suits(self, domain: Domain) -> None:
        if len(self.shape) != domain._dimension:
            remedy = "Give the basis one mode count per axis"
            raise ValueError(
                f"basis has shape {self.shape} but the domain has {domain._dimension} dimensions. "
                f"{'On a sphere, use fh.bases.Harmonics' if domain._has_circles else remedy}."
            )
        if not domain._box:
            raise ValueError(
                "domain has bounds=None, but a basis lives on a box. Use "
                "fh.Points(points, weights, bounds=(low, high))."
            )

    def _default_domain(self, u: Tensor) -> Domain:
        rules = [own._rule or "" for own, _ in self._families()]
        if not all(rules):
            return super()._default_domain(u)
        if u.dim() != len(self.shape) + 2 or 0 in u.shape[2:]:
            raise ValueError(
                f"u has shape {tuple(u.shape)}, but with a basis of shape {self.shape} and no "
                f"domain it must be (batch, channels) and {len(self.shape)} non-empty grid axes. "
                "Give the basis one mode count per axis, or pass a domain."
            )
        return unit_grid(u.shape[2:], self._rule or rules)
