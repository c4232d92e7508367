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

from ..channels import EPSILON, mapped, normalised
from ..dispatch import backend, faults, paths
from ..dispatch.choice import takes_cpu_kernels
from ..dispatch.registration import Needs, Op, Shape, define, expect
from ..dispatch.torch_state import is_transformed
from ..spectral.mlp import mlp
from .slices import pool, spread
from .tokens import TokenAttention

_TILE = 64  # a multiple of every instruction set's


class Block(NamedTuple):
    """The op's arguments."""

    u: Tensor  # (batch, channels, points), finite
    weights: Tensor  # (1 or batch, points)
    matrix: Tensor  # (heads, slices, width + 1)
    maps: Tensor  # (5, channels, channels): keys, values, the join and the network's two layers
    biases: Tensor  # (4, channels): of all those but the keys
    token_weight: Tensor  # (3 width, width)

    def attention(self, sums: Tensor) -> TokenAttention:
        return TokenAttention(sums, self.biases[0], self.token_weight)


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


def _shapes(*args: Tensor) -> list[Shape]:
    a = Block(*args)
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
    return [tuple(a.u.shape), (batch, *a.matrix.shape)]


def _backward_shapes(grad: Tensor, sums: Tensor, *args: Tensor) -> list[Shape]:
    for name, t, shape in zip(("grad", "sums"), (grad, sums), _shapes(*args), strict=True):
        expect(name, t, shape)
    return [tuple(t.shape) for t in (args[0], *args[2:])]


def _reference(*args: Tensor) -> tuple[Tensor, Tensor]:
    a, precision = Block(*args), "float32"
    (key, value, join, first, second), (_, join_bias, first_bias, second_bias) = a.maps, a.biases
    given, heads = normalised(a.u), a.matrix.shape[0]
    keys, values = (mapped(given, m, precision).unflatten(1, (heads, -1)) for m in (key, value))
    sums = pool(keys, a.matrix, values, a.weights, precision)
    blended = spread(keys, a.matrix, a.attention(sums).tokens, precision).flatten(1, 2)
    middle = a.u + mapped(blended, join, precision) + join_bias[:, None]
    network = (first, first_bias, second, second_bias, "gelu", 0.0, precision)
    return middle + mlp(normalised(middle), *network), sums


def _backward_reference(grad: Tensor, sums: Tensor, *args: Tensor) -> tuple[Tensor, ...]:
    u, weights, *parameters = args
    pull = torch.func.vjp(lambda v, *p: _reference(v, weights, *p)[0], u, *parameters)[1]
    return pull(grad)


def _run(step: _Pass, a: Block, arrays: _Arrays) -> None:
    given = (a.u, a.weights, a.matrix, a.maps, a.biases[1:])
    sizes = (*a.u.shape, len(a.weights), *a.matrix.shape[:2])
    with faults.Blaming("slice_block", a.u.device):
        backend.call("slice_block", a.u, step, (*given, *arrays), sizes, EPSILON)


def _tiles(u: Tensor) -> Tensor:
    return u.new_empty(*u.shape[:2], -(-u.shape[2] // _TILE) * _TILE)


def _forward(*args: Tensor) -> tuple[Tensor, Tensor]:
    if not takes_cpu_kernels("slice_block", args[0]):
        return _reference(*args)
    paths.record("slice_block", "native")
    a = Block(*[t.contiguous() for t in args])
    keys, (out, sums) = _tiles(a.u), map(a.u.new_empty, _shapes(*a))
    _run(_Pass.POOL, a, _Arrays(keys, sums=sums))
    _run(_Pass.FINISH, a, _Arrays(keys, tokens=a.attention(sums).tokens.contiguous(), out=out))
    return out, sums


def _backward(grad: Tensor, sums: Tensor, *args: Tensor) -> tuple[Tensor, ...]:
    if not takes_cpu_kernels("slice_block", grad):
        raise RuntimeError(
            "this graph holds a block for the CPU's own kernels. Compile it again, on this device "
            "and under this fh.force_path."
        )
    paths.record("slice_block_backward", "native")
    a = Block(*[t.contiguous() for t in args])
    attention = a.attention(sums)
    of_u, of_matrix, of_maps, of_biases, of_tokens = (
        t.new_empty(t.shape) for t in (a.u, a.matrix, a.maps, a.biases, sums)
    )
    arrays = _Arrays(
        _tiles(a.u), a.maps.mT.contiguous(), of_heads=_tiles(a.u), out=of_u, of_maps=of_maps
    )
    network = {"tokens": attention.tokens.contiguous(), "grad": grad.contiguous()}
    _run(_Pass.PULL_NETWORK, a, arrays._replace(sums=of_tokens, of_biases=of_biases[1:], **network))
    of_sums, of_biases[0], of_token_weight = attention.pulled_back(of_tokens[..., :-1])
    both = torch.cat([of_sums, attention.tokens], 3)
    _run(_Pass.PULL_POOL, a, arrays._replace(tokens=both, of_matrix=of_matrix))
    return of_u, of_matrix, of_maps, of_biases, of_token_weight


def _vjp(needs: Needs, grad: Any, of_sums: Any, *rest: Tensor) -> Sequence[Any]:
    *args, sums = rest
    is_plain = not (torch.is_grad_enabled() or is_transformed()) and takes_cpu_kernels(
        "slice_block", sums
    )
    if is_plain and grad is not None and of_sums is None and not needs.weights:
        of_u, *others = _backward_op(grad, sums, *args)
        return of_u, None, *others
    outputs, pull = torch.func.vjp(_reference, *args)[:2]
    pairs = zip((grad, of_sums), outputs, strict=True)
    return pull(tuple(torch.zeros_like(out) if own is None else own for own, out in pairs))


_ARGUMENTS = ", ".join(f"Tensor {name}" for name in Block._fields)

slice_block: Op = define(
    f"slice_block({_ARGUMENTS}) -> (Tensor, Tensor)",
    shapes=_shapes,
    compute=_forward,
    reference=_reference,
    vjp=_vjp,
    kept=(1,),
)
_backward_op: Op = define(
    f"slice_block_backward(Tensor grad, Tensor sums, {_ARGUMENTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    shapes=_backward_shapes,
    compute=_backward,
    reference=_backward_reference,
)
