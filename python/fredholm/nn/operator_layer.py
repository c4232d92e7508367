"""One layer of a neural operator."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..domains import Domain, resample
from ..domains.checks import check_count, widened
from ..domains.domain import check_function, check_query
from ..ops.activation import activate, activation_code
from ..ops.layer import layer
from .finite_rank import FiniteRank
from .inputs import check_input


class OperatorLayer(nn.Module):
    """activation(W u + K u + b), with the sums, the product and the activation in one pass.

    Args:
        integral: K, any module called as (u, domain, query). A `FiniteRank` is expanded inside the
            same pass, so its forward hooks do not run.
        in_channels, out_channels: needed only if `integral` has no such attributes.
        activation: identity, relu, leaky_relu, gelu, gelu_tanh, silu, tanh or sigmoid; or any
            callable, which takes a pass of its own.
        negative_slope: of leaky_relu.
        weight: None for a trained matrix, or a module from coordinates (..., d) to W(x), as
            (..., out, in) or (..., out * in).
        bias: True for a trained vector, False for none, or a module from (..., d) to (..., out).

    With a `query`, W acts on u resampled onto it.

    >>> layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(3, 5, fh.bases.Cosine(8)), activation="tanh")
    >>> layer(torch.randn(2, 3, 50)).shape
    torch.Size([2, 5, 50])
    """

    weight: Tensor | nn.Module
    bias: Tensor | nn.Module | None

    def __init__(
        self,
        integral: nn.Module,
        in_channels: int | None = None,
        out_channels: int | None = None,
        *,
        activation: str | Callable[[Tensor], Tensor] = "gelu",
        negative_slope: float = 0.01,
        weight: nn.Module | None = None,
        bias: bool | nn.Module = True,
    ) -> None:
        super().__init__()
        if not isinstance(integral, nn.Module):
            raise TypeError(
                f"integral is {integral!r}, but it must be a module, such as fh.nn.FiniteRank."
            )
        if not callable(activation):
            activation_code(activation)
        if not isinstance(weight, nn.Module | None):
            raise TypeError(
                f"weight is {weight!r}, but it must be None or a module of the coordinates."
            )
        if not isinstance(bias, bool | nn.Module):
            raise TypeError(
                f"bias is {bias!r}, but it must be True, False or a module of the coordinates."
            )
        self.integral = integral
        self.in_channels = _channels(integral, "in_channels", in_channels)
        self.out_channels = _channels(integral, "out_channels", out_channels)
        self.activation = activation
        self.negative_slope = float(negative_slope)
        self.weight = (
            nn.Parameter(torch.empty(self.out_channels, self.in_channels))
            if weight is None
            else weight
        )
        if isinstance(bias, nn.Module):
            self.bias = bias
        else:
            self.bias = nn.Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """W carries the signal through the depth at first, so it gets He's variance."""
        if isinstance(self.weight, Tensor):
            nn.init.kaiming_uniform_(self.weight)
        if isinstance(self.bias, Tensor):
            nn.init.uniform_(self.bias, -(self.in_channels**-0.5), self.in_channels**-0.5)

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        integral = self.integral
        check_input(u, self.in_channels, self.weight if isinstance(self.weight, Tensor) else u)
        if isinstance(integral, FiniteRank):
            domain = integral._checked_domain(u, domain)
        elif domain is not None:
            check_function(u, domain)
        elif (
            query is not None
            or isinstance(self.weight, nn.Module)
            or isinstance(self.bias, nn.Module)
        ):
            raise ValueError(
                "domain is None, but a query, W(x) and b(x) need it. Pass the domain of u."
            )

        x = skip = widened(u if domain is None else domain._masked(u))
        target = domain if query is None else query
        if domain is not None and query is not None:
            check_query(u, domain, query)
            skip = resample(x, domain, query)
        spec = ""
        if (
            type(integral) is FiniteRank
            and isinstance(self.weight, Tensor)
            and not isinstance(self.bias, nn.Module)
        ):
            assert domain is not None and target is not None
            spec = integral._expansion(domain, target)
            if spec:
                term = integral._mixed(x, domain)
        if not spec:
            term = integral(
                x if isinstance(integral, FiniteRank) else x.to(u.dtype), domain, query
            ).to(x.dtype)
            if term.shape != (x.shape[0], self.out_channels, *skip.shape[2:]):
                raise ValueError(
                    f"the integral returned shape {tuple(term.shape)}, but the layer has "
                    f"out_channels={self.out_channels} on points of shape {tuple(skip.shape[2:])}."
                )
        out = self._combine(skip, term, spec, target)
        return (self.activation(out) if callable(self.activation) else out).to(u.dtype)

    def extra_repr(self) -> str:
        return "" if isinstance(self.activation, nn.Module) else f"activation={self.activation!r}"

    def _combine(self, u: Tensor, term: Tensor, spec: str, where: Domain | None) -> Tensor:
        name = self.activation if isinstance(self.activation, str) else "identity"
        bias = (
            widened(self.bias) if isinstance(self.bias, Tensor) else u.new_zeros(self.out_channels)
        )
        if isinstance(self.bias, nn.Module):
            term = term + _field("bias", self.bias, where, u, (self.out_channels,))
        if isinstance(self.weight, Tensor):
            return layer(u, widened(self.weight), bias, term, spec, name, self.negative_slope)
        matrices = _field("weight", self.weight, where, u, (self.out_channels, self.in_channels))
        z = (
            torch.einsum("boi...,bi...->bo...", matrices, u)
            + term
            + bias.view(-1, *[1] * (u.dim() - 2))
        )
        return activate(z, name, self.negative_slope)


def _channels(integral: nn.Module, name: str, given: int | None) -> int:
    own = getattr(integral, name, None)
    if given is None and own is None:
        raise ValueError(f"{name} is None, and {type(integral).__name__} has no {name}. Pass it.")
    if given is not None and own is not None and given != own:
        raise ValueError(f"{name} is {given!r}, but the integral has {name}={own}. Leave it out.")
    return check_count(name, own if given is None else given)


def _field(
    name: str, module: nn.Module, where: Domain | None, like: Tensor, shape: tuple[int, ...]
) -> Tensor:
    """A module of the coordinates, as (1 or batch, *shape, *where.shape)."""
    assert where is not None
    x = where._coordinates(like)
    values = module(x)
    if values.shape[:2] != x.shape[:2] or tuple(values.shape[2:]) not in (
        shape,
        (math.prod(shape),),
    ):
        raise ValueError(
            f"the {name} module returned shape {tuple(values.shape)} for coordinates "
            f"{tuple(x.shape)}, but it must give {shape} at each point."
        )
    return values.to(like.dtype).flatten(2).mT.reshape(x.shape[0], *shape, *where.shape)
