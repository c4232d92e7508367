"""Modules that each run on the samples that have a weight for them."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..._common.checks import check_real
from ...domains import Domain
from ...domains.domain import check_domain
from ..inputs import takes_domain
from .cover import Cover, active_pairs, sum_shares
from .functions import onto


class Experts(nn.ModuleList):
    def forward(
        self, cover: Cover, u: Tensor, domain: Domain | None, query: Domain | None
    ) -> Tensor:
        at_centers, own = cover.own_input(u, domain), cover.centers.own_domain
        at_centers = at_centers if own is None else own._masked(at_centers)
        domain = own if domain is None else domain
        if query is not None:
            if domain is None:
                raise ValueError(f"query is {query}, but the model was built on plain vectors.")
            check_domain("query", query)
            query._check_serves(u, "u", "query")
        rows, columns, shares = active_pairs(cover(at_centers))
        counts = torch.bincount(columns, minlength=len(self)).tolist()
        # One gather for all experts: each of several would have a full-sized gradient.
        gathered: dict[bool, tuple[Tensor, ...]] = {}
        results: list[Tensor] = []
        # DDP and FSDP need every rank to call every expert, so idle ones get an empty batch.
        runs_all = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        for index, (expert, chosen) in enumerate(zip(self, rows.split(counts), strict=True)):
            if len(chosen) == 0 and (len(u) > 0 or index > 0) and not runs_all:
                continue
            is_operator = domain is not None and takes_domain(expert)
            if is_operator not in gathered:
                source = domain._masked(u) if domain is not None and is_operator else at_centers
                gathered[is_operator] = source.index_select(0, rows).split(counts)
            places = [d._of_samples(chosen) for d in (domain, query) if d is not None]
            given = gathered[is_operator][index].clone()  # an expert may work in place
            out = expert(given, *(places if is_operator else ()))
            check_real(f"the output of experts[{index}]", out)
            if not is_operator and own is not None and (out.shape[2:] == own.shape or query):
                out = onto(out, own, places[-1])
            if out.shape[:1] != chosen.shape or (results and out.shape[1:] != results[0].shape[1:]):
                raise ValueError(
                    f"experts[{index}] gave shape {tuple(out.shape)} for {len(chosen)} samples. "
                    "Every expert must give one output per sample, all of one shape."
                )
            results.append(out)
        values = torch.cat(results)
        return sum_shares(values, rows, shares, len(u)).to(values.dtype)

    def resize(self, count: int, factory: "Factory") -> None:
        """Makes room for a checkpoint's experts."""
        if count > len(self) and _is_in_an_optimiser(self):
            raise RuntimeError(
                f"The checkpoint has {count} experts, but an optimiser holds this model's "
                f"{len(self)}, and would never train the others. Build the model with "
                f"count={count}, or load it before you make the optimiser."
            )
        del self[count:]
        like = next((p for p in self.parameters() if p.is_floating_point()), None)
        with torch.inference_mode(False):
            while len(self) < count:
                expert = copy.deepcopy(self[0]) if factory.make is None else factory.make()
                self.append((expert if like is None else expert.to(like)).train(self.training))


def _is_in_an_optimiser(module: nn.Module) -> bool:
    """Nothing leads from a parameter to its optimiser, so this looks at all that exist."""
    gc.collect()
    own = {id(parameter) for parameter in module.parameters()}
    optimisers = [o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer)]
    groups = [group for o in optimisers for group in getattr(o, "param_groups", ())]
    return any(id(parameter) in own for group in groups for parameter in group["params"])


class Factory:
    """What makes the experts. It is often a lambda, so a copied or pickled model drops it."""

    def __init__(self, make: Callable[[], nn.Module] | None = None) -> None:
        self.make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return Factory, ()
