"""A matrix product per mode: out[p, q, k] = sum_r a[p, r, k] b[r, q, k].

With `is_complex`, a last axis holds real and imaginary parts, and either factor may be conjugated.
The op is bilinear, so all its derivatives are the op itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backend
from ..registration import Shape, define, expect


def _shape(a: Tensor, b: Tensor, is_complex: bool, *_: bool) -> Shape:
    if a.dim() < 3 + is_complex or b.dim() != a.dim() or (is_complex and a.shape[-1] != 2):
        raise ValueError(
            f"a and b have shapes {tuple(a.shape)} and {tuple(b.shape)}, not (rows, columns, "
            "*modes)."
        )
    expect("b", b, (a.shape[1], b.shape[1], *a.shape[2:]))
    return (a.shape[0], *b.shape[1:])


def _matrix(factor: Tensor, conjugate: bool) -> tuple[Any, ...]:
    """The kernel takes any strides on the first two axes, so a transposed factor needs no copy."""
    step = 1
    for size, stride in zip(factor.shape[:1:-1], factor.stride()[:1:-1], strict=True):
        if size > 1 and stride != step:
            factor = factor.contiguous()
            break
        step *= size
    return factor, factor.stride(0), factor.stride(1), conjugate


def _native(
    shape: Shape, a: Tensor, b: Tensor, is_complex: bool, conj_a: bool, conj_b: bool
) -> tuple[Tensor, str]:
    out = a.new_empty(shape)
    modes = math.prod(shape[2:]) // (1 + is_complex)
    backend.call(
        "mix", a, _matrix(a, conj_a), _matrix(b, conj_b), out, *shape[:2], len(b), modes, is_complex
    )
    return out, "native"


def _reference(a: Tensor, b: Tensor, is_complex: bool, conj_a: bool, conj_b: bool) -> Tensor:
    def product(x: Tensor, y: Tensor) -> Tensor:
        return torch.einsum("pr...,rq...->pq...", x, y)

    if not is_complex:
        return product(a, b)
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    a_imag, b_imag = -a_imag if conj_a else a_imag, -b_imag if conj_b else b_imag
    real = product(a_real, b_real) - product(a_imag, b_imag)
    return torch.stack([real, product(a_real, b_imag) + product(a_imag, b_real)], -1)


def _vjp(
    needs: Sequence[bool],
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    is_complex: bool,
    conj_a: bool,
    conj_b: bool,
) -> tuple[Tensor | None, ...]:
    same = conj_a == conj_b
    return (
        mix(grad, b.transpose(0, 1), is_complex, conj_a, same) if needs[0] else None,
        mix(a.transpose(0, 1), grad, is_complex, same, conj_b) if needs[1] else None,
    )


def _jvp(tangents: Sequence[Tensor | None], a: Tensor, b: Tensor, *options: bool) -> Tensor:
    pairs = ((tangents[0], b), (a, tangents[1]))
    terms = [mix(x, y, *options) for x, y in pairs if x is not None and y is not None]
    return sum(terms[1:], terms[0])


mix = define(
    "mix(Tensor a, Tensor b, bool is_complex, bool conj_a, bool conj_b) -> Tensor",
    shapes=_shape,
    native=_native,
    reference=_reference,
    vjp=_vjp,
    jvp=_jvp,
    batched=(0,),
)
