"""The Gavurin neural integral operator."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, widened, working_dtype
from ...domains import Domain, Grid, Points
from ...ops import blend, gavurin_integral
from ...ops.norms import Norm
from .base import ExpandingModel
from .centers import check_examples, choose_centers, default_count
from .cover import Cover, active_pairs, sum_shares
from .frame import Frame
from .networks import first_layer, perceptron


class GavurinOperator(ExpandingModel):
    """Taylor's formula with a learned remainder, in patches. With h = u - c_i, it is

        sum_i eta_i(u) (a_i + A_i h + integral over t of (1 - t) R_i(c_i + t h)[h, h]).

    a_i and A_i are parameters, and R_i(v) is a bilinear form whose coefficients are a network of v.
    It reads h through linear coordinates, the principal components of the data, so a patch can
    match a smooth operator to third order in its radius.

    Args:
        hidden_channels: the network's width, and the number of products in R.
        rank, out_rank: how many principal components of the inputs and the targets are kept.
        nodes: the number of Gauss nodes in t.
        center_kind, norm, outside: as in `Mixture`. The output's functions are of that kind too.

    >>> u, grid = torch.randn(50, 1, 16), fh.Grid(16, rule="left")
    >>> model = fh.nn.GavurinOperator.from_data(u, u**2, grid, count=4)
    >>> model(torch.randn(3, 1, 40), fh.Grid(40, rule="left")).shape
    torch.Size([3, 1, 40])
    """

    values: Tensor
    slopes: Tensor
    patches: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 128,
        *,
        rank: int = 32,
        out_rank: int = 32,
        n_layers: int = 2,
        nodes: int = 2,
        center_kind: str = "fixed",
        norm: Norm = 2,
        outside: str = "widen",
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        width = check_count("hidden_channels", hidden_channels)
        rank, out_rank = check_count("rank", rank), check_count("out_rank", out_rank)
        self.cover = Cover(center_kind, norm, outside, channels=self.in_channels)
        self.encoder = Frame("fixed", rank, self.in_channels)
        self.decoder = Frame(center_kind, out_rank, self.out_channels)
        self._declare("values", 0, out_rank, trains=True)
        self._declare("slopes", 0, out_rank, rank, trains=True)
        self._declare("patches", 0, width, trains=True)  # what sets each R_i apart
        self.first = first_layer(rank, width)
        self.curvature = perceptron(*[width] * (check_count("n_layers", n_layers) + 1))
        self.factors = nn.Linear(rank, 2 * width, bias=False)
        self.last = nn.Linear(width, out_rank, bias=False)
        nn.init.normal_(self.factors.weight, std=0.3)
        nn.init.zeros_(self.last.weight)
        nn.init.ones_(self.curvature[-1].bias)  # type: ignore[arg-type]
        rule = Grid(check_count("nodes", nodes), rule="gauss")
        self._rule = Points(rule.points, rule.weights * (1 - rule.points[:, 0]))

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"nodes": self._rule.shape[0]}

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
        overlap: float = 2.0,
        **options: Any,
    ) -> "GavurinOperator":
        """Sets the centres as `Mixture.from_data` does, 8 by default. All patches start as the
        least-squares linear map. `query` is as in `LeraySchauderOperator.from_data`.
        """
        check_examples(inputs, targets, domain, query)
        centers, radius = choose_centers(
            inputs, domain, options.get("norm", 2), default_count(count, radius, 8), radius, overlap
        )
        model = cls(inputs.shape[1], targets.shape[1], **options)
        model.to(inputs.device, working_dtype(inputs.dtype)).cover.fill(centers, domain, radius)
        model.encoder.fit(inputs, domain)
        model.decoder.fit(targets, query or domain)
        model.outputs_apart = query is not None
        with torch.no_grad():
            z = model.encoder.encode(inputs).double()
            image = model.decoder.encode(targets.to(centers.dtype)).double()
            ridge = 1e-3 * len(z) * torch.eye(z.shape[1], device=z.device)
            slope = torch.linalg.solve(z.T @ z + ridge, z.T @ image).T
            model._put("values", model.encoder.encode(model.centers).double() @ slope.T)
        model._put("slopes", slope.expand(len(centers), -1, -1))
        model._put("patches", torch.zeros(len(centers), model.first.out_features))
        return model

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        own = self.cover.own_input(u, domain)
        with torch.autocast(u.device.type, enabled=False):
            centers, slopes = self.centers, widened(self.slopes)
            weights = self.cover(own, centers)
            z, anchors = self.encoder.encode(own), self.encoder.encode(centers)
            intercepts = widened(self.values) - (slopes @ anchors[..., None])[..., 0]
            affine = blend(weights, intercepts[None])
            affine = affine + (blend(weights, slopes[None]) @ z[..., None])[..., 0]
        rows, columns, shares = active_pairs(weights)
        dtype, patches = self.values.dtype, self.patches[columns]

        def bilinear_form(v: Tensor, h: Tensor) -> Tensor:
            left, right = self.factors(h.to(dtype)).chunk(2, 1)
            hidden = nn.functional.gelu(self.first(v.to(dtype)) + patches)
            return self.curvature(hidden) * left * right

        products = gavurin_integral(
            bilinear_form, anchors[columns], z[rows], quadrature=self._rule.to(u.device)
        )
        remainder = self.last(sum_shares(products, rows, shares, len(u)).to(dtype))
        return self.decoder.decode(affine + remainder, self._target(domain, query)).to(u.dtype)
