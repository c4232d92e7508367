"""What grids and scattered points have in common."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._common.checks import Bounds, check_real
from .rounding import Rounding, nan_if_merged

if TYPE_CHECKING:
    from .points import Points

ORDINARY_VOLUME = 1e12  # between it and its inverse, float32 has room for the weights

Sums = list[list[tuple[int, ...]]]  # of partial derivatives, each given by its order on every axis


class Domain:
    """Weighted points: `Grid`, `Sphere` and `Points`, which are immutable pytrees, or `Sharded`.

    Attributes:
        points: (n, d) in row-major order, or (batch, n, d).
        weights: (n,) or (batch, n).
        shape: the trailing shape of a function on the domain.
        bounds: one (low, high) pair per axis, or None.
    """

    if TYPE_CHECKING:
        shape: tuple[int, ...]
        bounds: Bounds | None
        points: Tensor
        weights: Tensor
        _dimension: int
        _box: str  # `bounds` as text, for the ops
        _options: str  # if it is fixed: all that describes it beside its kind and its shape

    # Ops ask these and the methods below, and never for the class.
    _is_sharded = False
    _is_fixed = False  # whether it is described by plain data, so that tables for it can be cached
    _is_fitted = True  # whether its stencils come from a search, rather than from matrices
    _is_plane_curve: bool | None = False  # with a third coordinate of 0; None if that is unknown
    _bounds_need_gradient = False  # whether they came as such tensors. They are numbers here.
    _has_circles = False  # whether it is a grid of latitudes and longitudes
    _rules: tuple[str, ...] = ()  # of its axes, if it is their product on its bounds

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_box"):  # which is set last
            raise AttributeError(f"cannot set {name}: a domain is immutable. Build a new one.")
        object.__setattr__(self, name, value)

    def _own(self) -> "Domain":
        """This process's points, as a domain by themselves."""
        return self

    def _summed(self, t: Tensor) -> Tensor:
        """From a sum over this process's points to that over all."""
        return t

    def _coordinates(self, like: Tensor) -> Tensor:
        """(1 or batch, n, d), in the working precision of `like` and on its device."""
        raise NotImplementedError

    def _own_points(self, device: torch.device) -> Tensor:
        """`_coordinates` at their own precision. An absent point takes a present one's place."""
        raise NotImplementedError

    def _precise_points(self, device: torch.device) -> Tensor:
        return self._own_points(device).double()

    def _presence(self) -> Tensor | None:
        """(1 or batch, n), or None if no point can be absent."""
        return None

    def _normals(self, device: torch.device) -> Tensor | None:
        """Like `_own_points`, if it has any."""
        return None

    def _leaves(self) -> list[Tensor]:
        """The tensors that it holds: its points, its weights and any normals, or none."""
        return []

    def _moved(self, leaves: list[Tensor]) -> "Domain":
        """The same with other tensors in their place."""
        return self

    def _in_box(self, bounds: Bounds) -> "Domain":
        """With larger bounds. Points stay where they are, and a grid's nodes spread."""
        raise TypeError(f"domain is {self}, which has no box to pad. Leave padding out.")

    def _interpolated(self, u: Tensor, query: "Domain", method: str) -> Tensor | None:
        """u at the query's points, which may be flattened. None leaves it to the axes or a fit."""
        return None

    def _differentiated(self, u: Tensor, sums: Sums) -> Tensor | None:
        """Those sums, as (batch, channels, sums, n). None leaves them to the axes or a fit."""
        return None

    def _as_points(self, device: torch.device) -> "Points":
        """For a fit."""
        raise NotImplementedError

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """For a checkpoint: its plain settings, and its tensors."""
        raise NotImplementedError

    def _rounding(self) -> Rounding:
        raise NotImplementedError

    def _coordinates_for_users(self, like: Tensor) -> Tensor:
        """`_coordinates`, but in float64 if rounding would lose their spacing."""
        rounding = self._rounding()
        if rounding.is_guess and like.dtype != torch.float64:
            return self._coordinates(like) + nan_if_merged(self._own_points(like.device)).float()
        is_kept = like.is_mps or not rounding.loses_in_place
        return self._coordinates(like if is_kept else like.new_empty(0, dtype=torch.float64))

    def _measure(self, like: Tensor) -> Tensor:
        """The weights as (1 or batch, 1, *shape), in the same precision."""
        raise NotImplementedError

    def _scaled_measure(self, like: Tensor, p: float = 1) -> tuple[Tensor, Tensor | None]:
        """`_measure` over a volume that keeps it in range, and the p-th root of that volume.

        The weights of a tiny or a huge domain can leave a precision in which a norm still fits.
        The root is (1 or batch, 1), or None for 1. `rescaled` applies it.
        """
        return self._measure(like), None

    def _masked(self, u: Tensor) -> Tensor:
        """`u` with 0 at the absent points."""
        return u

    def _meshes(self) -> int:
        """1, or the batch size if each sample has its own points or weights."""
        return 1

    def _of_samples(self, rows: Tensor) -> "Domain":
        """The domain of u[rows]."""
        return self

    def _check_serves(self, u: Tensor, name: str, role: str) -> None:
        """Raises unless the domain suits the batch size and the device of `u`."""


def rescaled(sums: Tensor, root: Tensor | None) -> Tensor:
    """(batch, any) times the root from `_scaled_measure`, in the higher of their precisions."""
    return sums if root is None else sums * root


def box_key(bounds: Bounds | None) -> str:
    return " ".join([f"{low!r},{high!r}" for low, high in bounds or ()])


def box_from_key(key: str) -> Bounds:
    pairs = (pair.split(",") for pair in key.split())
    return tuple((float(low), float(high)) for low, high in pairs)


def check_domain(name: str, domain: Any, sharded: bool = False) -> None:
    """Only a caller that says so gets a `Sharded` one: any other would see a part as the whole."""
    if not isinstance(domain, Domain):
        raise TypeError(
            f"{name} is a {type(domain).__name__}, but it must be fh.Grid(shape, rule=...), "
            "fh.Sphere(shape, rule=...) or fh.Points(points, weights)."
        )
    if domain._is_sharded and not sharded:
        raise TypeError(
            f"{name} is {domain}, but this call needs all points on one rank. Gather them into "
            "fh.Points, or use its .local for this rank's points alone."
        )


def check_function(u: Tensor, domain: Domain, name: str = "u", sharded: bool = False) -> None:
    """Raises unless `u` is a batch of functions on `domain`."""
    check_real(name, u)
    check_domain("domain", domain, sharded)
    if u.dim() < 3 or tuple(u.shape[2:]) != domain.shape:
        hint = "."
        if tuple(u.shape[1:-1]) == domain.shape:
            hint = f"; is {name} channels-last?"
        elif tuple(u.shape[-len(domain.shape) :]) == domain.shape:
            hint = f"; does {name} lack its batch or channel axis?"
        raise ValueError(
            f"{name} has shape {tuple(u.shape)} but the domain has shape {domain.shape} "
            f"({math.prod(domain.shape)} points). Functions are (batch, channels, *domain.shape)"
            f"{hint}"
        )
    domain._check_serves(u, name, "domain")


def check_one_mesh(name: str, domain: Domain | None) -> None:
    if domain is not None and domain._meshes() != 1:
        raise ValueError(f"domain is {domain}, but {name} must share one mesh, of shape (n, d).")


def check_same_space(domain: Domain, query: Domain, sharded: bool = False) -> None:
    check_domain("query", query, sharded)
    if query._dimension != domain._dimension:
        raise ValueError(
            f"query has {query._dimension} dimensions but the domain has {domain._dimension}. "
            "Both must lie in the same space."
        )


def check_query(u: Tensor, domain: Domain, query: Domain, sharded: bool = False) -> None:
    check_same_space(domain, query, sharded)
    query._check_serves(u, "u", "query")
