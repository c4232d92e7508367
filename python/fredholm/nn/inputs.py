"""What a module takes, and the check that an input suits it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._common.checks import check_count, check_parameter, check_real
from .._torch_private import uncompiled
from ..domains import Domain


def check_input(u: Any, channels: int, parameter: Any, name: str = "u") -> None:
    check_real(name, u)
    if u.dim() < 3 or u.shape[1] != channels:
        raise ValueError(
            f"{name} has shape {tuple(u.shape)} but the layer has in_channels={channels}. "
            "Functions are (batch, channels, *domain.shape)."
        )
    check_parameter(u, parameter, "the layer", name)


def first_parameter(module: nn.Module, otherwise: Tensor) -> Tensor:
    """It tells the module's precision, even if adapters or quantised layers have replaced parts."""
    return next((p for p in module.parameters() if p.is_floating_point()), otherwise)


def required_domain(domain: Domain | None) -> Domain:
    if domain is None:
        raise ValueError(
            "domain is None, but this module has no grid of its own. Pass the domain of u, such as "
            "fh.Grid(u.shape[2:], rule='midpoint')."
        )
    return domain


def no_channels(domain: Domain | None, condition: Tensor | None, like: Tensor) -> Tensor:
    """The u of a model whose only input is the mesh."""
    if not isinstance(domain, Domain):
        raise TypeError(f"u is None and domain is {domain!r}. Pass the mesh as the domain.")
    rows = len(condition) if isinstance(condition, Tensor) and condition.dim() == 2 else 1
    return like.new_empty(max(domain._meshes(), rows), 0, *domain.shape)


def channels_of(module: nn.Module, name: str, given: int | None) -> int:
    own = getattr(module, name, None)
    if given is None and own is None:
        raise ValueError(f"{name} is None, and {type(module).__name__} has no {name}. Pass it.")
    if given is not None and own is not None and given != own:
        raise ValueError(
            f"{name} is {given!r}, but {type(module).__name__} has {name}={own}. Leave it out."
        )
    return check_count(name, own if given is None else given)


def takes_domain(function: Callable[..., Any]) -> bool:
    """Whether it has an argument named domain, needs a second one, or is a wrapping module."""
    function = uncompiled(function)
    is_module = isinstance(function, nn.Module)
    try:
        parameters = inspect.signature(function.forward if is_module else function).parameters
    except ValueError:  # torch's own functions have no signature
        return False
    return any(
        p.name == "domain"
        or (is_module and p.kind == p.VAR_POSITIONAL)
        or (index == 1 and p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
        for index, p in enumerate(parameters.values())
    )


def takes_keyword(module: nn.Module, name: str) -> bool:
    try:
        return name in inspect.signature(uncompiled(module).forward).parameters
    except ValueError:
        return False
