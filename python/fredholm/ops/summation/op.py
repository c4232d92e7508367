"""out[i, o, c] = sum_j sum_b k_ob(x_i - y_j; parameters) values[j, b, c], on each mesh.

The kernel comes as a recipe of `gap_kernel.py`, and `parameters` is (1 or meshes, count). With
`tol` above 0, the relative error may be that large. Every derivative is this op again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import faults, paths, probe
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe
from ..dispatch.registration import Shape, define, expect
from ..formula.op import why_no_back_end
from . import costs, direct
from .fast import Declined, fast_sum
from .gap_kernel import GRADIENT, TRANSPOSED, GapKernel, in_parameter, kernel_of
from .layout import Problem
from .tree import trees_of

LEAST_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-13}
FEW_POINTS = "that is faster for so few points"


class _Call(NamedTuple):
    x: Tensor
    y: Tensor
    parameters: Tensor | None
    values: Tensor
    recipe: str
    tol: float
    uses: int  # how many such sums share the set-up

    @property
    def kernel(self) -> GapKernel:
        count = 0 if self.parameters is None else int(self.parameters.shape[1])
        return kernel_of(self.recipe, int(self.x.shape[2]), count, self.x.dtype)

    def with_step(self, step: str) -> "_Call":
        """For a derivative, which has a set-up of its own."""
        return self._replace(recipe=self.recipe + step, uses=1)

    def transposed(self, values: Tensor) -> "_Call":
        return self._replace(x=self.y, y=self.x, values=values, recipe=self.recipe + TRANSPOSED)

    def live_parameters(self) -> list[int]:
        return [index for index, is_live in enumerate(self.kernel.live) if is_live]

    def slopes(self) -> Tensor:
        """(meshes, queries, outputs, d, channels)"""
        return gap_sum(*self.with_step(GRADIENT)).unflatten(2, (-1, self.x.shape[2]))


def _shape(call: _Call) -> Shape:
    x, y, parameters, values = call[:4]
    if x.dim() != 3 or values.dim() != 4 or not 1 <= x.shape[2] <= 3:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and values {tuple(values.shape)}, which do not suit a "
            "sum in one to three dimensions."
        )
    if parameters is not None:
        expect(
            "parameters", parameters, (1 if len(parameters) == 1 else len(x), parameters.shape[-1])
        )
    expect("y", y, (x.shape[0], values.shape[1], x.shape[2]))
    expect("values", values, (*y.shape[:2], call.kernel.inputs, values.shape[3]))
    return (*x.shape[:2], call.kernel.outputs, values.shape[3])


class _Exact(NamedTuple):
    x: Tensor
    y: Tensor
    parameters: Tensor | None
    values: Tensor
    kernel: GapKernel


def _cut(a: _Exact) -> _Exact:
    m, n = probe.fitting_pairs(a.x.shape[1], a.y.shape[1], probe.MOST_NUMBERS // len(a.y))
    return a._replace(x=a.x[:, :m], y=a.y[:, :n], values=a.values[:, :n])


_exact = Choice[_Exact](
    "gap_sum",
    lambda a: direct.twin_sum(*a),
    {"native": lambda a: direct.native_sum(*a), "formula": lambda a: direct.formula_sum(*a)},
    Probe(_cut, data=("values",)),
    lambda a: ("formula",) if a.kernel.native is None else ("native", "formula"),
)


def _compute(call: _Call) -> Tensor:
    """The fast sum checks itself against the exact one, so it needs no trial."""
    if call.tol > 0:
        sizes = (call.x.shape[1], call.y.shape[1], call.values.shape[3])
        if (reason := why_exact(call.kernel, call.x, *sizes, call.tol, call.uses)) is None:
            return torch.stack([_on_mesh(call, mesh) for mesh in range(len(call.x))])
        paths.record("summation", "exact", reason)
    return _exact(_Exact(*call[:4], call.kernel))


def why_exact(
    kernel: GapKernel,
    like: Tensor,
    queries: int,
    sources: int,
    channels: int,
    tol: float,
    uses: int,
) -> str | None:
    """What speaks against a fast sum, from the sizes alone."""
    if tol < LEAST_TOLERANCE[like.dtype]:
        return f"{like.dtype} reaches no tolerance below {LEAST_TOLERANCE[like.dtype]:g}"
    if not costs.may_pay(
        kernel, costs.prices_of(kernel, like, channels, tol, uses), queries, sources
    ):
        return FEW_POINTS
    if paths.forced == "reference":
        return "the reference path is forced"
    if disabled := faults.DISABLED & {"summation", "gap_sum"}:
        return f"FREDHOLM_DISABLE has {min(disabled)}"
    if reason := why_no_back_end(like):
        return reason
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot hold a fast sum"
    return None


def _on_mesh(call: _Call, mesh: int) -> Tensor:
    x, y, values = (t[mesh].detach().contiguous() for t in (call.x, call.y, call.values))
    parameters = call.parameters
    if parameters is not None:
        parameters = parameters[mesh % len(parameters), None].detach()

    def exact(x: Tensor, y: Tensor, kernel: GapKernel, values: Tensor) -> Tensor:
        return _exact(_Exact(x[None], y[None], parameters, values[None], kernel))[0]

    prices = costs.prices_of(call.kernel, x, values.shape[2], call.tol, call.uses)
    # The exact sum cancels no better than rounding allows. An iteration adds its sums to u, so it
    # has no use for the digits of a small one.
    least = 1 / 8 if call.uses > 1 else min(1 / 8, 4 * LEAST_TOLERANCE[x.dtype] / call.tol)
    try:
        with paths.unrecorded(), faults.Blaming("summation", x.device):
            trees, numbers = trees_of(x, y, x.new_empty(0) if parameters is None else parameters[0])
            if trees is None:
                raise Declined("a point is not finite")
            problem = Problem(call.kernel, tuple(numbers), call.tol, prices)
            out, plan = fast_sum(
                problem, trees[0], trees[-1], parameters, values, exact, least=least
            )
    except Declined as reason:
        paths.record("summation", "exact", str(reason))
    else:
        paths.record("summation", plan)
        return out
    return exact(x, y, call.kernel, values)


def _vjp(call: _Call, needs: Needs, grad: Tensor) -> Gradients:
    back = call.transposed(grad)
    grad_x = (call.slopes() * grad[:, :, :, None]).sum((2, 4)) if needs.x else None
    grad_y = (back.slopes() * call.values[:, :, :, None]).sum((2, 4)) if needs.y else None
    grad_parameters = None
    if needs.parameters:
        assert call.parameters is not None
        columns = [grad.new_zeros(len(grad))] * call.parameters.shape[1]
        for index in call.live_parameters():
            columns[index] = (gap_sum(*call.with_step(in_parameter(index))) * grad).sum((1, 2, 3))
        grad_parameters = torch.stack(columns, 1).sum_to_size(call.parameters.shape)
    grad_values = gap_sum(*back) if needs.values else None
    return {"x": grad_x, "y": grad_y, "parameters": grad_parameters, "values": grad_values}


def _jvp(call: _Call, tangents: Tangents) -> Tensor:
    (x, y, parameters, values), terms = tangents, []
    if x is not None:
        terms.append((call.slopes() * x[:, :, None, :, None]).sum(3))
    if y is not None:  # the transposes make the axes inputs, and give the sign
        dipoles = (call.values[:, :, :, None] * y[:, :, None, :, None]).flatten(2, 3)
        terms.append(
            gap_sum(*call.with_step(TRANSPOSED + GRADIENT + TRANSPOSED)._replace(values=dipoles))
        )
    if parameters is not None:
        for index in call.live_parameters():
            change = parameters[:, index, None, None, None]
            terms.append(gap_sum(*call.with_step(in_parameter(index))) * change)
    if values is not None or not terms:
        moved = torch.zeros_like(call.values) if values is None else values
        terms.append(gap_sum(*call._replace(values=moved)))
    return sum(terms[1:], terms[0])


gap_sum = define(
    "gap_sum",
    _Call,
    shapes=_shape,
    compute=_compute,
    twin=lambda call: _exact.twin(_Exact(*call[:4], call.kernel)),
    vjp=_vjp,
    jvp=_jvp,
    waits=True,
)
