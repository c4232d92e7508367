"""The nearest sources in many dimensions, where a tree would visit most of them.

A matrix product gives a lower bound of every squared distance. The sources with the least bounds
get their exact squares. A list is proved if its last square lies below the bounds of all others.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import tiles

FEWEST_AXES = 8
_GROUP = 16  # of sources, whose least bound stands for them at first
_PAIRS = 1 << 21  # at a time
_SPARE = {torch.float32: 3, torch.float64: 48}  # candidates, in the two rounds


def pays(x: Tensor, y: Tensor, most: int) -> bool:
    """For one mesh. A tree visits about the sources within 2.5 times the last one's distance."""
    dimension = y.shape[1]
    if x.numel() * len(y) < 1 << 18 or len(y) <= most:
        return False
    distances = torch.cdist(x[:: -(-len(x) // 16)] - y[0], y - y[0])
    reach = 2.5 * distances.kthvalue(most + 1, keepdim=True).values
    return bool((distances <= reach).float().mean() > 1.4 / dimension + 0.02)


def screened(x: Tensor, y: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """For (m, d) and (n, d) in float64: the indices and the squares, (m, most), nearest first, and
    the rows that are not proved.
    """
    rows, origin = torch.arange(len(x), device=x.device), y.mean(0)
    indices, squares = rows.new_empty(len(x), most), x.new_empty(len(x), most)
    own, other = x - origin, y - origin
    unit = max(float(own.abs().max()), float(other.abs().max())) or 1.0
    is_lossy = torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]
    for dtype in [torch.float32, torch.float64][is_lossy:]:
        if len(rows) == 0:
            break
        count = min(len(y), most + _SPARE[dtype])
        chosen, bounds = _least((own[rows] / unit).to(dtype), (other / unit).to(dtype), count)
        chosen = chosen.sort(1).values  # so that ties go to the earlier source
        exact, order = squares_to(x[rows], y, chosen).sort(dim=1, stable=True)
        indices[rows], squares[rows] = chosen.gather(1, order[:, :most]), exact[:, :most]
        rows = rows[~(exact[:, most - 1] / unit / unit < bounds) & (count < len(y))]
    return indices, squares, rows


def _least(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The sources with the least bounds, and the largest of those bounds."""
    info, n = torch.finfo(x.dtype), len(y)
    share, group = 1 - (x.shape[1] + 16) * info.eps, _GROUP if n >= 4 * _GROUP * count else 1
    offsets = pad(share * y.square().sum(1), (0, -n % group), value=math.inf)
    y, width = pad(y, (0, 0, 0, -n % group)), len(offsets) // group
    members, found = torch.arange(group, device=x.device) * width, []
    for own in x.split(max(256, _PAIRS // n) if n < _PAIRS // 8 else 32):
        scores = torch.addmm(offsets, own, y.T, alpha=-2)
        best = scores.view(-1, group, width).amin(1).topk(count, largest=False, sorted=False)[1]
        columns = (best[..., None] + members).flatten(1)
        least, places = scores.gather(1, columns).topk(count, largest=False, sorted=False)
        found.append((columns.gather(1, places), least.amax(1)))
    chosen, last = (torch.cat(parts) for parts in zip(*found, strict=True))
    return chosen, last.double() + share * x.double().square().sum(1) - info.tiny / info.eps


def squares_to(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    """`cumsum` adds in the order of the other paths."""
    out = x.new_empty(chosen.shape)
    for piece in tiles(len(x), 4 * chosen.shape[1] * x.shape[1]):
        near = y.index_select(0, chosen[piece].flatten()).unflatten(0, (-1, chosen.shape[1]))
        out[piece] = near.sub_(x[piece, None]).square_().cumsum_(2)[..., -1]
    return out
