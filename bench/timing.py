"""Interleaved timing, peak memory and the machine's own rates."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], Sequence[Tensor]]


@dataclass
class Options:
    device: torch.device
    has_neuralop: bool
    compiled: bool
    quick: bool


@dataclass
class Contestant:
    """`work` returns the tensors that must agree with ours, or none if it computes another map."""

    name: str
    work: Work
    target: float | None = None  # the ratio that we aim for


@dataclass
class Case:
    name: str
    ours: Work
    baselines: list[Contestant]
    operations: float = 0  # multiply-adds that our algorithm needs
    traffic: float = 0  # bytes that any algorithm must read and write


@dataclass
class Row:
    """Times are medians in milliseconds. `spread` holds the quartiles of the ratio."""

    group: str
    case: str
    baseline: str
    ours_ms: float
    baseline_ms: float
    ratio: float
    spread: tuple[float, float]
    target: float | None
    ours_mb: float | None = None
    baseline_mb: float | None = None
    matmul_share: float | None = None
    copy_share: float | None = None
    details: dict[str, float] = field(default_factory=dict)


@dataclass
class Machine:
    device: torch.device
    matmul_rate: float  # multiply-adds per second
    copy_rate: float  # bytes read plus written per second


def both_ways(
    forward: Callable[[], Tensor], inputs: Sequence[Tensor], grad: Tensor, same_map: bool = True
) -> Work:
    def work() -> Sequence[Tensor]:
        out = forward()
        gradients = torch.autograd.grad(out, inputs, grad)
        return (out, *gradients) if same_map else ()

    return work


def seconds(work: Callable[[], object], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def measure_machine(device: torch.device) -> Machine:
    size = 1536 if device.type == "cpu" else 8192
    a, out = torch.randn(2, size, size, device=device)
    source, target = torch.randn(2, 1 << 25, device=device)
    product = min(seconds(lambda: torch.mm(a, a, out=out), device) for _ in range(8))
    copy = min(seconds(lambda: target.copy_(source), device) for _ in range(8))
    return Machine(device, size**3 / product, 2 * source.nbytes / copy)


def peak_megabytes(work: Work, device: torch.device) -> float:
    """The most that torch's allocator holds during `work`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 1e6


def summary(
    ours: Sequence[float], theirs: Sequence[float]
) -> tuple[float, float, float, tuple[float, float]]:
    """The two median times, and the median and quartiles of the ratios within each round."""
    low, middle, high = statistics.quantiles(
        [b / a for a, b in zip(ours, theirs, strict=True)], method="inclusive"
    )
    return 1e3 * statistics.median(ours), 1e3 * statistics.median(theirs), middle, (low, high)


def _alone(group: str, case: Case, machine: Machine) -> Row:
    """One run of a case that is too large for any baseline, for its memory."""
    start = time.perf_counter()
    memory = peak_megabytes(case.ours, machine.device)
    elapsed = 1e3 * (time.perf_counter() - start)
    return Row(group, case.name, "itself", elapsed, elapsed, 1, (1, 1), None, memory)


def compare(group: str, case: Case, machine: Machine, rounds: int) -> list[Row]:
    if not case.baselines:
        return [_alone(group, case, machine)]
    values = case.ours()
    for baseline in case.baselines:
        for ours, theirs in zip(values, baseline.work(), strict=False):
            error = float((ours - theirs).detach().norm() / theirs.detach().norm())
            if not error < 1e-4:
                raise ArithmeticError(f"{case.name} differs from {baseline.name} by {error:.1e}.")
    del values
    works = [case.ours, *(baseline.work for baseline in case.baselines)]
    times = [[seconds(work, machine.device) for work in works] for _ in range(rounds + 1)][1:]
    own, *others = zip(*times, strict=True)
    memory = peak_megabytes(case.ours, machine.device)
    return [
        Row(
            group,
            case.name,
            baseline.name,
            *summary(own, theirs),
            baseline.target,
            memory,
            peak_megabytes(baseline.work, machine.device),
            case.operations / statistics.median(own) / machine.matmul_rate or None,
            case.traffic / statistics.median(own) / machine.copy_rate or None,
        )
        for baseline, theirs in zip(case.baselines, others, strict=True)
    ]
