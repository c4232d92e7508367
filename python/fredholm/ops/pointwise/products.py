"""torch's matrix products as the `matmul` paths use them: in chunks, and at a given precision."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..dispatch.precision import HALVES

# The numbers in a chunk's temporaries. A card needs many to hide its launches.
CHUNK_NUMBERS = {"cpu": 1 << 21, "cuda": 1 << 25}
_LONGEST_SUM = 1 << 14


def chunk_numbers(like: Tensor) -> int:
    return CHUNK_NUMBERS["cpu" if like.is_cpu else "cuda"]


def chunks(count: int, numbers_each: int, like: Tensor) -> list[slice]:
    """Cuts `count` items into nearly equal pieces of at least one."""
    pieces = -(-count // max(1, chunk_numbers(like) // max(1, numbers_each)))
    size = -(-count // max(1, pieces))
    return [slice(start, min(count, start + size)) for start in range(0, count, max(1, size))]


def joined(parts: Iterable[tuple[slice, Tensor]], shape: Sequence[int], *, dim: int) -> Tensor:
    """Like `torch.cat` of each chunk's result, but holds one at a time and copies no single one."""
    out = None
    for piece, part in parts:
        if part.shape[dim] == shape[dim]:
            return part
        out = part.new_empty(shape) if out is None else out
        out.narrow(dim, piece.start, part.shape[dim]).copy_(part)
    assert out is not None
    return out


def factor_dtype(like: Tensor, precision: str) -> torch.dtype:
    """The dtype for the factors of products, given an op's `precision`."""
    if precision not in HALVES or like.dtype != torch.float32:
        return like.dtype
    if like.is_cuda and torch.cuda.get_device_capability(like.device) < (8, 0):
        return torch.float16 if precision == "float16" else like.dtype  # it has no bfloat16 units
    return HALVES[precision]


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for matrices or batches of them. Half factors give float32, without rounding the sums.

    One matrix `a` may meet a batch `b`.
    """
    if a.dim() < b.dim():
        a = a.expand(len(b), -1, -1)
    multiply = torch.mm if a.dim() == 2 else torch.bmm
    if a.dtype not in HALVES.values():
        return multiply(a, b)
    if a.is_cuda:
        return multiply(a, b, out_dtype=torch.float32)
    return multiply(a.float(), b.float())


def long_product(a: Tensor, b: Tensor) -> Tensor:
    """(batch, p, n) and (batch, q, n) give a @ b.mT, for any number n of points.

    One product would add the terms in a row, and lose digits at a million.
    """
    batch, _, count = a.shape
    whole = count - count % _LONGEST_SUM
    if count <= _LONGEST_SUM:
        return product(a, b.mT)
    if whole // _LONGEST_SUM <= batch:
        blocks = zip(a.split(_LONGEST_SUM, 2), b.split(_LONGEST_SUM, 2), strict=True)
        return torch.stack([product(x, y.mT) for x, y in blocks]).sum(0)
    x, y = (t[..., :whole].unflatten(2, (-1, _LONGEST_SUM)).transpose(1, 2) for t in (a, b))
    out = torch.stack([product(x[i], y[i].mT).sum(0) for i in range(batch)])
    return out if whole == count else out.add_(product(a[..., whole:], b[..., whole:].mT))
