"""The two transforms on a grid. They are linear and each other's transpose, at every order."""

from collections.abc import Sequence

from torch import Tensor

from ..registration import Op, Shape, define, expect
from .plan import plan_for
from .sampling import expand_reference, parse, project_reference


def check_coefficients(coefficients: Tensor, spec: str, nodes: Sequence[int]) -> None:
    sampling = parse(spec)
    expect("coefficients", coefficients, (*coefficients.shape[:2], *sampling.coefficient_shape))
    if len(nodes) != len(sampling.basis.shape) or any(count < 1 for count in nodes):
        raise ValueError(f"the grid has shape {tuple(nodes)}, which does not suit {spec!r}.")


def _project_shape(u: Tensor, spec: str) -> Shape:
    sampling = parse(spec)
    if u.dim() != 2 + len(sampling.basis.shape):
        raise ValueError(f"u has shape {tuple(u.shape)}, which does not suit {spec!r}.")
    return (*u.shape[:2], *sampling.coefficient_shape)


def _expand_shape(coefficients: Tensor, spec: str, nodes: Sequence[int]) -> Shape:
    check_coefficients(coefficients, spec, nodes)
    return (*coefficients.shape[:2], *nodes)


def _project_native(_: Shape, u: Tensor, spec: str) -> tuple[Tensor, str]:
    plan = plan_for(spec, u.shape[2:], u)
    return plan.project(u), plan.path


def _expand_native(
    _: Shape, coefficients: Tensor, spec: str, nodes: Sequence[int]
) -> tuple[Tensor, str]:
    plan = plan_for(spec, nodes, coefficients)
    return plan.expand(coefficients), plan.path


project: Op = define(
    "project(Tensor u, str spec) -> Tensor",
    shapes=_project_shape,
    native=_project_native,
    reference=project_reference,
    vjp=lambda _, grad, shape, spec: (expand(grad, spec, shape[2:]),),
    jvp=lambda tangents, _, spec: project(tangents[0], spec),
    batched=(0,),
    linear=True,
)
expand: Op = define(
    "expand(Tensor coefficients, str spec, SymInt[] nodes) -> Tensor",
    shapes=_expand_shape,
    native=_expand_native,
    reference=expand_reference,
    vjp=lambda _, grad, shape, spec, nodes: (project(grad, spec),),
    jvp=lambda tangents, _, spec, nodes: expand(tangents[0], spec, nodes),
    batched=(0,),
    linear=True,
)
