"""The check that an input suits a layer's parameters."""

from torch import Tensor

from ..domains.checks import check_real, working_dtype


def check_input(u: Tensor, channels: int, parameter: Tensor, name: str = "u") -> None:
    """A complex parameter suits every precision: `Module.double()` does not convert it."""
    check_real(name, u)
    if u.dim() < 3 or u.shape[1] != channels:
        raise ValueError(
            f"{name} has shape {tuple(u.shape)} but the layer has in_channels={channels}. "
            "Functions are (batch, channels, *domain.shape)."
        )
    if u.device != parameter.device:
        raise ValueError(
            f"{name} is on {u.device} but the layer is on {parameter.device}. Move one of them "
            "with .to()."
        )
    if not parameter.is_complex() and working_dtype(u.dtype) != working_dtype(parameter.dtype):
        raise TypeError(
            f"{name} is {u.dtype} but the layer's parameters are {parameter.dtype}. "
            f"Use {name}.to({parameter.dtype}), or convert the layer."
        )
