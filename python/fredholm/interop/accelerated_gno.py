"""neuraloperator's IntegralTransform and NeighborSearch, the two parts of a GNOBlock, made faster.

Importing this module needs neuraloperator.
"""

from typing import Any

import torch
from neuralop.layers.channel_mlp import LinearChannelMLP
from neuralop.layers.integral_transform import IntegralTransform
from neuralop.layers.neighbor_search import NeighborSearch, native_neighbor_search
from torch import Tensor

from ..domains.checks import check_parameter, holds, widened
from ..domains.tiles import tiles
from ..ops.integral.fused_mlp import Layers, fusable, fusable_sequence, mlp_sum, runs_bare
from ..ops.integral.pairs import Pairs
from ..ops.integral.search import search


def _layers(net: Any) -> Layers | None:
    if type(net) is not LinearChannelMLP:
        return fusable_sequence(net)
    if not runs_bare(net) or (net.dropout is not None and net.training):
        return None
    return fusable(list(net.fcs), [net.non_linearity] * (len(net.fcs) - 1))


class AcceleratedIntegralTransform(IntegralTransform):
    """`accelerate` makes a layer an instance of this, which changes nothing but `forward`."""

    def forward(
        self,
        y: Tensor,
        neighbors: dict[str, Tensor],
        x: Tensor | None = None,
        f_y: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        queries = y if x is None else x
        offsets, indices = (
            neighbors[f"neighbors_{name}"].long() for name in ("row_splits", "index")
        )
        factors = neighbors.get("weights")
        factors = weights if factors is None else factors
        if factors is not None and self.weighting_fn is not None:
            factors = self.weighting_fn(factors[None, :, None]).squeeze((0, -1))
        pairs = Pairs(None, None, offsets, indices, None if factors is None else widened(factors))
        layers = _layers(self.channel_mlp)
        reads_f = f_y is not None and self.transform_type.startswith("nonlinear")
        multiplies = f_y is not None and self.transform_type != "nonlinear_kernelonly"
        channels = 0 if f_y is None else f_y.shape[-1]
        # Whatever is unusual or wrong gets the original's result or its error.
        if (
            layers is None
            or pairs.is_differentiable
            or (
                factors is None
                and (self.weighting_fn is not None or self.reduction not in ("sum", "mean"))
            )
            or (factors is not None and factors.shape != indices.shape)
            or (y.dim(), queries.dim()) != (2, 2)
            or (f_y is not None and (f_y.dim() not in (2, 3) or f_y.shape[-2] != len(y)))
            or layers.linears[0].in_features != y.shape[1] + queries.shape[1] + reads_f * channels
            or (multiplies and channels not in (1, layers.linears[-1].out_features))
        ):
            return super().forward(y, neighbors, x, f_y, weights)
        _check_graph(offsets, indices, len(queries), len(y))
        check_parameter(y, layers.linears[0].weight, "the layer", "y")

        inputs = [(False, widened(y)[None]), (True, widened(queries)[None])]
        values = inputs[0][1].new_ones(1, len(y), 1)
        if f_y is not None:
            f = widened(f_y if f_y.dim() == 3 else f_y[None])
            inputs += [(False, f)] * reads_f
            values = f if multiplies else values
        with torch.autocast(y.device.type, enabled=False):
            out = mlp_sum(
                layers,
                inputs,
                "diagonal" if multiplies else "integrand",
                values,
                len(queries),
                pairs,
            )
        if factors is None and self.reduction == "mean":
            out = out / offsets.diff().clamp(min=1)[:, None]
        return (out if f_y is not None and f_y.dim() == 3 else out[0]).contiguous()


def _check_graph(offsets: Tensor, indices: Tensor, queries: int, sources: int) -> None:
    if (
        offsets.shape != (queries + 1,)
        or indices.dim() != 1
        or False
        in (
            holds((indices >= 0) & (indices < sources)),
            holds(
                (offsets.diff() >= 0).all() & (offsets[0] == 0) & (offsets[-1] == indices.shape[0])
            ),
        )
    ):
        raise ValueError(
            f"neighbors has splits of shape {tuple(offsets.shape)} and {indices.numel()} indices, "
            f"which are no graph from {queries} queries to {sources} points. Search again."
        )


class AcceleratedNeighborSearch(NeighborSearch):
    """The same neighbours from a cell list.

    The original decides by `torch.cdist`, whose expanded square is off by a few roundings of the
    coordinates' own squares. Pairs that close to the radius are left to `cdist` here too.
    """

    def forward(self, data: Tensor, queries: Tensor, radius: float) -> dict[str, Any]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._find)(data, queries, radius)
        return self._find(data, queries, radius)

    def _find(self, data: Tensor, queries: Tensor, radius: float) -> dict[str, Any]:
        if (
            (data.dim(), queries.dim()) != (2, 2)
            or 0 in (*data.shape, *queries.shape)
            or not radius > 1e-7
        ):
            return super().forward(data, queries, radius)
        x, y = (widened(t.detach()) for t in (queries, data))
        size = float(x.square().sum(1).max() + y.square().sum(1).max())
        doubt = (2 * x.shape[1] + 4) * torch.finfo(x.dtype).eps * (size + radius**2)
        masks = [t.new_ones(1, len(t), dtype=torch.bool) for t in (x, y)]
        offsets, indices = search(x[None], y[None], *masks, (radius**2 + 2 * doubt) ** 0.5)
        rows = torch.repeat_interleave(offsets.diff())
        kept = (x[rows] - y[indices]).square().sum(1) < radius**2 - doubt

        unsure = (~kept).nonzero()[:, 0]
        asked, place = rows[unsure].unique_consecutive(return_inverse=True)
        mode = (
            "use_mm_for_euclid_dist" if max(len(x), len(y)) > 25 else "donot_use_mm_for_euclid_dist"
        )
        for piece in tiles(len(asked), len(y)):
            start, chosen = piece.start or 0, asked[piece]
            inside = (place >= start) & (place < start + len(chosen))
            # More rows, since a product with very few takes another route and rounds otherwise.
            distances = torch.cdist(torch.cat([x[chosen], x[:32]]), y, compute_mode=mode)
            kept[unsure[inside]] = (
                distances[place[inside] - start, indices[unsure[inside]]] <= radius
            )

        rows, indices = rows[kept], indices[kept]
        splits = torch.searchsorted(rows, torch.arange(len(x) + 1, device=x.device))
        found = {"neighbors_index": indices, "neighbors_row_splits": splits}
        if self.return_norm:
            found["weights"] = (
                (queries[rows] - data[indices]).square().sum(1).clamp(1e-14, radius**2)
            )
        return found


def obstacle(layer: Any) -> str | None:
    """Why the layer cannot be accelerated, if it cannot."""
    if type(layer) not in (IntegralTransform, NeighborSearch) or "forward" in vars(layer):
        return f"this {type(layer).__name__} has a forward of its own"
    if type(layer) is NeighborSearch:
        return None if layer.search_fn is native_neighbor_search else "it searches with Open3D"
    if _layers(layer.channel_mlp) is None:
        return "its network is not one that fh.kernels.MLP fuses, or has dropout"
    return None
