"""Cosines and sines on midpoint grids through SciPy, whose transforms need no padding."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from ...bases.trigonometric import Cosine, Sine
from .sampling import Sampling

_PAIRS: dict[type, Any] = {Cosine: (fft.dct, fft.idct), Sine: (fft.dst, fft.idst)}


def has_dct(sampling: Sampling, nodes: Sequence[int]) -> bool:
    each = zip(sampling.basis._families(), sampling.rules, nodes, strict=True)
    return sampling.bounds == sampling.box and all(
        type(family) in _PAIRS and rule == "midpoint" and family.shape[own] <= count
        for (family, own), rule, count in each
    )


class DctPlan:
    """For the CPU. Each function is a multiple of one of SciPy's orthonormal ones."""

    def __init__(self, sampling: Sampling, nodes: Sequence[int], dtype: torch.dtype) -> None:
        self._axes, factors = [], []
        for axis, ((family, own), count) in enumerate(
            zip(sampling.basis._families(), nodes, strict=True)
        ):
            (there, back), modes = _PAIRS[type(family)], family.shape[own]
            assert isinstance(family, Cosine | Sine)
            places, weights = sampling.nodes(axis, count)
            gains = family._gains(own, "midpoint", count, sampling.measuring)
            at_first = (family._values(own, places[:1], 0)[0] * gains * weights[0]).numpy()
            factors.append(at_first / there(np.eye(1, count)[0], norm="ortho")[:modes])
            self._axes.append((2 + axis, there, back, modes, count))
        self._factors = functools.reduce(np.multiply.outer, factors).astype(f"f{dtype.itemsize}")

    def project(self, u: Tensor) -> Tensor:
        x, workers = u.detach().numpy(), torch.get_num_threads()
        for k, (axis, there, _, modes, _) in enumerate(self._axes[::-1]):
            x = there(x, axis=axis, norm="ortho", overwrite_x=k > 0, workers=workers)
            x = x[(slice(None),) * axis + (slice(modes),)]
        return torch.from_numpy(
            np.multiply(x, self._factors, out=x if x.flags.c_contiguous else None, order="C")
        )

    def expand(self, coefficients: Tensor) -> Tensor:
        x, workers = coefficients.detach().numpy() * self._factors, torch.get_num_threads()
        for axis, _, back, _, count in self._axes:
            x = back(x, n=count, axis=axis, norm="ortho", overwrite_x=True, workers=workers)
        return torch.from_numpy(x).contiguous()
