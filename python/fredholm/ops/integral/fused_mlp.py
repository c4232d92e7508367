"""An MLP kernel in terms of the `network` op, with as little as possible left to do per pair.

- The first layer splits into a part per query, a part per source and a part per edge.
- Unless the output is diagonal, the last layer moves outside the sum.
- If no input differs between samples, the batch shares one evaluation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._common.checks import widened
from ..._common.user_code import is_exactly
from ...domains.rounding import middle
from ..network.arguments import MAX_STAGES
from ..network.op import network
from ..network.stages import DENSE, NORM, SCALE, Stage
from ..pairs import Pairs
from ..pointwise.activation import recognized
from .sides import count_samples

_BLOCK = 512


Layers = list[nn.Linear | nn.LayerNorm | tuple[str, float]]  # an activation comes with its slope


class Input(NamedTuple):
    """Some of a network's features, as the sum of the parts that are given."""

    at_queries: Tensor | None = None
    at_sources: Tensor | None = None
    at_edges: Tensor | None = None


def fusable(modules: Sequence[Any]) -> Layers | None:
    """The layers, if the fused op computes the same as calling them in turn."""
    layers: Layers = []
    width, stages = None, 2  # the edges' values and a last map may need one each
    for module in modules:
        if is_exactly(module, nn.Linear) and width in (None, module.in_features):
            layers.append(module)
            width = module.out_features
        elif is_exactly(module, nn.LayerNorm) and module.normalized_shape == (width,):
            layers.append(module)
        elif width is not None and (known := recognized(module)) is not None:
            stages -= isinstance(layers[-1], nn.Linear)  # whose stage it shares
            layers.append(known)
        else:
            return None
        stages += 1
        if width == 0 or not getattr(module, "eps", 1) > 0:
            return None
    return layers if layers and stages <= MAX_STAGES else None


def fusable_sequence(net: nn.Module) -> Layers | None:
    return fusable(_in_turn(net))


def _in_turn(net: nn.Module) -> list[nn.Module]:
    if is_exactly(net, nn.Sequential):
        return [part for module in net for part in _in_turn(module)]
    is_off = is_exactly(net, nn.Dropout) and (net.p == 0 or not net.training)
    return [] if is_off or is_exactly(net, nn.Identity) else [net]


def _affine(layer: nn.Linear | nn.LayerNorm) -> Tensor:
    """(inputs + 1, outputs), or a norm's gains; with the bias as the last row."""
    weight = widened(layer.weight)
    bias = weight.new_zeros(weight.shape[0]) if layer.bias is None else widened(layer.bias)
    return torch.cat([weight.T if weight.dim() == 2 else weight[None], bias[None]])


def _stages(layers: Layers, like: Tensor) -> list[Stage]:
    """A norm's gains join the linear layer that follows it."""
    stages: list[Stage] = []
    for layer in layers:
        is_open = len(stages) > 0 and stages[-1].map != NORM and stages[-1].activation == "identity"
        if isinstance(layer, tuple):
            stages += [] if is_open else [_unit(stages[-1].matrix.shape[1], like)]
            stages[-1] = Stage(stages[-1].map, *layer, stages[-1].matrix)
        elif isinstance(layer, nn.LayerNorm):
            stages.append(
                Stage(NORM, "identity", layer.eps, like.new_zeros(0, *layer.normalized_shape))
            )
            stages += (
                [] if layer.weight is None else [Stage(SCALE, "identity", 0.0, _affine(layer))]
            )
        else:
            matrix = _affine(layer)
            if is_open and stages[-1].map == SCALE:
                gain, bias = stages.pop().matrix
                matrix = torch.cat(
                    [gain[:, None] * matrix[:-1], bias[None] @ matrix[:-1] + matrix[-1]]
                )
            stages.append(Stage(DENSE, "identity", 0.0, matrix))
    return stages


def _unit(width: int, like: Tensor) -> Stage:
    return Stage(SCALE, "identity", 0.0, torch.stack([like.new_ones(width), like.new_zeros(width)]))


def _last_map(stages: list[Stage], like: Tensor) -> Tensor:
    """Takes the affine map at the end off the stages, and gives it as a dense one."""
    is_open = len(stages) > 1 and stages[-1].map != NORM and stages[-1].activation == "identity"
    kind, _, _, matrix = stages.pop() if is_open else _unit(stages[-1].matrix.shape[1], like)
    return matrix if kind == DENSE else torch.cat([matrix[0].diag_embed(), matrix[1:]])


def _product(features: Tensor, weight: Tensor) -> Tensor:
    """features @ weight, in blocks of points.

    The weight's gradient sums over all points. One float32 product would add them in a row, and
    lose a percent at a million.
    """
    rows = features.flatten(0, -2)
    if torch.compiler.is_compiling() or len(rows) <= 8 * _BLOCK:
        return features @ weight
    blocks = -(-len(rows) // _BLOCK)
    size = -(-len(rows) // blocks)
    padded = functional.pad(rows, (0, 0, 0, blocks * size - len(rows))).view(
        blocks, size, rows.shape[1]
    )
    out = torch.bmm(padded, weight.expand(blocks, -1, -1)).flatten(0, 1)
    return (out if len(out) == len(rows) else out[: len(rows)]).unflatten(0, features.shape[:-1])


def _first_layer(
    matrix: Tensor, inputs: Sequence[Input], values: Tensor, samples: int, queries: int
) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """The parts of the queries and of the sources, and the edges' inputs with their weights."""
    given = [[t for t in one if t is not None] for one in inputs]
    # Coordinates that are far from the origin come in float64, and so does this layer.
    is_far = any(t.dtype == torch.float64 != values.dtype for own in given for t in own)
    matrix = matrix.double() if is_far else matrix
    blocks = matrix[:-1].split([own[0].shape[2] for own in given])
    *on_points, on_edges = (
        [(t, block) for t, block in zip(column, blocks, strict=True) if t is not None]
        for column in zip(*inputs, strict=True)
    )
    parts = []
    for own, count, bias in zip(
        on_points, (queries, values.shape[1]), (matrix[-1:], None), strict=True
    ):
        features = [t.expand(samples, -1, -1) for t, _ in own] or [
            values.new_ones(samples, count, 0)
        ]
        joined = torch.cat(features, 2) if len(features) > 1 else features[0]
        part = _product(
            joined.to(matrix.dtype), torch.cat([*[block for _, block in own], matrix[:0]])
        )
        parts.append(part if bias is None else part + bias)
    if is_far:  # the large terms cancel before they are rounded
        shift = middle(parts[1].nan_to_num(0, 0, 0)) if values.shape[1] > 0 else 0
        parts = [(parts[0] + shift).to(values.dtype), (parts[1] - shift).to(values.dtype)]
    return parts, [(t.to(values.dtype), block.to(values.dtype)) for t, block in on_edges]


def mlp_sum(
    layers: Layers,
    inputs: Sequence[Input],
    output: str,
    values: Tensor,
    queries: int,
    pairs: Pairs,
    precision: str,
) -> Tensor:
    """Gives (1 or batch, queries, out).

    Args:
        inputs: the network's, in order.
        values: what multiplies the network: the weighted u, or for an integrand the weights.
        precision: of the products per pair. The points' parts of the first layer have none.
    """
    stages = _stages(layers, values)
    samples = count_samples(pairs.query_keys, *[t for one in inputs for t in one])
    parts, on_edges = _first_layer(stages[0].matrix, inputs, values, samples, queries)
    if output != "diagonal":
        last = _last_map(stages, values)
    else:
        outputs = stages[-1].matrix.shape[1]
        channels = outputs if values.shape[2] == 1 else values.shape[2]
        values = values.expand(-1, -1, channels)
        if outputs != channels:
            spread = _last_map(stages, values).expand(-1, channels)
            stages.append(Stage(DENSE, "identity", 0.0, spread))
    edge_values = None
    if on_edges:
        own = [t.expand(count_samples(*[t for t, _ in on_edges]), -1, -1) for t, _ in on_edges]
        edge_values = torch.cat(own, 2) if len(own) > 1 else own[0]
        matrix = functional.pad(torch.cat([block for _, block in on_edges]), (0, 0, 0, 1))
        plain = Stage(DENSE, "identity", 0.0, matrix.new_zeros(0, edge_values.shape[2]))
        stages[:1] = [plain, Stage(*stages[0][:3], matrix)]
    weights = [stage.matrix.flatten() for stage in stages[1:] if stage.map != NORM]
    # Samples that share the network become its groups.
    grouped = (
        values.transpose(0, 1)[None] if samples == 1 else values.expand(samples, -1, -1)[:, :, None]
    )
    out = network(
        parts[0],
        parts[1],
        grouped if output == "diagonal" else grouped.flatten(2),
        torch.cat(weights) if weights else None,
        edge_values,
        *pairs[:5],
        [stage.matrix.shape[1] for stage in stages],
        " ".join([stage.activation for stage in stages]),
        [stage.slope for stage in stages],
        precision,
        "".join([stage.map for stage in stages[1:]]),
    )
    if output != "diagonal":
        channels = values.shape[2]
        by_channel = last.unflatten(1, (last.shape[1] // channels, channels)).permute(2, 0, 1)
        out = _product(out.unflatten(2, grouped.shape[2:]).flatten(3), by_channel.flatten(0, 1))
    return out[0].transpose(0, 1) if samples == 1 else out[:, :, 0]
