"""A whole spectral layer on a grid as one op forward and one backward, which spares the host.

`finite_rank` projects, mixes and expands. `operator_layer` ends with the fused layer instead. Each
step still takes its own best path. The further outputs are what backward needs of the steps. They
are differentiable like any output, so derivatives of every order are right; those beyond the first,
and all of torch's transforms, run the steps as separate ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..dispatch.autograd import Gradients, Needs
from ..dispatch.narrow import is_narrow
from ..dispatch.precision import check_precision
from ..dispatch.registration import Op, Shape, define, expect
from ..dispatch.signature import Size
from ..dispatch.torch_state import is_plain_backward
from ..pointwise.activation import activation_code
from .layer import Layer, layer, layer_backward, layer_shape
from .mix import mix, mixed_shape
from .sampling import parse
from .transform import check_coefficients, expand, expand_onto, project, project_shape


class _Steps(NamedTuple):
    project: Callable[..., Any]
    mix: Callable[..., Any]
    expand: Callable[..., Any]
    layer: Callable[..., Any]
    layer_backward: Callable[..., Any]
    expand_onto: Callable[[Tensor, Tensor, str], Tensor]

    def mixed(self, a: Tensor, b: Tensor, specs: "Specs", conjugated: str = "") -> Tensor:
        is_complex = parse(specs.analysis).is_complex
        return self.mix(a, b, is_complex, conjugated == "a", conjugated == "b", specs.precision)


_OPS: tuple[Op[...], ...] = (project, mix, expand, layer, layer_backward)
_AS_OPS = _Steps._make([*_OPS, lambda t, c, spec: (t + expand(c, spec, t.shape[2:])).to(t.dtype)])
_DIRECT = _Steps._make([*[op.direct for op in _OPS], expand_onto])


class Specs(NamedTuple):
    analysis: str  # of the two transforms
    synthesis: str
    precision: str


class _Rank(NamedTuple):
    u: Tensor
    matrices: Tensor
    nodes: Sequence[Size]  # of the output
    specs: Specs


class _RankBackward(NamedTuple):
    grad: Tensor
    coefficients: Tensor
    matrices: Tensor
    nodes: Sequence[Size]  # of u
    needs: Sequence[bool]  # for u and the matrices
    specs: Specs


class _Whole(NamedTuple):
    u: Tensor
    matrices: Tensor
    weight: Tensor
    bias: Tensor
    activation: str
    slope: float
    specs: Specs

    def pointwise(self, mixed: Tensor) -> Layer:
        options = (self.specs.synthesis, self.activation, self.slope, self.specs.precision)
        return Layer(self.u, self.weight, self.bias, mixed, *options)


class _WholeBackward(NamedTuple):
    grad: Tensor
    coefficients: Tensor
    mixed: Tensor
    of: _Whole
    needs: Sequence[bool]  # for u and the matrices


def _total(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a + b


def _pull_mixing(
    steps: _Steps,
    b: _RankBackward,
    of_mixed: Tensor | None,
    of_coefficients: Tensor | None = None,
    of_u: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of u and of the matrices."""
    (need_u, need_matrices), of_matrices = b.needs, None
    if of_mixed is not None and need_u:
        pulled = steps.mixed(of_mixed, b.matrices.transpose(0, 1), b.specs, conjugated="b")
        of_coefficients = _total(pulled, of_coefficients)
    if of_mixed is not None and need_matrices:
        of_matrices = steps.mixed(b.coefficients.transpose(0, 1), of_mixed, b.specs, conjugated="a")
    if of_coefficients is not None and of_u is not None:
        of_u = steps.expand_onto(of_u, of_coefficients, b.specs.analysis)
    elif of_coefficients is not None and need_u:
        of_u = steps.expand(of_coefficients, b.specs.analysis, list(b.nodes))
    return of_u, of_matrices


def _filled(like: Tensor, gradients: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Backward ops return an empty tensor for a gradient that is not needed."""
    return tuple([like.new_empty(0) if t is None else t for t in gradients])


def _mixed_shape(coefficients: Sequence[int], matrices: Tensor, specs: Specs) -> Shape:
    check_precision(specs.precision)
    return mixed_shape(coefficients, matrices.shape, is_complex=parse(specs.analysis).is_complex)


def _rank_shapes(a: _Rank) -> list[Shape]:
    coefficients = project_shape(a.u, a.specs.analysis)
    mixed = _mixed_shape(coefficients, a.matrices, a.specs)
    check_coefficients(mixed, a.specs.synthesis, a.nodes)
    return [(*mixed[:2], *a.nodes), coefficients]


def _rank(steps: _Steps, a: _Rank) -> tuple[Tensor, Tensor]:
    coefficients = steps.project(a.u, a.specs.analysis)
    mixed = steps.mixed(coefficients, a.matrices, a.specs)
    return steps.expand(mixed, a.specs.synthesis, a.nodes), coefficients


def _rank_backward_shapes(b: _RankBackward) -> list[Shape]:
    check_coefficients(b.coefficients.shape, b.specs.analysis, b.nodes)
    mixed = _mixed_shape(b.coefficients.shape, b.matrices, b.specs)
    if project_shape(b.grad, b.specs.synthesis) != mixed:
        raise ValueError(f"grad has shape {tuple(b.grad.shape)}, which does not suit {mixed}.")
    shapes = [(*b.coefficients.shape[:2], *b.nodes), b.matrices.shape]
    return [shape if need else (0,) for shape, need in zip(shapes, b.needs, strict=True)]


def _rank_backward(steps: _Steps, b: _RankBackward) -> tuple[Tensor, ...]:
    return _filled(b.grad, _pull_mixing(steps, b, steps.project(b.grad, b.specs.synthesis)))


def _rank_vjp(
    a: _Rank, needs: Needs, grad: Any, of_coefficients: Tensor | None, coefficients: Tensor
) -> Gradients:
    b = _RankBackward(grad, coefficients, a.matrices, a.u.shape[2:], list(needs), a.specs)
    if grad is not None and of_coefficients is None and is_plain_backward():
        of_u, of_matrices = _rank_backward_op(*b)
    else:
        of_mixed = None if grad is None else project(grad, a.specs.synthesis)
        of_u, of_matrices = _pull_mixing(_AS_OPS, b, of_mixed, of_coefficients)
    return {"u": of_u, "matrices": of_matrices}


def _layer_shapes(a: _Whole) -> list[Shape]:
    activation_code(a.activation)
    coefficients = project_shape(a.u, a.specs.analysis)
    mixed = _mixed_shape(coefficients, a.matrices, a.specs)
    return [layer_shape(a.u, a.weight, a.bias, mixed, a.specs.synthesis), coefficients, mixed]


def _layer(steps: _Steps, a: _Whole) -> tuple[Tensor, ...]:
    coefficients = steps.project(a.u, a.specs.analysis)
    mixed = steps.mixed(coefficients, a.matrices, a.specs)
    return steps.layer(*a.pointwise(mixed)), coefficients, mixed


def _pull_layer(
    steps: _Steps,
    b: _WholeBackward,
    of_coefficients: Tensor | None = None,
    of_mixed: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    a, (need_u, _) = b.of, b.needs
    skipped = of_weight = of_bias = None
    if b.grad is not None:
        skipped, of_weight, of_bias, pulled = steps.layer_backward(
            b.grad, a.pointwise(b.mixed), need_u
        )
        of_mixed = _total(pulled, of_mixed)
    rank = _RankBackward(b.grad, b.coefficients, a.matrices, a.u.shape[2:], b.needs, a.specs)
    skipped = skipped if need_u else None
    return *_pull_mixing(steps, rank, of_mixed, of_coefficients, skipped), of_weight, of_bias


def _layer_backward_shapes(b: _WholeBackward) -> list[Shape]:
    a, (need_u, need_matrices) = b.of, b.needs
    for name, shape in zip(("grad", "coefficients", "mixed"), _layer_shapes(a), strict=True):
        expect(name, getattr(b, name), shape)
    return [
        a.u.shape if need_u else (0,),
        a.matrices.shape if need_matrices else (0,),
        a.weight.shape,
        a.bias.shape,
    ]


def _layer_backward(steps: _Steps, b: _WholeBackward) -> tuple[Tensor, ...]:
    of_u, *others = _pull_layer(steps, b)
    return *_filled(b.of.u, [of_u]), *_filled(b.mixed, others)


def _layer_vjp(
    a: _Whole,
    needs: Needs,
    grad: Any,
    of_coefficients: Tensor | None,
    of_mixed: Tensor | None,
    coefficients: Tensor,
    mixed: Tensor,
) -> Gradients:
    b = _WholeBackward(grad, coefficients, mixed, a, [needs.u, needs.matrices])
    if grad is not None and of_coefficients is of_mixed is None and is_plain_backward():
        pulled = _layer_backward_op(*b)
    else:
        pulled = _pull_layer(_AS_OPS, b, of_coefficients, of_mixed)
    return dict(zip(needs._fields, pulled, strict=True))


def _in_steps(formula: Callable[[_Steps, Any], Any]) -> dict[str, Any]:
    compute, joins = (functools.partial(formula, steps) for steps in (_DIRECT, _AS_OPS))
    return {"compute": compute, "joins": joins, "replays": True}


finite_rank = define(
    "finite_rank",
    _Rank,
    outputs=2,
    shapes=_rank_shapes,
    vjp=_rank_vjp,
    unsaved=("u",),
    kept=(1,),
    **_in_steps(_rank),
)
_rank_backward_op = define(
    "finite_rank_backward",
    _RankBackward,
    outputs=2,
    shapes=_rank_backward_shapes,
    **_in_steps(_rank_backward),
)
operator_layer = define(
    "operator_layer",
    _Whole,
    outputs=3,
    shapes=_layer_shapes,
    vjp=_layer_vjp,
    kept=(1, 2),
    narrow=lambda a: is_narrow(a.u),
    **_in_steps(_layer),
)
_layer_backward_op = define(
    "operator_layer_backward",
    _WholeBackward,
    outputs=4,
    shapes=_layer_backward_shapes,
    narrow=lambda b: is_narrow(b.of.u),
    **_in_steps(_layer_backward),
)
