"""The arguments of the `network` op, and its stages on a tile of pairs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ..dispatch.precision import check_precision
from ..dispatch.registration import Shape, expect
from ..pairs import Pairs, Tile
from ..pointwise.activation import activate, activation_code

MAX_STAGES = 5
STEPPED = ("query_part", "source_part", "values", "weights")  # whose gradients the kernels give


class NetworkSum(NamedTuple):
    query_part: Tensor
    source_part: Tensor
    values: Tensor
    weights: Tensor | None
    query_keys: Tensor | None
    source_keys: Tensor | None
    offsets: Tensor | None
    indices: Tensor | None
    factors: Tensor | None
    widths: Sequence[int]
    names: str  # of the activations, with spaces between them
    slopes: Sequence[float]
    precision: str = "float32"

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.query_keys, self.source_keys, self.offsets, self.indices, self.factors)

    @property
    def activations(self) -> list[str]:
        return self.names.split()

    @property
    def per_feature(self) -> bool:
        return self.values.dim() == 4

    @property
    def shape(self) -> Shape:
        features = self.widths[-1] + (not self.per_feature)
        return (*self.query_part.shape[:2], self.values.shape[2], features)

    def gradient_shapes(self, *, need_values: bool) -> list[Shape]:
        values = self.values.shape if need_values else (0,)
        return [
            self.query_part.shape,
            self.source_part.shape,
            values,
            (sum(matrix_sizes(self.widths)),),
        ]

    def check(self) -> None:
        check_precision(self.precision)
        count = len(self.widths)
        if (
            not 1
            <= count
            == len([activation_code(a) for a in self.activations])
            == len(self.slopes)
            <= MAX_STAGES
            or min(self.widths) < 1
            or "identity" in self.activations[:-1]
            or (self.weights is None) != (count == 1)
            or self.query_part.dim() != 3
            or self.values.dim() not in (3, 4)
        ):
            raise ValueError(
                f"shapes {[tuple(t.shape) for t in self[:3]]} do not suit a network of widths "
                f"{self.widths} with {self.activations}."
            )
        (samples, queries), (sources, groups) = self.query_part.shape[:2], self.values.shape[1:3]
        expect("query_part", self.query_part, (samples, queries, self.widths[0]))
        expect("source_part", self.source_part, (samples, sources, self.widths[0]))
        expect(
            "values", self.values, (samples, sources, groups, self.widths[-1])[: self.values.dim()]
        )
        if self.weights is not None:
            expect("weights", self.weights, (sum(matrix_sizes(self.widths)),))
        self.pairs.check(samples, queries, sources)

    def matrices(self) -> list[Tensor]:
        return [] if self.weights is None else unpacked(self.weights, self.widths)

    def tiles(self, copies: int = 1) -> Any:
        """For work that holds that many copies of each pair's numbers."""
        entries = copies * (3 * sum(self.widths) + self.shape[2] * self.shape[3])
        return self.pairs.tiles(self.query_part, self.source_part, entries)

    def stages(self, tile: Tile) -> tuple[list[Tensor], list[Tensor]]:
        """Each stage's values before and after its activation."""
        before = [tile.at_queries(self.query_part) + tile.at_sources(self.source_part)]
        after = [activate(before[0], self.activations[0], self.slopes[0])]
        for stage, matrix in enumerate(self.matrices(), 1):
            before.append(after[-1] @ matrix[:-1] + matrix[-1])
            after.append(activate(before[-1], self.activations[stage], self.slopes[stage]))
        return before, after

    def terms(self, tile: Tile, k: Tensor) -> tuple[Tensor, Tensor]:
        """Both factors of the terms, to be multiplied as "sijo,sijgo"."""
        k = k if self.per_feature else functional.pad(k, (0, 1), value=1)
        return tile.weighted(k), self.at_pairs(tile)

    def at_pairs(self, tile: Tile) -> Tensor:
        """The values, as "sijgo"."""
        values = tile.at_sources(self.values)
        return values if self.per_feature else values[..., None]


def matrix_sizes(widths: Sequence[int]) -> list[int]:
    return [(inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths)]


def unpacked(flat: Tensor, widths: Sequence[int]) -> list[Tensor]:
    parts = flat.split(matrix_sizes(widths))
    return [part.view(-1, outputs) for part, outputs in zip(parts, widths[1:], strict=True)]
