"""What raises a safe mean to a higher order.

Each node of the mean I has a polynomial P, and adds its share of P - I P at the place. It tries its
own patch, then wider ones, and then lower degrees. Each takes what the earlier ones have left, as
far as its weights stay small.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import tiles
from .cell_means import Mean
from .least_squares import fit
from .patches import round_patches, width_of, winners
from .polynomials import monomials, terms_of
from .sites import Sites
from .stencils import Part
from .taylor import Patches, Taylor, chart_of, in_rows

_MOST_TERMS = 35  # of the polynomial, which is a cubic up to four dimensions
WIDER = (3, 10)  # times the neighbours of the own patch


def degree_of(sites: Sites) -> int:
    return max(p for p in (1, 2, 3) if p == 1 or math.comb(sites.dimension + p, p) <= _MOST_TERMS)


def corrections(
    sites: Sites, x: Tensor, at: Tensor, mean: Mean, scale: Tensor, *, widens: bool = True
) -> list[Part]:
    """Times `scale`, which has one number for each of the mean's rows."""
    shares, degree, parts = mean.shares * scale[:, None], degree_of(sites), []
    is_used = (scale > 0)[:, None] & ((shares > 0) | shares.requires_grad)  # 0 may have a slope
    if sites.shares is not None:  # the sides of a crease would disagree on it
        is_used &= sites.shares[mean.nodes] == 1
    rows, columns = is_used.nonzero(as_tuple=True)
    nodes, shares = mean.nodes[rows, columns], shares[rows, columns]
    entries = 4 * mean.nodes.shape[1] * len(terms_of(sites.dimension, degree)) + 64
    stages = [(factor, [degree]) for factor in (1, *WIDER * widens)] + [(1, list(range(1, degree)))]
    for factor, degrees in stages:
        if len(rows) == 0 or not degrees:
            break
        table, rests = _polynomials(sites, factor, nodes), []
        for piece in tiles(len(rows), entries):
            some, own = rows[piece], nodes[piece]
            (indices, frames, options), centres = table.of(x, own), x[own, None]
            offsets = torch.cat([at[mean.rows[some], None], x[mean.nodes[some]]], 1) - centres
            terms = monomials(offsets if frames is None else offsets @ frames, max(degrees))
            wanted = pad(-mean.weights[some], (1, 0), value=1)[:, None] @ terms
            given = (x, indices) if frames is None else in_rows((x[indices] - centres) @ frames)
            weights, _, rest = fit(*given, options, max(degrees), wanted, degrees)
            rests.append(rest.masked_fill(options[:, 3] == 0, 1))
            part = Part(indices, weights * shares[piece, None, None], mean.rows[some])
            is_taken = rests[-1] < 1
            parts.append(part if is_taken.all() else Part(*[t[is_taken] for t in part]))
        rest = torch.cat(rests)
        rows, nodes, shares = (t[rest > 0] for t in (rows, nodes, shares * rest))
    return parts


def _polynomials(sites: Sites, factor: int, own: Tensor) -> "_Polynomials":
    if (key := (_Polynomials, factor)) not in sites.results:
        sites.results[key] = _Polynomials(sites, factor)
    sites.results[key].fill(sites, own)
    return sites.results[key]


class _Polynomials:
    """The patch of each site, which is chosen when it is first needed. Without one it has no terms.

    Only round patches are widened. In a layer, a wide one would miss what varies across.
    """

    def __init__(self, sites: Sites, factor: int) -> None:
        (count, d), m, self._degree = sites.points.shape, sites.dimension, degree_of(sites)
        self._factor, self._width = factor, width_of(m, self._degree)
        self._indices = sites.firsts.new_empty(count, 1 + self._width, dtype=torch.int32)
        self._frames, self._options = (
            sites.points.new_empty(count, *s) for s in ((d, m), (4 + m,))
        )
        self._is_known, self.is_round = sites.firsts.new_zeros(2, count, dtype=torch.bool)

    @torch.no_grad()
    def fill(self, sites: Sites, own: Tensor) -> None:
        is_new = torch.zeros_like(self._is_known).index_fill(0, own, value=True) & ~self._is_known
        if len(new := is_new.nonzero()[:, 0]) == 0:
            return
        self._indices[new], self.is_round[new] = new[:, None].int(), True
        self._options[new] = (torch.arange(self._options.shape[1]) == 0).to(self._options)
        self._frames[new] = torch.eye(*self._frames.shape[1:]).to(self._frames)
        if self._factor == 1:
            for won in winners(sites, new, self._degree, 1, straightens=False):
                self._keep(new[won.rows], won.patches, won.taylor.chart.options[won.places])
        elif len(sites) > self._factor * self._width / 3:
            chosen, count = (
                new[_polynomials(sites, 1, new).is_round[new]],
                self._factor * self._width,
            )
            for rows in chosen.split(1 + (1 << 20) // count) if len(chosen) else ():
                patches = round_patches(sites, rows, count, self._width)
                taylor = Taylor(sites.points, patches, self._degree, 1)
                is_fair = taylor.scores() < 2
                self._keep(rows[is_fair], patches.of(is_fair), taylor.chart.options[is_fair])
        self._is_known[new] = True

    def _keep(self, rows: Tensor, patches: Patches, options: Tensor) -> None:
        self._indices[rows, : patches.indices.shape[1]] = patches.indices.int()
        self._options[rows], self.is_round[rows] = options, patches.is_flat is None
        if patches.frames is not None:
            self._frames[rows] = patches.frames

    def of(self, x: Tensor, own: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """Their indices, frames and options."""
        indices, options, is_round = (
            self._indices[own].long(),
            self._options[own],
            self.is_round[own],
        )
        is_plain = x.shape[1] == self._frames.shape[2] and bool(is_round.all())
        frames = None if is_plain else self._frames[own]
        if x.requires_grad and torch.is_grad_enabled():  # then these follow the points
            is_flat = torch.zeros_like(options[:, 4:], dtype=torch.bool)
            a, b = (chart_of(x, Patches(indices, frames, f), self._degree) for f in (None, is_flat))
            ratios = a.options[:, :2].where(is_round[:, None], b.options[:, :2]).clamp(min=1e-100)
            options = options * pad(ratios / ratios.detach(), (0, options.shape[1] - 2), value=1)
            frames = a.frames
        return indices, frames, options
