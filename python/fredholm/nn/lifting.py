"""The pointwise ends of a model: its input with the coordinates, and the networks that follow."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._common.checks import check_count, check_flag, check_parameter, holds, widened, working_dtype
from .._common.module import Module, State
from .._common.user_code import is_exactly
from ..domains import Domain
from ..ops.dispatch.narrow import is_narrow
from ..ops.dispatch.precision import requested_precision, without_autocast
from ..ops.pointwise.mlp import mlp
from .conditioning import checked_condition, embedded, embedding
from .inputs import check_input, first_parameter, no_channels

_SCALING = "coordinate_scaling"  # its key in a checkpoint
_SWAMPING = 1000  # times the input, or 1


class PointwiseNetwork(nn.Module):
    """Linear, GELU, linear over the channels of (batch, channels, *shape)."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Linear(in_channels, hidden_channels)
        self.second = nn.Linear(hidden_channels, out_channels)

    def forward(self, u: Tensor, *, narrows: bool = False) -> Tensor:
        """With `narrows`, its result is in bfloat16."""
        if (tensors := self._plain_parameters()) is None:
            return self._as_written(u)
        check_parameter(u, tensors[0], "the layer")
        weight1, bias1, weight2, bias2 = map(widened, tensors)
        options = ("gelu", 0.0, requested_precision(u), narrows)
        with without_autocast(u.device) if is_narrow(u) else nullcontext():
            return mlp(u, weight1, bias1, weight2, bias2, *options)

    def _plain_parameters(self) -> tuple[Tensor, ...] | None:
        """Both weights with their biases, unless a layer must be called as written."""
        first, second = self.first, self.second
        if not (is_exactly(first, nn.Linear) and is_exactly(second, nn.Linear)):
            return None
        tensors = (first.weight, first.bias, second.weight, second.bias)
        return None if any(t is None for t in tensors) else tensors

    def _as_written(self, u: Tensor) -> Tensor:
        like = first_parameter(self, otherwise=u)
        check_parameter(u, like, "the layer")
        hidden = nn.functional.gelu(self.first(u.movedim(1, -1).to(like.dtype, copy=True)))
        return self.second(hidden).movedim(-1, 1).to(u.dtype).contiguous()


class LiftedModel(Module):
    """A model whose `lifting` reads u and its coordinates.

    Left to itself, it scales the coordinates where the domain has bounds. The first training step
    in which that matters fixes the choice, so that a trained model is one function.
    """

    lifting: PointwiseNetwork
    _reads_directions = False  # which have no unit or origin to take out

    def __init__(
        self,
        in_channels: int,
        dimension: int,
        scale_coordinates: bool | None,
        *,
        coordinates: bool,
        condition_features: int,
    ) -> None:
        super().__init__()
        check_flag("coordinates", coordinates)
        self.in_channels = check_count("in_channels", in_channels, least=0)
        self.dimension, self.coordinates = check_count("dimension", dimension), coordinates
        self.condition_features = check_count("condition_features", condition_features, least=0)
        self.scale_coordinates = scale_coordinates
        if in_channels == 0 and not coordinates:
            raise ValueError(
                "in_channels is 0 and coordinates is False, so there is no input. Keep one."
            )

    def _build_ends(self, width: int) -> None:
        inputs = self.in_channels + self.dimension * self.coordinates
        self.lifting = PointwiseNetwork(inputs, 2 * width, width)
        if self.condition_features:
            self.embedding = embedding(self.condition_features, width)

    def _given(self, u: Tensor | None, domain: Domain | None, condition: Tensor | None) -> Tensor:
        if u is None and self.in_channels == 0:
            return no_channels(domain, condition, first_parameter(self, torch.empty(0)))
        check_input(u, self.in_channels, u)
        assert u is not None
        return u

    def _embedded(self, condition: Tensor | None, u: Tensor) -> dict[str, Tensor]:
        """The layers' keywords."""
        condition = checked_condition(condition, self.condition_features, u)
        return {} if condition is None else {"condition": embedded(self.embedding, condition)}

    @property
    def scale_coordinates(self) -> bool | None:
        """As given, or as training or a checkpoint has decided. None while that is open."""
        return self._scales

    @scale_coordinates.setter
    def scale_coordinates(self, value: bool | None) -> None:
        if value is not None:
            check_flag("scale_coordinates", value)
        self._scales, self._is_given = value, value is not None

    def _lifted(self, u: Tensor, domain: Domain, **options: bool) -> Tensor:
        if domain._dimension != self.dimension:
            raise ValueError(
                f"domain has {domain._dimension} dimensions but the model was built for "
                f"{self.dimension}. Build it with dimension={domain._dimension}."
            )
        if not self.coordinates:
            return self.lifting(domain._masked(widened(u)), **options)
        scales = self._scales
        if scales is None:
            scales = domain.bounds is not None and not self._reads_directions
        points = _in_unit_box(domain, u) if scales else domain._coordinates(u)
        if self._scales is None:
            points = points if scales else _unless_swamping(points, domain._masked(u))
            is_training = self.training and torch.is_grad_enabled()
            is_unit_box = domain.bounds == ((0.0, 1.0),) * self.dimension
            if is_training and not is_unit_box and not torch.compiler.is_exporting():
                self._scales = scales
        coordinates = points.mT.unflatten(2, domain.shape)
        v = torch.cat([widened(u), coordinates.expand(u.shape[0], *coordinates.shape[1:])], 1)
        return self.lifting(domain._masked(v), **options)

    def _meaning(self) -> dict[str, Any]:
        return {
            "in_channels": self.in_channels,
            "dimension": self.dimension,
            "coordinates": self.coordinates,
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The choice is a sign, since a running mean of checkpoints begins while it is open."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        sign = {None: 0.0, True: 1.0, False: -1.0}[self._scales]
        destination[prefix + _SCALING] = torch.tensor([sign], dtype=torch.float32, device="cpu")

    def _conflicts(self, state: State, prefix: str) -> Iterator[tuple[str, Any, Any]]:
        yield from super()._conflicts(state, prefix)
        if self._is_given and (saved := _saved_choice(state, prefix)) not in (None, self._scales):
            yield "scale_coordinates", saved, self._scales

    def _prepare_for(self, state: State, prefix: str) -> None:
        if not self._is_given and prefix + _SCALING in state:
            self._scales = _saved_choice(state, prefix)
        elif not self._is_given and any(key.startswith(f"{prefix}lifting.") for key in state):
            self._scales = False  # the default of formats 0.1 and 0.2, which do not record it
        state.pop(prefix + _SCALING, None)
        super()._prepare_for(state, prefix)


def _saved_choice(state: State, prefix: str) -> bool | None:
    sign = float(state.get(prefix + _SCALING, 0))
    return None if sign == 0 else sign > 0


def _unless_swamping(points: Tensor, u: Tensor) -> Tensor:
    """Where values cannot be read, such points become NaN."""
    if 0 in (points.numel(), u.numel()):
        return points
    largest, size = (widened(t.detach()).abs().flatten().amax(0) for t in (points, u))
    is_harmless = ~(largest > _SWAMPING * size.clamp(min=1))
    if (verdict := holds(is_harmless)) is False:
        raise ValueError(
            f"domain has coordinates up to {largest:.3g}, which would swamp the input, and nothing "
            "tells the model how to scale them. Give the domain bounds=(low, high), or move the "
            "points near the origin. On a sphere, use unit vectors."
        )
    return points if verdict else points.where(is_harmless, torch.nan)


def _in_unit_box(domain: Domain, like: Tensor) -> Tensor:
    """(1 or batch, n, d). They are rounded only after the shift, so a far box keeps its digits."""
    if domain.bounds is None:
        raise ValueError(
            "domain has bounds=None, but scale_coordinates is True, as given or from training on a "
            "box. Use fh.Points(points, weights, bounds=(low, high))."
        )
    if all(pair == (0, 1) for pair in domain.bounds):
        return domain._coordinates(like)
    points = domain._coordinates(like if like.is_mps else like.new_empty(0, dtype=torch.float64))
    axes = zip(points.unbind(2), domain.bounds, strict=True)
    scaled = torch.stack([(x - low) / (high - low) for x, (low, high) in axes], 2)
    return scaled.to(working_dtype(like.dtype))
