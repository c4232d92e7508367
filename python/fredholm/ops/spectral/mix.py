"""A matrix product per mode: out[p, q, k] = sum_r a[p, r, k] b[r, q, k].

With `is_complex`, a last axis holds real and imaginary parts, and either factor may be conjugated.
The op is bilinear, so all its derivatives are the op itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Needs, Op, Shape, Tangents, define, expect_shape
from ..products import factor_dtype, product


def mix(
    a: Tensor,
    b: Tensor,
    *,
    is_complex: bool,
    conj_a: bool = False,
    conj_b: bool = False,
    precision: str = "float32",
) -> Tensor:
    return mix_op(a, b, is_complex, conj_a, conj_b, precision)


def mixed_shape(a: Sequence[int], b: Sequence[int], *, is_complex: bool) -> Shape:
    if len(a) < 3 + is_complex or len(b) != len(a) or (is_complex and a[-1] != 2):
        raise ValueError(
            f"a and b have shapes {tuple(a)} and {tuple(b)}, not (rows, columns, *modes)."
        )
    expect_shape("b", b, (a[1], b[1], *a[2:]))
    return (a[0], *b[1:])


def _shape(a: Tensor, b: Tensor, is_complex: bool, *options: Any) -> Shape:
    check_precision(options[-1])
    return mixed_shape(a.shape, b.shape, is_complex=is_complex)


def _matrix(factor: Tensor, conjugate: bool) -> tuple[Any, ...]:
    """The kernel takes any strides on the first two axes, so a transposed factor needs no copy."""
    step, strides = 1, factor.stride()
    for size, stride in zip(factor.shape[:1:-1], strides[:1:-1], strict=True):
        if size > 1 and stride != step:
            factor = factor.contiguous()
            strides = factor.stride()
            break
        step *= size
    return factor, strides[0], strides[1], conjugate


def _native(a: Tensor, b: Tensor, is_complex: bool, conj_a: bool, conj_b: bool, _: str) -> Tensor:
    """It stays in float32 at every precision: reading the factors bounds it."""
    depth, columns, *modes = b.shape
    rows = a.shape[0]
    out = a.new_empty((rows, columns, *modes))
    sizes = (rows, columns, depth, math.prod(modes) // (1 + is_complex))
    backend.call("mix", a, _matrix(a, conj_a), _matrix(b, conj_b), out, *sizes, is_complex)
    return out


def _matmul(
    a: Tensor, b: Tensor, is_complex: bool, conj_a: bool, conj_b: bool, precision: str
) -> Tensor:
    """One batched real product with the modes first. Complex parts become rows and columns."""
    dtype, parts = factor_dtype(a, precision), 1 + is_complex
    (rows, depth), columns = a.shape[:2], b.shape[1]
    left = a.reshape(rows, depth, -1, parts).permute(2, 0, 3, 1)
    right = b.reshape(depth, columns, -1, parts).permute(2, 0, 1, 3)
    left, right = (t.new_empty(t.shape, dtype=dtype).copy_(t) for t in (left, right))
    blocks = product(left.flatten(1, 2), right.flatten(2)).view(-1, rows, parts, columns, parts)
    blocks = blocks.permute(2, 4, 1, 3, 0)  # (a's part, b's part, rows, columns, modes)
    shape = (rows, *b.shape[1:])
    if not is_complex:
        return blocks.reshape(shape)
    out = a.new_empty(rows, columns, len(left), 2)
    (rr, ri), (ir, ii) = blocks
    same = 1 if conj_a == conj_b else -1
    torch.sub(rr, ii, alpha=same, out=out[..., 0])
    torch.add(ri, ir, alpha=same, out=out[..., 1])
    if conj_b:
        out[..., 1].neg_()
    return out.view(shape)


def _cut(a: Tensor, b: Tensor, *options: Any) -> tuple[Any, ...]:
    (rows, depth, modes), columns = a.shape[:3], b.shape[1]
    matrices = max(rows * depth, depth * columns, rows * columns)
    modes = fitting(modes, matrices * math.prod(a.shape[3:]))
    return (a[:, :, :modes], b[:, :, :modes], *options)


def _reference(
    a: Tensor, b: Tensor, is_complex: bool, conj_a: bool, conj_b: bool, _: str
) -> Tensor:
    def per_mode(x: Tensor, y: Tensor) -> Tensor:
        return torch.einsum("pr...,rq...->pq...", x, y)

    if not is_complex:
        return per_mode(a, b)
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    a_imag, b_imag = -a_imag if conj_a else a_imag, -b_imag if conj_b else b_imag
    real = per_mode(a_real, b_real) - per_mode(a_imag, b_imag)
    return torch.stack([real, per_mode(a_real, b_imag) + per_mode(a_imag, b_real)], -1)


def _vjp(
    needs: Needs,
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    is_complex: bool,
    conj_a: bool,
    conj_b: bool,
    precision: str,
) -> tuple[Tensor | None, ...]:
    same = conj_a == conj_b
    return (
        mix_op(grad, b.transpose(0, 1), is_complex, conj_a, same, precision) if needs.a else None,
        mix_op(a.transpose(0, 1), grad, is_complex, same, conj_b, precision) if needs.b else None,
    )


def _jvp(tangents: Tangents, a: Tensor, b: Tensor, *options: Any) -> Tensor:
    pairs = ((tangents.a, b), (a, tangents.b))
    terms = [mix_op(x, y, *options) for x, y in pairs if x is not None and y is not None]
    return sum(terms[1:], terms[0])


mixing = Choice("mix", _reference, {"native": _native, "matmul": _matmul}, Probe(_cut, data=(0, 1)))
mix_op: Op = define(
    "mix(Tensor a, Tensor b, bool is_complex, bool conj_a, bool conj_b, str precision) -> Tensor",
    shapes=_shape,
    compute=mixing,
    vjp=_vjp,
    jvp=_jvp,
    batched=(0,),
)
