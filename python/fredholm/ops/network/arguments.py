"""The arguments of the `network` op, and its stages on a tile of pairs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.precision import check_precision
from ..dispatch.registration import Shape, expect
from ..pairs import Pairs, Tile
from ..pointwise.activation import activate, activation_code
from .stages import DENSE, MAPS, NORM, SCALE, Stage

MAX_STAGES = 16
# Those whose gradients the kernels give.
STEPPED = ("query_part", "source_part", "values", "weights", "edge_values")


class NetworkSum(NamedTuple):
    query_part: Tensor
    source_part: Tensor
    values: Tensor
    weights: Tensor | None
    edge_values: Tensor | None
    query_keys: Tensor | None
    source_keys: Tensor | None
    offsets: Tensor | None
    indices: Tensor | None
    factors: Tensor | None
    widths: Sequence[int]
    names: str  # of the activations, with spaces between them
    slopes: Sequence[float]
    precision: str = "float32"
    maps: str = ""  # a letter for each stage after the first. By default they are dense.

    @property
    def entry(self) -> int:
        """The stage that the parts join."""
        return int(self.edge_values is not None)

    @property
    def kinds(self) -> str:
        return self.maps or DENSE * (len(self.widths) - 1)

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

    def gradient_shapes(self, *, need_values: bool, need_edges: bool = True) -> list[Shape]:
        return [
            self.query_part.shape,
            self.source_part.shape,
            self.values.shape if need_values else (0,),
            (sum(self.matrix_sizes(self.widths)),),
            self.edge_values.shape if need_edges and self.edge_values is not None else (0,),
        ]

    def _are_stages_valid(self) -> bool:
        names, widths = self.activations, self.widths
        codes = [activation_code(name) for name in names]
        if not 1 <= len(widths) == len(codes) == len(self.slopes) == len(self.kinds) + 1:
            return False
        for k, kind in enumerate(self.kinds, 1):
            if kind not in MAPS or (kind != DENSE and widths[k] != widths[k - 1]):
                return False
            if kind == NORM and (names[k] != "identity" or not self.slopes[k] > 0):
                return False
        if self.entry and (
            self.indices is None or (names[0], self.kinds[:1]) != ("identity", DENSE)
        ):
            return False
        return len(widths) <= MAX_STAGES and min(widths) > 0

    def check(self) -> None:
        check_precision(self.precision)
        if (
            not self._are_stages_valid()
            or (self.weights is None) != (sum(self.matrix_sizes(self.widths)) == 0)
            or self.query_part.dim() != 3
            or self.values.dim() not in (3, 4)
        ):
            raise ValueError(
                f"shapes {[tuple(t.shape) for t in self[:3]]} do not suit a network of widths "
                f"{self.widths} with {self.activations}."
            )
        (samples, queries), (sources, groups) = self.query_part.shape[:2], self.values.shape[1:3]
        expect("query_part", self.query_part, (samples, queries, self.widths[self.entry]))
        expect("source_part", self.source_part, (samples, sources, self.widths[self.entry]))
        expect(
            "values", self.values, (samples, sources, groups, self.widths[-1])[: self.values.dim()]
        )
        if self.weights is not None:
            expect("weights", self.weights, (sum(self.matrix_sizes(self.widths)),))
        if self.edge_values is not None and self.indices is not None:
            own = 1 if self.edge_values.shape[0] == 1 else samples
            expect("edge_values", self.edge_values, (own, self.indices.shape[0], self.widths[0]))
        self.pairs.check(samples, queries, sources)

    def matrix_sizes(self, widths: Sequence[int]) -> list[int]:
        """With the stages that wide."""
        return [
            {DENSE: inputs + 1, SCALE: 2, NORM: 0}[kind] * outputs
            for kind, (inputs, outputs) in zip(self.kinds, itertools.pairwise(widths), strict=True)
        ]

    def unpacked(self, flat: Tensor, widths: Sequence[int]) -> list[Tensor]:
        parts = zip(flat.split(self.matrix_sizes(widths)), widths[1:], strict=True)
        return [part.view(len(part) // outputs, outputs) for part, outputs in parts]

    def later_stages(self, dtype: torch.dtype | None = None) -> list[Stage]:
        """All but the first, which has no map."""
        flat = self.values.new_zeros(0) if self.weights is None else self.weights
        matrices = self.unpacked(flat.to(dtype or flat.dtype), self.widths) if self.kinds else []
        return list(map(Stage, self.kinds, self.activations[1:], self.slopes[1:], matrices))

    def tiles(self, copies: int = 1) -> Any:
        """For work that holds that many copies of each pair's numbers."""
        entries = copies * (3 * sum(self.widths) + self.shape[2] * self.shape[3])
        return self.pairs.tiles(self.query_part, self.source_part, entries)

    def inputs(self, tile: Tile) -> tuple[Tensor, Tensor | None]:
        """That of stage 0, and what joins stage 1."""
        parts = tile.at_queries(self.query_part) + tile.at_sources(self.source_part)
        if self.edge_values is None:
            return parts, None
        assert tile.edges is not None
        own = self.edge_values.index_select(1, tile.edges)[:, :, None]
        return own.expand(len(parts), -1, -1, -1), parts

    def stages(
        self, tile: Tile, later: list[Stage] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each stage's values before and after its activation, in the dtype of the `later` ones."""
        later, (first, parts) = self.later_stages() if later is None else later, self.inputs(tile)
        before = [first.to(later[0].matrix.dtype) if later else first]
        after = [activate(before[0], self.activations[0], self.slopes[0])]
        for k, stage in enumerate(later):
            z = stage.mapped(after[-1])
            before.append(z if k > 0 or parts is None else (z + parts).to(z.dtype))
            after.append(activate(before[-1], stage.activation, stage.slope))
        return before, after

    def at_edges(self, tile: Tile, delta: Tensor) -> Tensor:
        """From the gradient of stage 0 to that of all edge values."""
        assert self.edge_values is not None and tile.edges is not None
        own = delta[:, :, 0].sum_to_size(len(self.edge_values), *delta.shape[1::2])
        return own.new_zeros(self.edge_values.shape).index_add(1, tile.edges, own)

    def terms(self, tile: Tile, k: Tensor) -> tuple[Tensor, Tensor]:
        """Both factors of the terms, to be multiplied as "sijo,sijgo"."""
        k = k if self.per_feature else functional.pad(k, (0, 1), value=1)
        return tile.weighted(k), self.at_pairs(tile)

    def at_pairs(self, tile: Tile) -> Tensor:
        """The values, as "sijgo"."""
        values = tile.at_sources(self.values)
        return values if self.per_feature else values[..., None]
