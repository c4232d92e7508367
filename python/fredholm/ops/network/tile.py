"""The `network` op along a step in its tensors, on one tile of pairs.

`tangent` is the change of its result, and `curvature` that of its gradients. Between them they give
every second derivative, in any mix of modes, because the Hessian is symmetric.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..pairs import Tile
from ..pointwise.activation import activation_curvature, activation_slope, pulled_back
from .arguments import NetworkSum
from .stages import NORM, Stage


class _Stage(NamedTuple):
    before: Tensor  # the activation's argument
    after: Tensor
    slope: Tensor
    step_before: Tensor
    step_after: Tensor


def _stages(s: NetworkSum, step: NetworkSum, tile: Tile) -> list[_Stage]:
    stages: list[_Stage] = []
    change, of_parts = step.inputs(tile)
    later, steps = s.later_stages(), _steps(step)
    for k, (before, after) in enumerate(zip(*s.stages(tile), strict=True)):
        if k > 0:
            change = later[k - 1].pushed(stages[-1].after, stages[-1].step_after)
            if steps and later[k - 1].map != NORM:
                change = change + steps[k - 1].mapped(stages[-1].after)
        if k == 1 and of_parts is not None:
            change = change + of_parts
        slope = _slope(before, s.activations[k], s.slopes[k])
        stages.append(_Stage(before, after, slope, change, slope * change))
    return stages


def _steps(step: NetworkSum) -> list[Stage]:
    return [] if step.weights is None else step.later_stages()


def _slope(z: Tensor, name: str, slope: float) -> Tensor:
    """torch's fused slope of GELU saves ten passes, and unlike some others it has a derivative."""
    if name.startswith("gelu"):
        return pulled_back(torch.ones_like(z), z, name, slope)
    return activation_slope(z, name, slope)


def _step_of_kernel(s: NetworkSum, tile: Tile, last: _Stage) -> Tensor:
    return tile.weighted(
        last.step_after if s.per_feature else functional.pad(last.step_after, (0, 1))
    )


def tangent(s: NetworkSum, step: NetworkSum, tile: Tile) -> tuple[Tensor]:
    last = _stages(s, step, tile)[-1]
    k, values = s.terms(tile, last.after)
    sums = torch.einsum("sijo,sijgo->sigo", _step_of_kernel(s, tile, last), values)
    sums = sums + torch.einsum("sijo,sijgo->sigo", k, step.at_pairs(tile))
    return (tile.add_to_queries(sums.new_zeros(s.shape), sums),)


def curvature(grad: Tensor, s: NetworkSum, step: NetworkSum, tile: Tile) -> tuple[Tensor, ...]:
    stages, upstream = _stages(s, step, tile), tile.at_queries(grad)
    equation = f"sijo,sijgo->sijg{'o' * s.per_feature}"
    of_values = torch.einsum(equation, _step_of_kernel(s, tile, stages[-1]), upstream)
    delta, change = (
        tile.weighted(
            torch.einsum("sijgo,sijgo->sijo", upstream[..., : s.widths[-1]], one.at_pairs(tile))
        )
        for one in (s, step)
    )
    later, steps = s.later_stages(), _steps(step)
    of_matrices, of_parts = [grad.new_zeros(0)], change
    for k, stage in reversed(list(enumerate(stages))):
        bend = activation_curvature(stage.before, s.activations[k])
        change = torch.addcmul(change * stage.slope, delta * bend, stage.step_before)
        delta = delta * stage.slope
        of_parts = change if k == s.entry else of_parts
        if k > 0:
            own, inputs, moves = later[k - 1], stages[k - 1].after, stages[k - 1].step_after
            flat = [t.flatten(0, 2) for t in (inputs, change, moves, delta)]
            of_weight = own.of_weights(*flat[:2]) + own.of_weights(*flat[2:])
            of_matrices = [of_weight, own.of_bias(flat[1]), *of_matrices]
            change = own.pulled(inputs, change)
            if own.map == NORM:
                change = change + own.bent(inputs, moves, delta)
            elif steps:
                change = change + steps[k - 1].pulled(inputs, delta)
            delta = own.pulled(inputs, delta)
    return (
        tile.add_to_queries(change.new_zeros(s.query_part.shape), of_parts.sum(2)),
        tile.add_to_sources(change.new_zeros(s.source_part.shape), of_parts),
        tile.add_to_sources(of_values.new_zeros(s.values.shape), of_values),
        torch.cat(of_matrices),
        s.at_edges(tile, change) if s.entry else grad.new_zeros(0),
    )
