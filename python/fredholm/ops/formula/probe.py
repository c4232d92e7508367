"""The arguments on which a card's trial runs the `formula` op."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import probe
from .program import Row, parsed


class _RowProbe(probe.Probe):
    def stirred(self, a: Any, seed: int) -> Any:
        """Only blocks are data, since features may be points or keys.

        A column of zeros, as in many a first gradient, would prove nothing. It becomes noise.
        """
        program = parsed(a.text)
        is_zero = [~t.flatten(0, 1).any(0) for t in (a.x, a.y)]
        noisy = super().stirred(a._replace(x=a.x + is_zero[0], y=a.y + is_zero[1]), seed)

        def chosen(side: int, row: Row) -> Tensor:
            columns = torch.arange(len(is_zero[side]), device=a.x.device)
            return torch.where(is_zero[side] | (columns >= len(row.features)), noisy[side], a[side])

        return a._replace(x=chosen(0, program.queries), y=chosen(1, program.sources))


def _cut(a: Any) -> Any:
    most = probe.MOST_NUMBERS // (len(a.x) * (1 if a.offsets is None else a.y.shape[2]))
    pairs, m, n = a.pairs.leading(a.x.shape[1], a.y.shape[1], most)
    return a._replace(x=a.x[:, :m], y=a.y[:, :n], offsets=pairs.offsets, indices=pairs.indices)


PROBE = _RowProbe(_cut, data=("x", "y"), free=("numbers",), formula=lambda a: a.text)
