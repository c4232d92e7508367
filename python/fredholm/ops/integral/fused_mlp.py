"""An MLP kernel in terms of the `network` op, with as little as possible left to do per pair.

- The first layer splits into a part per query and a part per source.
- Unless the output is diagonal, the last layer moves outside the sum.
- If no input differs between samples, the batch shares one evaluation.
"""

import itertools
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
from ..pairs import Pairs
from ..pointwise.activation import recognized
from .sides import count_samples

_BLOCK = 512


class Layers(NamedTuple):
    linears: list[nn.Linear]
    activations: list[tuple[str, float]]  # between them, with their slopes


def fusable(linears: Sequence[Any], activations: Sequence[Any]) -> Layers | None:
    """The layers, if the fused op computes the same as calling them in turn."""
    known = [name for name in map(recognized, activations) if name is not None]
    if (
        not 1 <= len(known) == len(activations) == len(linears) - 1 < MAX_STAGES
        or not all(is_exactly(m, nn.Linear) for m in linears)
        or not all(0 < a.out_features == b.in_features for a, b in itertools.pairwise(linears))
        or linears[-1].out_features == 0
    ):
        return None
    return Layers(list(linears), known)


def fusable_sequence(net: nn.Module) -> Layers | None:
    if not is_exactly(net, nn.Sequential):
        return None
    modules = list(net)
    return fusable(modules[::2], modules[1::2])


def _affine(linear: nn.Linear) -> Tensor:
    """(inputs + 1, outputs), with the bias as the last row."""
    weight = widened(linear.weight)
    bias = weight.new_zeros(weight.shape[0]) if linear.bias is None else widened(linear.bias)
    return torch.cat([weight.T, bias[None]])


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


def mlp_sum(
    layers: Layers,
    inputs: Sequence[tuple[bool, Tensor]],
    output: str,
    values: Tensor,
    queries: int,
    pairs: Pairs,
    precision: str,
) -> Tensor:
    """Gives (1 or batch, queries, out).

    Args:
        inputs: the network's, in order, each with whether it belongs to the queries.
        values: what multiplies the network: the weighted u, or for an integrand the weights.
        precision: of the products per pair. The first layer, which reads coordinates, has none.
    """
    first, *matrices, last = [_affine(linear) for linear in layers.linears]
    samples = count_samples(pairs.query_keys, *[t for _, t in inputs])
    # Coordinates that are far from the origin come in float64, and so does this layer.
    is_far = any(t.dtype == torch.float64 != values.dtype for _, t in inputs)
    first = first.double() if is_far else first
    blocks = first[:-1].split([t.shape[2] for _, t in inputs])
    parts = []
    for at_queries, count in ((True, queries), (False, values.shape[1])):
        own = [
            (t.expand(samples, -1, -1), block)
            for (side, t), block in zip(inputs, blocks, strict=True)
            if side == at_queries
        ]
        features = torch.cat(
            [*[t for t, _ in own], values.new_ones(samples, count, int(at_queries))], 2
        )
        weight = torch.cat([*[block for _, block in own], first[-1:] if at_queries else first[:0]])
        parts.append(_product(features.to(weight.dtype), weight))
    if is_far:  # the large terms cancel before they are rounded
        shift = middle(parts[1].nan_to_num(0, 0, 0)) if values.shape[1] > 0 else 0
        parts = [(parts[0] + shift).to(values.dtype), (parts[1] - shift).to(values.dtype)]

    activations = list(layers.activations)
    if output == "diagonal":
        channels = last.shape[1] if values.shape[2] == 1 else values.shape[2]
        values = values.expand(-1, -1, channels)
        matrices = [*matrices, last.expand(-1, channels)]
        activations.append(("identity", 0.0))
    # Samples that share the network become its groups.
    grouped = (
        values.transpose(0, 1)[None] if samples == 1 else values.expand(samples, -1, -1)[:, :, None]
    )
    out = network(
        parts[0],
        parts[1],
        grouped if output == "diagonal" else grouped.flatten(2),
        torch.cat([matrix.flatten() for matrix in matrices]) if matrices else None,
        *pairs[:5],
        [matrix.shape[1] for matrix in (first, *matrices)],
        " ".join([name for name, _ in activations]),
        [slope for _, slope in activations],
        precision,
    )
    if output != "diagonal":
        channels = values.shape[2]
        by_channel = last.unflatten(1, (last.shape[1] // channels, channels)).permute(2, 0, 1)
        out = _product(out.unflatten(2, grouped.shape[2:]).flatten(3), by_channel.flatten(0, 1))
    return out[0].transpose(0, 1) if samples == 1 else out[:, :, 0]
