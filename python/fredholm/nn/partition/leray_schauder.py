"""The Leray-Schauder operator."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, check_real, widened, working_dtype
from ...domains import Domain
from ...ops import blend
from ...ops.norms import Norm
from .base import ExpandingModel
from .centers import check_examples, choose_centers, default_count
from .cover import Cover
from .frame import Frame
from .networks import Perceptron, Transformer, check_heads


class LeraySchauderOperator(ExpandingModel):
    """A network from the coordinates of `fh.leray_schauder(u)` to those of the output.

    Both sets of coordinates are orthonormal, on the affine spans of the input and output centres,
    and are divided by the centres' deviation along the first.

    Args:
        rank, out_rank: how many coordinates are kept. Those beyond the span are 0.
        network: mlp, transformer, or your own module from (batch, rank) to (batch, out_rank).
        hidden_channels, n_layers, heads: the sizes of the first two.
        center_kind, norm, outside: as in `Mixture`. The output's functions are of that kind too.

    >>> u, grid = torch.randn(50, 1, 16), fh.Grid(16, rule="left")
    >>> model = fh.nn.LeraySchauderOperator.from_data(u, u**2, grid, count=20)
    >>> model(torch.randn(3, 1, 40), fh.Grid(40, rule="left")).shape
    torch.Size([3, 1, 40])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 128,
        *,
        rank: int = 32,
        out_rank: int = 32,
        network: str | nn.Module = "mlp",
        n_layers: int = 3,
        heads: int = 4,
        center_kind: str = "fixed",
        norm: Norm = 2,
        outside: str = "widen",
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        sizes = (
            check_count("rank", rank),
            check_count("out_rank", out_rank),
            check_count("hidden_channels", hidden_channels),
            check_count("n_layers", n_layers),
        )
        self.cover = Cover(center_kind, norm, outside, channels=self.in_channels)
        self.encoder = Frame("fixed", sizes[0], self.in_channels)
        self.decoder = Frame(center_kind, sizes[1], self.out_channels)
        if isinstance(network, nn.Module):
            self.network = network
        elif network == "mlp":
            self.network = Perceptron(*sizes)
        elif network == "transformer":
            self.network = Transformer(*sizes, check_heads(heads, hidden_channels))
        else:
            raise ValueError(
                f"network is {network!r}, but it must be mlp, transformer or a module."
            )

    @classmethod
    def from_data(
        cls,
        inputs: Tensor,
        targets: Tensor,
        domain: Domain,
        *,
        query: Domain | None = None,
        count: int | None = None,
        radius: float | None = None,
        overlap: float = 3.0,
        out_count: int | None = None,
        **options: Any,
    ) -> "LeraySchauderOperator":
        """Sets the centres as `Mixture.from_data` does, 256 by default.

        Args:
            query: the targets' domain, if it is another. It becomes the default for the output.
            out_count: the number of output centres; by default as many as for the input.
        """
        check_examples(inputs, targets, domain, query)
        count = default_count(count, radius, 256)
        norm = options.get("norm", 2)
        centers, radius = choose_centers(inputs, domain, norm, count, radius, overlap)
        out_count = len(centers) if out_count is None else check_count("out_count", out_count)
        out_centers = choose_centers(targets, query or domain, norm, out_count, radius, overlap)[0]
        model = cls(inputs.shape[1], targets.shape[1], **options)
        model.to(inputs.device, working_dtype(inputs.dtype)).cover.fill(centers, domain, radius)
        model.encoder.fit(centers, domain)
        model.decoder.fit(out_centers, query or domain)
        model.outputs_apart = query is not None
        return model

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        own = self.cover.own_input(u, domain)
        with torch.autocast(u.device.type, enabled=False):
            centers = self.centers
            z = blend(self.cover(own, centers), self.encoder.encode(centers)[None])
        out = self.network(z.to(self.encoder.spread.dtype))
        check_real("the output of network", out)
        if out.shape != (u.shape[0], self.decoder.rank):
            raise ValueError(
                f"network gave shape {tuple(out.shape)} for {tuple(z.shape)}, but it must give "
                f"out_rank={self.decoder.rank} numbers per sample."
            )
        return self.decoder.decode(widened(out), self._target(domain, query)).to(u.dtype)
