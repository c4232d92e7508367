"""One layer of a neural operator."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._common.checks import check_count, check_parameter, check_real, widened
from .._common.module import Module, activation_name
from .._common.user_code import is_exactly
from ..domains import Domain
from ..domains.domain import check_function, check_query
from ..ops.coefficients.analysis import checked_domain
from ..ops.coefficients.groups import groups_of
from ..ops.dispatch.narrow import is_narrow
from ..ops.dispatch.precision import requested_precision, without_autocast
from ..ops.integral import Neighbors
from ..ops.pointwise.activation import activate, activation_code
from ..ops.resampling import resample
from ..ops.spectral.layer import layer
from ..ops.spectral.whole import Specs, operator_layer
from .conditioning import checked_condition, modulated, modulation_of
from .fields import field
from .finite_rank import FiniteRank
from .inputs import channels_of, check_input
from .kernel_integral import KernelIntegral


class OperatorLayer(Module):
    """activation(W u + K u + b), with the sums, the product and the activation in one pass.

    Args:
        integral: K, any module called as (u, domain, query). A `FiniteRank` is expanded inside the
            same pass, unless it has hooks or a `forward` of its own.
        in_channels, out_channels: needed only if `integral` has no such attributes.
        activation: identity, relu, leaky_relu, gelu, gelu_tanh, silu, tanh or sigmoid; or any
            callable, which takes a pass of its own.
        negative_slope: of leaky_relu.
        weight: None for a trained matrix, or a module from coordinates (..., d) to W(x), as
            (..., out, in) or (..., out * in).
        bias: True for a trained vector, False for none, or a module from (..., d) to (..., out).
        condition_features: how many numbers a call passes as `condition`, (batch, features). A
            linear map of them gives each channel of K u a scale and a shift.

    With a `query`, W acts on u resampled onto it. A call may pass `neighbors` and `edge_values`,
    which go to the integral.

    >>> layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(3, 5, fh.bases.Cosine(8)), activation="tanh")
    >>> layer(torch.randn(2, 3, 50)).shape
    torch.Size([2, 5, 50])
    """

    weight: Tensor | nn.Module
    bias: Tensor | nn.Module | None

    _is_inside = False  # a model, whose next step masks the absent points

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
        condition_features: int = 0,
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
        self.in_channels = channels_of(integral, "in_channels", in_channels)
        self.out_channels = channels_of(integral, "out_channels", out_channels)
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
        self.condition_features = check_count("condition_features", condition_features, least=0)
        if condition_features:
            self.modulation = nn.Linear(condition_features, 2 * self.out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """W carries the signal through the depth at first, so it gets He's variance."""
        if isinstance(self.weight, Tensor):
            nn.init.kaiming_uniform_(self.weight)
        if isinstance(self.bias, Tensor):
            nn.init.uniform_(self.bias, -(self.in_channels**-0.5), self.in_channels**-0.5)

    def forward(
        self,
        u: Tensor,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        neighbors: Neighbors | None = None,
        edge_values: Tensor | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        graph = {"neighbors": neighbors, "edge_values": edge_values}
        x, domain, modulation = self._checked(u, domain, query, graph, condition)
        target = domain if query is None else query
        if query is None and modulation is None and (specs := self._specs(domain)):
            assert isinstance(self.weight, Tensor) and isinstance(self.integral, FiniteRank)
            precision, weight = requested_precision(x), widened(self.weight)
            stays_narrow = precision == "bfloat16" and is_narrow(x)
            tensors = (widened(self.integral.weight), weight, self._constant(self.bias, weight))
            options = (self._fused_activation, self.negative_slope, Specs(*specs, precision))
            with without_autocast(x.device) if stays_narrow else nullcontext():
                out = operator_layer(x if stays_narrow else widened(x), *tensors, *options)[0]
            return self._finished(out, u, domain)
        x = widened(x)
        skip = x if domain is None or query is None else resample(x, domain, query)
        term, spec = self._term(x, u.dtype, domain, query, graph, modulation)
        return self._finished(self._combine(skip, term, spec, target), u, target)

    @property
    def _has_fields(self) -> bool:
        return isinstance(self.weight, nn.Module) or isinstance(self.bias, nn.Module)

    @property
    def _fused(self) -> FiniteRank | None:
        """The integral, if the layer's own pass can expand it."""
        integral = self.integral
        return integral if is_exactly(integral, FiniteRank) and not self._has_fields else None

    def _specs(self, domain: Domain | None) -> tuple[str, str] | None:
        """Those of its transforms, if it is one op on that domain."""
        fused = self._fused
        return None if fused is None or domain is None else fused._specs(domain, domain)

    def _checked(
        self,
        u: Tensor,
        domain: Domain | None,
        query: Domain | None,
        graph: dict[str, Any],
        condition: Tensor | None,
    ) -> tuple[Tensor, Domain | None, Tensor | None]:
        """u without its absent points, its domain, and the scales and shifts."""
        integral, weight = self.integral, self.weight
        names = [name for name, given in graph.items() if given is not None]
        if names and isinstance(integral, FiniteRank):
            raise TypeError(
                f"{' and '.join(names)} given, but the layer's integral is a FiniteRank, which has "
                "no edges. Build the layer on fh.nn.KernelIntegral."
            )
        if is_exactly(integral, FiniteRank):
            domain = integral._checked_domain(u, domain)
        else:
            domain = self._checked_domain(u, domain, needed=query is not None or self._has_fields)
        if isinstance(weight, Tensor):
            check_parameter(u, weight, "the layer")
        if domain is not None and query is not None:
            check_query(u, domain, query)
        condition = checked_condition(condition, self.condition_features, u)
        modulation = None if condition is None else modulation_of(self.modulation, condition)
        return u if domain is None else domain._masked(u), domain, modulation

    def _term(
        self,
        x: Tensor,
        dtype: torch.dtype,
        domain: Domain | None,
        query: Domain | None,
        graph: dict[str, Any],
        modulation: Tensor | None,
    ) -> tuple[Tensor, str]:
        """K u, or its spectrum with the spec that expands it. That takes a modulation for free."""
        integral, fused, target = self.integral, self._fused, domain if query is None else query
        if fused is not None and domain is not None and target is not None:
            if (spec := fused._expansion(domain, target)) and modulation is None:
                return fused._mixed(x, domain), spec
            groups = groups_of(fused.basis, fused.coupling)
            one = groups.of_one(fused._frame(domain), x) if spec else None
            if one is not None and modulation is not None:
                return modulated(fused._mixed(x, domain), modulation, one), spec
        # Any module but ours may work in place, on what is the caller's u and W's input.
        is_ours = is_exactly(integral, FiniteRank) or is_exactly(integral, KernelIntegral)
        given = x.to(x.dtype if isinstance(integral, FiniteRank) else dtype, copy=not is_ours)
        term = integral(given, domain, query, **{k: v for k, v in graph.items() if v is not None})
        check_real("the integral's result", term)
        shape = tuple(x.shape[2:] if query is None else query.shape)
        if term.shape != (x.shape[0], self.out_channels, *shape):
            raise ValueError(
                f"the integral returned shape {tuple(term.shape)}, but the layer has "
                f"out_channels={self.out_channels} on points of shape {shape}."
            )
        term = term.to(x.dtype)
        return term if modulation is None else modulated(term, modulation), ""

    def extra_repr(self) -> str:
        return "" if isinstance(self.activation, nn.Module) else f"activation={self.activation!r}"

    def _meaning(self) -> dict[str, Any]:
        is_leaky = self.activation == "leaky_relu"
        activation = nn.LeakyReLU(self.negative_slope) if is_leaky else self.activation
        name, _, slope = activation_name(activation).partition("leakyrelu ")
        if slope:
            return {"activation": "leaky_relu", "negative_slope": float(slope)}
        return {"activation": name}

    def _checked_domain(self, u: Tensor, domain: Domain | None, needed: bool) -> Domain | None:
        check_input(u, self.in_channels, u)
        if domain is not None:
            check_function(u, domain, sharded=True)
        elif isinstance(self.integral, FiniteRank):
            return checked_domain(u, self.integral.basis, domain)
        elif needed:
            raise ValueError(
                "domain is None, but a query, W(x) and b(x) need it. Pass the domain of u."
            )
        return domain

    @property
    def _fused_activation(self) -> str:
        return self.activation if isinstance(self.activation, str) else "identity"

    def _finished(self, out: Tensor, u: Tensor, where: Domain | None) -> Tensor:
        out = self.activation(out) if callable(self.activation) else out
        out = out if where is None or self._is_inside else where._masked(out)
        return out if out.dtype == u.dtype else out.to(u.dtype)

    def _constant(self, bias: Tensor | nn.Module | None, like: Tensor) -> Tensor:
        return widened(bias) if isinstance(bias, Tensor) else like.new_zeros(self.out_channels)

    def _combine(self, u: Tensor, term: Tensor, spec: str, where: Domain | None) -> Tensor:
        name, bias = self._fused_activation, self._constant(self.bias, u)
        if isinstance(self.bias, nn.Module):
            term = term + field("bias", self.bias, where, u, (self.out_channels,))
        if isinstance(self.weight, Tensor):
            options = (spec, name, self.negative_slope, requested_precision(u))
            return layer(u, widened(self.weight), bias, term, *options)
        matrices = field("weight", self.weight, where, u, (self.out_channels, self.in_channels))
        z = (
            torch.einsum("boi...,bi...->bo...", matrices, u)
            + term
            + bias.view(-1, *[1] * (u.dim() - 2))
        )
        return activate(z, name, self.negative_slope)
