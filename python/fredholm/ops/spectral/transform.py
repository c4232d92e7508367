"""The two transforms on a grid. They are linear and each other's transpose, at every order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..dispatch import backend, faults, paths, trial
from ..dispatch.choice import Choice
from ..dispatch.narrow import is_narrow
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Op, Shape, define, expect_shape
from ..dispatch.signature import Size
from .plan import PLAN_PATHS, paths_for, plan_for
from .plan_direct import DirectPlan
from .sampling import expand_reference, parse, project_reference


class Projection(NamedTuple):
    u: Tensor
    spec: str


class Expansion(NamedTuple):
    coefficients: Tensor
    spec: str
    nodes: Sequence[Size]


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


def _expand_shape(a: Expansion) -> Shape:
    check_coefficients(a.coefficients.shape, a.spec, a.nodes)
    return (*a.coefficients.shape[:2], *a.nodes)


def _project_by(path: str, a: Projection) -> Tensor | None:
    plan = plan_for(path, a.spec, a.u.shape[2:], a.u)
    return None if plan is None else plan.project(a.u)


def _expand_by(path: str, a: Expansion) -> Tensor | None:
    plan = plan_for(path, a.spec, a.nodes, a.coefficients)
    return None if plan is None else plan.expand(a.coefficients)


def _some_planes(x: Tensor, nodes: Sequence[int]) -> Tensor:
    planes = fitting(x.shape[0] * x.shape[1], max(math.prod(nodes), math.prod(x.shape[2:])))
    return x[: max(1, planes // x.shape[1]), :planes]


PROJECTION_PROBE = Probe(
    lambda a: a._replace(u=_some_planes(a.u, a.u.shape[2:])),
    data=("u",),
    exact=lambda a: tuple(a.u.shape[2:]),
)
EXPANSION_PROBE = Probe(
    lambda a: a._replace(coefficients=_some_planes(a.coefficients, a.nodes)), data=("coefficients",)
)


def define_transforms(
    projecting: Choice[Projection],
    expanding: Choice[Expansion],
    projected_shape: Callable[[Projection], Shape],
    expanded_shape: Callable[[Expansion], Shape],
) -> tuple[Op[[Tensor, str]], Op[[Tensor, str, Sequence[int]]]]:
    """Two ops, each of which is the other's backward."""
    project: Op[[Tensor, str]] = define(
        projecting.name,
        Projection,
        shapes=projected_shape,
        compute=projecting,
        vjp=lambda a, needs, grad: {"u": expand(grad, a.spec, a.u.shape[2:])},
        jvp=lambda a, tangents: project(tangents.u, a.spec),
        batched=("u",),
        unsaved=("u",),
    )
    expand: Op[[Tensor, str, Sequence[int]]] = define(
        expanding.name,
        Expansion,
        shapes=expanded_shape,
        compute=expanding,
        vjp=lambda a, needs, grad: {"coefficients": project(grad, a.spec)},
        jvp=lambda a, tangents: expand(tangents.coefficients, a.spec, a.nodes),
        batched=("coefficients",),
        unsaved=("coefficients",),
    )
    return project, expand


_EXPANDING: Choice[Expansion] = Choice(
    "expand",
    lambda a: expand_reference(a.coefficients, a.spec, list(a.nodes)),
    {path: functools.partial(_expand_by, path) for path in PLAN_PATHS},
    EXPANSION_PROBE,
    order=lambda a: paths_for(a.spec, a.nodes),
)
project, expand = define_transforms(
    Choice(
        "project",
        lambda a: project_reference(a.u, a.spec),
        {path: functools.partial(_project_by, path) for path in PLAN_PATHS},
        PROJECTION_PROBE,
        order=lambda a: paths_for(a.spec, a.u.shape[2:]),
        narrow=lambda _: False,
    ),
    _EXPANDING,
    lambda a: project_shape(a.u, a.spec),
    _expand_shape,
)


def expand_onto(total: Tensor, coefficients: Tensor, spec: str) -> Tensor:
    """total + expand.direct(...). The kernels take one pass, and overwrite `total`."""
    a = Expansion(coefficients, spec, list(total.shape[2:]))
    is_served = not is_narrow(total) or backend.takes_narrow(total, "bfloat16")
    if is_served and _EXPANDING.prefers_native(a):
        plan = plan_for("native", spec, a.nodes, coefficients)
        assert isinstance(plan, DirectPlan)

        def agrees() -> bool:
            some = EXPANSION_PROBE.stirred(EXPANSION_PROBE.sliced(a), seed=0).coefficients
            once = plan.expand(some)
            miss = plan.expand(some, once.to(total.dtype, copy=True)) - 2 * once
            return not miss.abs().amax() > 0.05 * once.abs().amax()

        if trial.verified("expand", total, agrees):
            paths.record("expand", "native")
            with faults.Blaming("expand", total.device):
                return plan.expand(coefficients, total)
    return (total + _EXPANDING(a)).to(total.dtype)  # in place, a replay would miss the sum
