"""A basis made orthonormal on the given domain, by Gram-Schmidt in its inner product."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..._common.checks import holds
from ..._common.constants import cached_constants, forget, recall, remember
from ...bases import Basis, Harmonics
from ...domains import Domain
from ..dispatch.torch_state import is_eager
from ..spectral.sampling import grid_spec, parse
from . import analysis
from .harmonics import weighted_sums

_WORST_CONDITION = 1e4  # of the Gram matrix
_MOST_SAMPLES = 1 << 28


class Modes:
    """Coordinates are (batch, channels, *basis.shape), and have the norm of their function.

    With the Gram matrix L Lᵀ, the functions are Φ L⁻ᵀ. On a grid L is a product over the axes, and
    on a basis's own grid it is left out.
    """

    def __init__(self, basis: Basis, domain: Domain, like: Tensor) -> None:
        analysis.checked_domain(
            like.new_empty(()).expand(domain._meshes(), 1, *domain.shape), basis, domain
        )
        self.basis, self.domain = basis, domain
        self._axes: Sequence[Tensor | None] = ()
        self._whole: Tensor | None = None
        if _is_separable(basis, domain):
            self._axes = _axis_factors(
                *_specs(basis, domain), domain.shape, like.dtype, like.device
            )
        elif not basis._is_orthonormal_on(domain):
            self._whole = _remembered_factor(basis, domain, like)

    @property
    def is_plain(self) -> bool:
        """Whether the basis was orthonormal as it stood."""
        return self._whole is None and all(factor is None for factor in self._axes)

    def coordinates(self, u: Tensor) -> Tensor:
        if _is_exact(self.basis, self.domain) and self._whole is not None:
            sums = weighted_sums(u, cast("Harmonics", self.basis), self.domain)
        else:
            sums = analysis.to_coefficients(u, self.basis, self.domain)
        return self._times(sums, transposed=True)

    def coefficients(self, coordinates: Tensor) -> Tensor:
        """Those in the basis itself."""
        return self._times(coordinates, transposed=False)

    def function(self, coordinates: Tensor) -> Tensor:
        domain = self.domain
        values = analysis.from_coefficients(
            self.coefficients(coordinates), self.basis, domain, domain
        )
        return domain._masked(values)

    def _times(self, a: Tensor, transposed: bool) -> Tensor:
        if self._whole is not None:
            return (a.flatten(2) @ (self._whole.mT if transposed else self._whole)).view(a.shape)
        for axis, factor in enumerate(self._axes, 2):
            if factor is not None:
                a = (a.movedim(axis, -1) @ (factor.T if transposed else factor)).movedim(-1, axis)
        return a


def gram_bound(basis: Basis, domain: Domain, like: Tensor) -> float:
    """The norm of synthesis after analysis, which is 1 for an orthonormal basis."""
    if basis._is_orthonormal_on(domain):
        return 1.0
    if _is_exact(basis, domain):
        gram, size = _gram(basis, domain, like)[0], basis.shape[0]
        u = like.new_zeros(1, size, *domain.shape, dtype=torch.float64)
        pull = torch.func.vjp(lambda u: analysis.to_coefficients(u, basis, domain), u)[1]
        rows = (pull(torch.eye(size).to(u)[None])[0] * domain._measure(u).rsqrt())[0].flatten(1)
        return float(torch.linalg.eigvals(gram @ rows @ rows.T).abs().max().sqrt())
    if _is_separable(basis, domain):
        grams = _axis_grams(*_specs(basis, domain), domain.shape)
    else:
        grams = [_gram(basis, domain, like)]
    return math.prod(float(torch.linalg.svdvals(gram).max()) for gram in grams)


def degrees(shape: Sequence[int]) -> Tensor:
    """How high each function is, as the sum of its squared places on the axes, flattened."""
    places = torch.meshgrid([torch.arange(n, device="cpu") for n in shape], indexing="ij")
    return torch.stack(places).square().sum(0).flatten()


def _is_exact(basis: Basis, domain: Domain) -> bool:
    """Whether analysis may be more than a sum with the domain's weights."""
    return basis._form == "harmonics" and domain._has_circles


def _is_separable(basis: Basis, domain: Domain) -> bool:
    return basis._form == "axes" and bool(domain._rules)


def _inverse_root(gram: Tensor, basis: Basis, where: Any) -> Tensor:
    sizes = torch.linalg.eigvalsh(gram.detach())
    if holds(sizes[..., 0] * _WORST_CONDITION > sizes[..., -1]) is False:
        raise ValueError(
            f"domain is too coarse for the basis {type(basis).__name__} of shape {basis.shape}: "
            f"{where} cannot tell its functions apart. Use more points, or fewer modes."
        )
    eye = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), eye, upper=False)


def _specs(basis: Basis, grid: Domain) -> tuple[str, str]:
    measure, evaluate = (grid_spec(basis._key, grid, grid._box, r) for r in ("measure", "evaluate"))
    return measure, evaluate


def _axis_grams(measure: str, evaluate: str, nodes: tuple[int, ...]) -> list[Tensor]:
    return [
        parse(measure).table(axis, count).T @ parse(evaluate).table(axis, count)
        for axis, count in enumerate(nodes)
    ]


@cached_constants
def _axis_factors(
    measure: str, evaluate: str, nodes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> list[Tensor | None]:
    factors: list[Tensor | None] = []
    for axis, gram in enumerate(_axis_grams(measure, evaluate, nodes)):
        is_plain = (gram - torch.eye(len(gram), device="cpu")).abs().max() < 1e-13
        where = f"the {nodes[axis]} nodes of axis {axis}"
        factors.append(
            None if is_plain else _inverse_root(gram, parse(measure).basis, where).to(device, dtype)
        )
    return factors


def _gram(basis: Basis, domain: Domain, like: Tensor) -> Tensor:
    size, meshes, points = math.prod(basis.shape), domain._meshes(), math.prod(domain.shape)
    if meshes * size * max(size, points) > _MOST_SAMPLES:
        raise ValueError(
            f"basis has {size} functions, and on {meshes} meshes of {points} points they take more "
            "than 2**28 numbers to orthonormalise. Use fewer modes, or a Grid or a Sphere on which "
            "they are orthonormal."
        )
    eye = torch.eye(size, dtype=like.dtype, device=like.device).view(size, *basis.shape)
    values = analysis.from_coefficients(eye.expand(meshes, *eye.shape), basis, domain, domain)
    values = domain._masked(values).flatten(2).double()
    return domain._summed((values * domain._measure(values).flatten(2)) @ values.mT)


def _factor(basis: Basis, domain: Domain, like: Tensor) -> Tensor:
    where = f"its {math.prod(domain.shape)} points"
    return _inverse_root(_gram(basis, domain, like), basis, where).to(like.dtype)


def _remembered_factor(basis: Basis, domain: Domain, like: Tensor) -> Tensor:
    """Every layer of a model asks for the same one at every step."""
    mesh = domain._leaves()[:2]
    if (
        not basis._key
        or domain._is_sharded
        or not is_eager()
        or torch.is_inference_mode_enabled()
        or any(t.requires_grad or t.is_inference() for t in mesh)
    ):
        return _factor(basis, domain, like)
    if domain._is_fixed:
        fixed = (domain, basis._key, like.dtype, like.device)
        found = recall(fixed)
        return (
            remember(fixed, _factor(basis, domain, like), like.device) if found is None else found
        )
    # A version counter would miss edits through numpy or `.data`.
    key = (id(domain), basis._key, like.dtype)
    kept = recall(key)
    if kept is None or not all(map(torch.equal, kept, mesh)):
        forget(key)
        until_deleted = weakref.ref(domain, lambda _: forget(key))
        kept = [*[t.clone() for t in mesh], _factor(basis, domain, like), until_deleted]
        remember(key, kept, like.device)
    return kept[2]
