"""A whole block of a mesh transformer as one op, which keeps only its input and the slices' sums.

    middle = u + join(spread(attention(pool(norm(u))))),    out = middle + network(norm(middle))

The CPU has a kernel for all of it, in csrc/partition/block_cpu.cpp. Its twin joins the ops that
serve a card, and that give all other derivatives.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend, faults, paths
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import takes_cpu_kernels
from ..dispatch.registration import Shape, define, expect
from ..dispatch.torch_state import is_plain_backward
from ..pointwise.channels import EPSILON, mapped, normalised
from ..pointwise.mlp import mlp
from .slices import pool, spread
from .tokens import TokenAttention

_TILE = 64  # a multiple of every instruction set's


class Block(NamedTuple):
    u: Tensor  # (batch, channels, points), finite
    weights: Tensor  # (1 or batch, points)
    matrix: Tensor  # (heads, slices, width + 1)
    maps: Tensor  # (5, channels, channels): keys, values, the join and the network's two layers
    biases: Tensor  # (4, channels): of all those but the keys
    token_weight: Tensor  # (3 width, width)
    modulation: Tensor | None = None  # of the tokens

    def given(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: t for name in names if (t := getattr(self, name)) is not None}

    def contiguous(self) -> "Block":
        return self._replace(**{k: t.contiguous() for k, t in self.given(self._fields).items()})

    def attention(self, sums: Tensor) -> TokenAttention:
        return TokenAttention(sums, self.biases[0], self.token_weight, self.modulation)


class _Backward(NamedTuple):
    grad: Tensor
    sums: Tensor
    of: Block


_DIFFERENTIATED = ("u", "matrix", "maps", "biases", "token_weight", "modulation")


class _Pass(IntEnum):
    """As in csrc/partition/slices_args.h."""

    POOL = 0
    FINISH = 1
    PULL_NETWORK = 2
    PULL_POOL = 3


class _Arrays(NamedTuple):
    """What a pass takes and gives beside the block. That header has their shapes."""

    keys: Tensor
    transposes: Tensor | None = None
    tokens: Tensor | None = None
    grad: Tensor | None = None
    of_heads: Tensor | None = None
    out: Tensor | None = None
    sums: Tensor | None = None
    of_maps: Tensor | None = None
    of_biases: Tensor | None = None
    of_matrix: Tensor | None = None


def _shapes(a: Block) -> list[Shape]:
    if a.u.dim() != 3 or a.matrix.dim() != 3:
        raise ValueError(
            f"u has shape {tuple(a.u.shape)} and matrix {tuple(a.matrix.shape)}, not (batch, "
            "channels, points) and (heads, slices, width + 1)."
        )
    (batch, _, points), (heads, _, columns) = a.u.shape, a.matrix.shape
    width = columns - 1
    expect("u", a.u, (batch, heads * width, points))
    expect("weights", a.weights, (1 if len(a.weights) == 1 else batch, points))
    expect("maps", a.maps, (5, heads * width, heads * width))
    expect("biases", a.biases, (4, heads * width))
    expect("token_weight", a.token_weight, (3 * width, width))
    if a.modulation is not None:
        expect("modulation", a.modulation, (batch, 2, heads * width))
    return [tuple(a.u.shape), (batch, *a.matrix.shape)]


def _backward_shapes(b: _Backward) -> list[Shape]:
    for name, shape in zip(("grad", "sums"), _shapes(b.of), strict=True):
        expect(name, getattr(b, name), shape)
    shapes: list[Shape] = [tuple(t.shape) for t in b.of.given(_DIFFERENTIATED).values()]
    return shapes + [(0,)] * (b.of.modulation is None)


def _reference(a: Block) -> tuple[Tensor, Tensor]:
    precision = "float32"
    (key, value, join, first, second), (_, join_bias, first_bias, second_bias) = a.maps, a.biases
    given, heads = normalised(a.u), a.matrix.shape[0]
    keys, values = (mapped(given, m, precision).unflatten(1, (heads, -1)) for m in (key, value))
    sums = pool(keys, a.matrix, values, a.weights, precision)
    blended = spread(keys, a.matrix, a.attention(sums).tokens, precision).flatten(1, 2)
    middle = a.u + mapped(blended, join, precision) + join_bias[:, None]
    network = (first, first_bias, second, second_bias, "gelu", 0.0, precision)
    return middle + mlp(normalised(middle), *network), sums


def _backward_reference(b: _Backward) -> tuple[Tensor, ...]:
    tensors = b.of.given(_DIFFERENTIATED)
    (pulled,) = torch.func.vjp(lambda t: _reference(b.of._replace(**t))[0], tensors)[1](b.grad)
    return (*pulled.values(), *[b.grad.new_empty(0)] * (b.of.modulation is None))


def _run(step: _Pass, a: Block, arrays: _Arrays) -> None:
    given = (a.u, a.weights, a.matrix, a.maps, a.biases[1:])
    sizes = (*a.u.shape, len(a.weights), *a.matrix.shape[:2])
    with faults.Blaming("slice_block", a.u.device):
        backend.call("slice_block", a.u, step, (*given, *arrays), sizes, EPSILON)


def _tiles(u: Tensor) -> Tensor:
    return u.new_empty(*u.shape[:2], -(-u.shape[2] // _TILE) * _TILE)


def _forward(a: Block) -> tuple[Tensor, Tensor]:
    if not takes_cpu_kernels("slice_block", a.u):
        return _reference(a)
    paths.record("slice_block", "native")
    a = a.contiguous()
    keys, (out, sums) = _tiles(a.u), map(a.u.new_empty, _shapes(a))
    _run(_Pass.POOL, a, _Arrays(keys, sums=sums))
    _run(_Pass.FINISH, a, _Arrays(keys, tokens=a.attention(sums).tokens.contiguous(), out=out))
    return out, sums


def _backward(b: _Backward) -> tuple[Tensor, ...]:
    grad, sums, a = b
    if not takes_cpu_kernels("slice_block", grad):
        raise RuntimeError(
            "this graph holds a block for the CPU's own kernels. Compile it again, on this device "
            "and under this fh.force_path."
        )
    paths.record("slice_block_backward", "native")
    a = a.contiguous()
    attention = a.attention(sums)
    of_u, of_matrix, of_maps, of_biases, of_tokens = (
        t.new_empty(t.shape) for t in (a.u, a.matrix, a.maps, a.biases, sums)
    )
    arrays = _Arrays(
        _tiles(a.u), a.maps.mT.contiguous(), of_heads=_tiles(a.u), out=of_u, of_maps=of_maps
    )
    network = {"tokens": attention.tokens.contiguous(), "grad": grad.contiguous()}
    _run(_Pass.PULL_NETWORK, a, arrays._replace(sums=of_tokens, of_biases=of_biases[1:], **network))
    of_sums, of_biases[0], *of_attention = attention.pulled_back(of_tokens[..., :-1])
    both = torch.cat([of_sums, attention.tokens], 3)
    _run(_Pass.PULL_POOL, a, arrays._replace(tokens=both, of_matrix=of_matrix))
    return of_u, of_matrix, of_maps, of_biases, *of_attention


def _vjp(a: Block, needs: Needs, grad: Any, of_sums: Any, sums: Tensor) -> Gradients:
    is_plain = is_plain_backward() and takes_cpu_kernels("slice_block", sums)
    if is_plain and grad is not None and of_sums is None and not needs.weights:
        return dict(zip(_DIFFERENTIATED, _backward_op(grad, sums, a), strict=True))
    outputs, pull = torch.func.vjp(lambda t: _reference(Block(**t)), a.given(a._fields))[:2]
    pairs = zip((grad, of_sums), outputs, strict=True)
    (pulled,) = pull(tuple(torch.zeros_like(out) if own is None else own for own, out in pairs))
    return dict(pulled)


slice_block = define(
    "slice_block",
    Block,
    outputs=2,
    shapes=_shapes,
    compute=_forward,
    joins=_reference,
    vjp=_vjp,
    kept=(1,),
)
_backward_op = define(
    "slice_block_backward",
    _Backward,
    outputs=len(_DIFFERENTIATED),
    shapes=_backward_shapes,
    compute=_backward,
    joins=_backward_reference,
)
