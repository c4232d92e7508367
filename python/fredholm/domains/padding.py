"""What stands at the absent points of a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.checks import is_exporting_to_onnx


def filled(t: Tensor, present: Tensor | None, otherwise: Tensor | None = None) -> Tensor:
    """(samples, n, features) with a constant at the absent points: the features of the sample's
    first present point, with 0 for any that is not finite, or if there is none `otherwise` or 0.
    """
    if present is None or t.shape[1] == 0:
        return t
    samples = present.shape[0] if t.shape[0] == 1 else t.shape[0]
    if is_exporting_to_onnx():  # which has no argmax of booleans
        is_found, first = present.any(1, keepdim=True), present.byte().argmax(1, keepdim=True)
    else:
        is_found, first = present.max(1, keepdim=True)
    stand_in = t.detach().expand(samples, -1, -1).gather(1, first.expand(samples, 1, t.shape[2]))
    finite = stand_in.nan_to_num(0, 0, 0)
    if otherwise is None:  # a product is one launch fewer
        return torch.where(present, t, finite * is_found)
    return torch.where(present, t, finite.where(is_found, otherwise))


def padded_stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Stacks them after filling `axis` with zeros up to the longest."""
    longest = max([t.shape[axis] for t in tensors])
    later_axes = [0, 0] * (tensors[0].dim() - 1 - axis % tensors[0].dim())
    pad = torch.nn.functional.pad
    return torch.stack([pad(t, [*later_axes, 0, longest - t.shape[axis]]) for t in tensors])
