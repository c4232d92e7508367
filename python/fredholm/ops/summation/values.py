"""The values of a `GapKernel` at given gaps, with a formula's derivatives in its parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.registration import Shape, define
from ..formula.graph import ONE, Node
from ..formula.twin import evaluated
from .gap_kernel import GapKernel, in_parameter, kernel_of


class GapValues(NamedTuple):
    """The gaps along up to three axes have one rank and broadcast. They are constants."""

    first: Tensor
    second: Tensor | None
    third: Tensor | None
    parameters: Tensor | None  # (samples, count)
    recipe: str

    @property
    def gaps(self) -> list[Tensor]:
        return [t for t in self[:3] if t is not None]

    @property
    def kernel(self) -> GapKernel:
        count = 0 if self.parameters is None else self.parameters.shape[1]
        return kernel_of(self.recipe, len(self.gaps), count, self.first.dtype)

    def slopes(self) -> dict[int, Tensor]:
        live = [index for index, is_live in enumerate(self.kernel.live) if is_live]
        return {k: gap_values(*self._replace(recipe=self.recipe + in_parameter(k))) for k in live}


def _shape(a: GapValues) -> Shape:
    samples, shape = (
        1 if a.parameters is None else len(a.parameters),
        torch.broadcast_tensors(*a.gaps)[0].shape,
    )
    return (samples, a.kernel.outputs, a.kernel.inputs, *shape)


def _compute(a: GapValues) -> Tensor:
    out, kernel = a.first.new_empty(_shape(a)), a.kernel
    targets = out.flatten(1, 2).unbind(1)
    roots = [kernel.mask, *[node for row in kernel.entries for node in row]]
    # On the CPU, the formula's steps then stay in the cache.
    for rows in tiles(out.shape[3], out[:, 0, 0, 0].numel() * (32 if out.is_cpu else 1)):

        def read(node: Node, rows: slice = rows) -> Tensor:
            if node.op == "query":
                gaps = a.gaps[node.value]
                return gaps if len(gaps) == 1 else gaps[rows]
            if node.op == "source" and a.parameters is not None:
                return a.parameters[:, node.value].view(-1, *[1] * a.first.dim())
            return out.new_full((), node.value)

        mask, *values = evaluated(roots, read)
        for target, own in zip(targets, values, strict=True):
            target[:, rows] = own if kernel.mask is ONE else torch.where(mask != 0, own, 0)
    return out


def _vjp(a: GapValues, needs: Needs, grad: Tensor) -> Gradients:
    if a.parameters is None:
        return {}
    columns = [grad.new_zeros(len(grad))] * a.parameters.shape[1]
    for index, slopes in a.slopes().items():
        columns[index] = (
            (slopes.where(grad != 0, slopes.nan_to_num(0, 0, 0)) * grad).flatten(1).sum(1)
        )
    return {"parameters": torch.stack(columns, 1)}


def _jvp(a: GapValues, tangents: Tangents) -> Tensor:
    out = a.first.new_zeros(_shape(a))
    for index, slopes in a.slopes().items() if tangents.parameters is not None else ():
        out = out + slopes * tangents.parameters[:, index].view(-1, *[1] * (out.dim() - 1))
    return out


gap_values = define(
    "gap_values", GapValues, shapes=_shape, compute=_compute, twin=_compute, vjp=_vjp, jvp=_jvp
)
