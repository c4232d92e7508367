"""Between tensors and the numpy arrays that file readers give."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checks import check_real


def real_tensor(name: str, value: Any, beside: Any = None) -> Tensor:
    """A checked tensor of floats. A numpy array is copied to the device of `beside`."""
    if not isinstance(value, np.ndarray):
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name} must be a torch.Tensor or a numpy array, not {type(value).__name__}."
            )
        check_real(name, value)
        return value
    if torch.compiler.is_compiling():
        tensor = torch.as_tensor(value)
    elif value.dtype.kind in "fiu":
        is_narrow = value.dtype.kind == "f" and value.dtype.itemsize <= 4
        floats = value.astype(np.float32 if is_narrow else np.float64, copy=False)
        tensor = copied(np.ma.filled(floats, np.nan))
    else:
        raise TypeError(
            f"{name} is a numpy array of {value.dtype}, but it must hold real numbers. Use "
            f"{name}.astype(float)."
        )
    return tensor.to(beside.device) if isinstance(beside, Tensor) else tensor


def index_tensor(name: str, value: Any) -> Tensor:
    """An array or a tensor of any integers, as int64."""
    if isinstance(value, np.ndarray) and torch.compiler.is_compiling():
        value = torch.as_tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return copied(value.astype(np.int64, copy=False))
    if isinstance(value, Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    ):
        return value.long()
    kind = value.dtype if isinstance(value, Tensor | np.ndarray) else type(value).__name__
    raise TypeError(
        f"{name} is {kind}, but it must be a tensor or a numpy array of integer indices. From "
        "meshio, pass mesh.cells_dict."
    )


def copied(array: np.ndarray) -> Tensor:
    """A copy, since torch shares no array that is read-only, reversed or in another byte order."""
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def on_host(tensor: Tensor) -> np.ndarray:
    """A copy of a tensor whose values can be read."""
    tensor = tensor.detach().cpu()
    try:
        return tensor.numpy().copy()
    except RuntimeError:  # under torch.func.grad, a tensor has values but no storage
        return np.array(tensor.tolist()).reshape(tensor.shape)
