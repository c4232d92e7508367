"""Runs a program on a card, as a kernel that is generated and compiled at its first use."""

import array
import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..blocks import Blocks
from ..dispatch import backend
from ..pairs import Pairs
from .cuda_layout import (
    THREADS,
    Launch,
    Layout,
    Tiling,
    layout_of,
    length_class,
    tiling_for,
    tiling_on_blocks,
)
from .cuda_source import FINISH, OPTIONS, SUM, number_slots, source_of
from .lowering import lowered
from .program import parsed

if TYPE_CHECKING:
    from .driver import Card

_BLOCKS_PER_MULTIPROCESSOR = 8  # enough that the last ones to end leave little of the card idle
_FEWEST_EDGES = 128  # for a warp, on average
_MOST_PARAMETER_BYTES = 4096
_MOST_BLOCKS = 2**31 - 1


class _Arguments(NamedTuple):
    """The struct Arguments in cuda_kernels/common.h, without its numbers."""

    x: int
    y: int
    offsets: int
    indices: int
    totals: int
    out: int
    samples: int
    queries: int
    sources: int
    length: int
    parts: int
    span: int
    query_stride: int
    column_stride: int
    sample_stride: int


_PACKING = struct.Struct(f"{len(_Arguments._fields)}Q")


class Kernel(NamedTuple):
    layout: Layout
    tiling: Tiling
    source: str


def why_unavailable(like: Tensor) -> str | None:
    """What keeps generated kernels from this tensor's card."""
    if not backend.serves(like.device):
        return f"there are no kernels for {like.device}"
    card = card_at(like.get_device())
    return card if isinstance(card, str) else None


@functools.cache
def card_at(index: int) -> "Card | str":
    """Or why nothing can be compiled for it."""
    try:
        from . import driver, nvrtc
    except ImportError as error:
        return f"cuda.bindings is missing ({error}); `pip install cuda-bindings` brings it"
    major, minor = torch.cuda.get_device_capability(index)
    try:
        target = nvrtc.target_for(10 * major + minor)
    except RuntimeError as error:
        return f"NVRTC did not load ({error})"
    if target is None:
        return f"NVRTC does not compile for sm_{major}{minor}"
    return driver.Card(index, functools.partial(nvrtc.image, target=target, options=OPTIONS))


@functools.lru_cache(256)
def kernel_for(text: str, length: int, itemsize: int, *, on_graph: bool) -> Kernel:
    """`length` is a `length_class`."""
    program = parsed(lowered(text, is_double=itemsize == 8))
    layout = layout_of(program)
    tiling = tiling_for(layout, length, itemsize, on_graph=on_graph)
    return Kernel(layout, tiling, source_of(program, layout, tiling, itemsize))


@functools.lru_cache(256)
def kernel_on_blocks(text: str, length: int, itemsize: int) -> Kernel | None:
    """None if the program does not fit in registers at that `length_class`."""
    program = parsed(lowered(text, is_double=itemsize == 8))
    layout = layout_of(program)
    if (tiling := tiling_on_blocks(layout, length, itemsize)) is None:
        return None
    return Kernel(layout, tiling, source_of(program, layout, tiling, itemsize))


def run(
    text: str,
    x: Tensor,
    y: Tensor,
    pairs: Pairs,
    numbers: Sequence[float],
    blocks: Blocks | None = None,
) -> Tensor | None:
    """For a valid program, on contiguous rows that are not empty. None declines."""
    if isinstance(card := card_at(x.get_device()), str):
        return None
    program, (samples, queries, _), sources = parsed(text), x.shape, y.shape[1]
    length = program.block_length(x.shape[2], y.shape[2])
    offsets, indices = (t if t is None else t.contiguous() for t in (pairs.offsets, pairs.indices))
    form, kernel = (text, length_class(length), x.element_size()), None
    if blocks is None:
        kernel = kernel_for(*form, on_graph=offsets is not None)
    elif (kernel := kernel_on_blocks(*form)) is None:
        return None
    else:
        offsets, indices = blocks
    layout, tiling, source = kernel
    packed_numbers = _packed(numbers, layout, x.dtype)
    tasks = samples * _ceil_div(queries, tiling.queries) if blocks is None else len(blocks.tasks)
    out_shape = (samples, queries, len(program.sums) + len(program.products) * length)
    finishing = _ceil_div(samples * queries * out_shape[2], THREADS)
    if (
        _PACKING.size + len(packed_numbers) > _MOST_PARAMETER_BYTES
        or max(tasks, finishing) > _MOST_BLOCKS
    ):
        return None
    columns = len(layout.sums) + len(layout.products) * length
    if columns == 0:
        return x.new_zeros(out_shape)

    filling = _BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors
    parts = max(1, filling // tasks) if blocks is None else 1
    if tiling.is_by_edges:
        degree = sources if indices is None else len(indices) // queries
        parts, span = max(1, min(parts, degree // _FEWEST_EDGES)), 0
        totals = x.new_zeros(parts, samples, queries, columns, dtype=torch.float64)
    else:
        span = _ceil_div(sources, parts * tiling.sources) * tiling.sources
        parts = _ceil_div(sources, span)
        # Neighbouring threads have neighbouring queries, and take up to four at once.
        totals = x.new_zeros(parts, samples, columns, 4 * _ceil_div(queries, 4)).mT
    out = x.new_empty(out_shape)
    _, sample_stride, query_stride, column_stride = totals.stride()
    arguments = _Arguments(
        x=x.data_ptr(),
        y=y.data_ptr(),
        offsets=0 if offsets is None else offsets.data_ptr(),
        indices=0 if indices is None else indices.data_ptr(),
        totals=totals.data_ptr(),
        out=out.data_ptr(),
        samples=samples,
        queries=queries,
        sources=sources,
        length=length,
        parts=parts,
        span=span,
        query_stride=query_stride,
        column_stride=column_stride,
        sample_stride=sample_stride,
    )
    launches = (
        Launch(SUM, blocks=tasks * parts, threads=THREADS, shared_bytes=tiling.shared_bytes),
        Launch(FINISH, blocks=finishing, threads=THREADS),
    )
    stream = backend.current_stream(x.get_device())
    card.launch(source, launches, _PACKING.pack(*arguments) + packed_numbers, stream)
    return out


def _packed(numbers: Sequence[float], layout: Layout, dtype: torch.dtype) -> bytes:
    """Those that the kernel reads. Unlike `struct`, an array rounds a huge number to infinity."""
    values = [numbers[k] for k in layout.numbers]
    values += [0.0] * (number_slots(layout) - len(values))
    return array.array("f" if dtype == torch.float32 else "d", values).tobytes()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
