"""An integral and its derivative as stored matrices, from one visit to each pair."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._common.checks import is_fixed, working_dtype
from ..._common.nested import with_each
from ..._common.tiles import map_tiles
from ..._common.user_code import call_at_coordinates
from ...domains import Domain
from ...kernels.description import Projections
from ...kernels.kernel import Kernel
from ...kernels.on_parts import matrix_on_parts
from ..modules import pinned
from ..radial.blocks import Term, radial_matrices
from .abel import abel_weights
from .geometry import Geometry
from .neighbors import as_counts
from .plans.base import Plan
from .plans.products import ProductPlan
from .sides import count_samples
from .wide_pairs import FEWEST_COORDINATES


class OrdinaryTensors(TorchFunctionMode):
    """Copies what a kernel reads that was made in inference mode, since autograd cannot save it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def ordinary(t: Tensor) -> Tensor:
            return t.clone() if t.is_inference() else t

        args, kwargs = with_each(Tensor, ordinary, (args, kwargs or {}))
        return func(*args, **kwargs)


def kernel_matrix(plan: Plan, values: Tensor) -> Tensor:
    """The weighted linear kernel that follows g, for values like these.

    Gives (1 or batch, queries, sources, 1 or channels), or with (out, channels) at the end.
    """
    is_wide = plan.description.profile is not None and plan.geometry.dimension >= FEWEST_COORDINATES
    if is_wide and not isinstance(plan, ProductPlan) and ProductPlan.may_serve(plan, values):
        plan = ProductPlan.instead_of(plan, values, may_be_delicate=True)
    kernel, geometry = plan.on_pairs(values.dtype), plan.geometry
    if is_on_parts := plan.description.is_on_parts:
        values = values[:, : values.shape[1] // 2]
    plan.description.kernel._check_suits(values, geometry.dimension)
    (queries, sources), u_y = geometry.coordinates(values.dtype), values.mT[:, None, :1].detach()
    sources, near = (
        geometry.with_normals(sources),
        geometry.correction and geometry.correction.entries(),
    )

    def rows(piece: slice) -> Tensor:
        weights, kept = _weights(geometry, piece, values.dtype)
        if (k := _of_profile(plan, queries[:, piece], sources, values.dtype)) is None:
            k = kernel(*_on_pairs(queries[:, piece], sources, kept), None, u_y)
        k = k[(None,) * (4 - k.dim())]
        k = (
            _shares(plan, k, weights, kept)
            if plan.description.is_score
            else _weighted(k, weights, kept)
        )
        if near is not None:
            k = k + plan.with_gain(near.dense(piece, geometry.shape))
        return matrix_on_parts(k, values.shape[1]) if is_on_parts else k

    return _in_rows(rows, plan, values, count_samples(*geometry.queries, *geometry.sources))


def _of_profile(plan: Plan, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A radial kernel's values in one native pass, where that needs no derivatives."""
    profile = plan.description.profile
    if profile is None or profile.name is None or not x.is_cpu or plan.geometry.box is not None:
        return None
    x, y, scale = profile.in_units(x, y)
    if len(x) != len(y) or not all(map(is_fixed, (x, y, scale))):
        return None
    return radial_matrices([Term(x.new_ones(()), profile.name, scale)], x, y)[..., None].to(dtype)


def flat_matrix(k: Tensor, channels: int) -> Tensor:
    """From `kernel_matrix` to one matrix for each sample: on the points if the kernel is a number,
    and otherwise on `u.flatten(1)`.
    """
    if k.shape[3:] == (1,):
        return k[..., 0]
    if k.dim() == 4:
        k = k[..., None] if channels == 1 else k.diag_embed()
    return k.permute(0, 3, 1, 4, 2).flatten(3).flatten(1, 2)


def implied(kernel: Kernel, domain: Domain, query: Domain) -> Tensor:
    """An empty tensor in the precision of the kernel's parameters, or else of the points."""
    own = [t for t in (*kernel.parameters(), *kernel.buffers()) if t.is_floating_point()]
    placed = [*domain._leaves()[:1], *query._leaves()[:1]]
    dtype = working_dtype([*own, *placed, torch.empty(0, dtype=torch.float64)][0].dtype)
    return torch.empty(0, dtype=dtype, device=[*placed, *own, torch.empty(0)][0].device)


def one_value(
    kernel: Kernel,
    domain: Domain,
    query: Domain,
    like: Tensor,
    channels: int | None = None,
    outputs: int | None = None,
) -> Tensor:
    """A linear kernel at one pair, with at least four axes. Only its shape and dtype count.

    The shape of a network's matrix follows from the `channels` of u or from the `outputs`. Without
    either it is square.
    """
    description = kernel._describe()
    if description.is_number_of_gap:
        return like.new_zeros(1, 1, 1, 1)
    x, y = query._coordinates(like)[:, -1:, None], domain._coordinates(like)[:, None, :1]

    def value(part: nn.Module, u_y: Tensor | None, **normals: Tensor) -> Tensor:
        function = functools.partial(pinned(part), **normals)
        try:
            with torch.no_grad():
                return call_at_coordinates(part, function, (x, y), (None, u_y), like.dtype)
        except RuntimeError as error:
            raise ValueError(
                f"the kernel got {like.dtype} points on {like.device}, and failed. Pass a "
                "function, or a dtype, of the precision and device that it needs."
            ) from error

    networks = [m for m in description.kernel.modules() if getattr(m, "output", None) == "matrix"]
    if networks and channels is None:
        count = value(networks[0], None).shape[-1]
        channels = count // outputs if outputs else math.isqrt(count)
        if channels * (outputs or channels) != count:
            raise ValueError(
                f"the network gives {count} features, which are no matrix of {outputs or channels} "
                "rows, so the channels of u are unknown. Pass channels, or for a determinant u."
            )
    u_y = like.new_zeros(1, 1, 1, channels) if networks and channels else None
    k = value(description.kernel, u_y, **({"normals": y} if description.reads_normals else {}))
    return k[(None,) * (4 - k.dim())]


def zero_function(
    kernel: Kernel, domain: Domain, query: Domain, like: Tensor, channels: int | None = None
) -> Tensor:
    """With the samples that a linear kernel implies, and by default with its channels."""
    k = one_value(kernel, domain, query, like, channels)
    count = k.shape[-1] if channels is None or k.shape[3:] == (1,) else channels
    return like.new_zeros(max(domain._meshes(), query._meshes(), len(k)), count, *domain.shape)


def row_shape(plan: Plan, u: Tensor) -> tuple[int, ...]:
    """That of `kernel_matrix` with one query."""
    geometry = plan.geometry
    if plan.description.is_number_of_gap:
        return (count_samples(*geometry.queries, *geometry.sources), 1, u.shape[2], 1)
    row, values = plan.restricted(slice(-1, None), slice(None)), plan.pointwise(u)
    if not plan.description.is_ours:
        _check_linear(row, values)
    return kernel_matrix(row, values).shape


def _check_linear(plan: Plan, values: Tensor) -> None:
    """A subclass inherits the claim to be linear, which its own `forward` may break."""
    one, other = (kernel_matrix(plan, torch.full_like(values, v)) for v in (0.3, -0.7))
    if not torch.allclose(one, other, rtol=1e-3, atol=0, equal_nan=True):
        raise ValueError(
            f"kernel is this {type(plan.description.kernel).__name__}, which should be linear in "
            "u, but its forward reads u(y) or is random. Write it as fh.kernels.Urysohn, without "
            "dropout."
        )


def pointwise_slopes(plan: Plan, u: Tensor) -> Tensor:
    """The derivative of g, as (batch, points, outputs, channels)."""
    tracked = plan.pointwise(u).requires_grad
    with torch.enable_grad(), OrdinaryTensors():
        u = u.view_as(u) if u.requires_grad else u.detach().requires_grad_()
        (slopes,) = _slopes(plan.pointwise(u).mT, [u], tracked)
    present = plan.geometry.sources.present
    slopes = slopes.permute(0, 2, 3, 1)
    return slopes if present is None else torch.where(present[..., None], slopes, 0)


def jacobian(plan: Plan, u: Tensor) -> Tensor:
    """K'(u) as (1 or batch, groups, unknowns, unknowns), where the queries are the sources.

    A group is one channel, with the points as its unknowns, or all, in the order of `u.flatten(1)`.
    One group of the first kind stands for every channel.
    """
    if not plan.description.is_linear_after_g:
        blocks = _nonlinear_blocks(plan, u)
    else:
        blocks = kernel_matrix(plan, plan.pointwise(u))
        if plan.description.g is not None:
            slopes = pointwise_slopes(plan, u)[:, None]
            blocks = blocks[..., None] * slopes if blocks.dim() == 4 else blocks @ slopes
    if blocks.dim() == 4:
        return blocks.permute(0, 3, 1, 2)
    size = u.shape[1] * u.shape[2]
    return blocks.permute(0, 3, 1, 4, 2).reshape(-1, 1, size, size)


def _in_rows(rows: Callable[[slice], Tensor], plan: Plan, u: Tensor, samples: int) -> Tensor:
    queries, sources = plan.geometry.queries, plan.geometry.sources
    width = plan.pair_width(u.shape[1])
    if queries.present is not None or sources.present is not None:  # see `_on_pairs`
        width = max(width, plan.geometry.dimension)
    each = samples * sources.points.shape[1] * width
    pieces = list(map_tiles(rows, queries.points.shape[1], each))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _weights(geometry: Geometry, piece: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The pairs' weights, and which pairs take part, both (1 or batch, rows, sources)."""
    queries, sources = geometry.queries, geometry.sources
    x, y = queries.points[:, piece, None], sources.points[:, None]
    factor = geometry.keys.tile(piece, queries.points.shape[1], x.device).factor
    weights = sources.weights[:, None]
    if geometry.alpha is not None:
        weights = abel_weights(x, y, weights, geometry.alpha)
    weights = weights[..., 0].expand(-1, x.shape[1], -1)
    conditions = []
    if factor is not None:
        weights = weights * factor
        conditions.append(factor != 0)
    if geometry.totals is not None:
        weights = weights / geometry.totals[:, piece]
    if geometry.neighbors is not None:
        counts = as_counts(geometry.neighbors, piece)
        weights = weights * counts
        conditions.append(counts != 0)
    if geometry.skip_self:
        own, other = geometry.places(*geometry.coordinates(dtype))
        conditions.append((own[:, piece, None] != other[:, None]).any(3))
    if queries.present is not None:
        conditions.append(queries.present[:, piece])
    if sources.present is not None:
        conditions.append(sources.present.mT)
    if all(condition.all() for condition in conditions):
        return weights.to(dtype), None
    everywhere = torch.ones_like(weights[:1], dtype=torch.bool)
    return weights.to(dtype), functools.reduce(torch.logical_and, conditions, everywhere)


def _on_pairs(own: Tensor, other: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both sides' features on the pairs. One that is left out may be singular, so the first that is
    kept stands in for it.
    """
    own, other = own[:, :, None], other[:, None]
    if kept is None:
        return own, other
    first = kept.flatten(1).to(torch.uint8).argmax(1).view(-1, 1, 1, 1)
    row, column = first // kept.shape[2], first % kept.shape[2]
    return (
        torch.where(kept[..., None], own, own.detach().take_along_dim(row, 1)),
        torch.where(kept[..., None], other, other.detach().take_along_dim(column, 2)),
    )


def _weighted(k: Tensor, weights: Tensor, kept: Tensor | None) -> Tensor:
    tail = (..., *[None] * (k.dim() - 3))
    return (k if kept is None else torch.where(kept[tail], k, 0)) * weights[tail]


def _shares(plan: Plan, scores: Tensor, weights: Tensor, kept: Tensor | None) -> Tensor:
    is_kept = (weights != 0 if kept is None else kept & (weights != 0))[..., None]
    scores = torch.where(is_kept, scores, -math.inf)
    terms = (scores - scores.detach().amax(2, keepdim=True).nan_to_num(math.nan)).exp() * weights[
        ..., None
    ]
    totals, gain = terms.sum(2, keepdim=True), plan.description.gain
    return terms / totals.where(totals != 0, 1) * (1 if gain is None else gain)


def _slopes(outputs: Tensor, inputs: list[Tensor], tracked: bool) -> list[Tensor]:
    """For each input, the derivatives of the outputs' features along a new last axis."""
    if not outputs.requires_grad:
        return [t.new_zeros(*t.shape, outputs.shape[-1]) for t in inputs]
    rows = [
        torch.autograd.grad(
            one.sum(), inputs, retain_graph=True, create_graph=tracked, materialize_grads=True
        )
        for one in outputs.unbind(-1)
    ]
    stacked = [torch.stack(each, -1) for each in zip(*rows, strict=True)]
    return stacked if tracked else [t.detach() for t in stacked]


def _nonlinear_blocks(plan: Plan, u: Tensor) -> Tensor:
    """(batch, queries, sources, out, channels)"""
    geometry, softmax = plan.geometry, plan.description.attention
    values = geometry.sources.holding(u).u
    assert values is not None
    tracked = plan.restricted(slice(None), slice(1))(u[..., :1], u).requires_grad
    formula, (queries, sources) = plan.on_pairs(u.dtype), geometry.coordinates(u.dtype)
    sources = geometry.with_normals(sources)
    projections = [] if softmax is None else _projections(softmax, values, tracked)

    def by_formula(piece: slice, weights: Tensor, kept: Tensor | None) -> list[Tensor]:
        x, y = _on_pairs(queries[:, piece], sources, kept)
        with torch.enable_grad(), OrdinaryTensors():
            pair = [
                t.expand(-1, *weights.shape[1:], -1)
                for t in _on_pairs(values[:, piece], values, kept)
            ]
            pair = [t if t.requires_grad else t.detach().requires_grad_() for t in pair]
            k = formula(x, y, *pair)
            if plan.description.kernel._multiplies:
                k = (k @ pair[1][..., None])[..., 0] if k.dim() == 5 else k * pair[1]
            slopes = _slopes(k.expand(*pair[0].shape[:3], -1), pair, tracked)
        return [_weighted(t.mT, weights, kept) for t in slopes]

    def rows(piece: slice) -> Tensor:
        weights, kept = _weights(geometry, piece, u.dtype)
        own, other = (
            _attention_slopes(projections, piece, weights, kept)
            if projections
            else by_formula(piece, weights, kept)
        )
        other.diagonal(piece.start or 0, 1, 2).add_(own.sum(2).movedim(1, -1))
        return other

    return _in_rows(rows, plan, u, u.shape[0] * u.shape[1])


def _projections(softmax: Projections, u: Tensor, tracked: bool) -> list[tuple[Tensor, Tensor]]:
    """Queries, keys and values as (batch, points, heads, width), each with its derivative, which
    has the channels of u as a last axis.
    """
    found = []
    for layer in softmax.layers:
        with torch.enable_grad(), OrdinaryTensors():
            u = u.view_as(u) if u.requires_grad else u.detach().requires_grad_()
            out = pinned(layer)(u)
            (slopes,) = _slopes(out, [u], tracked)
        heads = (softmax.heads, -1)
        out = out if tracked else out.detach()
        found.append((out.unflatten(2, heads), slopes.mT.unflatten(2, heads)))
    return found


def _attention_slopes(
    projections: list[tuple[Tensor, Tensor]], piece: slice, weights: Tensor, kept: Tensor | None
) -> list[Tensor]:
    """Through a score, a source changes the mean in proportion to its value's deviation from it."""
    (q, q_slopes), (k, k_slopes), (v, v_slopes) = projections
    q, q_slopes = (t[:, piece] * q.shape[3] ** -0.5 for t in (q, q_slopes))
    counted = (weights != 0 if kept is None else kept & (weights != 0))[..., None]
    logs = torch.where(counted, weights[..., None], 1).log()
    scores = torch.einsum("sihd,sjhd->sijh", q, k) + logs
    shares = scores.masked_fill(~counted, -1e30).softmax(2) * counted
    means = torch.einsum("sijh,sjhe->sihe", shares, v)
    pull = (shares[..., None] * (v[:, None] - means[:, :, None]))[..., None]
    own = pull * torch.einsum("sihdc,sjhd->sijhc", q_slopes, k)[..., None, :]
    other = pull * torch.einsum("sihd,sjhdc->sijhc", q, k_slopes)[..., None, :]
    other = other + shares[..., None, None] * v_slopes[:, None]
    return [own.flatten(3, 4), other.flatten(3, 4)]
