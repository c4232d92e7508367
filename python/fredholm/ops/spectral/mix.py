"""A matrix product per mode: out[p, q, k] = sum_r a[p, r, k] b[r, q, k].

With `is_complex`, a last axis holds real and imaginary parts, and either factor may be conjugated.
The op is bilinear, so all its derivatives are the op itself.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs, Tangents, product_rule
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Shape, define, expect_shape
from ..pointwise.products import factor_dtype, product


class _Mix(NamedTuple):
    a: Tensor
    b: Tensor
    is_complex: bool
    conj_a: bool = False
    conj_b: bool = False
    precision: str = "float32"


def mixed_shape(a: Sequence[int], b: Sequence[int], *, is_complex: bool) -> Shape:
    if len(a) < 3 + is_complex or len(b) != len(a) or (is_complex and a[-1] != 2):
        raise ValueError(
            f"a and b have shapes {tuple(a)} and {tuple(b)}, not (rows, columns, *modes)."
        )
    expect_shape("b", b, (a[1], b[1], *a[2:]))
    return (a[0], *b[1:])


def _shape(m: _Mix) -> Shape:
    check_precision(m.precision)
    return mixed_shape(m.a.shape, m.b.shape, is_complex=m.is_complex)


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


def _native(m: _Mix) -> Tensor:
    """It stays in float32 at every precision: reading the factors bounds it."""
    a, b, is_complex, conj_a, conj_b, _ = m
    depth, columns, *modes = b.shape
    rows = a.shape[0]
    out = a.new_empty((rows, columns, *modes))
    sizes = (rows, columns, depth, math.prod(modes) // (1 + is_complex))
    backend.call("mix", a, _matrix(a, conj_a), _matrix(b, conj_b), out, *sizes, is_complex)
    return out


def _matmul(m: _Mix) -> Tensor:
    """One batched real product with the modes first. Complex parts become rows and columns."""
    a, b, is_complex, conj_a, conj_b, precision = m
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


def _cut(m: _Mix) -> _Mix:
    a, b = m.a, m.b
    (rows, depth, modes), columns = a.shape[:3], b.shape[1]
    matrices = max(rows * depth, depth * columns, rows * columns)
    modes = fitting(modes, matrices * math.prod(a.shape[3:]))
    return m._replace(a=a[:, :, :modes], b=b[:, :, :modes])


def _reference(m: _Mix) -> Tensor:
    a, b, is_complex, conj_a, conj_b, _ = m

    def per_mode(x: Tensor, y: Tensor) -> Tensor:
        return torch.einsum("pr...,rq...->pq...", x, y)

    if not is_complex:
        return per_mode(a, b)
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    a_imag, b_imag = -a_imag if conj_a else a_imag, -b_imag if conj_b else b_imag
    real = per_mode(a_real, b_real) - per_mode(a_imag, b_imag)
    return torch.stack([real, per_mode(a_real, b_imag) + per_mode(a_imag, b_real)], -1)


def _vjp(m: _Mix, needs: Needs, grad: Tensor) -> Gradients:
    same = m.conj_a == m.conj_b
    return {
        "a": mix(*m._replace(a=grad, b=m.b.transpose(0, 1), conj_b=same)) if needs.a else None,
        "b": mix(*m._replace(a=m.a.transpose(0, 1), b=grad, conj_a=same)) if needs.b else None,
    }


def _jvp(m: _Mix, tangents: Tangents) -> Tensor:
    return product_rule(mix, m, tangents)


mix = define(
    "mix",
    _Mix,
    shapes=_shape,
    compute=Choice(
        "mix", _reference, {"native": _native, "matmul": _matmul}, Probe(_cut, data=("a", "b"))
    ),
    vjp=_vjp,
    jvp=_jvp,
    batched=("a",),
)
