"""Bases from callables, from sampled values, or from the principal components of data."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .._common.checks import check_count, check_real, holds
from .._common.user_code import call_at_coordinates, call_on_copies
from ..domains import Domain
from ..domains.domain import check_function, check_one_mesh
from ..domains.stored import StoredFunctions
from .basis import ValuedBasis


class Custom(ValuedBasis):
    """Any `size` functions on any domain, in any dimension. `.shape` is (size,).

    Args:
        size: the number of functions.
        function: maps coordinates (..., d) to values (..., size). They are used as given, so make
            them orthonormal if `analyze` should invert `synthesize`. A module's parameters train.
            Without a function, the basis waits for a `state_dict` saved from `from_values` or
            `from_data`.

    >>> basis = fh.bases.Custom(2, lambda x: torch.cat([x**0, x], -1))
    >>> fh.synthesize(torch.tensor([[[1.0, 2.0]]]), basis, fh.Grid(3, rule="trapezoid"))
    tensor([[[1., 2., 3.]]])
    """

    def __init__(self, size: int, function: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.shape = (check_count("size", size),)
        if function is not None and not callable(function):
            raise TypeError(
                f"function is a {type(function).__name__}, but it must be callable. For a list of "
                "callables use Custom.from_callables, and for samples Custom.from_values."
            )
        self.function = function
        self.samples = StoredFunctions(size) if function is None else None

    @classmethod
    def from_callables(cls, functions: Sequence[Callable[[Tensor], Tensor]]) -> "Custom":
        """One function per callable, each from coordinates (..., d) to values (...) or (..., 1)."""
        return cls(check_count("the number of functions", len(functions)), _Stack(functions))

    @classmethod
    def from_values(
        cls, values: Tensor, domain: Domain, *, orthonormalize: bool = True
    ) -> "Custom":
        """Functions sampled as (size, *domain.shape). Other domains get them through `resample`.

        With `orthonormalize`, they go through Gram-Schmidt in the domain's inner product.
        """
        check_real("values", values)
        functions = values.unsqueeze(min(1, values.dim()))
        rows, root = _weighted_rows("values[:, None]", functions, domain)
        if orthonormalize:
            _check_rank("values", torch.linalg.svdvals(rows), len(rows), values.dtype)
            q, r = torch.linalg.qr(rows.T)
            rows = (q * r.diagonal().sign()).T
        return cls._from_rows(rows, root, values, domain)

    @classmethod
    def from_data(cls, samples: Tensor, domain: Domain, size: int) -> "Custom":
        """The `size` principal components of (batch, channels, *domain.shape), largest first.

        Every channel counts as a sample and the mean is not removed, so these functions span the
        subspace closest to the data in the weighted L2 norm.
        """
        size = check_count("size", size)
        rows, root = _weighted_rows("samples", samples, domain)
        _, singular, components = torch.linalg.svd(rows, full_matrices=False)
        _check_rank("samples", singular, size, samples.dtype)
        rows = components[:size]
        signs = rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()
        return cls._from_rows(rows * signs, root, samples, domain)

    @classmethod
    def _from_rows(cls, rows: Tensor, root: Tensor, like: Tensor, domain: Domain) -> "Custom":
        basis = cls(len(rows))
        assert basis.samples is not None
        values = torch.where(root > 0, rows / root, 0).view(-1, *domain.shape)
        basis.samples.fill(values.to(like.dtype), domain)
        return basis

    def extra_repr(self) -> str:
        return str(self.shape[0])

    def _default_domain(self, u: Tensor) -> Domain:
        return super()._default_domain(u) if self.samples is None else self.samples.own_domain()

    @property
    def _dimension(self) -> int | None:  # type: ignore[override]
        stored = None if self.samples is None else self.samples.domain
        return None if stored is None else stored._dimension

    def _samples(self, like: Tensor) -> tuple[Tensor, Domain] | None:
        if self.samples is None:
            return None
        if self.samples.values.device != like.device:
            raise ValueError(
                f"the basis is on {self.samples.values.device} but the function is on "
                f"{like.device}. Move the basis with .to(device)."
            )
        return self.samples.values, self.samples.own_domain()

    def _evaluate(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        assert self.function is not None
        values = call_at_coordinates(self, partial(call_on_copies, self.function), [x], [], dtype)
        check_real("the result of the basis's function", values)
        if values.shape != (*x.shape[:-1], *self.shape):
            raise ValueError(
                f"the basis's function returned shape {tuple(values.shape)} for coordinates "
                f"{tuple(x.shape)}, but it must map (..., d) to (..., {self.shape[0]})."
            )
        return values.mT.to(dtype)


class _Stack(nn.Module):
    def __init__(self, functions: Sequence[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        if not all(callable(f) for f in functions):
            raise TypeError(f"functions is {functions!r}, but every entry must be callable.")
        self.functions = list(functions)
        self.trained = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([f(x.clone()).reshape(x.shape[:-1]) for f in self.functions], -1)


def _weighted_rows(name: str, functions: Tensor, domain: Domain) -> tuple[Tensor, Tensor]:
    """The functions times the root of the weights, as float64 rows, and that root."""
    check_function(functions, domain, name)
    check_one_mesh(name, domain)
    rows = domain._masked(functions.detach()).double()
    if holds(rows.isfinite()) is False:
        raise ValueError(f"{name} contains NaN or infinity. Give such points the weight 0.")
    root = domain._measure(rows).detach().flatten().sqrt()
    return rows.flatten(2).flatten(0, 1) * root, root


def _check_rank(name: str, singular: Tensor, size: int, dtype: torch.dtype) -> None:
    rank = int((singular > singular[:1].sum() * max(torch.finfo(dtype).eps, 1e-14)).sum())
    if rank < size:
        raise ValueError(
            f"{name} spans {rank} independent functions on this domain, fewer than the {size} "
            f"asked for. Keep at most {rank}."
        )
