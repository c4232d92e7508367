"""Clocks, peak memory and the machine's own rates."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from .case import Options
from .precision import Precision


@dataclass
class Machine:
    matmul_rates: dict[Precision, float]  # multiply-adds per second
    copy_rate: float  # bytes read plus written per second


def seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean time of a call. The device is waited for before the first and after the last."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


@contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def measure_machine(options: Options, precisions: Sequence[Precision]) -> Machine:
    device, size = options.device, options.sized(quick=256, cpu=1536, gpu=8192)

    def matmul_rate(precision: Precision) -> float:
        a, out = torch.randn(2, size, size, device=device, dtype=precision.autocast)
        with precision.settings():
            return size**3 / min(seconds(lambda: torch.mm(a, a, out=out), device) for _ in range(8))

    count = options.sized(quick=1 << 20, cpu=1 << 25, gpu=1 << 27)
    source, target = torch.randn(2, count, device=device)
    copy = min(seconds(lambda: target.copy_(source), device) for _ in range(8))
    return Machine({p: matmul_rate(p) for p in precisions}, 2 * source.nbytes / copy)


def peak_megabytes(work: Callable[[], object], device: torch.device) -> float:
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
