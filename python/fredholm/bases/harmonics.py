"""The real spherical harmonics."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._common.checks import check_count
from .._common.user_code import overrides
from ..domains import Domain
from .basis import ValuedBasis

# The recurrence starts from sin^m of the colatitude, which float64 must hold wherever it matters.
_MAX_DEGREE = 1536


class Harmonics(ValuedBasis):
    """The real spherical harmonics Y_lm with l < degree, orthonormal on the unit sphere.

    `.shape` is (degree²,), and Y_lm has the index l² + l + m. Orders m > 0 have cos(m longitude),
    and m < 0 have sin(|m| longitude). There is no Condon-Shortley sign, so those of degree 1 are
    positive multiples of y, z and x. The domain is a `Sphere`, or `Points` that are unit vectors.

    >>> sphere = fh.Sphere((4, 8), rule="gauss")
    >>> height = sphere.points[:, 2].view(1, 1, 4, 8)
    >>> fh.analyze(height, fh.bases.Harmonics(2), sphere).round(decimals=3).abs()
    tensor([[[0.0000, 0.0000, 2.0470, 0.0000]]], dtype=torch.float64)
    """

    _dimension = 3

    def __init__(self, degree: int) -> None:
        super().__init__()
        self.degree = check_count("degree", degree)
        if self.degree > _MAX_DEGREE:
            raise ValueError(f"degree is {degree}, but it can be at most {_MAX_DEGREE}.")
        self.shape = (self.degree**2,)
        self._multiplicities = tuple(range(1, 2 * self.degree, 2))
        if not overrides(self, Harmonics, ["_evaluate"]):
            self._form, self._key = "harmonics", f"harmonics {self.degree}"

    def extra_repr(self) -> str:
        return str(self.degree)

    def _evaluate(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        directions = x.double() / torch.linalg.vector_norm(x.double(), dim=2, keepdim=True)
        return torch.cat([row.to(dtype) for row in by_degree(directions, self.degree)], 2).mT

    def _default_domain(self, u: Tensor) -> Domain:
        raise ValueError(
            "domain is None, but Harmonics cannot tell the latitudes of u. Pass a sphere, such as "
            "fh.Sphere.from_coordinates(lat, lon)."
        )

    def _check_suits(self, domain: Domain) -> None:
        if domain._dimension != 3 or domain._rules:
            raise ValueError(
                f"domain is {domain}, but Harmonics needs an fh.Sphere, or fh.Points that are "
                "unit vectors in three dimensions."
            )

    def _is_orthonormal_on(self, domain: Domain) -> bool:
        if not (self._key and domain._has_circles) or domain._options.startswith("irregular"):
            return False
        exact = 2 * self.degree - 1  # nodes of an equispaced rule
        least = self.degree if domain._options.startswith("gauss") else exact
        return domain.shape[0] >= least and domain.shape[1] >= exact + domain._options.endswith(
            "closed"
        )


def by_degree(points: Tensor, degree: int) -> Iterator[Tensor]:
    """For unit vectors (..., 3), each degree's functions as (..., 2 l + 1).

    They are polynomials in the coordinates, so they have every derivative at the poles too.
    """
    x, y, z = points.split(1, -1)
    previous, current = z[..., :0], torch.full_like(z, (4 * math.pi) ** -0.5)
    sine, cosine = torch.zeros_like(z), current * math.sqrt(2)
    yield current
    for n in range(1, degree):
        room = n * n - torch.arange(1 - n, n, dtype=z.dtype, device=z.device).square()
        inner = ((4 * n * n - 1) / room).sqrt() * z * current
        if n > 1:
            backward = ((room - 2 * n + 1) / room * ((2 * n + 1) / (2 * n - 3))).sqrt()
            inner = inner - backward * pad(previous, (1, 1))
        growth = math.sqrt(1 + 0.5 / n)
        sine, cosine = growth * (x * sine + y * cosine), growth * (x * cosine - y * sine)
        previous, current = current, torch.cat([sine, inner, cosine], -1)
        yield current
