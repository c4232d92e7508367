"""The check that an input suits a layer's parameters."""

from torch import Tensor

from ..domains.checks import check_parameter, check_real


def check_input(u: Tensor, channels: int, parameter: Tensor, name: str = "u") -> None:
    check_real(name, u)
    if u.dim() < 3 or u.shape[1] != channels:
        raise ValueError(
            f"{name} has shape {tuple(u.shape)} but the layer has in_channels={channels}. "
            "Functions are (batch, channels, *domain.shape)."
        )
    check_parameter(u, parameter, "the layer", name)
