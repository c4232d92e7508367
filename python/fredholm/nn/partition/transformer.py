"""The generalized transformer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._common.checks import check_count, working_dtype
from ...domains import Domain
from ...ops.norms import Norm
from .centers import check_examples, choose_centers, default_count
from .mixture import ExpertModel
from .networks import check_heads
from .tokens import TokenNetwork


class GeneralizedTransformer(ExpertModel):
    """A `Mixture` of transformers on (value, node, weight) tokens, with integral attention.

    Permuting the nodes, with their values and weights, permutes the output. The experts run on the
    caller's points, at a cost quadratic in their number for attention and linear for Deep Sets.

    Args:
        count: the number of experts. Loading a checkpoint changes it.
        dimension: the number of coordinates.
        expert: attention, deep_sets, or a function that makes your own equivariant module, which
            is called as in `Mixture`.
        center_kind, norm, outside: as in `Mixture`.

    >>> u, grid = torch.randn(50, 1, 16), fh.Grid(16, rule="gauss")
    >>> model = fh.nn.GeneralizedTransformer.from_data(u, u.cumsum(2), grid, count=2)
    >>> model(u[:3], grid, fh.Grid(40, rule="left")).shape
    torch.Size([3, 1, 40])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 32,
        count: int = 2,
        *,
        dimension: int = 1,
        n_layers: int = 2,
        heads: int = 4,
        expert: str | Callable[[], nn.Module] = "attention",
        center_kind: str = "fixed",
        norm: Norm = 2,
        outside: str = "widen",
    ) -> None:
        sizes = (
            check_count("in_channels", in_channels),
            check_count("out_channels", out_channels),
            check_count("hidden_channels", hidden_channels),
            check_count("dimension", dimension),
            check_count("n_layers", n_layers),
        )
        if isinstance(expert, nn.Module) or not (
            callable(expert) or expert in ("attention", "deep_sets")
        ):
            raise ValueError(
                f"expert is {expert!r}, but it must be 'attention', 'deep_sets' or a function that "
                "makes a module."
            )

        def built_in() -> nn.Module:
            return TokenNetwork(
                *sizes, check_heads(heads, hidden_channels) if expert == "attention" else None
            )

        factory = expert if callable(expert) else built_in
        super().__init__(factory, check_count("count", count), center_kind, norm, outside)
        self.in_channels, self.out_channels = sizes[:2]

    @classmethod
    def from_data(
        cls,
        inputs: Tensor,
        targets: Tensor,
        domain: Domain,
        *,
        count: int | None = None,
        radius: float | None = None,
        overlap: float = 1.25,
        **options: Any,
    ) -> "GeneralizedTransformer":
        """Sets the centres as `Mixture.from_data` does, 2 by default, and the experts' scales."""
        check_examples(inputs, targets, domain, None)
        centers, radius = choose_centers(
            inputs, domain, options.get("norm", 2), default_count(count, radius, 2), radius, overlap
        )
        channels = inputs.shape[1], targets.shape[1]
        if options.setdefault("dimension", domain._dimension) != domain._dimension:
            raise ValueError(f"dimension is {options['dimension']} for {domain}. Leave it out.")
        model = cls(*channels, count=len(centers), **options)
        model.to(inputs.device, working_dtype(inputs.dtype)).cover.fill(centers, domain, radius)
        for expert in model.experts:
            if isinstance(expert, TokenNetwork):
                expert.standardize(inputs, targets, domain)
        return model
