"""What all models with centres have in common."""

import torch
from torch import Tensor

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

    def __init__(self) -> None:
        super().__init__()
        self.outputs_apart = False

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.outputs_apart, dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.outputs_apart = bool(state)

    def _target(self, domain: Domain | None, query: Domain | None) -> Domain | None:
        """Where the output lies. None stands for the stored functions' own domain."""
        return domain if query is None and not self.outputs_apart else query
