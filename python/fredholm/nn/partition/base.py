"""What all models with centres have in common."""

from typing import Any

from torch import Tensor

from ..._common.module import State, saved_settings
from ...domains import Domain
from .cover import Cover
from .resizable import Resizable


class PartitionModel(Resizable):
    cover: Cover

    @property
    def centers(self) -> Tensor:
        """(count, channels, *domain.shape)"""
        return self.cover.centers()

    @property
    def radius(self) -> Tensor:
        """One per centre."""
        return self.cover.radii()

    @property
    def domain(self) -> Domain | None:
        """That of the centres, and of the inputs of a call without one."""
        return self.cover.centers.own_domain

    def partition(self, u: Tensor, domain: Domain | None = None) -> Tensor:
        """The weight of each centre for each sample, as (batch, count)."""
        return self.cover(self.cover.own_input(u, domain)).to(u.dtype)


class ExpandingModel(PartitionModel):
    """A model that expands its output in stored functions, which may have a domain of their own."""

    _restored = ("outputs_apart",)

    def __init__(self) -> None:
        super().__init__()
        self.outputs_apart = False

    def _meaning(self) -> dict[str, Any]:
        return {"outputs_apart": self.outputs_apart}

    def _prepare_for(self, state: State, prefix: str) -> None:
        older = state.pop(f"{prefix}_extra_state", self.outputs_apart)  # in formats 0.1 and 0.2
        self.outputs_apart = saved_settings(state, prefix).get("outputs_apart", bool(older))
        super()._prepare_for(state, prefix)

    def _target(self, domain: Domain | None, query: Domain | None) -> Domain | None:
        """Where the output lies. None stands for the stored functions' own domain."""
        return domain if query is None and not self.outputs_apart else query
