"""A user's list of edges, checked and sorted by query."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.arrays import copied
from ..._common.checks import WAITING
from ...domains import Domain
from ...domains.domain import check_domain, check_same_space


def like_points(domain: Domain, query: Domain | None, otherwise: Any = None) -> Tensor:
    """A tensor on the device of both domains' points. Raises unless they suit each other."""
    check_domain("domain", domain)
    if query is not None:
        check_same_space(domain, query)
    given = [d.points for d in (domain, query) if d is not None and not d._is_fixed]
    meshes = {t.shape[0] for t in given if t.dim() == 3} - {1}
    if len({t.device for t in given}) > 1 or len(meshes) > 1:
        raise ValueError(
            f"domain and query have {[(tuple(t.shape), str(t.device)) for t in given]}, but they "
            "must be on one device, with one mesh or the same number."
        )
    device = otherwise.device if isinstance(otherwise, Tensor) else "cpu"
    return given[0] if given else torch.empty(0, device=device)


def checked_edges(edges: Any) -> Tensor:
    given = copied(edges) if isinstance(edges, np.ndarray) else edges
    given = torch.tensor(given) if isinstance(given, tuple | list) else given
    if not isinstance(given, Tensor):
        raise TypeError(f"edges is a {type(edges).__name__}, but it must be a tensor or an array.")
    if given.numel() > 0 and (
        given.is_floating_point() or given.is_complex() or given.dtype == torch.bool
    ):
        raise TypeError(f"edges is {given.dtype}, but it must hold integers. Use edges.long().")
    if given.dim() != 2 or given.shape[0] != 2:
        raise ValueError(
            f"edges has shape {tuple(given.shape)}, but it must be (2, count): the sources, and "
            "then the queries. For a row per edge, pass edges.T."
        )
    return given.long()


@torch.library.custom_op("fredholm::sorted_edges", mutates_args=(), tags=WAITING)
def sorted_edges(edges: Tensor, queries: int, sources: int) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets and indices, and the place of each in `edges`. No kernel checks an index again."""
    if edges.shape[1] > 0:
        least, most = torch.stack(edges.aminmax(dim=1)).tolist()
        for row, (name, count) in enumerate((("domain", sources), ("query", queries))):
            if least[row] < 0 or most[row] >= count:
                raise IndexError(
                    f"edges[{row}] holds {least[row] if least[row] < 0 else most[row]}, but the "
                    f"{name} has the points 0 to {count - 1}. Count from 0 within one mesh, with "
                    "the sources in row 0; fh.collate joins the edges of several meshes."
                )
    order = edges[1].argsort(stable=True)
    counts = edges.new_zeros(queries).index_add(0, edges[1], torch.ones_like(edges[1]))
    return pad(counts.cumsum(0), (1, 0)), edges[0][order], order


@sorted_edges.register_fake
def _(edges: Tensor, queries: int, sources: int) -> tuple[Tensor, Tensor, Tensor]:
    indices = edges.new_empty(edges.shape[1])
    return edges.new_empty(queries + 1), indices, torch.empty_like(indices)
