"""A layer's dependence on a few numbers for each sample, such as a parameter or a time."""

from typing import Any

import torch
from torch import Tensor, nn

from .._common.checks import check_real, widened
from ..ops.dispatch.precision import without_autocast
from ..ops.modules import widened_module


def checked_condition(condition: Any, features: int | None, like: Tensor) -> Tensor | None:
    """As (batch, features), in the precision of `like`. `features` None allows any number."""
    given = unrounded_condition(condition, features, like)
    return None if given is None else given.to(widened(like).dtype)


def unrounded_condition(condition: Any, features: int | None, like: Tensor) -> Tensor | None:
    if condition is None and not features:
        return None
    if condition is None or features == 0:
        remedy = f"Pass condition= as (batch, {features})" if features else "Build it with those"
        given = "None" if condition is None else "given"
        raise ValueError(
            f"condition is {given}, but this has condition_features={features}. {remedy}."
        )
    check_real("condition", condition)
    suits = condition.dim() == 2 and condition.shape[0] in (1, like.shape[0])
    if not suits or features not in (None, condition.shape[1]) or condition.device != like.device:
        raise ValueError(
            f"condition is {tuple(condition.shape)} on {condition.device}, but it must be "
            f"({like.shape[0]}, {features or 'features'}) on {like.device}, or have one row. To "
            "try several conditions on one function, expand its batch."
        )
    return widened(condition).expand(like.shape[0], -1)


def embedding(features: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())


def embedded(module: nn.Module, condition: Tensor) -> Tensor:
    """At full precision, since half precision would merge near times."""
    with without_autocast(condition.device):
        return widened_module(module)(condition)


def modulation_of(module: nn.Module, condition: Tensor) -> Tensor:
    """(batch, 2, channels): the scale less 1, and the shift."""
    return embedded(module, condition).unflatten(1, (2, -1))


def modulated(term: Tensor, modulation: Tensor, unit: Tensor | None = None) -> Tensor:
    """For (batch, channels, ...). `unit` stands for the function 1."""
    scale, shift = modulation.view(*modulation.shape, *[1] * (term.dim() - 2)).unbind(1)
    return torch.addcmul(shift if unit is None else shift * unit, term, 1 + scale)
