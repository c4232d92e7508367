"""The arguments of the `network` op by name, and its stages on a tile of pairs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ..activation import activate
from ..registration import Shape
from .pairs import Pairs, Tile

MAX_STAGES = 5


class NetworkSum(NamedTuple):
    query_part: Tensor
    source_part: Tensor
    values: Tensor
    weights: Tensor | None
    pairs: Pairs
    widths: Sequence[int]
    activations: list[str]
    slopes: Sequence[float]

    @property
    def per_feature(self) -> bool:
        return self.values.dim() == 4

    @property
    def shape(self) -> Shape:
        features = self.widths[-1] + (not self.per_feature)
        return (*self.query_part.shape[:2], self.values.shape[2], features)

    def matrices(self) -> list[Tensor]:
        return [] if self.weights is None else unpacked(self.weights, self.widths)

    def tiles(self) -> Any:
        entries = 3 * sum(self.widths) + self.shape[2] * self.shape[3]
        return self.pairs.tiles(self.query_part, self.source_part, entries)

    def stages(self, tile: Tile) -> tuple[list[Tensor], list[Tensor]]:
        """Each stage's values before and after its activation."""
        before = [tile.at_queries(self.query_part) + tile.at_sources(self.source_part)]
        after = [activate(before[0], self.activations[0], self.slopes[0])]
        for stage, matrix in enumerate(self.matrices(), 1):
            before.append(after[-1] @ matrix[:-1] + matrix[-1])
            after.append(activate(before[-1], self.activations[stage], self.slopes[stage]))
        return before, after

    def factors(self, tile: Tile, k: Tensor) -> tuple[Tensor, Tensor]:
        """Both factors of the terms, to be multiplied as "sijo,sijgo"."""
        values = tile.at_sources(self.values)
        if self.per_feature:
            return tile.weighted(k), values
        return tile.weighted(functional.pad(k, (0, 1), value=1)), values[..., None]


def parse(args: Sequence[Any]) -> NetworkSum:
    return NetworkSum(
        args[0], args[1], args[2], args[3], Pairs(*args[4:9]), args[9], args[10].split(), args[11]
    )


def matrix_sizes(widths: Sequence[int]) -> list[int]:
    return [(inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths)]


def unpacked(flat: Tensor, widths: Sequence[int]) -> list[Tensor]:
    parts = flat.split(matrix_sizes(widths))
    return [part.view(-1, outputs) for part, outputs in zip(parts, widths[1:], strict=True)]
