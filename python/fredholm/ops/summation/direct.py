"""Exact sums of a `GapKernel`, over all pairs or over some blocks of them.

Points are (..., points, d), values (..., sources, inputs, channels), and results likewise.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from ..blocks import MOST_QUERIES, Blocks
from ..dispatch import backend
from ..formula import cuda
from ..formula.cuda_layout import LONGEST_IN_REGISTERS
from ..formula.op import formula, run_formula
from ..formula.program import parsed
from ..formula.twin import formula_twin
from ..pairs import Pairs
from .gap_kernel import Form, GapKernel, program_of

_TASKS_OF_A_CARD = 1024
_FEWEST_SOURCES = 512  # in a part

_on_diagonal = cached_constants(Blocks.on_diagonal)


def native_sum(
    x: Tensor, y: Tensor, parameters: Tensor | None, values: Tensor, kernel: GapKernel
) -> Tensor | None:
    """For each mesh, if the native kernels have it and all meshes share the parameters."""
    if kernel.native is None or (parameters is not None and len(parameters) > 1):
        return None
    meshes, (x, y, values) = len(x), _in_parts(x, y, values)
    out = x.new_zeros(*x.shape[:2], kernel.outputs, values.shape[3])
    blocks = _on_diagonal(*x.shape[:2], y.shape[1], x.device)
    _add_native(
        kernel, x.contiguous(), y.contiguous(), parameters, values.contiguous(), blocks, out
    )
    return out if len(out) == meshes else out.unflatten(0, (meshes, -1)).sum(1)


def formula_sum(
    x: Tensor, y: Tensor, parameters: Tensor | None, values: Tensor, kernel: GapKernel
) -> Tensor:
    meshes, rows = len(x), _source_rows(y, parameters, values)
    if backend.name_for(x) != "cuda" and x.shape[1] <= MOST_QUERIES:  # a card cuts them itself
        features, rows = rows.tensor_split([rows.shape[2] - values[0, 0].numel()], 2)
        x, features, rows = _in_parts(x, features, rows)
        rows = torch.cat([features, rows], 2)
    out = formula(x, rows, None, None, program_of(kernel, reads_rows=True), [])
    return out.view(meshes, -1, x.shape[1], kernel.outputs, values.shape[3]).sum(1)


def twin_sum(
    x: Tensor, y: Tensor, parameters: Tensor | None, values: Tensor, kernel: GapKernel
) -> Tensor:
    program = parsed(program_of(kernel, reads_rows=True))
    out = formula_twin(program, x, _source_rows(y, parameters, values), Pairs(), ())
    return out.unflatten(2, (kernel.outputs, -1))


def _in_parts(x: Tensor, y: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts the sources into more meshes, so that few queries keep all workers busy."""
    wanted = _TASKS_OF_A_CARD if backend.name_for(x) == "cuda" else torch.get_num_threads()
    tasks, n = len(x) * -(-x.shape[1] // MOST_QUERIES), y.shape[1]
    if (parts := min(wanted // tasks, n // _FEWEST_SOURCES)) <= 1:
        return x, y, values
    if extra := -n % parts:
        y = torch.cat([y, y[:, -1:].expand(-1, extra, -1)], 1)
        values = torch.cat([values, values.new_zeros(len(x), extra, *values.shape[2:])], 1)
    y, values = (t.unflatten(1, (parts, -1)).flatten(0, 1) for t in (y, values))
    return x[:, None].expand(-1, parts, -1, -1).flatten(0, 1), y, values


def _source_rows(y: Tensor, parameters: Tensor | None, values: Tensor) -> Tensor:
    shared = [] if parameters is None else [parameters[:, None].expand(*y.shape[:2], -1)]
    return torch.cat([y, *shared, values.flatten(2)], 2)


def add_blocks(
    kernel: GapKernel,
    x: Tensor,
    y: Tensor,
    parameters: Tensor | None,
    numbers: Sequence[float],
    values: Tensor,
    waves: Sequence[Blocks],
    out: Tensor,
) -> None:
    """On one mesh, without its axis. All tensors are contiguous. `numbers` repeats `parameters`."""
    if kernel.native is not None:
        for blocks in waves:
            _add_native(kernel, x, y, parameters, values, blocks, out)
        return
    text = program_of(kernel, reads_rows=False)
    length = _longest_block(text, x) or values.shape[2]
    for part, sums in zip(values.split(length, 2), out.split(length, 2), strict=True):
        rows = torch.cat([y, part.flatten(1)], 1)
        for blocks in waves:
            found = run_formula(text, x[None], rows[None], Pairs(), numbers, blocks)
            assert found is not None
            sums += found.view(sums.shape)


def _longest_block(text: str, like: Tensor) -> int | None:
    """The channels that a generated kernel holds in registers. The CPU has no limit."""
    if backend.name_for(like) != "cuda":
        return None
    length = LONGEST_IN_REGISTERS
    while length > 1 and cuda.kernel_on_blocks(text, length, like.element_size()) is None:
        length //= 2
    return length


def _add_native(
    kernel: GapKernel,
    x: Tensor,
    y: Tensor,
    parameters: Tensor | None,
    values: Tensor,
    blocks: Blocks,
    out: Tensor,
) -> None:
    native, d = kernel.native, kernel.dimension
    assert native is not None
    scale = None if parameters is None else parameters[0].expand(d).contiguous()
    factors = None
    if native.form is Form.SPREAD:
        assert parameters is not None and scale is not None
        axes = torch.arange(d, device=x.device) % parameters.shape[1]
        factors = 2 * scale * (axes == native.parameter)
    elif native.form is not Form.VALUE:
        factor = 2 if native.form is Form.GRADIENT else -2  # the transpose reflects the gap
        factors = x.new_full((d,), factor) if scale is None else factor * scale * scale
    arrays = (x, y, scale, factors, values, out)
    sizes = (values.shape[-1], d, native.profile, int(native.form))
    backend.call("block_sum", x, blocks.fields, *arrays, *sizes)
