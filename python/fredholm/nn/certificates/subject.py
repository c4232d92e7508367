"""An ordinary layer on its domain, as a float64 copy, and the check of a witness."""

import torch
from torch import Tensor, nn

from ..._common.user_code import call_on_copies, is_exactly
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_function
from ...ops import norm
from ...ops.modules import snapshot
from ..inputs import takes_domain
from ..operator_layer import OperatorLayer
from .certificate import Pair
from .operators import activation_of
from .spaces import Nodes, Space, Span, noise


class Subject:
    """If the layer is an `OperatorLayer` with a known `activation`, then `operator_layer` and
    `inner` are the layer without it. Otherwise they are None and the layer.
    """

    def __init__(
        self,
        layer: nn.Module,
        domain: Domain,
        channels: int,
        like: Tensor,
        span: Basis | None,
        radius: float | None,
    ) -> None:
        self.layer = self.inner = _in_float64(layer)
        self.operator_layer: OperatorLayer | None = None
        self.domain, self.radius, self.like = domain, radius, like.double()
        self.space: Space = (
            Nodes(domain, channels, self.like)
            if span is None
            else Span(span, domain, channels, self.like)
        )
        self.activation: tuple[str, float] = ("identity", 0.0)
        if (parts := split_activation(self.layer)) is not None:
            self.operator_layer, self.activation = parts
            self.inner = self.operator_layer
        # The first call also checks that the layer suits the domain.
        probes = domain._masked(noise(like, 2, channels, *domain.shape))
        self.doubt = self._doubt(probes, run(snapshot(layer, Tensor.clone), probes, domain))

    def _doubt(self, probes: Tensor, images: Tensor) -> str | None:
        """Why the copy cannot stand for the layer, if it cannot."""
        try:
            precise = run(self.layer, probes.double(), self.domain)
        except (RuntimeError, TypeError):
            return "it closes over tensors that are not float64. Convert them, and the layer"
        error = (precise - images).diff(dim=0).norm()
        if error > 1e-4 * precise.diff(dim=0).norm() + 1e-5 * precise.norm():
            return (
                "it is random, or has a jump on a node, so that a float64 copy gives other values"
            )
        return None

    def before_activation(self, u: Tensor) -> Tensor:
        return run(self.inner, u, self.domain)

    def confirms(self, pair: Pair) -> bool:
        """Whether the inputs are allowed, differ clearly, and collide within rounding."""
        both = torch.cat(pair)
        sizes, gap = norm(both, self.domain), norm(pair[0] - pair[1], self.domain)
        if not gap > 1e-4 * sizes.max() or (self.radius and sizes.max() > self.radius):
            return False
        # An activation that saturates would hide a difference.
        is_injective = is_injective_activation(*self.activation)
        images = run(self.inner if is_injective else self.layer, both, self.domain)
        probe = self.space.function(noise(self.like, 1, self.space.size))
        probe = pair[0] + probe * sizes.max() / norm(probe, self.domain)
        scale = norm(self.before_activation(torch.cat([both, probe])), self.domain).max()
        return bool(norm(images[:1] - images[1:], self.domain) <= 1e-11 * scale)


def _in_float64(layer: nn.Module) -> nn.Module:
    def precise(t: Tensor) -> Tensor:
        is_inexact = t.is_floating_point() or t.is_complex()
        dtype = torch.promote_types(t.dtype, torch.float64) if is_inexact else t.dtype
        return t.detach().to(dtype, copy=True)

    copy = snapshot(layer, precise)
    for part in copy.modules():
        if not isinstance(part, torch.jit.ScriptModule):  # which is not copied
            vars(part).update(
                {k: precise(t) for k, t in vars(part).items() if isinstance(t, Tensor)}
            )
    return copy


def run(module: nn.Module, u: Tensor, domain: Domain) -> Tensor:
    out = call_on_copies(module, *((u, domain) if takes_domain(module) else (u,)))
    check_function(out, domain, "the output of layer")
    return domain._masked(out)


def split_activation(layer: nn.Module) -> tuple[OperatorLayer, tuple[str, float]] | None:
    """An `OperatorLayer` without its activation, and that, if it is a known one."""
    if not is_exactly(layer, OperatorLayer):
        return None
    if (activation := activation_of(layer)) is None:
        return None
    inner = snapshot(layer)
    del inner.activation  # which may be a module
    inner.activation = "identity"
    return inner, activation


def is_injective_activation(name: str, slope: float) -> bool:
    return name in ("identity", "tanh", "sigmoid") or (name == "leaky_relu" and slope > 0)
