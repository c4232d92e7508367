"""The partition of unity of a set of balls, and the Leray-Schauder map."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._common.checks import check_positive, check_real, holds, holds_without_waiting, widened
from ...domains import Domain, Sharded
from ..dispatch.torch_state import may_vary
from ..norms import Holder, Norm, norm_terms, order_and_exponent
from .blending import blend
from .hats import hats
from .metric import working_distances

Radius = float | Sequence[float] | Tensor

WIDENING = 1.25


def partition_of_unity(
    u: Tensor,
    centers: Tensor,
    domain: Domain | None,
    radius: Radius,
    *,
    norm: Norm = 2,
    outside: str = "raise",
    window: str = "hat",
) -> Tensor:
    """The hats max(radius_j - |u - c_j|, 0), divided by their sum, as (batch, count).

    Args:
        u, centers, domain, norm: as in `fh.distances`.
        radius: one, or one per centre. A tensor gets a gradient.
        outside: what happens to a sample in no ball. "raise" reports its distance. "widen" grows
            all radii of each sample by one factor, if need be, until one is 1.25 times its
            distance. That is continuous, and changes nothing within 0.8 radii of any centre.
        window: "smooth" takes (1 - (|u - c_j| / radius_j)²)⁴ in place of the hats. In an L2 or an
            H^k norm, the result then has three continuous derivatives wherever it is not widened.

    >>> fh.partition_of_unity(torch.tensor([[0.4]]), torch.tensor([[0.0], [1.0]]), None, 0.75)
    tensor([[0.7000, 0.3000]])
    """
    return working_weights(u, centers, domain, radius, norm, outside, window).to(u.dtype)


def leray_schauder(
    u: Tensor,
    centers: Tensor,
    domain: Domain | None,
    radius: Radius,
    *,
    norm: Norm = 2,
    outside: str = "raise",
) -> Tensor:
    """P(u) = sum_j eta_j(u) c_j, for the weights eta of `fh.partition_of_unity`, shaped like u.

    |u - P(u)| is below the largest radius among the balls that hold u. P is no projection: it moves
    a centre that lies in another's ball. The result is 0 at absent points.

    >>> fh.leray_schauder(torch.tensor([[0.0], [0.25]]), torch.tensor([[0.0], [1.0]]), None, 1.5)
    tensor([[0.2500],
            [0.3750]])
    """
    weights = working_weights(u, centers, domain, radius, norm, outside)
    if domain is None or (present := domain._presence()) is None:
        return blend(weights, centers.to(weights.dtype)[None]).to(u.dtype)
    centers = torch.where(present.any(0), centers, 0).to(weights.dtype)
    return domain._masked(blend(weights, centers[None])).to(u.dtype)


def check_outside(outside: Any) -> None:
    if outside not in ("raise", "widen"):
        raise ValueError(f"outside is {outside!r}, but it must be 'raise' or 'widen'.")


def working_weights(
    u: Tensor,
    centers: Tensor,
    domain: Domain | None,
    radius: Radius,
    norm: Norm,
    outside: str,
    window: str = "hat",
) -> Tensor:
    """The partition of unity before it is rounded to half precision."""
    check_outside(outside)
    if window not in ("hat", "smooth"):
        raise ValueError(f"window is {window!r}, but it must be 'hat' or 'smooth'.")
    distances = working_distances(u, centers, domain, norm)
    radii = checked_radii(radius, distances, distances.shape[1])
    is_shared = not isinstance(radius, Tensor) or radius.numel() == 1
    if window == "smooth":
        ratios = _ratios(distances, radii, widens=outside == "widen")
        squares = ratios.square() + _at_centres(u, centers, domain, norm, distances, radii)
        weights = hats(-((1 - squares).square().square()), torch.zeros_like(radii.detach()))
    elif outside == "widen":
        weights = _widened_hats(distances, radii, radii.detach() if is_shared else radii)
    else:
        weights = hats(distances, radii)
    if holds(covered := ~weights[:, 0].isnan()) is False:
        _refuse(covered, distances.detach(), radii.detach())
    return weights


def _ratios(distances: Tensor, radii: Tensor, *, widens: bool) -> Tensor:
    """distances / radii, up to 1. As in `_widened_hats`, nothing huge enters the graph."""
    d, r = distances.detach(), radii.detach()
    if widens:
        least, nearest = (d / (r / r.amax())).min(1, keepdim=True)
        is_widened = WIDENING * least > r.amax()
        reach = WIDENING * torch.where(is_widened, distances.gather(1, nearest), 1)
        radii = torch.where(is_widened, radii / radii[nearest] * reach, radii)
    is_outside = d >= radii.detach()
    return torch.where(is_outside, 1, torch.where(is_outside, 0, distances) / radii)


def _at_centres(
    u: Tensor, centers: Tensor, domain: Domain | None, norm: Norm, distances: Tensor, radii: Tensor
) -> Tensor | float:
    """0, with the second derivatives of the squared ratios that the root has lost at a centre."""
    _, p = order_and_exponent(norm)
    is_smooth = p == 2 and not isinstance(norm, Holder) and not isinstance(domain, Sharded)
    if not (is_smooth and may_vary(distances)) or holds_without_waiting(distances != 0):
        return 0
    least, nearest = distances.detach().min(1)
    gaps = widened(u) - centers[nearest]
    gaps = torch.where((least == 0).view(-1, *[1] * (u.dim() - 1)), gaps, 0)
    if domain is None:
        terms = gaps.reshape(len(u), -1)
    else:
        terms = (
            norm_terms(gaps, domain, norm)
            * domain._measure(gaps).detach().sqrt().flatten(2)[:, None]
        )
    squares = terms.flatten(1).square().sum(1, keepdim=True)
    return torch.where(distances == 0, squares / radii / radii, 0)


def _widened_hats(distances: Tensor, radii: Tensor, proportions: Tensor) -> Tensor:
    """A widened row's hats are taken in units of its nearest ball, where they are of order 1.

    The factor of widening never enters the graph, since it or its gradient can overflow. Nor does
    a ball out of reach, where the gradient 0 times an infinite ratio would be NaN. Such a row
    reads only the radii's `proportions`, which are constants if one radius serves all.
    """
    d, r = distances.detach(), radii.detach()
    ratios = d / (r / r.amax())
    least, nearest = ratios.min(1, keepdim=True)
    is_widened = WIDENING * least > r.amax()
    is_reached = is_widened & (ratios < WIDENING * least)
    distance = torch.where(is_widened, distances.gather(1, nearest), 1)
    reaches = torch.where(is_reached, proportions, 0) / proportions[nearest]
    depths = torch.where(is_reached, distances, 0) / distance / WIDENING - reaches
    return hats(torch.where(is_widened, depths, distances - radii), torch.zeros_like(r))


def checked_radii(radius: Radius, like: Tensor, count: int) -> Tensor:
    if isinstance(radius, Tensor):
        check_real("radius", radius)
        radii = radius.to(like)
    elif isinstance(radius, tuple | list):
        radii = like.new_tensor([check_positive("radius", one) for one in radius])
    else:
        radii = like.new_ones(1) * check_positive("radius", radius)
    if radii.dim() > 1 or 1 != radii.numel() != count:
        raise ValueError(
            f"radius has shape {tuple(radii.shape)} but there are {count} centres. Give one "
            "radius, or one per centre."
        )
    usable = (radii > 0) & radii.isfinite()
    verdict = holds(usable)
    if verdict is False:
        raise ValueError(
            f"radius contains {radii[~usable][0].item():g} in {radii.dtype}, but it must be finite "
            "and above 0. To train it safely, pass the exponential of a parameter."
        )
    return (radii if verdict else torch.where(usable, radii, torch.nan)).expand(count)


def _refuse(covered: Tensor, distances: Tensor, radii: Tensor) -> NoReturn:
    stray = (~covered).nonzero()[:, 0]
    sample = int(stray[0])
    nearest = int((distances[sample] / radii).argmin())
    distance, radius = float(distances[sample, nearest]), float(radii[nearest])
    if not distances[sample, nearest].isfinite():
        raise ValueError(
            f"u[{sample}] has the distance {distance} from centers[{nearest}], so one of them "
            "contains NaN or infinity. Remove it, or give such points the weight 0."
        )
    raise ValueError(
        f"u[{sample}] lies outside every ball, as do {len(stray)} of the {len(covered)} samples. "
        f"Its distance from centers[{nearest}] is {distance:.6g}, and radius is {radius:.6g}. Add "
        "centres, raise the radius, or pass outside='widen'."
    )
