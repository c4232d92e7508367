"""A whole spectral layer on a grid as one op forward and one backward, which spares the host.

`finite_rank` projects, mixes and expands. `operator_layer` ends with the fused layer instead. Each
step still takes its own best path. The further outputs are what backward needs of the steps. They
are differentiable like any output, so derivatives of every order are right; those beyond the first,
and all of torch's transforms, run the steps as separate ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import activation_code
from ..dispatch.precision import check_precision
from ..dispatch.registration import Needs, Op, Shape, define, expect
from ..dispatch.torch_state import is_transformed
from .layer import applying, differentiating, layer, layer_backward, layer_shape
from .mix import mix_op, mixed_shape, mixing
from .sampling import parse
from .transform import check_coefficients, expand, expanding, project, project_shape, projecting

Gradients = tuple[Tensor | None, ...]


class _Steps(NamedTuple):
    project: Callable[..., Any]
    mix: Callable[..., Any]
    expand: Callable[..., Any]
    layer: Callable[..., Any]
    layer_backward: Callable[..., Any]

    def mixed(self, a: Tensor, b: Tensor, options: "_Options", conjugated: str = "") -> Tensor:
        is_complex = parse(options.analysis).is_complex
        return self.mix(a, b, is_complex, conjugated == "a", conjugated == "b", options.precision)


_DIRECT = _Steps(projecting, mixing, expanding, applying, differentiating)
_AS_OPS = _Steps(project, mix_op, expand, layer, layer_backward)


class _Options(NamedTuple):
    analysis: str  # the specs of the two transforms
    synthesis: str
    precision: str


def _total(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a + b


def _is_plain_backward(*unusual: Tensor | None) -> bool:
    return not (torch.is_grad_enabled() or is_transformed()) and all(t is None for t in unusual)


def _pull_mixing(
    steps: _Steps,
    of_mixed: Tensor | None,
    of_coefficients: Tensor | None,
    coefficients: Tensor,
    matrices: Tensor,
    nodes: Sequence[int],
    options: _Options,
    needs: Sequence[bool],
) -> Gradients:
    """The gradients of u and of the matrices."""
    need_u, need_matrices = needs
    of_u = of_matrices = None
    if of_mixed is not None and need_u:
        pulled = steps.mixed(of_mixed, matrices.transpose(0, 1), options, conjugated="b")
        of_coefficients = _total(pulled, of_coefficients)
    if of_mixed is not None and need_matrices:
        of_matrices = steps.mixed(coefficients.transpose(0, 1), of_mixed, options, conjugated="a")
    if of_coefficients is not None and need_u:
        of_u = steps.expand(of_coefficients, options.analysis, list(nodes))
    return of_u, of_matrices


def _filled(like: Tensor, gradients: Gradients) -> tuple[Tensor, ...]:
    """Backward ops return an empty tensor for a gradient that is not needed."""
    return tuple([like.new_empty(0) if t is None else t for t in gradients])


def _needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    return tuple([t if need else None for t, need in zip(gradients, needs, strict=True)])


def _mixed_shape(coefficients: Sequence[int], matrices: Tensor, options: _Options) -> Shape:
    check_precision(options.precision)
    return mixed_shape(coefficients, matrices.shape, is_complex=parse(options.analysis).is_complex)


def _rank_shapes(u: Tensor, matrices: Tensor, nodes: Sequence[int], *rest: str) -> list[Shape]:
    options = _Options(*rest)
    coefficients = project_shape(u, options.analysis)
    mixed = _mixed_shape(coefficients, matrices, options)
    check_coefficients(mixed, options.synthesis, nodes)
    return [(*mixed[:2], *nodes), coefficients]


def _rank(
    steps: _Steps, u: Tensor, matrices: Tensor, nodes: Sequence[int], *rest: str
) -> tuple[Tensor, Tensor]:
    options = _Options(*rest)
    coefficients = steps.project(u, options.analysis)
    mixed = steps.mixed(coefficients, matrices, options)
    return steps.expand(mixed, options.synthesis, nodes), coefficients


def _rank_backward_shapes(
    grad: Tensor,
    coefficients: Tensor,
    matrices: Tensor,
    nodes: Sequence[int],
    needs: Sequence[bool],
    *rest: str,
) -> list[Shape]:
    options = _Options(*rest)
    check_coefficients(coefficients.shape, options.analysis, nodes)
    mixed = _mixed_shape(coefficients.shape, matrices, options)
    if project_shape(grad, options.synthesis) != mixed:
        raise ValueError(f"grad has shape {tuple(grad.shape)}, which does not suit {mixed}.")
    shapes = [(*coefficients.shape[:2], *nodes), matrices.shape]
    return [shape if need else (0,) for shape, need in zip(shapes, needs, strict=True)]


def _rank_backward(
    steps: _Steps,
    grad: Tensor,
    coefficients: Tensor,
    matrices: Tensor,
    nodes: Sequence[int],
    needs: Sequence[bool],
    *rest: str,
) -> tuple[Tensor, ...]:
    options = _Options(*rest)
    of_mixed = steps.project(grad, options.synthesis)
    pulled = _pull_mixing(steps, of_mixed, None, coefficients, matrices, nodes, options, needs)
    return _filled(grad, pulled)


def _rank_vjp(
    needs: Needs,
    grad: Tensor | None,
    of_coefficients: Tensor | None,
    u_shape: Shape,
    matrices: Tensor,
    _: Sequence[int],
    analysis: str,
    synthesis: str,
    precision: str,
    coefficients: Tensor,
) -> Gradients:
    options, nodes, needs = (
        _Options(analysis, synthesis, precision),
        u_shape[2:],
        [needs.u, needs.matrices],
    )
    if grad is not None and _is_plain_backward(of_coefficients):
        return _needed(
            _rank_backward_op(grad, coefficients, matrices, nodes, needs, *options), needs
        )
    of_mixed = None if grad is None else project(grad, synthesis)
    return _pull_mixing(
        _AS_OPS, of_mixed, of_coefficients, coefficients, matrices, nodes, options, needs
    )


class _Layer(NamedTuple):
    """The arguments of `operator_layer`."""

    u: Tensor
    matrices: Tensor
    weight: Tensor
    bias: Tensor
    activation: str
    slope: float
    analysis: str
    synthesis: str
    precision: str

    @property
    def options(self) -> _Options:
        return _Options(self.analysis, self.synthesis, self.precision)

    def pointwise(self, mixed: Tensor) -> tuple[Any, ...]:
        """The arguments of the fused layer, up to its slope."""
        return self.u, self.weight, self.bias, mixed, self.synthesis, self.activation, self.slope


def _layer_shapes(*args: Any) -> list[Shape]:
    a = _Layer(*args)
    activation_code(a.activation)
    coefficients = project_shape(a.u, a.analysis)
    mixed = _mixed_shape(coefficients, a.matrices, a.options)
    return [layer_shape(a.u, a.weight, a.bias, mixed, a.synthesis), coefficients, mixed]


def _layer(steps: _Steps, *args: Any) -> tuple[Tensor, ...]:
    a = _Layer(*args)
    coefficients = steps.project(a.u, a.analysis)
    mixed = steps.mixed(coefficients, a.matrices, a.options)
    return steps.layer(*a.pointwise(mixed), a.precision), coefficients, mixed


def _pull_layer(
    steps: _Steps,
    grads: Sequence[Tensor | None],
    coefficients: Tensor,
    mixed: Tensor,
    a: _Layer,
    needs: Sequence[bool],
) -> Gradients:
    """The gradients of u through the integral and through the weight, then the parameters'."""
    grad, of_coefficients, of_mixed = grads
    need_u, _ = needs
    skipped = of_weight = of_bias = None
    if grad is not None:
        skipped, of_weight, of_bias, pulled = steps.layer_backward(
            grad, *a.pointwise(mixed), need_u, a.precision
        )
        of_mixed = _total(pulled, of_mixed)
    of_u, of_matrices = _pull_mixing(
        steps, of_mixed, of_coefficients, coefficients, a.matrices, a.u.shape[2:], a.options, needs
    )
    return of_u, skipped if need_u else None, of_matrices, of_weight, of_bias


def _layer_backward_shapes(
    grad: Tensor, coefficients: Tensor, mixed: Tensor, *args: Any
) -> list[Shape]:
    a, (need_u, need_matrices) = _Layer(*args[:-1]), args[-1]
    given = {"grad": grad, "coefficients": coefficients, "mixed": mixed}
    for (name, t), shape in zip(given.items(), _layer_shapes(*a), strict=True):
        expect(name, t, shape)
    return [
        *[a.u.shape if need_u else (0,)] * 2,
        a.matrices.shape if need_matrices else (0,),
        a.weight.shape,
        a.bias.shape,
    ]


def _layer_backward(
    steps: _Steps, grad: Tensor, coefficients: Tensor, mixed: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    a, needs = _Layer(*args[:-1]), args[-1]
    return _filled(grad, _pull_layer(steps, (grad, None, None), coefficients, mixed, a, needs))


def _layer_vjp(
    needs: Needs,
    grad: Tensor | None,
    of_coefficients: Tensor | None,
    of_mixed: Tensor | None,
    *rest: Any,
) -> Gradients:
    (*args, coefficients, mixed), wanted = rest, [needs.u, needs.matrices]
    if grad is not None and _is_plain_backward(of_coefficients, of_mixed):
        of_u, skipped, *others = _layer_backward_op(grad, coefficients, mixed, *args, wanted)
        return _needed((of_u.add_(skipped), *others), needs)
    grads = (grad, of_coefficients, of_mixed)
    pulled = _pull_layer(_AS_OPS, grads, coefficients, mixed, _Layer(*args), wanted)
    return _total(*pulled[:2]), *pulled[2:]


def _join(schema: str, shapes: Any, formula: Callable[..., Any], **options: Any) -> Op:
    return define(
        schema,
        shapes=shapes,
        compute=functools.partial(formula, _DIRECT),
        reference=functools.partial(formula, _AS_OPS),
        replays=True,
        **options,
    )


_OPTIONS = "str analysis, str synthesis, str precision"
_LAYER = (
    "Tensor u, Tensor matrices, Tensor weight, Tensor bias, str activation, float slope, "
    + _OPTIONS
)

finite_rank = _join(
    f"finite_rank(Tensor u, Tensor matrices, SymInt[] nodes, {_OPTIONS}) -> (Tensor, Tensor)",
    _rank_shapes,
    _rank,
    vjp=_rank_vjp,
    unsaved=(0,),
    kept=(1,),
)
_rank_backward_op = _join(
    "finite_rank_backward(Tensor grad, Tensor coefficients, Tensor matrices, SymInt[] nodes, "
    f"bool[] needs, {_OPTIONS}) -> (Tensor, Tensor)",
    _rank_backward_shapes,
    _rank_backward,
)
operator_layer = _join(
    f"operator_layer({_LAYER}) -> (Tensor, Tensor, Tensor)",
    _layer_shapes,
    _layer,
    vjp=_layer_vjp,
    kept=(1, 2),
)
_layer_backward_op = _join(
    f"operator_layer_backward(Tensor grad, Tensor coefficients, Tensor mixed, {_LAYER}, "
    "bool[] needs) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _layer_backward_shapes,
    _layer_backward,
)
