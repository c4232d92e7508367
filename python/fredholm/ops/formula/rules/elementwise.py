"""Functions of each number by itself."""

import functools
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import scalars
from ..scalars import as_complex
from .table import (
    POINTWISE,
    RULES,
    VIEWS,
    Context,
    Pairwise,
    Rule,
    aligned,
    common_dtype,
    each,
    named,
    register,
    rule,
    truth,
    typed,
)

_COMPLEX = {
    name: f
    for table in (scalars.ARITHMETIC, scalars.COMPLEX)
    for names, f in table.items()
    for name in names.split()
}


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def _elementwise(name: str, function: Any, table: dict[str, Any]) -> Rule:
    def on_arrays(trace: Context, *args: Any, **kwargs: Any) -> Pairwise:
        if name.endswith("_like") and (
            place := {k: kwargs.pop(k) for k in ("dtype", "device") if k in kwargs}
        ):
            args = (args[0].to(**place), *args[1:])
        given = dict(enumerate(args)) | kwargs
        operands = {k: v for k, v in given.items() if isinstance(v, Tensor | numbers.Complex)}
        dtype, arrays = common_dtype([*operands.values()]), aligned(trace, [*operands.values()])
        if table is scalars.BITWISE and dtype != torch.bool:
            raise TypeError("it needs truth values")
        if name in ("full_like", "masked_fill") and dtype != args[0].dtype:
            raise TypeError("it rounds the value to the tensor's dtype")
        chosen = _COMPLEX[name] if dtype.is_complex else function
        trace.spend(np.broadcast(*arrays).size)

        def on_numbers(*nodes: Any) -> Any:
            nodes = tuple(map(as_complex, nodes)) if dtype.is_complex else nodes
            own = given | dict(zip(operands, nodes, strict=True))
            return chosen(*[own[i] for i in range(len(args))], **{key: own[key] for key in kwargs})

        nodes = each(on_numbers, *arrays)
        if table is scalars.TESTS or table is scalars.BITWISE:
            return Pairwise(nodes, torch.bool)
        if table is scalars.ELEMENTARY:
            return typed(nodes, _floating(dtype))
        if dtype == torch.bool:
            return Pairwise(each(truth, nodes), dtype)
        return typed(
            each(as_complex, nodes) if name.endswith("like") and dtype.is_complex else nodes, dtype
        )

    return on_arrays


for _table in (
    scalars.COMPLEX,
    scalars.ARITHMETIC,
    scalars.PIECEWISE,
    scalars.ELEMENTARY,
    scalars.TESTS,
    scalars.BITWISE,
):
    for _names, _function in _table.items():
        for _name in _names.split():
            _real_form = None if _table is scalars.COMPLEX else _function
            register(_name, _elementwise(_name, _real_form, _table))
            POINTWISE.update(named(_name))

RULES[Tensor.where] = lambda trace, a, condition, other: RULES[torch.where](
    trace, condition, a, other
)


@rule("dropout")
def _dropout(trace: Context, a: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if training and p != 0:
        raise ValueError("it draws a number for each pair")
    return a


@rule("prelu")
def _prelu(trace: Context, a: Tensor, weight: Tensor) -> Tensor:
    """torch lays several slopes along the queries."""
    return torch.where(a > 0, a, a * weight.view(()))


@rule("to type type_as")
def _converted(trace: Context, a: Tensor, *args: Any, **kwargs: Any) -> Pairwise:
    given = [*args, *kwargs.values()]
    dtypes = [v.dtype if isinstance(v, Tensor) else v for v in given]
    dtype = next((v for v in dtypes if isinstance(v, torch.dtype)), a.dtype)
    devices = [v.device if isinstance(v, Tensor) else v for v in given]
    places = [v for v in devices if isinstance(v, torch.device | str)]
    if not given or any(torch.device(place) != a.device for place in places):
        raise ValueError("it leaves the device")
    nodes = trace.nodes(a, a.dim())
    if dtype.is_complex:
        return Pairwise(each(as_complex, nodes), dtype)
    if a.is_complex():
        raise TypeError("it drops an imaginary part")
    if dtype.is_floating_point:
        return Pairwise(nodes, dtype)
    whole = truth if dtype == torch.bool else scalars.PIECEWISE["trunc fix"]
    return Pairwise(each(whole, nodes), dtype)


for _name in ("float", "double", "cfloat", "cdouble", "bool", "int", "long"):
    RULES[getattr(Tensor, _name)] = functools.partial(_converted, dtype=getattr(torch, _name))
    VIEWS.add(getattr(Tensor, _name))
