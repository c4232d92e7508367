"""The options of `solve`, and their checks."""

from dataclasses import dataclass
from typing import Any

from .._common.checks import check_count, check_positive
from ..kernels.kernel import Kernel, check_kernel
from ..ops.integral.geometry import Reach
from ..ops.integral.neighbors import Neighbors
from ..ops.integral.options import checked_reach

METHODS = ("auto", "direct", "gmres", "picard", "anderson", "newton", "marching")


@dataclass(frozen=True)
class Options:
    """The arguments of `solve` that a layer keeps."""

    causal: bool | str
    method: str
    tol: float | None
    max_steps: int | None
    radius: float | None
    damping: float
    skip_self: bool
    neighbors: Neighbors | None
    periodic: bool | tuple[bool, ...]
    singular: bool

    @classmethod
    def checked(
        cls,
        kernel: Kernel,
        causal: bool | str,
        method: str,
        tol: Any,
        max_steps: Any,
        radius: Any,
        damping: Any,
        skip_self: Any,
        neighbors: Any,
        periodic: Any,
        singular: Any,
    ) -> "Options":
        check_kernel(kernel)
        reach = checked_reach(causal, radius, neighbors, skip_self, None, periodic, "sum", singular)
        if method not in METHODS:
            raise ValueError(f"method is {method!r}, but it must be one of {', '.join(METHODS)}.")
        if method in ("direct", "gmres") and not kernel._is_linear:
            raise ValueError(
                f"method is {method!r}, but this {type(kernel).__name__} is not linear in u. Use "
                "'newton' or 'auto'."
            )
        if method == "marching" and not causal:
            raise ValueError("method is 'marching', but causal is False. Pass causal=True.")
        if check_positive("damping", damping) > 1:
            raise ValueError(f"damping is {damping}, but it must be at most 1.")
        return cls(
            causal,
            method,
            checked_tolerance(tol),
            None if max_steps is None else check_count("max_steps", max_steps),
            reach.radius,
            float(damping),
            skip_self,
            neighbors,
            reach.periodic,
            singular,
        )

    @property
    def reach(self) -> Reach:
        pairs = (self.causal, self.radius, self.neighbors, self.skip_self, None, self.periodic)
        return Reach(*pairs, singular=self.singular)


def checked_tolerance(tol: Any) -> float | None:
    if tol is not None and check_positive("tol", tol) >= 1:
        raise ValueError(f"tol is {tol}, but a relative residual must be below 1.")
    return None if tol is None else float(tol)
