"""`certify`: which argument applies to which layer."""

import dataclasses

import torch
from torch import Tensor, nn

from ..._common.checks import check_positive, working_dtype
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_domain, check_one_mesh
from ...ops import norm
from ...ops.coefficients.analysis import check_basis
from ...ops.pointwise.activation import activate
from ...ops.pointwise.linear import linear
from ...solvers.setting import eager, iterating
from ..inputs import channels_of
from .certificate import Certificate, Pair, proved, refuted, times, unknown
from .collisions import MOST_SEARCHED, preimages, search
from .linear import Affine, affine_of, is_linear
from .networks import activation_bound, unwrapped
from .nonlinear import is_coercive, proof
from .operators import certifies_itself, operator_bound
from .relu import judge_relu
from .spaces import Nodes, span_name
from .subject import Subject, is_injective_activation, run


@eager
def certify(
    layer: nn.Module,
    domain: Domain,
    *,
    span: Basis | None = None,
    radius: float | None = None,
    in_channels: int | None = None,
) -> Certificate:
    """Proves that a layer is injective on this domain, refutes it, or says that it cannot tell.

    The invertible layers of `fh.nn` prove it themselves. `FiniteRank`, `KernelIntegral` and
    `OperatorLayer` are judged by singular values, directed spanning sets, contraction or causality.
    For any other module of (u, domain) or (u), there is only a search for a collision.

    Args:
        span: judge only the inputs in the span of this basis.
        radius: judge only the inputs whose L2 norm is at most this.
        in_channels: needed only if `layer` has no such attribute.

    >>> layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 2, fh.bases.Cosine(4)), activation="relu")
    >>> found = fh.certify(layer, fh.Grid(16, rule="midpoint"))
    >>> found.verdict, torch.equal(layer(found.witness[0]), layer(found.witness[1]))
    ('refuted', True)
    """
    if not isinstance(layer, nn.Module):
        raise TypeError(f"layer is {layer!r}, but it must be a module.")
    check_domain("domain", domain)
    if span is not None:
        check_basis(span)
    radius = None if radius is None else check_positive("radius", radius)
    layer = unwrapped(layer)
    for name, parameter in layer.named_parameters():
        if not parameter.isfinite().all():
            raise ValueError(f"layer's {name} contains NaN or infinity. Restore or retrain it.")
    first = next((p for p in layer.parameters() if p.is_floating_point()), None)
    like = domain.weights.new_empty(0) if first is None else first.new_empty(0)
    like = like.to(working_dtype(like.dtype))
    with iterating(like):
        return certificate_of(layer, domain, like, in_channels, span, radius)


def certificate_of(
    layer: nn.Module,
    domain: Domain,
    like: Tensor,
    in_channels: int | None,
    span: Basis | None,
    radius: float | None,
) -> Certificate:
    """`certify` after its checks, without gradients."""
    if certifies_itself(layer):
        return layer._certify_within(domain, like, span, radius)  # type: ignore[operator]
    channels = channels_of(layer, "in_channels", in_channels)
    check_one_mesh("the inputs of a judged layer", domain)
    subject = Subject(layer, domain, channels, like, span, radius)
    if subject.doubt is not None:
        return unknown(subject.doubt)
    found = _verdict(subject)
    if found.witness is not None:
        first, second = (u.to(like.dtype) for u in found.witness)
        found = dataclasses.replace(found, witness=(first, second))
    if found.verdict in ("refuted", "unknown"):
        is_onto = (
            (span, radius) == (None, None)
            and _is_homeomorphism(*subject.activation)
            and subject.operator_layer is not None
            and is_coercive(subject.operator_layer, domain, subject.like)
        )
        upper = operator_bound(subject.layer, domain, subject.like) * (1 + 1e-9)
        return dataclasses.replace(found, upper=upper, surjective=is_onto or None)
    if span is None:
        return found
    scope = " in ".join([*filter(None, [found.scope]), span_name(span)])
    return dataclasses.replace(found, verdict="injective", surjective=None, scope=scope)


def _verdict(subject: Subject) -> Certificate:
    layer, (name, slope) = subject.operator_layer, subject.activation
    integral = subject.inner if layer is None else layer.integral
    is_affine = is_linear(integral, subject.space)
    affine = affine_of(subject.inner, subject.space) if is_affine else None
    before = None  # the activation
    if affine is not None and affine.bounds[0] > 0:
        verdict = "bijective" if affine.is_square else "injective"
        before = proved(verdict, *affine.bounds, "singular values", subject.like)
    elif layer is not None:
        before = proof(layer, subject.domain, subject.like)
    if affine is not None and before is None:
        direction = affine.weakest()
        direction = direction * (subject.radius or 2) / 2 / norm(direction, subject.domain)
        if subject.confirms(pair := (torch.zeros_like(direction), direction)):
            return refuted(pair, "the linear part is singular")
        return unknown("the least singular value is too near 0 to tell")
    if affine is not None and name == "relu":
        return judge_relu(subject, affine)

    if not is_injective_activation(name, slope):
        if (folded := _folded(subject, affine)) is not None and subject.confirms(folded):
            return refuted(folded, f"{name} takes values twice")
    elif before is not None:
        is_onto = _is_homeomorphism(name, slope)
        least = min(1, slope) if name == "leaky_relu" else float(is_onto)
        verdict = before.verdict if is_onto else "injective"
        upper = times(before.upper, activation_bound(name, slope))
        return proved(verdict, before.lower * least, upper, before.reason, subject.like)
    return _searched(subject)


def _is_homeomorphism(name: str, slope: float) -> bool:
    return name == "identity" or (name == "leaky_relu" and slope > 0)


def _folded(subject: Subject, affine: Affine | None) -> Pair | None:
    """If the layer is square, the inputs that give two constants on which the activation agrees."""
    layer, space, (name, slope) = subject.operator_layer, subject.space, subject.activation
    if layer is None or layer.in_channels != layer.out_channels or not isinstance(space, Nodes):
        return None
    near, far = subject.like.new_tensor([0.5 * -slope if name == "leaky_relu" else -0.3, -0.5])
    if name not in ("relu", "leaky_relu"):  # bisection beyond the minimum, which lies above -1.3
        far, step = far - 0.8, 8.0
        for _ in range(60):
            step /= 2
            far = far - step * (activate(far - step, name, 0) < activate(near, name, 0))
    ones = space.domain._masked(subject.like.new_ones(1, space.channels, *space.domain.shape))
    if affine is not None:
        return affine.solve(near * ones), affine.solve(far * ones)
    # Without W, the equation is of the second kind, which suits Newton's method with GMRES.
    undo = torch.eye(space.channels).to(ones)
    undo = torch.linalg.pinv(layer.weight) if isinstance(layer.weight, Tensor) else undo
    targets = linear(torch.cat([near * ones, far * ones]), undo)
    found = preimages(lambda u: linear(subject.before_activation(u), undo), targets, targets, space)
    first, second = found.value.view(targets.shape).split(1)
    return first, second


def _searched(subject: Subject) -> Certificate:
    space = subject.space
    if not isinstance(space, Nodes) or space.size > MOST_SEARCHED:
        return unknown(
            f"no proof applies, and the search for a collision needs at most {MOST_SEARCHED} "
            "unknowns and no span"
        )
    module = subject.inner if is_injective_activation(*subject.activation) else subject.layer
    for pair in search(lambda u: run(module, u, subject.domain), space):
        if subject.confirms(pair):
            return refuted(pair, "Newton's method found a collision")
    return unknown("no proof applies, and a search found no collision")
