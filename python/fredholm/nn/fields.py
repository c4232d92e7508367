"""Weights and biases that are modules of the coordinates."""

import math
from functools import partial

from torch import Tensor, nn

from .._common.checks import working_dtype
from .._common.user_code import call_at_coordinates, call_on_copies
from ..domains import Domain
from ..ops.modules import widened_module


def field(
    name: str, module: nn.Module, where: Domain | None, like: Tensor, shape: tuple[int, ...]
) -> Tensor:
    """A module of the coordinates, as (1 or batch, *shape, *where.shape)."""
    assert where is not None
    x = where._coordinates_for_users(like)
    function = partial(call_on_copies, widened_module(module))
    values = call_at_coordinates(module, function, [x], [], working_dtype(like.dtype))
    if values.shape[:2] != x.shape[:2] or tuple(values.shape[2:]) not in (
        shape,
        (math.prod(shape),),
    ):
        raise ValueError(
            f"the {name} module returned shape {tuple(values.shape)} for coordinates "
            f"{tuple(x.shape)}, but it must give {shape} at each point."
        )
    return values.to(like.dtype).flatten(2).mT.reshape(x.shape[0], *shape, *where.shape)
