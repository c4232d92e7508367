"""What every op owes on a card: any stream, deterministic algorithms, and CUDA graphs."""

import contextlib
import math
import threading

import pytest
import torch

import fredholm as fh
import standin
from every_op import CALLS
from fredholm._common.checks import is_readable
from fredholm._common.nested import tensors_in, with_each
from fredholm.domains import kept
from fredholm.ops.dispatch import backend, faults, registration, replay


def registered():
    return {op for op in torch._C._dispatch_get_all_op_names() if op.startswith("fredholm::")}


@pytest.mark.slow
def test_the_calls_reach_every_op():
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile as trace, fh.record_paths() as taken:
        for prepare in CALLS.values():
            prepare("cpu")()
    reached = {event.name() for event in trace.profiler.kineto_results.events()}
    reached |= {f"fredholm::{op}" for op, _ in taken}
    assert registered() - reached == {"fredholm::domain_table"}  # which only a compiler calls


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_two_streams_give_the_same_bits_under_deterministic_algorithms(name, deterministic):
    """The second stream reads whatever the first has kept, without waiting for it."""
    work, results = CALLS[name]("cuda"), []
    fh.clear_caches()
    torch.cuda.synchronize()
    with standin.watch() if standin.is_active() else contextlib.nullcontext() as seen:
        for _ in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append([t.detach() for t in work()])
    torch.cuda.synchronize()
    torch.testing.assert_close(*with_each(torch.Tensor, torch.Tensor.cpu, results), rtol=0, atol=0)
    assert seen is None or seen.undefined == []


@pytest.mark.standin
@pytest.mark.parametrize("name", CALLS)
def test_an_op_that_waits_is_kept_out_of_cuda_graphs(name, deterministic, monkeypatch):
    """Each untagged op runs again as a compiler would capture it, where a wait raises."""
    call, latest = torch._ops.OpOverload.__call__, {}

    def noted(op, *args, **options):
        is_captured = op.namespace == "fredholm" and torch.Tag.cudagraph_unsafe not in op.tags
        if is_captured and is_readable(*tensors_in(args)):
            latest[op] = args
        return call(op, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch._ops.OpOverload, "__call__", noted)
        patch.setattr(registration, "needs_dispatch", lambda tensors: True)
        CALLS[name]("cuda")()
    for op, args in latest.items():
        for mode in (contextlib.nullcontext, standin.capturing):
            with mode(), torch.no_grad():
                op(*args)


def test_a_fast_sum_is_kept_out_of_cuda_graphs_where_it_would_be_exact():
    assert torch.Tag.cudagraph_unsafe in torch.ops.fredholm.gap_sum.default.tags


SEARCHES = ("kd_order", "nearest", "walk", "locate")


@pytest.mark.parametrize("name", CALLS)
def test_with_all_kernels_disabled_none_runs_and_the_values_stay(name, where, monkeypatch):
    torch.manual_seed(0)
    expected = CALLS[name]("cpu")() if where == "cpu" else None
    monkeypatch.setattr(faults, "DISABLED", frozenset(faults.names))
    replay.known.clear()
    kept._kept.clear()
    call = backend.call

    def only_recording(kernel, like, *args, **options):
        is_a_fits_search = threading.current_thread() is not threading.main_thread() and like.is_cpu
        assert kernel == "start_recording" or (is_a_fits_search and kernel in SEARCHES)
        return call(kernel, like, *args, **options)

    monkeypatch.setattr(backend, "call", only_recording)
    torch.manual_seed(0)
    found = CALLS[name](where)()
    assert all(t.isfinite().all() for t in found)
    for ours, theirs in zip(found, expected or (), strict=expected is not None):
        assert (1.0 * ours - theirs).norm() <= 2e-3 * (1.0 * theirs).norm() + 1e-6


@pytest.mark.slow
def test_every_op_passes_opcheck(monkeypatch):
    """On the smallest arguments that the calls give it."""
    call, found = torch._ops.OpOverload.__call__, {}

    def noted(op, *args, **options):
        if op.namespace == "fredholm" and is_readable(*tensors_in(args)):
            size = sum(t.numel() for t in tensors_in(args))
            if 0 < size < found.get(op, (math.inf,))[0]:
                found[op] = size, with_each(torch.Tensor, lambda t: t.detach().clone(), args)
        return call(op, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch._ops.OpOverload, "__call__", noted)
        patch.setattr(registration, "needs_dispatch", lambda tensors: True)
        for prepare in CALLS.values():
            prepare("cpu")()
    assert registered() - {op.name() for op in found} == {"fredholm::domain_table"}
    table = ("points", [3, 1], "grid", [3], "left|0.0,1.0", torch.float32, torch.device("cpu"))
    found[torch.ops.fredholm.domain_table.default] = 0, table
    for op, (_, args) in found.items():
        torch.library.opcheck(op, args)
