"""The `network` op along a step in its first four tensors, on one tile of pairs.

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


class _Stage(NamedTuple):
    before: Tensor  # the activation's argument
    after: Tensor
    slope: Tensor
    step_before: Tensor
    step_after: Tensor


def _stages(s: NetworkSum, step: NetworkSum, tile: Tile) -> list[_Stage]:
    stages: list[_Stage] = []
    change = tile.at_queries(step.query_part) + tile.at_sources(step.source_part)
    matrices, steps = s.matrices(), step.matrices()
    for k, (before, after) in enumerate(zip(*s.stages(tile), strict=True)):
        if k > 0:
            change = stages[-1].step_after @ matrices[k - 1][:-1]
            if steps:
                change = change + stages[-1].after @ steps[k - 1][:-1] + steps[k - 1][-1]
        slope = _slope(before, s.activations[k], s.slopes[k])
        stages.append(_Stage(before, after, slope, change, slope * change))
    return stages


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
    matrices, steps = s.matrices(), step.matrices()
    of_matrices: list[Tensor] = []
    for k, stage in reversed(list(enumerate(stages))):
        bend = activation_curvature(stage.before, s.activations[k])
        change = torch.addcmul(change * stage.slope, delta * bend, stage.step_before)
        delta = delta * stage.slope
        if k > 0:
            inputs, moves = (
                t.flatten(0, 2).T for t in (stages[k - 1].after, stages[k - 1].step_after)
            )
            of_weight = inputs @ change.flatten(0, 2) + moves @ delta.flatten(0, 2)
            of_matrices = [of_weight.flatten(), change.sum((0, 1, 2)), *of_matrices]
            change = change @ matrices[k - 1][:-1].T
            change = change + delta @ steps[k - 1][:-1].T if steps else change
            delta = delta @ matrices[k - 1][:-1].T
    return (
        tile.add_to_queries(change.new_zeros(s.query_part.shape), change.sum(2)),
        tile.add_to_sources(change.new_zeros(s.source_part.shape), change),
        tile.add_to_sources(of_values.new_zeros(s.values.shape), of_values),
        torch.cat([grad.new_zeros(0), *of_matrices]),
    )
