"""Supplies what `torch.cuda` asks of torch's CUDA bindings."""

import ctypes
import os
from types import SimpleNamespace

import torch

from . import attention, library

MEMORY, CLOCK_RATE = 80 << 30, 2e9
# The cards of tests/emulator.
CARDS = {
    "old": {"major": 7, "minor": 5, "multi_processor_count": 2, "shared_memory": 64 << 10},
    "small": {"major": 8, "minor": 0, "multi_processor_count": 2, "shared_memory": 64 << 10},
    "large": {"major": 9, "minor": 0, "multi_processor_count": 132, "shared_memory": 227 << 10},
}


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


def _event(enable_timing=False, blocking=False, interprocess=False, external=False):
    return torch.Event("cuda", enable_timing=enable_timing)


def _storage(cls, *args, **options):
    """The CPU build of torch would refuse the device, and so fail to copy or load a tensor."""
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options)
    return torch.empty(args or 0, dtype=torch.uint8, **options).untyped_storage()


def _properties(index):
    card = dict(CARDS[os.environ["FREDHOLM_EMULATOR_CARD"]])
    return SimpleNamespace(
        name="stand-in",
        total_memory=MEMORY,
        warp_size=32,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=1 << 16,
        L2_cache_size=50 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card.pop("shared_memory"),
        gcnArchName="stand-in",
        **card,
    )


def _identity(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _select(index):
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return 0 if index == 0 else -1


def _sleep(cycles):
    library.load().standin_occupy(torch.cuda.current_stream().cuda_stream, cycles / CLOCK_RATE, 0)


def _no_graphs(*args, **options):
    raise NotImplementedError("The stand-in device cannot capture a CUDA graph.")


def _bindings(state):
    def memory(index):
        counts = {"all": {"current": state.allocated, "peak": state.peak}}
        return {"allocated_bytes": counts, "reserved_bytes": counts}

    return {
        "_has_cuda": True,
        "_cuda_getDeviceCount": lambda: 1,
        "_cuda_getDevice": lambda: 0,
        "_cuda_setDevice": _select,
        "_cuda_getArchFlags": lambda: None,
        "_cuda_hasPrimaryContext": lambda index: True,
        "_cuda_synchronize": lambda: torch._C._accelerator_synchronizeDevice(0),
        "_cuda_getCurrentStream": lambda index: _identity(torch._C._accelerator_getStream(0)),
        "_cuda_getCurrentRawStream": lambda index: torch._C._accelerator_getStream(0).stream_id,
        "_cuda_getDefaultStream": lambda index: (
            0,
            *_identity(torch._C._accelerator_getStream(0))[1:],
        ),
        "_cuda_setStream": lambda **identity: torch._C._accelerator_setStream(Stream(**identity)),
        "_cuda_isCurrentStreamCapturing": lambda: state.capturing,
        "_cuda_get_sync_debug_mode": lambda: state.sync_debug_mode,
        "_cuda_set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", mode),
        "_cuda_memoryStats": memory,
        "_cuda_resetPeakMemoryStats": lambda index: setattr(state, "peak", state.allocated),
        "_cuda_emptyCache": lambda: None,
        "_cuda_sleep": _sleep,
        "_can_use_flash_attention": lambda p, debug: attention.can_use_flash(
            p.query, p.key, p.value, p.attn_mask, p.is_causal, p.enable_gqa
        ),
        "_can_use_mem_efficient_attention": lambda p, debug: attention.can_use_efficient(
            p.query, p.key, p.value, p.attn_mask
        ),
    }


def _compile_without_triton():
    """Inductor's kernels need a card, so a graph with CUDA tensors is traced and run op by op."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self, graph, inputs, **options):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        if any(isinstance(value, torch.Tensor) and value.is_cuda for value in values):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph


def install():
    state = library.state()
    for name, value in _bindings(state).items():
        setattr(torch._C, name, value)
    vars(torch.cuda).update(
        _initialized=True,
        _cached_device_count=1,
        _exchange_device=_select,
        _maybe_exchange_device=lambda index: _select(index),  # dynamo wants two functions
        _get_device_properties=_properties,
        mem_get_info=lambda device=None: (MEMORY - state.allocated, MEMORY),
        Stream=Stream,
        Event=_event,
        CUDAGraph=_no_graphs,
        make_graphed_callables=_no_graphs,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = torch._C._cuda_isCurrentStreamCapturing
    torch.UntypedStorage.__new__ = _storage
    generator = torch.Generator("cuda")
    library.load().standin_set_default_generator(ctypes.c_void_p(generator._cdata))
    torch.cuda.default_generators = (generator,)
    _compile_without_triton()
