"""ducc0's spherical transforms in float32, which take one function at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def _settings(degree: int, spin: int) -> dict[str, int]:
    return {"lmax": degree - 1, "spin": spin, "nthreads": torch.get_num_threads()}


def _stacked(maps: list[Any]) -> Tensor:
    return torch.from_numpy(np.stack(maps))


def _angles(points: Tensor) -> Any:
    x, y, z = points.double().T
    return torch.stack([z.clamp(-1, 1).acos(), y.atan2(x) % (2 * torch.pi)], 1).numpy()


def analyzed(u: Tensor, spin: int = 0) -> Tensor:
    """From a Gauss sphere. A spin of 1 takes the channels in pairs."""
    from ducc0 import sht

    maps = u.reshape(-1, 1 + spin, *u.shape[-2:]).numpy()
    own = _settings(u.shape[-2], spin)
    return _stacked([sht.analysis_2d(map=one, geometry="GL", **own) for one in maps])


def synthesized(
    terms: Tensor, degree: int, shape: tuple[int, ...], *, slopes: bool = False
) -> Tensor:
    from ducc0 import sht

    own: dict[str, Any] = {"geometry": "GL", "ntheta": shape[0], "nphi": shape[1]}
    own |= _settings(degree, int(slopes)) | {"mode": "DERIV1" if slopes else "STANDARD"}
    return _stacked([sht.synthesis_2d(alm=one, **own) for one in terms.numpy()])


def at_points(terms: Tensor, degree: int, points: Tensor) -> Tensor:
    from ducc0 import sht

    own = {"loc": _angles(points), "epsilon": 1e-5, **_settings(degree, 0)}
    return _stacked([sht.synthesis_general(alm=one, **own) for one in terms.numpy()])


def from_points(u: Tensor, degree: int, points: Tensor) -> Tensor:
    from ducc0 import sht

    own = {"loc": _angles(points), "epsilon": 1e-5, **_settings(degree, 0)}
    maps = u.flatten(0, 1)[:, None].numpy()
    return _stacked([sht.adjoint_synthesis_general(map=one, **own) for one in maps])
