"""Reductions, graphs and periodic boxes with every pair in memory."""

import math

import torch

import fredholm as fh
from oracles import assert_matches


def reduced(name, terms, weights, u_y=None):
    """From (batch, queries, sources, channels) to (batch, channels, queries)."""
    weights = weights[..., None]
    is_kept = weights != 0
    has_pairs = is_kept.any(2)
    if name in ("sum", "mean"):
        out = (terms.where(is_kept, 0) * weights).sum(2)
        return (out if name == "sum" else out / weights.sum(2).where(has_pairs, 1)).mT
    lowest = torch.where(has_pairs[:, :, None], -math.inf, 0.0)
    if name in ("max", "argmax"):
        top, place = terms.where(is_kept, lowest).max(2)
        return (top.where(has_pairs, -math.inf) if name == "max" else place.where(has_pairs, -1)).mT
    logs = (terms + weights.where(is_kept, 1).log()).where(is_kept, lowest)
    shares = (logs - (top := logs.detach().amax(2))[:, :, None]).exp()
    if name == "logsumexp":
        return (top + shares.sum(2).log()).where(has_pairs, -math.inf).mT
    return ((shares * u_y).sum(2) / shares.sum(2)).where(has_pairs, 0).mT


def counts_of(edges, m, n):
    return torch.bincount(edges[1] * n + edges[0], minlength=m * n).view(m, n)


def nearest_image(x, y, periods):
    periods = x.new_tensor(periods)
    return y + ((x - y) / periods).round().where(periods > 0, 0).detach() * periods


def check_pairs(
    kernel_of,
    terms_of,
    parameters,
    dtype,
    device,
    *,
    name="sum",
    sizes=(2, 3, 9, 11, 2),
    meshes=(),
    has_absent=False,
    edges=None,
    tolerance=None,
    **options,
):
    """As `check_integral`, in the unit box. Returns the paths taken.

    terms(x, y, u_x, u_y) gives the integrand, or the scores if `name` is softmax.
    """
    batch, channels, m, n, d = sizes
    # An odd count of places has ties for causal sums, but none at half a period.
    x, y = (
        torch.randint(201, (*(batch,) * (own in meshes), count, d)) / 201
        for own, count in (("x", m or 1), ("y", n))
    )
    x, y = (x * 4096).round() / 4096, (y * 4096).round() / 4096
    w = (1 + torch.rand(*(batch,) * ("w" in meshes), n)) * 4 / n
    is_present = torch.rand(w.shape) > 0.3 * has_absent
    is_present[..., 0] = True
    inputs = [torch.randn(batch, channels, n), torch.randn(batch, channels, m or 1), x, y, w]

    def finished(out, *given):
        return out.nan_to_num(math.nan, math.inf, -9) + 0 * sum(t.sum() for t in given)

    def ours(u, u_query, x, y, w, *values):
        domain = fh.Points(y, w * is_present.to(w.device), (0, 1))
        given = {} if m is None else {"query": fh.Points(x, x.new_ones(m), (0, 1))}
        if edges is not None:
            given["neighbors"] = fh.Neighbors.from_edges(edges, domain, given.get("query"))
        given |= {"reduce": name.replace("softmax", "sum"), "u_query": u_query if m else None}
        out = fh.kernel_integral(kernel_of(*values), u, domain, **given, **options)
        return finished(out, u, u_query, x, y, w, *values)

    def oracle(u, u_query, x, y, w, *values):
        own, at_own = (y, u) if m is None else (x, u_query)
        shape = (batch, own.shape[-2], n, -1)
        own, other = own[..., :, None, :].expand(shape), y[..., None, :, :].expand(shape)
        weights = (w * is_present)[..., None, :].expand(shape[:3])
        if flags := options.get("periodic"):
            other = nearest_image(own, other, [1.0] * d if flags is True else [*map(float, flags)])
        if (radius := options.get("radius")) is not None:
            weights = weights * ((own - other).norm(dim=3) <= radius)
        if causal := options.get("causal"):
            weights = weights * ((other < own) + (causal is True) * (other == own) / 2).prod(3)
        if options.get("skip_self"):
            weights = weights * (own != other).any(3)
        if edges is not None:
            weights = weights * counts_of(edges, *shape[1:3])
        u_x, u_y = at_own.mT[:, :, None].expand(shape), u.mT[:, None].expand(shape)
        out = reduced(name, terms_of(*values)(own, other, u_x, u_y), weights, u_y)
        out = out if m is not None else out.where(is_present[..., None, :], 0)
        return finished(out, u, u_query, x, y, w, *values)

    return assert_matches(ours, oracle, [*inputs, *parameters], dtype, device, tolerance)


def random_edges(m, n, count):
    """With repeats, and with none for the first query."""
    edges = torch.stack([torch.randint(n, (count,)), torch.randint(1, m, (count,))])
    return torch.cat([edges, edges[:, :3]], 1)
