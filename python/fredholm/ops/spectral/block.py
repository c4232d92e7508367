"""An FNO's whole block, which keeps only its input and its modes.

    inner = first(weight u + term + bias),    out = last(skip u + network(inner))

`skip` is a matrix, or the diagonal of one. The CPU has a kernel for all of it, in
csrc/spectral/tail_cpu.h. Its twin joins the three fused passes that serve a card.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import activation_code
from ..dispatch import backend, faults, paths
from ..dispatch.choice import takes_cpu_kernels
from ..dispatch.registration import Needs, Op, Shape, define, expect
from ..dispatch.torch_state import is_transformed
from .layer import Layer, fields_of, layer, layer_shape, prepared, term_gradient
from .mlp import mlp
from .plan import paths_for


class Block(NamedTuple):
    """The op's arguments."""

    u: Tensor
    weight: Tensor
    bias: Tensor
    term: Tensor
    weight1: Tensor
    bias1: Tensor
    weight2: Tensor
    bias2: Tensor
    skip: Tensor
    spec: str  # as the fused layer takes it
    activations: str  # the first, the network's and the last, with spaces between them
    slopes: Sequence[float]

    @property
    def tail(self) -> tuple[Tensor, ...]:
        return self.weight1, self.bias1, self.weight2, self.bias2, self.skip

    def stages(self) -> list[tuple[str, float]]:
        return list(zip(self.activations.split(), self.slopes, strict=True))

    def head(self, precision: str = "float32") -> Layer:
        first = self.stages()[0]
        return Layer(self.u, self.weight, self.bias, self.term, self.spec, *first, precision)


_TENSORS = Block._fields.index("spec")


def block(a: Block, precision: str) -> Tensor:
    return _block(*a) if takes_cpu_kernels("block", a.u) else _in_passes(*a, precision=precision)


def _in_passes(*args: Any, precision: str = "float32") -> Tensor:
    a = Block(*args)
    _, middle, last = a.stages()
    inner = layer(*a.head(precision))
    mapped = mlp(inner, a.weight1, a.bias1, a.weight2, a.bias2, *middle, precision)
    skip = a.skip if a.skip.dim() == 2 else a.skip.diag()
    return layer(a.u, skip, torch.zeros_like(a.bias), mapped, "", *last, precision)


def _shape(*args: Any) -> Shape:
    a = Block(*args)
    shape = layer_shape(a.u, a.weight, a.bias, a.term.shape, a.spec)
    if len([activation_code(name) for name, _ in a.stages()]) != 3:
        raise ValueError(f"activations is {a.activations!r}, but it must name three.")
    (out, channels), hidden = a.weight.shape, a.bias1.numel()
    skip = (out,) if a.skip.dim() == 1 and out == channels else (out, channels)
    for name, t, wanted in zip(
        ("weight1", "bias1", "weight2", "bias2", "skip"),
        a.tail,
        ((hidden, out), (hidden,), (out, hidden), (out,), skip),
        strict=True,
    ):
        expect(name, t, wanted)
    return shape


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    expect("grad", grad, _shape(*args))
    return [t.shape for t in args[:_TENSORS]]


def _tail_fields(a: Block, arrays: Sequence[Tensor]) -> tuple[Any, ...]:
    """The fields of Tail in csrc/spectral/args.h."""
    stages = [part for name, slope in a.stages()[1:] for part in (activation_code(name), slope)]
    return (*[t.contiguous() for t in arrays], len(a.bias1), a.skip.dim() == 1, *stages)


def _planned(a: Block, name: str) -> tuple[Any, Tensor]:
    path = paths_for(a.spec, a.u.shape[2:])[0] if a.spec else "native"
    paths.record(name, path)
    found = prepared(path, a.head())
    assert found is not None
    return found


def _forward(*args: Any) -> Tensor:
    a = Block(*args)
    if not takes_cpu_kernels("block", a.u):
        return _in_passes(*a)
    (plan, term), out = _planned(a, "block"), a.u.new_empty(_shape(*a))
    with faults.Blaming("block", a.u.device):
        backend.call("block", a.u, fields_of(plan, a.head(), term, out), _tail_fields(a, a.tail))
    return out


def _backward(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if not takes_cpu_kernels("block", grad):
        raise RuntimeError(
            "this graph holds a block for the CPU's own kernels. Compile it again, on this device "
            "and under this fh.force_path."
        )
    a = Block(*args)
    plan, term = _planned(a, "block_backward")
    *of_head, of_term = [t.new_empty(t.shape) for t in (a.u, a.weight, a.bias, term)]
    of_tail = [t.new_empty(t.shape) for t in a.tail]
    given = (fields_of(plan, a.head(), term, grad), _tail_fields(a, a.tail))
    with faults.Blaming("block", a.u.device):
        backend.call("block_backward", grad, *given, *of_head, of_term, _tail_fields(a, of_tail))
    return *of_head, term_gradient(plan, of_term), *of_tail


def _backward_in_passes(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    tensors, options = args[:_TENSORS], args[_TENSORS:]
    return torch.func.vjp(lambda *t: _in_passes(*t, *options), *tensors)[1](grad)


def _vjp(needs: Needs, grad: Tensor | None, *args: Any) -> Sequence[Tensor | None]:
    if grad is None:
        return [None] * _TENSORS
    is_plain = not (torch.is_grad_enabled() or is_transformed()) and takes_cpu_kernels(
        "block", grad
    )
    return (_backward_op if is_plain else _backward_in_passes)(grad, *args)


_ARGUMENTS = ", ".join(f"Tensor {name}" for name in Block._fields[:_TENSORS])
_ARGUMENTS += ", str spec, str activations, float[] slopes"

_block: Op = define(
    f"block({_ARGUMENTS}) -> Tensor",
    shapes=_shape,
    compute=_forward,
    reference=_in_passes,
    vjp=_vjp,
)
_backward_op: Op = define(
    f"block_backward(Tensor grad, {_ARGUMENTS}) -> ({', '.join(['Tensor'] * _TENSORS)})",
    shapes=_backward_shapes,
    compute=_backward,
    reference=_backward_in_passes,
)
