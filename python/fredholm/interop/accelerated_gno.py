"""neuraloperator's IntegralTransform and NeighborSearch, the two parts of a GNOBlock, made faster.

Importing this module needs neuraloperator.
"""

from typing import Any

import torch
from neuralop.layers import neighbor_search
from neuralop.layers.channel_mlp import LinearChannelMLP
from neuralop.layers.integral_transform import IntegralTransform
from neuralop.layers.neighbor_search import NeighborSearch, native_neighbor_search
from torch import Tensor, nn
from torch.nn import functional

from .._common.checks import check_parameter, holds_without_waiting, widened
from .._common.tiles import tiles
from .._common.user_code import call_on_copies, is_exactly
from ..ops.dispatch.precision import requested_precision, without_autocast
from ..ops.integral.fused_mlp import Input, Layers, fusable, fusable_sequence, mlp_sum
from ..ops.pairs import Pairs
from ..ops.search.radius import search_with_rim


def _layers(net: Any) -> Layers | None:
    if not isinstance(net, LinearChannelMLP):
        return fusable_sequence(net)
    if not is_exactly(net, LinearChannelMLP) or (net.dropout is not None and net.training):
        return None
    return fusable([part for linear in net.fcs for part in (linear, net.non_linearity)][:-1])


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
            factors = call_on_copies(self.weighting_fn, factors[None, :, None]).squeeze((0, -1))
        pairs = Pairs(None, None, offsets, indices, None if factors is None else widened(factors))
        layers = _layers(self.channel_mlp)
        linears = [layer for layer in layers or () if isinstance(layer, nn.Linear)]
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
            or linears[0].in_features != y.shape[1] + queries.shape[1] + reads_f * channels
            or (multiplies and channels not in (1, linears[-1].out_features))
        ):
            return super().forward(y, neighbors, x, f_y, weights)
        pairs, is_graph = _checked_graph(pairs, len(queries), len(y))
        check_parameter(y, linears[0].weight, "the layer", "y")

        inputs = [Input(at_sources=widened(y)[None]), Input(at_queries=widened(queries)[None])]
        values = widened(y).new_ones(1, len(y), 1)
        if f_y is not None:
            f = widened(f_y if f_y.dim() == 3 else f_y[None])
            inputs += [Input(at_sources=f)] * reads_f
            values = f if multiplies else values
        precision = requested_precision(values)
        with without_autocast(y.device):
            out = mlp_sum(
                layers,
                inputs,
                "diagonal" if multiplies else "integrand",
                values,
                len(queries),
                pairs,
                precision,
            )
        if factors is None and self.reduction == "mean":
            out = out / offsets.diff().clamp(min=1)[:, None]
        if is_graph is not None:
            out = out * torch.where(is_graph, 1, torch.nan)
        return (out if f_y is not None and f_y.dim() == 3 else out[0]).contiguous()


def _checked_graph(pairs: Pairs, queries: int, sources: int) -> tuple[Pairs, Tensor | None]:
    """Raises if the pairs are no graph. Where that cannot be read, it gives pairs that keep the
    kernels within their arrays, and whether they are still the same.
    """
    offsets, indices = pairs.offsets, pairs.indices
    assert offsets is not None and indices is not None
    if offsets.shape == (queries + 1,) and indices.dim() == 1:
        edges = indices.shape[0]
        is_graph = ((indices >= 0) & (indices < sources)).all() & (offsets.diff() >= 0).all()
        is_graph = is_graph & (offsets[0] == 0) & (offsets[-1] == edges)
        verdict = holds_without_waiting(is_graph)
        if verdict:
            return pairs, None
        if verdict is None and (edges == 0 or 0 not in (queries, sources)):
            all_in_first_row = functional.pad(offsets.new_zeros(1), (0, queries), value=1) * edges
            graph = (offsets.where(is_graph, all_in_first_row), indices * is_graph)
            return Pairs(None, None, *graph, pairs.factors), is_graph
    raise ValueError(
        f"neighbors has splits of shape {tuple(offsets.shape)} and {indices.numel()} indices, "
        f"which are no graph from {queries} queries to {sources} points. Search again."
    )


class AcceleratedNeighborSearch(NeighborSearch):
    """The same neighbours from a cell list.

    The original decides by `torch.cdist`, whose expanded square is off by a few roundings of the
    coordinates' own squares. Queries with a pair that close to the radius are left to `cdist` here
    too. Only they cost a second wait for the device. Open3D's search takes exact distances.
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
            or not (self.search_fn is native_neighbor_search or _is_open3d(self.search_fn))
        ):
            return super().forward(data, queries, radius)
        x, y = (widened(t.detach()) for t in (queries, data))
        if self.search_fn is not native_neighbor_search:  # which gives no weights
            splits, indices, _, _ = search_with_rim(x, y, radius, doubt=x.new_zeros(()))
            return {"neighbors_index": indices, "neighbors_row_splits": splits}
        size = x.square().sum(1).max() + y.square().sum(1).max()
        doubt = (2 * x.shape[1] + 4) * torch.finfo(x.dtype).eps * (size + radius**2)
        splits, indices, rim, most = search_with_rim(x, y, radius, doubt)
        if len(rim) > 0:
            kept = _kept_by_cdist(x, y, radius, splits, indices, rim, most)
            splits, indices = functional.pad(kept.cumsum(0), (1, 0))[splits], indices[kept]
        found = {"neighbors_index": indices, "neighbors_row_splits": splits}
        if self.return_norm:
            rows = torch.repeat_interleave(splits.diff(), output_size=len(indices))
            found["weights"] = (
                (queries[rows] - data[indices]).square().sum(1).clamp(1e-14, radius**2)
            )
        return found


def _is_open3d(search: Any) -> bool:
    """Whether it is Open3D's search, with the settings that neuraloperator gives it."""
    kind = getattr(neighbor_search, "FixedRadiusSearch", None)
    if kind is None or not is_exactly(search, kind):
        return False
    return search.metric == "L2" and not search.ignore_query_point


def _kept_by_cdist(
    x: Tensor, y: Tensor, radius: float, offsets: Tensor, indices: Tensor, rim: Tensor, most: int
) -> Tensor:
    """Which pairs stay, if `cdist` judges the queries `rim`, which have up to `most` pairs each."""
    edges = len(indices)
    kept = indices.new_ones(edges + 1, dtype=torch.bool)  # shorter rows are padded with the last
    steps = torch.arange(most, device=x.device)
    mode = "use_mm_for_euclid_dist" if max(len(x), len(y)) > 25 else "donot_use_mm_for_euclid_dist"
    for piece in tiles(len(rim), len(y)):
        rows = rim[piece]
        places = offsets[rows, None] + steps
        # More rows, since a product with very few takes another route and rounds otherwise.
        distances = torch.cdist(torch.cat([x[rows], x[:32]]), y, compute_mode=mode)
        near = distances.gather(1, indices[places.clamp(max=edges - 1)]) <= radius
        kept[places.masked_fill(places >= offsets[rows + 1, None], edges)] = near
    return kept[:edges]


def obstacle(layer: Any) -> str | None:
    """Why the layer cannot be accelerated, if it cannot."""
    if type(layer) not in (IntegralTransform, NeighborSearch) or "forward" in vars(layer):
        return f"this {type(layer).__name__} is a subclass, or has a forward of its own"
    if type(layer) is NeighborSearch:
        is_known = layer.search_fn is native_neighbor_search or _is_open3d(layer.search_fn)
        return None if is_known else "its search is neither neuraloperator's nor Open3D's usual one"
    if _layers(layer.channel_mlp) is None:
        return "its network is not one that fh.kernels.MLP fuses, or has dropout"
    return None
