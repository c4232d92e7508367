"""From the pairs of neighbouring boxes on one level to the pairs of their children.

A query box's *partners* are the source boxes that touch it, or are it, and whose pairs of points no
level above has taken. They are a row of 3^d indices, by offset, with -1 where there is none.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from .polynomials import lattice
from .tables import offsets_in


@cached_constants
def routes_in(d: int, device: torch.device) -> Tensor:
    """(7^d, 2^d, 2): for an offset and a query's child, the partner and its child; or else -1."""
    twice = offsets_in(d)[:, None] - lattice(
        d, 0, 1
    )  # the parents' offset, less the source's child
    child = twice % 2
    partner = (twice + child) // 2
    digits = torch.arange(d - 1, -1, -1)
    routes = torch.stack([((partner + 1) * 3**digits).sum(2), (child * 2**digits).sum(2)], 2)
    return routes.where((partner.abs() <= 1).all(2, keepdim=True), -1).to(device)


@functools.cache
def is_touching(d: int) -> Tensor:
    """For each offset, on the host."""
    return (offsets_in(d).abs() <= 1).all(1)


class Families(NamedTuple):
    """The parents that are split, on both sides."""

    partners: Tensor  # (query parents, 3^d)
    query_children: Tensor  # (query parents, 2^d), like the next
    source_children: Tensor

    @property
    def dimension(self) -> int:
        return self.query_children.shape[1].bit_length() - 1

    def sources_at(self, offsets: Tensor) -> Tensor:
        """(query boxes, offsets): the source box there, if its parent is a partner, or else -1."""
        partner, child = routes_in(self.dimension, offsets.device)[offsets].permute(2, 1, 0)
        parents, own = (self.query_children >= 0).nonzero().unbind(1)
        # The index -1 finds the padding.
        found = torch.nn.functional.pad(self.partners, (0, 1), value=-1)[
            parents[:, None], partner[own]
        ]
        children = torch.nn.functional.pad(self.source_children, (0, 0, 0, 1), value=-1)
        return children[found, child[own]]

    def by_offset(self, query_sizes: Tensor, source_sizes: Tensor) -> Tensor:
        """The product of both boxes' sizes, summed over the pairs at each offset, on the host."""
        own, other = (
            at(sizes.double(), children)
            for sizes, children in (
                (query_sizes, self.query_children),
                (source_sizes, self.source_children),
            )
        )
        sums = (own.T @ at(other, self.partners).flatten(1)).cpu().unflatten(1, (-1, own.shape[1]))
        partner, child = routes_in(self.dimension, sums.device).unbind(2)
        children = torch.arange(own.shape[1], device="cpu")
        return (sums[children, partner, child] * (partner >= 0)).sum(1)


def at(rows: Tensor, indices: Tensor) -> Tensor:
    """The rows at those indices, with zeros for -1."""
    padded = torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
    return padded.index_select(0, indices.flatten() + 1).unflatten(0, indices.shape)
