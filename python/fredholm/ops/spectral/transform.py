"""The two transforms on a grid. They are linear and each other's transpose, at every order."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Op, Shape, define, expect_shape
from .plan import PLAN_PATHS, paths_for, plan_for
from .sampling import expand_reference, parse, project_reference


def check_coefficients(shape: Sequence[int], spec: str, nodes: Sequence[int]) -> None:
    sampling = parse(spec)
    expect_shape("coefficients", shape, (*shape[:2], *sampling.coefficient_shape))
    if len(nodes) != len(sampling.basis.shape) or any(count < 1 for count in nodes):
        raise ValueError(f"the grid has shape {tuple(nodes)}, which does not suit {spec!r}.")


def project_shape(u: Tensor, spec: str) -> Shape:
    sampling = parse(spec)
    if u.dim() != 2 + len(sampling.basis.shape):
        raise ValueError(f"u has shape {tuple(u.shape)}, which does not suit {spec!r}.")
    return (*u.shape[:2], *sampling.coefficient_shape)


def _expand_shape(coefficients: Tensor, spec: str, nodes: Sequence[int]) -> Shape:
    check_coefficients(coefficients.shape, spec, nodes)
    return (*coefficients.shape[:2], *nodes)


def _project_by(path: str, u: Tensor, spec: str) -> Tensor | None:
    plan = plan_for(path, spec, u.shape[2:], u)
    return None if plan is None else plan.project(u)


def _expand_by(path: str, coefficients: Tensor, spec: str, nodes: Sequence[int]) -> Tensor | None:
    plan = plan_for(path, spec, nodes, coefficients)
    return None if plan is None else plan.expand(coefficients)


def some_planes(x: Tensor, nodes: Sequence[int]) -> Tensor:
    planes = fitting(x.shape[0] * x.shape[1], max(math.prod(nodes), math.prod(x.shape[2:])))
    return x[: max(1, planes // x.shape[1]), :planes]


projecting = Choice(
    "project",
    project_reference,
    {path: functools.partial(_project_by, path) for path in PLAN_PATHS},
    Probe(
        cut=lambda u, spec: (some_planes(u, u.shape[2:]), spec),
        data=(0,),
        exact=lambda u, _: tuple(u.shape[2:]),
    ),
    order=lambda u, spec: paths_for(spec, u.shape[2:]),
)
expanding = Choice(
    "expand",
    expand_reference,
    {path: functools.partial(_expand_by, path) for path in PLAN_PATHS},
    Probe(cut=lambda c, spec, nodes: (some_planes(c, nodes), spec, nodes), data=(0,)),
    order=lambda _, spec, nodes: paths_for(spec, nodes),
)

project: Op = define(
    "project(Tensor u, str spec) -> Tensor",
    shapes=project_shape,
    compute=projecting,
    vjp=lambda _, grad, shape, spec: (expand(grad, spec, shape[2:]),),
    jvp=lambda tangents, _, spec: project(tangents.u, spec),
    batched=(0,),
    unsaved=(0,),
)
expand: Op = define(
    "expand(Tensor coefficients, str spec, SymInt[] nodes) -> Tensor",
    shapes=_expand_shape,
    compute=expanding,
    vjp=lambda _, grad, shape, spec, nodes: (project(grad, spec),),
    jvp=lambda tangents, _, spec, nodes: expand(tangents.coefficients, spec, nodes),
    batched=(0,),
    unsaved=(0,),
)
