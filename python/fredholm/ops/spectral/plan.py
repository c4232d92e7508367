"""The paths of a transform on a grid: truncated, natively or by matmul; FFT; and filter bank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.checks import working_dtype
from ..._common.constants import cached_constants
from ...bases.wavelet import decompose, is_dyadic, reconstruct
from .plan_dct import DctPlan, has_dct
from .plan_direct import DirectPlan, core_axis, direct_cost
from .plan_fft import FftPlan, fft_lengths
from .plan_matmul import MatmulPlan
from .sampling import MAX_TABLE, Sampling, parse

# What the other paths cost, in multiply-adds of the truncated transform: per node and halving of an
# FFT, and per node and axis of the filter bank. They come from timing both paths under
# `fh.force_path` on the cases of `bench --only modes`.
_FFT_COST = 9.0
_SMALL_PRIMES = 2 * 3 * 5 * 7 * 11 * 13  # a length with a larger factor costs twice as much
_MEDIUM_PRIMES = math.factorial(150)
_ROUGH_FFT_COST = 50.0  # for a length with a prime factor that even this lacks
_FILTER_BANK_COST = 450.0
# Tables share a budget, so a trial builds none above this where it can do without.
_LARGEST_TRIED_TABLE = 1 << 22
_CPU = torch.device("cpu")


class FilterBankPlan:
    def __init__(self, sampling: Sampling, filters: Sequence[str], nodes: Sequence[int]) -> None:
        self.modes, self.filters = sampling.basis.shape, filters
        self.nodes = nodes
        self.scale = math.prod(
            float(sampling.nodes(a, n)[1][0]) * math.sqrt(n) for a, n in enumerate(nodes)
        )

    def project(self, u: Tensor) -> Tensor:
        for name, modes in zip(self.filters[::-1], self.modes[::-1], strict=True):
            u = decompose(u, name, modes).movedim(-1, 2)
        return (u * self.scale).contiguous()

    def expand(self, coefficients: Tensor) -> Tensor:
        out = coefficients * self.scale
        for name, count in zip(self.filters, self.nodes, strict=True):
            out = reconstruct(out.movedim(2, -1), name, count)
        return out.contiguous()


Plan = DirectPlan | MatmulPlan | FftPlan | DctPlan | FilterBankPlan
PLAN_PATHS = ("native", "matmul", "fft", "filter_bank")


def _fft_cost(lengths: Sequence[int]) -> float:
    def per_node(n: int) -> float:
        for cost, primes in ((_FFT_COST, _SMALL_PRIMES), (2 * _FFT_COST, _MEDIUM_PRIMES)):
            if pow(primes, n.bit_length(), n) == 0:
                return cost * math.log2(n)
        return _ROUGH_FFT_COST * math.log2(n)

    return math.prod(lengths) * (_FFT_COST + sum(map(per_node, lengths)))


def paths_for(spec: str, nodes: Sequence[int]) -> tuple[str, ...]:
    """The paths worth taking, the cheapest by the count of operations first."""
    return _paths(spec, tuple(nodes), _CPU)


@cached_constants
def _paths(spec: str, nodes: tuple[int, ...], _: torch.device) -> tuple[str, ...]:
    sampling = parse(spec)
    if lengths := fft_lengths(sampling, nodes):
        fast, cost = "fft", _fft_cost(nodes if has_dct(sampling, nodes) else lengths)
    elif _filters(sampling, nodes):
        fast, cost = "filter_bank", _FILTER_BANK_COST * len(nodes) * math.prod(nodes)
    else:
        return ("native", "matmul")
    axes = [core_axis(sampling, axis, count) for axis, count in enumerate(nodes)]
    table = max(axis.to_basis.shape[1] * n for axis, n in zip(axes, nodes, strict=True))
    if table <= MAX_TABLE and direct_cost(axes, nodes) <= cost:
        return ("native", "matmul", fast)
    return (fast, "native", "matmul") if table <= _LARGEST_TRIED_TABLE else (fast,)


def _filters(sampling: Sampling, nodes: Sequence[int]) -> list[str]:
    """Each axis's wavelet, if a filter bank computes the transform."""
    names = [family._filter or "" for family, _ in sampling.basis._families()]
    are_dyadic = [is_dyadic(sampling.spanning_rule(axis), n) for axis, n in enumerate(nodes)]
    return names if all(names) and all(are_dyadic) else []


def plan_for(path: str, spec: str, nodes: Sequence[int], like: Tensor) -> Plan | None:
    """None if that path cannot compute this transform."""
    return _plan(path, spec, tuple(nodes), working_dtype(like.dtype), like.device)


@cached_constants
def _plan(
    path: str, spec: str, nodes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Plan | None:
    sampling = parse(spec)
    if path == "native":
        axes = [core_axis(sampling, axis, count) for axis, count in enumerate(nodes)]
        return DirectPlan(sampling, axes, nodes, dtype, device)
    if path == "matmul":
        table = max(modes * n for modes, n in zip(sampling.basis.shape, nodes, strict=True))
        return MatmulPlan(sampling, nodes, dtype, device) if table <= MAX_TABLE else None
    if path == "fft" and device == _CPU and has_dct(sampling, nodes):
        return DctPlan(sampling, nodes, dtype)
    if path == "fft":
        lengths = fft_lengths(sampling, nodes)
        return FftPlan(sampling, nodes, lengths, dtype, device) if lengths else None
    filters = _filters(sampling, nodes)
    return FilterBankPlan(sampling, filters, nodes) if filters else None
