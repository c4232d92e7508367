"""A transformer whose attention runs among slices of the domain."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._common.checks import check_count, check_parameter, widened
from .._common.user_code import is_exactly
from ..domains import Domain
from ..domains.domain import check_function, check_query
from ..ops.dispatch.choice import takes_cpu_kernels
from ..ops.dispatch.precision import requested_precision, without_autocast
from ..ops.partition.block import slice_block
from ..ops.pointwise.channels import normalised
from ..ops.recomputation import recomputing, transient
from ..ops.resampling import resample
from ..ops.spectral.layer import layer
from .conditioning import modulation_of
from .inputs import required_domain
from .lifting import LiftedModel, PointwiseNetwork
from .slice_attention import SliceAttention


class SliceBlock(nn.Module):
    """v + attention(norm(v)), and then v + network(norm(v)). Backward keeps the input alone.

    The normalisations have no scale or shift, since a linear map follows each.
    """

    def __init__(
        self, channels: int, *, slices: int, heads: int, is_conditioned: bool = False
    ) -> None:
        super().__init__()
        self.attention = SliceAttention(channels, slices=slices, heads=heads)
        self.network = PointwiseNetwork(channels, channels, channels)
        if is_conditioned:
            self.modulation = nn.Linear(channels, 2 * channels)

    def forward(
        self,
        v: Tensor,
        domain: Domain,
        query: Domain | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """A condition scales and shifts the tokens, which every point then blends."""
        modulation = None if condition is None else modulation_of(self.modulation, condition)
        if query is None and (network := self._fused_network(v, domain)) is not None:
            return self._fused(v, domain, network, modulation)
        target = domain if query is None else query
        skip = v if query is None else query._masked(resample(v, domain, query))
        if not is_exactly(self.attention, SliceAttention):
            given = normalised(v.flatten(2)).view(v.shape)
            named = {} if modulation is None else {"modulation": modulation}
            v = skip + self.attention(given, domain, query, **named)
            return v + self.network(normalised(v.flatten(2)).view(v.shape))
        with recomputing():
            middle = self._attended(v, skip, domain, query, modulation)
            change = self.network(transient(normalised, middle).unflatten(2, target.shape))
        return middle.unflatten(2, target.shape) + change

    def _fused_network(self, v: Tensor, domain: Domain) -> tuple[Tensor, ...] | None:
        """The network's parameters, if one kernel can run the whole block."""
        parts = ((self.attention, SliceAttention), (self.network, PointwiseNetwork))
        if (
            not takes_cpu_kernels("slice_block", v)
            or domain._is_sharded
            or not all(is_exactly(*part) for part in parts)
        ):
            return None
        tensors = self.network._plain_parameters()
        is_square = tensors is not None and all(t.shape == (v.shape[1],) * 2 for t in tensors[::2])
        return tensors if is_square else None

    def _fused(
        self, v: Tensor, domain: Domain, network: tuple[Tensor, ...], modulation: Tensor | None
    ) -> Tensor:
        own, (first, first_bias, second, second_bias) = self.attention, network
        maps = (own.key_weight, own.value_weight, own.out_weight, first, second)
        biases = (own.value_bias, own.out_bias, first_bias, second_bias)
        for weight in (own.key_weight, first):
            check_parameter(v, weight, "the layer")
        with without_autocast(v.device):
            out, _ = slice_block(
                v.flatten(2),
                domain._scaled_measure(v)[0].flatten(1),
                own._matrix(),
                widened(torch.stack(maps)),
                widened(torch.stack(biases)),
                widened(own.token_weight),
                modulation,
            )
        return out.view(v.shape)

    def _attended(
        self,
        v: Tensor,
        skip: Tensor,
        domain: Domain,
        query: Domain | None,
        modulation: Tensor | None,
    ) -> Tensor:
        attention = self.attention
        check_parameter(v, attention.key_weight, "the layer")
        given, at_query = transient(normalised, v.flatten(2)), None
        if query is not None:
            at_query = query._masked(resample(given.view(v.shape), domain, query)).flatten(2)
        heads = attention._heads(given, domain, at_query, modulation)
        joining = (widened(attention.out_weight), widened(attention.out_bias), skip.flatten(2))
        no_expansion, slope = "", 0.0
        return transient(
            layer, heads, *joining, no_expansion, "identity", slope, requested_precision(v)
        )


class MeshTransformer(LiftedModel):
    """Transolver with quadrature weights, on any domain.

    The coordinates are appended to u, and a pointwise network lifts it. Each of `n_layers` blocks
    then adds a `SliceAttention` and a pointwise network, both of the normalised state. A last
    network projects. Backward keeps one state for each block, and computes the rest again. The
    last block is the one that moves to the `query`.

    Args:
        dimension: the number of coordinates.
        slices, heads: as in `SliceAttention`.
        in_channels, scale_coordinates, condition_features, coordinates: as in `NeuralOperator`.

    >>> model = fh.nn.MeshTransformer(1, 2, 32, dimension=3, n_layers=2, heads=4)
    >>> model(torch.randn(4, 1, 200), fh.Points(torch.rand(200, 3), torch.ones(200))).shape
    torch.Size([4, 2, 200])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int,
        *,
        dimension: int,
        n_layers: int = 8,
        slices: int = 32,
        heads: int = 8,
        scale_coordinates: bool | None = None,
        condition_features: int = 0,
        coordinates: bool = True,
    ) -> None:
        super().__init__(
            in_channels,
            dimension,
            scale_coordinates,
            coordinates=coordinates,
            condition_features=condition_features,
        )
        self.out_channels = check_count("out_channels", out_channels)
        width = check_count("hidden_channels", hidden_channels)
        if width % check_count("heads", heads) != 0:
            raise ValueError(
                f"hidden_channels is {width}, which heads={heads} does not divide. Change either."
            )
        blocks = [
            SliceBlock(width, slices=slices, heads=heads, is_conditioned=condition_features > 0)
            for _ in range(check_count("n_layers", n_layers))
        ]
        self._build_ends(width)
        self.layers = nn.ModuleList(blocks)
        self.projection = PointwiseNetwork(width, width, out_channels)

    def forward(
        self,
        u: Tensor | None,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        domain = required_domain(domain)
        u = self._given(u, domain, condition)
        check_function(u, domain, sharded=True)
        if query is domain:
            query = None
        if query is not None:
            check_query(u, domain, query)
        v, named = self._lifted(u, domain), self._embedded(condition, u)
        for index, block in enumerate(self.layers, 1):
            own = query if index == len(self.layers) else None
            if torch.compiler.is_dynamo_compiling() and _may_run_twice(block, v, domain, own):
                v = checkpoint(block, v, domain, None, *named.values(), use_reentrant=False)
            else:
                v = block(v, domain, own, **named)
        with recomputing():
            out = self.projection(transient(normalised, v.flatten(2)).view(v.shape))
        return (domain if query is None else query)._masked(out).to(u.dtype)


def _may_run_twice(block: nn.Module, v: Tensor, domain: Domain, query: Domain | None) -> bool:
    """A compiled graph has no `recomputing`, so a checkpoint takes its place."""
    return (
        torch.is_grad_enabled()
        and not takes_cpu_kernels("slice_block", v)
        and query is None
        and not domain._is_sharded
        and is_exactly(block, SliceBlock)
    )
