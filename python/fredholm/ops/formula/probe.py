"""The arguments on which a card's trial runs the `formula` op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import probe
from ..integral.pairs import Pairs
from .program import parsed

_X, _Y, _PROGRAM, _NUMBERS = 0, 1, 4, 5  # places among the op's arguments


class _RowProbe(probe.Probe):
    def stirred(self, args: Sequence[Any], seed: int) -> list[Any]:
        """Only blocks are data, since features may be points or keys.

        A column of zeros, as in many a first gradient, would prove nothing. It becomes noise.
        """
        program, filled, is_data = parsed(args[_PROGRAM]), list(args), {}
        for i, row in ((_X, program.queries), (_Y, program.sources)):
            is_zero = ~args[i].flatten(0, 1).any(0)
            columns = torch.arange(len(is_zero), device=is_zero.device)
            filled[i], is_data[i] = args[i] + is_zero, is_zero | (columns >= len(row.features))
        stirred = super().stirred(filled, seed)
        for i, chosen in is_data.items():
            stirred[i] = torch.where(chosen, stirred[i], args[i])
        return stirred


def _cut(
    x: Tensor, y: Tensor, offsets: Tensor | None, indices: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    most = probe.MOST_NUMBERS // (len(x) * (1 if offsets is None else y.shape[2]))
    pairs, m, n = Pairs(offsets=offsets, indices=indices).leading(x.shape[1], y.shape[1], most)
    return (x[:, :m], y[:, :n], pairs.offsets, pairs.indices, *rest)


PROBE = _RowProbe(_cut, data=(_X, _Y), free=(_NUMBERS,), formula=lambda *args: args[_PROGRAM])
