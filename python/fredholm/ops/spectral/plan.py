"""The choice between the truncated transform, the FFT and the filter bank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...bases.wavelet import Wavelet, decompose, is_dyadic, reconstruct
from ...domains.constants import cached_constants
from .. import paths
from .plan_direct import DirectPlan, core_axis, direct_cost
from .plan_fft import FftPlan, fft_lengths
from .sampling import MAX_TABLE, Sampling, parse

# What the other paths cost, in multiply-adds of the truncated transform: per node and halving of an
# FFT, and per node and axis of the filter bank. docs/benchmarks.md has the measurement.
_FFT_COST = 9.0
_ROUGH_FFT_COST = 50.0  # for a length with a prime factor above 13
_FILTER_BANK_COST = 450.0


class FilterBankPlan:
    path = "filter_bank"

    def __init__(self, sampling: Sampling, basis: Wavelet, nodes: Sequence[int]) -> None:
        self.basis = basis
        self.nodes = nodes
        self.scale = math.prod(
            float(sampling.nodes(a, n)[1][0]) * math.sqrt(n) for a, n in enumerate(nodes)
        )

    def project(self, u: Tensor) -> Tensor:
        for modes in reversed(self.basis.shape):
            u = decompose(u, self.basis.wavelet, modes).movedim(-1, 2)
        return (u * self.scale).contiguous()

    def expand(self, coefficients: Tensor) -> Tensor:
        out = coefficients * self.scale
        for count in self.nodes:
            out = reconstruct(out.movedim(2, -1), self.basis.wavelet, count)
        return out.contiguous()


Plan = DirectPlan | FftPlan | FilterBankPlan


def _fft_cost(lengths: Sequence[int]) -> float:
    def per_node(n: int) -> float:
        smooth = pow(2 * 3 * 5 * 7 * 11 * 13, n.bit_length(), n) == 0
        return (_FFT_COST if smooth else _ROUGH_FFT_COST) * math.log2(n)

    return math.prod(lengths) * (_FFT_COST + sum(map(per_node, lengths)))


def plan_for(spec: str, nodes: Sequence[int], like: Tensor) -> Plan:
    return _plan(spec, tuple(nodes), paths.forced, like.dtype, like.device)


@cached_constants
def _plan(
    spec: str, nodes: tuple[int, ...], forced: str | None, dtype: torch.dtype, device: torch.device
) -> Plan:
    sampling = parse(spec)
    basis = sampling.basis
    axes = [core_axis(sampling, axis, count) for axis, count in enumerate(nodes)]
    too_large = any(
        axis.to_basis.shape[1] * n > MAX_TABLE for axis, n in zip(axes, nodes, strict=True)
    )
    direct = math.inf if too_large else direct_cost(axes, nodes)

    def chosen(path: str, cost: float) -> bool:
        return forced == path or (forced != "native" and cost < direct)

    lengths = fft_lengths(sampling, nodes)
    if lengths and chosen("fft", _fft_cost(lengths)):
        return FftPlan(sampling, nodes, lengths, dtype, device)
    if (
        isinstance(basis, Wavelet)
        and all(is_dyadic(sampling.spanning_rule(a), n) for a, n in enumerate(nodes))
        and chosen("filter_bank", _FILTER_BANK_COST * len(nodes) * math.prod(nodes))
    ):
        return FilterBankPlan(sampling, basis, nodes)
    return DirectPlan(sampling, axes, nodes, dtype, device)
