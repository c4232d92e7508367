"""Coupling layers, over channels or over modes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_positive, check_real, holds
from ..._common.module import State
from ..._common.saved import whole_numbers
from ...bases import Basis
from ...domains import Domain
from ...ops.coefficients.analysis import check_basis
from ...ops.coefficients.modes import Modes
from ...ops.dispatch import paths
from ...ops.dispatch.torch_state import is_eager
from ...ops.modules import snapshot, widened_module
from ..certificates.certificate import Certificate, proved
from ..certificates.networks import Unbounded, network_bound
from ..certificates.operators import operator_bound
from ..inputs import takes_domain, takes_keyword
from .base import Invertible, Pushed
from .bounded import Memo


class Coupling(Invertible):
    """Keeps one part of u, and adds an operator of that part to the other.

    Args:
        operator: any deterministic module that treats each sample by itself. Over channels, it maps
            the kept channels to the changed ones, as (u, domain) or (u). Over modes, one that takes
            a domain maps u without its changed modes to as many channels, of which those modes are
            taken; any other maps the kept coordinates, (batch, kept), to the changed ones.
        keep: booleans, True for what is kept: (channels,), or (channels, *basis.shape).
        basis: couple its modes, orthonormalised on the domain. The rest of u is kept.
        max_log_scale: also multiply the changed part, by a factor within exp(±max_log_scale). The
            operator then gives twice the outputs: the shifts, and then what sets the factors. Such
            a layer has no Lipschitz bounds.

    A call, `inverse` and `log_jacobian` take a `condition`, (batch, features). An operator with an
    argument of that name gets it there. Any other gets it after its input, as further features or
    as constant channels.

    >>> layer = fh.nn.Coupling(fh.nn.NeuralOperator(1, 1, 8, fh.bases.Cosine(4)), [True, False])
    >>> u = torch.randn(3, 2, 20)
    >>> torch.allclose(layer.inverse(layer(u)), u, atol=1e-5)
    True
    """

    _takes_condition = True
    keep: Tensor  # flat, and of floats, since averages of weights corrupt integers

    def __init__(
        self,
        operator: nn.Module,
        keep: Tensor | Sequence[bool],
        basis: Basis | None = None,
        *,
        max_log_scale: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(operator, nn.Module):
            raise TypeError(f"operator is {operator!r}, but it must be a module.")
        if basis is not None:
            check_basis(basis)
        mask = keep if isinstance(keep, Tensor) else torch.as_tensor(keep, device="cpu")
        shape = () if basis is None else basis.shape
        if mask.dtype != torch.bool or mask.dim() != 1 + len(shape) or mask.shape[1:] != shape:
            raise ValueError(
                f"keep is {tuple(mask.shape)} of {mask.dtype}, but it must be booleans of shape "
                f"{('channels', *shape)}."
            )
        self._kept_count = None if mask.is_meta else int(mask.sum())  # or the checkpoint tells
        if self._kept_count in (0, mask.numel()):
            raise ValueError(f"keep is {bool(mask.any())} everywhere. Keep some, and change some.")
        self.in_channels = self.out_channels = len(mask)
        self.basis, self.operator = basis, operator
        self.max_log_scale = (
            None if max_log_scale is None else check_positive("max_log_scale", max_log_scale)
        )
        self.register_buffer("keep", torch.as_tensor(mask.flatten(), dtype=torch.float32))
        self._takes_domain = takes_domain(operator)
        self._names_condition = takes_keyword(operator, "condition")
        self._memo = Memo()
        self._tried: set[tuple[bool, bool]] = set()

    def _meaning(self) -> dict[str, Any]:
        return {"max_log_scale": self.max_log_scale}

    def _prepare_for(self, state: State, prefix: str) -> None:
        if f"{prefix}kept" in state:  # format 0.1 lists the indices of both parts
            kept, changed = (state.pop(prefix + name) for name in ("kept", "changed"))
            places = torch.arange(len(kept) + len(changed), device=kept.device)
            mask = torch.isin(places, whole_numbers(f"{prefix}kept", kept))
            state[f"{prefix}keep"] = mask.float()
        saved = state.get(f"{prefix}keep")
        if saved is not None and saved.shape == self.keep.shape and not saved.is_meta:
            count = int(whole_numbers(f"{prefix}keep", saved).sum())
            if self._kept_count not in (None, count):
                raise ValueError(
                    f"the checkpoint's {prefix}keep has {count} kept entries, but this Coupling "
                    f"has {self._kept_count}. Build it with the keep of the saved one."
                )
            self._kept_count = count
        super()._prepare_for(state, prefix)

    def _indices(self) -> tuple[Tensor, Tensor]:
        """Those of the kept part and of the changed one."""
        keep, count = self.keep, self._kept_count
        if count is None:
            raise ValueError("keep was on the meta device, so it is unknown. Load a state_dict.")

        def find() -> tuple[Tensor, Tensor]:
            kept = (keep > 0.5).nonzero_static(size=count)
            changed = (keep < 0.5).nonzero_static(size=keep.numel() - count)
            return kept.view(-1), changed.view(-1)

        # The memo compares values, for which the host would wait on another device.
        return self._memo("indices", keep, find) if keep.is_cpu else find()

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        return self._couple(u, domain, with_log, inverse=False)

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        # In training, spectral normalisation takes a step at each call. The forward's must hold.
        names = [name for name, _ in self.operator.named_buffers() if name.endswith("_u")]
        own = snapshot(self) if names and self.operator.training else self
        for name in names if own is not self else ():
            own.operator.get_submodule(name.rpartition(".")[0]).training = False
        return own._couple(v, domain, with_log=False, inverse=True)[0]

    def _couple(self, u: Tensor, domain: Domain, with_log: bool, inverse: bool) -> Pushed:
        modes = None if self.basis is None else Modes(self.basis, domain, u)
        parts = u if modes is None else modes.coordinates(u).flatten(1)
        kept, changed = self._indices()
        old = parts.index_select(1, changed)

        def function(values: Tensor) -> Tensor:
            assert modes is not None
            placed = torch.zeros_like(parts).index_copy(1, changed, values)
            return modes.function(placed.unflatten(1, (u.shape[1], *modes.basis.shape)))

        if modes is None:
            out = domain._masked(self._run(parts.index_select(1, kept), domain, old))
        elif self._takes_domain:
            out = modes.coordinates(self._run(u - function(old), domain, u)).flatten(1)
            out = out.unflatten(1, (-1, parts.shape[1])).index_select(2, changed).flatten(1)
        else:
            out = self._run(parts.index_select(1, kept), domain, old)

        log = u.new_zeros(1)
        if self.max_log_scale is None:
            new = old - out if inverse else old + out
        else:
            shift, raw = out.chunk(2, 1)
            logs = self.max_log_scale * (raw / self.max_log_scale).tanh()
            new = (old - shift) * (-logs).exp() if inverse else old * logs.exp() + shift
            log = logs.flatten(1).sum(1)
        v = u.index_copy(1, changed, new) if modes is None else u + function(new - old)
        return v, log if with_log else None

    def _run(self, given: Tensor, domain: Domain, like: Tensor) -> Tensor:
        _check_layers(self.operator)
        out = self._call(widened_module(self.operator), given, domain)
        check_real("the output of operator", out)
        count = like.shape[1] * (1 if self.max_log_scale is None else 2)
        if out.shape != (len(like), count, *like.shape[2:]):
            raise ValueError(
                f"operator gave shape {tuple(out.shape)} for {tuple(given.shape)}, but this "
                f"Coupling needs {(len(like), count, *like.shape[2:])}."
            )
        if is_eager() and (state := (self.operator.training, len(given) > 1)) not in self._tried:
            self._try(state, given.detach(), domain)
        return out.to(like.dtype)

    def _call(self, operator: nn.Module, given: Tensor, domain: Domain) -> Tensor:
        named = {}
        if (condition := getattr(self, "_bound_condition", None)) is not None:
            if self._names_condition:
                named = {"condition": condition}
            else:
                own = condition.view(*condition.shape, *[1] * (given.dim() - 2))
                given = torch.cat([given, own.expand(-1, -1, *given.shape[2:])], 1)
        return operator(given, domain, **named) if self._takes_domain else operator(given, **named)

    def _try(self, state: tuple[bool, bool], given: Tensor, domain: Domain) -> None:
        """Whether the first sample gets the same output again, beside other samples."""
        if given.numel() == 0 or holds(given[0].isfinite()) is not True:
            return
        with torch.no_grad(), paths.unrecorded():
            own, other = (
                self._call(snapshot(widened_module(self.operator), Tensor.clone), v, domain)[:1]
                for v in (given.clone(), given[:1].expand_as(given).clone())
            )
        if own.shape[2:] == domain.shape:
            own, other = (
                domain._masked(t.expand(len(given), *t.shape[1:]))[0] for t in (own, other)
            )
        # Dynamic quantisation rounds by the range of the whole batch.
        is_quantised = any("torch.ao." in type(m).__module__ for m in self.operator.modules())
        if (own - other).abs().max() > (0.2 if is_quantised else 1e-3) * own.abs().max():
            raise _not_invertible(f"this {type(self.operator).__name__} is or does")
        if own.any() or other.any():  # a layer that starts at 0 hides all before it
            self._tried.add(state)

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        if self.basis is not None:
            Modes(self.basis, domain, like)
        slope = math.inf
        if self.max_log_scale is None and self._takes_domain:
            slope = operator_bound(self.operator, domain, like)
        elif self.max_log_scale is None and self.basis is not None:
            with contextlib.suppress(Unbounded):
                slope = float(network_bound(self.operator, like))
        upper = (slope + math.hypot(slope, 2)) / 2  # the norm of [[1, 0], [slope, 1]]
        return proved("bijective", 1 / upper, upper, "a triangular Jacobian", like)


def _check_layers(operator: nn.Module) -> None:
    for name, part in operator.named_modules():
        kind = type(part).__name__
        is_random = part.training and (
            ("Dropout" in kind and getattr(part, "p", 0) > 0)
            or isinstance(part, nn.RReLU)
            or (isinstance(part, nn.MultiheadAttention) and part.dropout > 0)
        )
        if is_random or (
            "BatchNorm" in kind and (part.training or getattr(part, "running_mean", 0) is None)
        ):
            raise _not_invertible(f"its {kind} {name!r} is or does in this mode")


def _not_invertible(culprit: str) -> ValueError:
    return ValueError(
        f"operator must not be random or use batch statistics, but {culprit}. The inverse would "
        "then differ from the layer. Remove dropout, use GroupNorm, or call eval() on that part."
    )
