"""Functions kept in a `state_dict` together with their domain."""

from typing import Any

import torch
from torch import Tensor, nn

from .domain import Domain
from .grid import Grid
from .interpolation import resample
from .points import Points


class StoredFunctions(nn.Module):
    """`values`, (count, *domain.shape), whose domain and resolution come with a checkpoint.

    The domain is saved as `domain.bounds` with either `domain.shape` and `domain.rule` (its name in
    ASCII) or `domain.points` and `domain.weights`. They are not buffers, which half() would round.
    """

    values: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.domain: Domain | None = None
        self.register_buffer("values", torch.empty(count, 0))

    def fill(self, values: Tensor, domain: Domain) -> None:
        if isinstance(domain, Points):
            domain = Points(
                domain.points.detach().clone(), domain.weights.detach().clone(), domain.bounds
            )
        self.values = values.detach().clone(memory_format=torch.contiguous_format)
        self.domain = domain

    def own_domain(self) -> Domain:
        if self.domain is None:
            raise ValueError(
                "the basis has no values yet. Build it with from_values or from_data, give it a "
                "function, or load a state_dict."
            )
        return (
            self.domain.to(self.values.device) if isinstance(self.domain, Points) else self.domain
        )

    def on(self, query: Domain, batch: int) -> Tensor:
        """The functions as (1 or batch, count, *query.shape)."""
        domain = self.own_domain()
        meshes = (
            batch
            if isinstance(query, Points)
            and len(query._present()) * len(query._finite_points()) != 1
            else 1
        )
        return resample(self.values.expand(meshes, *self.values.shape), domain, query)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        domain = self.domain
        if domain is None:
            return
        fields = {"bounds": torch.tensor(domain.bounds or (), dtype=torch.float64)}
        if isinstance(domain, Grid):
            fields["shape"] = torch.tensor(domain.shape)
            fields["rule"] = torch.tensor(list(domain.rule.encode()), dtype=torch.uint8)
        else:
            fields.update(points=domain.points, weights=domain.weights)
        destination.update({f"{prefix}domain.{name}": field for name, field in fields.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        start = f"{prefix}domain."
        fields = {
            key.removeprefix(start): state_dict.pop(key)
            for key in list(state_dict)
            if key.startswith(start)
        }
        values = state_dict.get(f"{prefix}values")
        if fields and values is not None and len(values) == len(self.values):
            domain: Domain
            if "rule" in fields:
                rule = bytes(fields["rule"].tolist()).decode()
                domain = Grid(fields["shape"].tolist(), rule=rule, bounds=fields["bounds"])
            else:
                domain = Points(
                    fields["points"], fields["weights"], fields["bounds"].tolist() or None
                )
            self.fill(self.values.new_empty(len(values), *domain.shape), domain)
        super()._load_from_state_dict(state_dict, prefix, *args)
