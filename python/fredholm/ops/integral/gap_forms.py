"""A linear kernel as a function of x - y between a factor at x and one at y."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.checks import holds, in_precision, is_fixed
from ..._common.tiles import cat_tiles
from ...kernels.on_parts import joined_parts
from ..formula.columns import Untraceable
from ..formula.scalars import Complex, as_complex
from ..summation.factors import Factored
from ..summation.fast import Declined
from ..summation.gap_kernel import APART, LAPLACE, even_axes, kernel_of
from ..summation.values import gap_values
from .plans.base import Plan
from .plans.formula import FormulaPlan


class GapForm(NamedTuple):
    """k[g, o, b](x, y) = sum_l sum_r left[l](x) at(x - y)[g, o, l, b, r] right[r](y).

    A number has one g, o and b. A vector has a g for each channel, and a matrix is (o, b).
    """

    # From gaps in float64 that broadcast, one for each axis, to (1 or batch, g, o, l, b, r, ...).
    at: Callable[[Sequence[Tensor]], Tensor]
    is_matrix: bool = False
    left: Tensor | None = None  # (1 or batch, l, queries)
    right: Tensor | None = None
    even: tuple[int, ...] = ()  # the axes on which the gap's sign does not matter
    name: Hashable = None  # equal for forms whose `at` is, if it is constant and can be told


def gap_form(plan: Plan, values: Tensor, dtype: torch.dtype | None = None) -> GapForm | None:
    """If it can be proved. It ignores any period, and computes in `dtype` or like the values."""
    description, geometry = plan.description, plan.geometry
    profile, network, d = description.profile, description.network, geometry.dimension
    if not description.is_linear_after_g or plan.reduction is not None or d > 3:
        return None
    values = joined_parts(values) if description.is_on_parts else values
    description.kernel._check_suits(values, d)
    own = in_precision(values.new_empty(0), dtype or values.dtype).real.dtype
    if profile is not None and profile.name is not None and profile.is_ordinary():
        scale = profile.scale(values.new_empty(d, dtype=own))[
            None, : 1 if profile.is_isotropic else d
        ]
        recipe = profile.name + APART * geometry.skip_self
        return _of_recipe(recipe, scale, (1,), own, d)
    if description.layer == "single":
        return _of_recipe(LAPLACE, None, (1,), torch.float64, d)
    if network is not None:
        return _of_network(plan, values) if network.inputs == ("x-y",) else None
    try:
        plain = FormulaPlan(description, geometry._replace(box=None), plan.precision)
        trace, k, (x, y) = plain.traced(values)
        is_complex = any(isinstance(z, Complex) for z in k.flat)
        roots = [
            getattr(as_complex(z), p) for z in k.flat for p in ("real", "imag")[: 1 + is_complex]
        ]
        found = Factored(trace, roots, x, y)
        kernel = found.kernel(skips_self=geometry.skip_self)
    except (Untraceable, Declined):
        return None
    factors = [t for t in (found.left, found.right) if t is not None]
    if geometry.box is not None and found.right is not None:  # which would read the image of y
        return None
    own = torch.promote_types(own, trace.columns.dtype)
    parameters = None if found.parameters is None else found.parameters.to(own)
    form = _of_recipe(kernel.recipe(), parameters, k.shape, own, d, is_complex=is_complex)
    are_finite = all(holds(t.isfinite()) for t in factors)
    return form._replace(left=found.left, right=found.right) if are_finite else None


def _of_recipe(
    recipe: str,
    parameters: Tensor | None,
    features: tuple[int, ...],
    dtype: torch.dtype,
    d: int,
    *,
    is_complex: bool = False,
) -> GapForm:
    def at(gaps: Sequence[Tensor]) -> Tensor:
        given: list[Any] = [*[t.to(dtype) for t in gaps], None, None]
        k = gap_values(given[0], given[1], given[2], parameters, recipe)
        k = k.unflatten(1, (math.prod(features), 1 + is_complex, -1))
        k = torch.complex(k[:, :, 0], k[:, :, 1]) if is_complex else k[:, :, 0]
        shape = (1, *features) if len(features) == 2 else (*features, 1, 1)
        return k.unflatten(1, shape).transpose(3, 4)

    kernel = kernel_of(recipe, d, 0 if parameters is None else parameters.shape[1], dtype)
    name: Hashable = (recipe, features, is_complex, dtype)
    if parameters is not None:
        is_known = parameters.is_cpu and is_fixed(parameters)
        name = (name, repr(parameters.tolist())) if is_known else None
    return GapForm(at, len(features) == 2, even=even_axes(kernel), name=name)


def _of_network(plan: Plan, values: Tensor) -> GapForm:
    function = plan.on(plan.geometry._replace(box=None)).on_pairs(values.dtype)
    u_y, network = values.mT[:1, None, :1].detach(), plan.description.network
    is_matrix = network is not None and network.output == "matrix"

    def at(gaps: Sequence[Tensor]) -> Tensor:
        x = torch.stack(torch.broadcast_tensors(*gaps), -1).to(values.real.dtype)
        rows = x.view(1, -1, 1, len(gaps))

        def some(piece: slice) -> Tensor:
            k = function(rows[:, piece], torch.zeros_like(rows[:, :1]), None, u_y)[0, :, 0]
            is_apart = (rows[0, piece, 0] != 0).any(1).view(-1, *[1] * (k.dim() - 1))
            return k.where(is_apart, 0) if plan.geometry.skip_self else k

        k = cat_tiles(some, rows.shape[1], 2 * plan.pair_width(values.shape[1]), 0).movedim(0, -1)
        k = k[None, :, None, :, None] if is_matrix else k[:, None, None, None, None]
        return k.unflatten(-1, x.shape[:-1])[None]

    return GapForm(at, is_matrix)
