"""An FNO's whole block, which keeps only its input and its modes.

    inner = first(weight u + term + bias),    out = last(skip u + network(inner))

`skip` is a matrix, or the diagonal of one. The CPU has a kernel for all of it, in
csrc/spectral/tail_cpu.h. Its twin joins the three fused passes that serve a card.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend, faults, paths
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import takes_cpu_kernels
from ..dispatch.registration import Shape, define, expect
from ..dispatch.torch_state import is_plain_backward
from ..pointwise.activation import activation_code
from ..pointwise.mlp import mlp
from .layer import Layer, fields_of, layer, layer_shape, prepared, term_gradient
from .plan import paths_for


class Block(NamedTuple):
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


class _Backward(NamedTuple):
    grad: Tensor
    of: Block


_TENSORS = Block._fields[: Block._fields.index("spec")]


def block(a: Block, precision: str) -> Tensor:
    return _block(*a) if takes_cpu_kernels("block", a.u) else _in_passes(a, precision)


def _in_passes(a: Block, precision: str = "float32") -> Tensor:
    _, middle, last = a.stages()
    inner = layer(*a.head(precision))
    mapped = mlp(inner, a.weight1, a.bias1, a.weight2, a.bias2, *middle, precision)
    skip = a.skip if a.skip.dim() == 2 else a.skip.diag()
    return layer(a.u, skip, torch.zeros_like(a.bias), mapped, "", *last, precision)


def _shape(a: Block) -> Shape:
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


def _backward_shapes(b: _Backward) -> list[Shape]:
    expect("grad", b.grad, _shape(b.of))
    return [getattr(b.of, name).shape for name in _TENSORS]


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


def _forward(a: Block) -> Tensor:
    if not takes_cpu_kernels("block", a.u):
        return _in_passes(a)
    (plan, term), out = _planned(a, "block"), a.u.new_empty(_shape(a))
    with faults.Blaming("block", a.u.device):
        backend.call("block", a.u, fields_of(plan, a.head(), term, out), _tail_fields(a, a.tail))
    return out


def _backward(b: _Backward) -> tuple[Tensor, ...]:
    grad, a = b
    if not takes_cpu_kernels("block", grad):
        raise RuntimeError(
            "this graph holds a block for the CPU's own kernels. Compile it again, on this device "
            "and under this fh.force_path."
        )
    plan, term = _planned(a, "block_backward")
    *of_head, of_term = [t.new_empty(t.shape) for t in (a.u, a.weight, a.bias, term)]
    of_tail = [t.new_empty(t.shape) for t in a.tail]
    given = (fields_of(plan, a.head(), term, grad), _tail_fields(a, a.tail))
    with faults.Blaming("block", a.u.device):
        backend.call("block_backward", grad, *given, *of_head, of_term, _tail_fields(a, of_tail))
    return *of_head, term_gradient(plan, of_term), *of_tail


def _backward_in_passes(b: _Backward) -> tuple[Tensor, ...]:
    tensors = {name: getattr(b.of, name) for name in _TENSORS}
    (pulled,) = torch.func.vjp(lambda t: _in_passes(b.of._replace(**t)), tensors)[1](b.grad)
    return tuple(pulled.values())


def _vjp(a: Block, needs: Needs, grad: Tensor | None) -> Gradients:
    if grad is None:
        return {}
    is_plain = is_plain_backward() and takes_cpu_kernels("block", grad)
    pulled = _backward_op(grad, a) if is_plain else _backward_in_passes(_Backward(grad, a))
    return dict(zip(_TENSORS, pulled, strict=True))


_block = define("block", Block, shapes=_shape, compute=_forward, joins=_in_passes, vjp=_vjp)
_backward_op = define(
    "block_backward",
    _Backward,
    outputs=len(_TENSORS),
    shapes=_backward_shapes,
    compute=_backward,
    joins=_backward_in_passes,
)
