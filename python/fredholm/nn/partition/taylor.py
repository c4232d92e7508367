"""Second-order Taylor patches of a given operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._common.checks import check_count, check_positive, checked_finite, widened, working_dtype
from ..._common.user_code import call_on_copies
from ...domains import Domain
from ...domains.domain import check_one_mesh
from ...ops import distances
from ...ops.dispatch.precision import full_precision
from ...ops.norms import Norm
from ...ops.partition.metric import check_vectors
from ..inputs import takes_domain
from .base import ExpandingModel
from .centers import choose_centers, default_count
from .cover import Cover, active_pairs, sum_shares
from .frame import Frame, principal_components
from .functions import Functions, onto
from .jets import count_terms, jets, monomials

_MOST_ENTRIES = 1 << 28


class TaylorPatches(ExpandingModel):
    """sum_j eta_j(u) (T(c_j) + T'(c_j)[h] + T''(c_j)[h, h] / 2), where h = u - c_j.

    `from_data` tabulates the derivatives, so a call never runs T, and nothing needs training. The
    error is at most radius³ sup|T'''| / 6, and a quadratic T is reproduced. That holds on the
    affine span of the samples, or of their first `rank` principal components. The rest of u is
    ignored, which costs first order in its size. With outside="raise", a rest above twice the
    samples' own plus a hundredth of the radius is an error.

    Args:
        center_kind, norm, outside: as in `Mixture`. Training moves the balls, but not the points at
            which T was expanded.

    >>> u = torch.linspace(0, 1, 50)[:, None]
    >>> model = fh.nn.TaylorPatches.from_data(lambda u: u**2, u, None, count=3)
    >>> model(torch.tensor([[0.3]]))
    tensor([[0.0900]])
    """

    anchors: Tensor  # the coordinates of the points of expansion
    slack: Tensor

    def __init__(
        self, *, center_kind: str = "fixed", norm: Norm = 2, outside: str = "raise"
    ) -> None:
        super().__init__()
        self.cover = Cover(center_kind, norm, outside)
        self.encoder = Frame()
        self.coefficients = Functions("fixed")  # each centre's terms in turn
        self._declare("anchors")
        self._declare("slack")

    @classmethod
    def from_data(
        cls,
        operator: Callable[..., Tensor],
        samples: Tensor,
        domain: Domain | None,
        *,
        query: Domain | None = None,
        count: int | None = None,
        radius: float | None = None,
        overlap: float = 1.25,
        rank: int | None = None,
        step: float | None = None,
        batch_size: int = 256,
        **options: Any,
    ) -> "TaylorPatches":
        """Sets the centres as `Mixture.from_data` does, 64 by default, and expands the operator.

        Args:
            operator: T, called as (u) or (u, domain) on up to `batch_size` independent samples.
            query: the domain of its output, if that is another.
            rank: the number of directions; by default all in which the samples vary. It may be as
                large as the number of values in a sample. T runs on rank (rank + 1) / 2 lines per
                centre, and the table has about as many outputs, 2**28 numbers at most.
            step: use central differences over this L2 distance, for a solver that `torch.func.jvp`
                cannot follow. With a step in proportion to the radius, the order stays three.
        """
        if not callable(operator):
            raise TypeError(f"operator is {operator!r}, but it must be a function or a module.")
        batch_size = check_count("batch_size", batch_size)
        step = None if step is None else check_positive("step", step)
        model = cls(**options)
        count = default_count(count, radius, 64)
        centers, radius = choose_centers(samples, domain, model.cover.norm, count, radius, overlap)
        places = [domain] if domain is not None and takes_domain(operator) else []
        target = query or domain
        check_one_mesh("the outputs", target)

        def run(u: Tensor) -> Tensor:
            out = call_on_copies(operator, u, *places)
            check_vectors("the output of operator", out, target)
            if len(out) != len(u):
                raise ValueError(f"operator gave {len(out)} outputs for {len(u)} samples.")
            return widened(out if target is None else target._masked(out))

        with torch.no_grad(), full_precision(samples.device):
            image = run(centers[:1])
            functions, spread = _directions(samples, domain, rank, len(centers) * image.numel())
            images = torch.cat([run(some) for some in centers.split(batch_size)])
            step = None if step is None else step / float(spread)
            table = jets(run, centers, images, functions[1:].to(centers), step, batch_size)
            checked_finite("the expansion of operator at centers", table)

            model.to(samples.device, working_dtype(samples.dtype))
            model.cover.fill(centers, domain, radius)
            model.encoder.fill(functions, spread, domain)
            model.coefficients.fill(table.view(-1, *image.shape[1:]), target)
            model.outputs_apart = query is not None
            model._put("anchors", model.encoder.encode(centers))
            rest = model._rest(samples, model.encoder.encode(samples))
            model._put("slack", 2 * rest.max() + radius / 100)
        return model

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        own = self.cover.own_input(u, domain)
        with torch.autocast(u.device.type, enabled=False):
            rows, columns, shares = active_pairs(self.cover(own))
            z, table = self.encoder.encode(own), self.coefficients()
            if self.cover.outside == "raise":
                self._check_span(own.detach(), z.detach())
            used, counts = columns.unique_consecutive(return_counts=True)
            terms = monomials(z[rows] - self.anchors[columns]).split(counts.tolist() or [0])
            patches = table.view(len(self.anchors), count_terms(z.shape[1]), table[0].numel())
            values = [m @ patches[j] for j, m in zip(used.tolist() or [0], terms, strict=True)]
            out = sum_shares(torch.cat(values), rows, shares, len(u)).view(len(u), *table.shape[1:])
        return onto(out, self.coefficients.own_domain, self._target(domain, query)).to(u.dtype)

    def _rest(self, u: Tensor, z: Tensor) -> Tensor:
        """Each sample's distance from its part in the span."""
        return self._sizes(u - self.encoder.decode(z, None))

    def _sizes(self, u: Tensor) -> Tensor:
        return distances(u, u.new_zeros(1, *u.shape[1:]), self.domain, norm=self.cover.norm)[:, 0]

    def _check_span(self, u: Tensor, z: Tensor) -> None:
        rest, slack = self._rest(u, z), self.slack
        if (rest > slack).any():  # it may be the rounding of half precision
            eps = max(torch.finfo(t.dtype).eps for t in (u, slack))
            slack = slack + 4 * eps * self._sizes(widened(u))
        if (rest > slack).any():
            raise ValueError(
                f"u[{int(rest.argmax())}] lies {float(rest.max()):.6g} outside the "
                f"{self.anchors.shape[1]} directions in which the operator was expanded. Build the "
                "model with more samples or a higher rank, or with outside='widen' to ignore that."
            )


def _directions(
    samples: Tensor, domain: Domain | None, rank: int | None, entries_each: int
) -> tuple[Tensor, Tensor]:
    """The principal components, unless the table would be too large."""

    def check_size(rank: int) -> None:
        if count_terms(rank) * entries_each > _MOST_ENTRIES:
            raise ValueError(
                f"rank is {rank}, so the table would hold {count_terms(rank) * entries_each} "
                "numbers, more than 2**28. Pass a lower rank, or use fewer centres."
            )

    if rank is not None:
        rank = min(check_count("rank", rank), samples[0].numel())
        check_size(rank)
    functions, spread = principal_components(samples, domain, rank, complete=True)
    check_size(len(functions) - 1)
    return functions, spread
