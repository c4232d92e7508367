"""The global interpolant of a long line at many places, in n log n.

An FFT takes it to eight times the nodes. There it varies so slowly that the polynomial through a
few of them is the same up to rounding.
"""

import math

import torch
from torch import Tensor

from ..._common.tiles import cat_tiles

_FACTOR = 8
# Each further node gains the factor sin(pi / 16). The last ones are for derivatives in the places.
_WIDTHS = {torch.float32: 14, torch.float64: 28}
RULES = ("left", "clenshaw_curtis")


def periodic(u: Tensor, wanted: int) -> Tensor:
    """To `wanted` nodes of a left grid, through the first multiple of them that loses no mode."""
    count = u.shape[-1]
    if count % wanted == 0:
        return u[..., :: count // wanted]
    step = count // wanted + 1
    spectrum = torch.fft.rfft(u, norm="forward")
    if count % 2 == 0:  # the Nyquist mode becomes a pair of modes
        spectrum = torch.cat([spectrum[..., :-1], spectrum[..., -1:] / 2], -1)
    return torch.fft.irfft(spectrum, wanted * step, norm="forward")[..., ::step]


def refined_at(u: Tensor, rule: str, x: Tensor) -> Tensor:
    """From (batch, rows, nodes) to (batch, rows, q), at (1 or batch, q) in the unit interval."""
    width = _WIDTHS[u.dtype]
    steps = torch.arange(width, device=u.device)
    others = ~torch.eye(width, dtype=torch.bool, device=u.device)
    if rule == "left":
        cells = _FACTOR * u.shape[2]
        fine = periodic(u, cells)
    else:  # a polynomial on these nodes is an even periodic function of their angle
        cells = _FACTOR * (u.shape[2] - 1)
        fine = periodic(torch.cat([u, u[..., 1:-1].flip(2)], 2), 2 * cells)

    def some(piece: slice) -> Tensor:
        place = x[:, piece, None]
        if rule == "left":
            index = (place.detach().nan_to_num() * cells).floor().long() + steps - (width // 2 - 1)
            gaps, nodes = place * cells - index, steps.double()
        else:
            angle = 2 * place.detach().nan_to_num().clamp(0, 1).sqrt().asin()
            first = (angle * (cells / math.pi)).floor().long() - (width // 2 - 1)
            index = first.clamp(0, cells + 1 - width) + steps
            nodes = (index.double() * (math.pi / 2 / cells)).sin().square()
            unit = (nodes[..., -1:] - nodes[..., :1]) / width
            gaps, nodes = (place - nodes) / unit, nodes / unit
        spans = torch.where(others, nodes[..., None] - nodes[..., None, :], 1).prod(-1)
        weights = (_products_without_each(gaps) / spans).to(u.dtype)
        values = fine.gather(
            2, (index % fine.shape[2]).flatten(1)[:, None].expand(*u.shape[:2], -1)
        )
        return (values.unflatten(2, index.shape[1:]) * weights[:, None]).sum(3)

    entries = width * (u.shape[0] * u.shape[1] + len(x) * (4 if rule == "left" else width))
    return cat_tiles(some, x.shape[1], entries, 2, fine.shape[2] // (4 * width * width))


def _products_without_each(factors: Tensor) -> Tensor:
    """Without a quotient, so that it has every derivative where a factor is 0."""
    each = factors.unbind(-1)
    before, after = [torch.ones_like(each[0])], [torch.ones_like(each[0])]
    for first, last in zip(each[:-1], each[:0:-1], strict=True):
        before.append(before[-1] * first)
        after.append(after[-1] * last)
    return torch.stack(before, -1) * torch.stack(after[::-1], -1)
