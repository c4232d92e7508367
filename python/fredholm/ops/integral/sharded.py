"""A kernel integral whose sources are spread over ranks."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...domains import Points, Sharded
from ...kernels.kernel import Kernel
from ..dispatch import paths


def sum_shards(
    integral: Callable[[Tensor, Points], Tensor],
    kernel: Kernel,
    u: Tensor,
    domain: Sharded,
    *,
    is_additive: bool,
) -> Tensor:
    """One rank's sources at a time. Backward fetches them again, so no rank holds them all.

    Where the terms do not simply add, every rank gets all sources at once.
    """
    ranks = range(len(domain._counts))
    if kernel._describe().ties_sources or not is_additive:
        return integral(*domain._fetched(u, ranks))

    forced = paths.forced  # backward must repeat the same plan

    def term(u: Tensor, rank: int) -> Tensor:
        with nullcontext() if paths.forced == forced else paths.force_path(forced):
            return integral(*domain._fetched(u, ranks[rank : rank + 1]))

    terms = (
        checkpoint(term, u, rank, use_reentrant=False) if torch.is_grad_enabled() else term(u, rank)
        for rank in ranks
    )
    return sum(terms, next(terms))
