"""out[s, o, c, i] = sum_b sum_j table[s, o, b, i - j] values[s, b, c, j], on up to three axes.

The table's indices wrap around. An FFT's error is the same at all entries, while the direct sum's
follows the size of each entry's terms. So the FFT runs in float64, and `blocks.py` computes again
the entries for which even that is too coarse.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ..._common.checks import is_readable
from ..._common.tiles import tiles
from ..._torch_private import version
from ..dispatch import paths
from ..dispatch.autograd import Gradients, Needs, product_rule
from ..dispatch.registration import Shape, define
from .blocks import Refinement
from .spectra import Spectrum, by_fft, contracted, restored, transformed, within

_ORDINARY = 2.0**200  # up to which the squares of a product's factors stay in range


class Convolution(NamedTuple):
    table: Tensor  # (1 or samples, outputs, inputs, *lengths)
    values: Tensor  # (samples, inputs, channels, *counts)
    shape: Sequence[int]  # of the result. Neither this nor the counts exceed the lengths.
    is_checked: bool = True  # otherwise it is one FFT, in the precision of the values


def _shape(a: Convolution) -> Shape:
    table, values = a.table.shape, a.values.shape
    if (
        not 4 <= len(table) == len(values) == len(a.shape) + 3
        or table[0] not in (1, values[0])
        or table[2] != values[1]
        or any(max(own) > own[0] for own in zip(table[3:], values[3:], a.shape, strict=True))
    ):
        raise ValueError(f"shapes {tuple(table)} and {tuple(values)} do not suit a convolution.")
    return (values[0], table[1], values[2], *a.shape)


_spectra = WeakIdKeyDictionary()


def _spectrum(table: Tensor, dtype: torch.dtype) -> Spectrum:
    """An iteration brings the same table again and again."""
    key = (version(table), dtype) if is_readable(table) and not table.requires_grad else None
    known, spectrum = _spectra.get(table, (None, None))
    if key is None or known != key:
        spectrum = Spectrum.of(table.to(dtype), table.shape[3:])
        if key is not None:
            _spectra[table] = (key, spectrum)
    return spectrum


def _compute(a: Convolution) -> Tensor:
    paths.record("convolution", "fft")
    (table, values, shape, is_checked), lengths = a, a.table.shape[3:]
    crop, out = [*map(slice, shape)], values.new_empty(_shape(a))
    if not is_checked:
        bins = contracted(_spectrum(table, values.dtype).bins, transformed(values, lengths))
        return out.copy_(within(restored(bins, lengths), crop))
    if values.dtype == torch.float64:
        units = [_unit(t) for t in (table, values)]
        if any(unit != 1 for unit in units):
            scaled = Convolution(table / units[0], values / units[1], shape)
            return _compute(scaled).mul_(units[0]).mul_(units[1])
    spectrum = _spectrum(table, torch.float64)
    each = math.prod(lengths) * len(values) * max(table.shape[1:3])
    for channels in tiles(values.shape[2], each):
        some = values[:, :, channels].double()
        whole, doubt = by_fft(spectrum, Spectrum.of(some, lengths), lengths)
        out[:, :, channels] = Refinement(table, some, within(whole, crop), doubt).result()
    return out


def _unit(t: Tensor) -> float:
    top = float(t.amax().maximum(-t.amin()))
    is_extreme = 0 < top < math.inf and not 1 / _ORDINARY < top < _ORDINARY
    return 2.0 ** (math.frexp(top)[1] - 1) if is_extreme else 1.0


def _twin(a: Convolution) -> Tensor:
    lengths = a.table.shape[3:]
    spectra = [torch.fft.rfftn(t.double(), lengths) for t in a[:2]]
    whole = torch.fft.irfftn(contracted(*spectra), lengths)
    return within(whole, map(slice, a.shape)).to(a.values.dtype)


def _reversed(t: Tensor) -> Tensor:
    axes = list(range(3, t.dim()))
    return t.flip(axes).roll([1] * len(axes), axes)


def _vjp(a: Convolution, needs: Needs, grad: Tensor) -> Gradients:
    (table, values, _, is_checked), found = a, dict[str, Tensor | None]()
    if needs.values:
        found["values"] = convolution(
            _reversed(table).transpose(1, 2), grad, values.shape[3:], is_checked
        )
    if needs.table:
        lengths = table.shape[3:]
        spare = [k for n, m in zip(lengths, a.shape, strict=True) for k in (n - m, 0)][::-1]
        each = convolution(_reversed(pad(grad, spare)), values.transpose(1, 2), lengths, is_checked)
        found["table"] = _reversed(each).sum_to_size(table.shape)
    return found


convolution: Callable[..., Tensor] = define(
    "convolution",
    Convolution,
    shapes=_shape,
    compute=_compute,
    twin=_twin,
    vjp=_vjp,
    jvp=lambda a, tangents: product_rule(convolution, a, tangents),
    waits=True,
)
