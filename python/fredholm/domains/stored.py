"""Domains, and functions on them, kept in a `state_dict`."""

from typing import Any

import torch
from torch import Tensor

from .._common.checks import is_readable
from .._common.constants import built
from .._common.module import Module, State
from .._common.saved import decoded, encoded, whole_numbers
from .domain import Domain
from .fixed import KINDS
from .grid import Grid
from .meshes.cells import from_digits, moved_cells
from .points import Points


class DomainKeeper(Module):
    """A module whose `domain` comes with its checkpoint.

    The domain is saved as `domain.settings`, and for `Points` also as `domain.points`,
    `domain.weights`, and any `domain.normals` and `domain.cells`. They are not buffers, which
    half() would round.
    """

    def __init__(self) -> None:
        super().__init__()
        self.domain: Domain | None = None

    def _keep_domain(self, domain: Domain | None) -> None:
        if isinstance(domain, Points):
            with torch.inference_mode(False):
                domain = domain._moved([t.detach().clone() for t in domain._leaves()])
                domain._rounding()
        self.domain = domain

    def _domain_on(self, device: torch.device) -> Domain | None:
        if not isinstance(self.domain, Points):
            return self.domain
        if (
            self.domain.points.device != device
            and is_readable(self.domain.points)
            and device.type != "meta"
        ):
            self.domain = built(self.domain.to, device, device=device)  # so its stencils stay
        return self.domain.to(device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        domain = self.domain
        if domain is None:
            return
        settings, tensors = domain._stored()
        # Copies, or safetensors would drop them wherever a shared module appears again.
        fields = {"settings": encoded(settings)} | {name: t.clone() for name, t in tensors.items()}
        destination.update({f"{prefix}domain.{name}": field for name, field in fields.items()})


def take_domain(state_dict: dict[str, Tensor], prefix: str) -> Domain | None:
    """Removes what a `DomainKeeper` has saved, and gives that domain."""
    start = f"{prefix}domain."
    fields = {
        key.removeprefix(start): state_dict.pop(key)
        for key in list(state_dict)
        if key.startswith(start)
    }
    if not fields:
        return None
    if "settings" in fields:
        settings = decoded(f"{start}settings", fields["settings"])
    else:
        settings = _settings_of_first_format(start, fields)
    if "kind" in settings:
        return KINDS[settings["kind"]]._described(tuple(settings["shape"]), settings["options"])
    if "rule" in settings:
        return Grid(**settings)
    points, bounds = fields["points"], settings["bounds"]
    domain = Points(points, fields["weights"], bounds, normals=fields.get("normals"))
    if "cells" in fields:
        cells = from_digits(f"{start}cells", fields["cells"])
        object.__setattr__(domain, "_cells", moved_cells(cells, points.device))
    return domain


def _settings_of_first_format(start: str, fields: dict[str, Tensor]) -> dict[str, Any]:
    """Format 0.1 has a tensor for each, with the rule's name in ASCII."""
    settings: dict[str, Any] = {"bounds": fields["bounds"].tolist() or None}
    if "rule" in fields:
        shape, rule = (
            whole_numbers(start + key, fields[key]).tolist() for key in ("shape", "rule")
        )
        settings.update(shape=shape, rule=bytes(rule).decode())
    return settings


class StoredFunctions(DomainKeeper):
    """`values`, (count, *domain.shape), at the resolution of the checkpoint."""

    values: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        # Not empty, because safetensors tells by the storage that several layers share it.
        self.register_buffer("values", torch.zeros(count, 1))

    def fill(self, values: Tensor, domain: Domain) -> None:
        with torch.inference_mode(False):
            self.values = values.detach().clone(memory_format=torch.contiguous_format)
        self._keep_domain(domain)

    def own_domain(self) -> Domain:
        if (domain := self._domain_on(self.values.device)) is None:
            raise ValueError(
                "the basis has no values yet. Build it with from_values or from_data, give it a "
                "function, or load a state_dict."
            )
        return domain

    def _prepare_for(self, state: State, prefix: str) -> None:
        domain, values = take_domain(state, prefix), state.get(f"{prefix}values")
        if domain is not None and values is not None and len(values) == len(self.values):
            self.fill(self.values.new_empty(len(values), *domain.shape), domain)
        super()._prepare_for(state, prefix)
