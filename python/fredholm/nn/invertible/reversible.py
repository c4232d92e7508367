"""Backpropagation that rebuilds each layer's input from its output.

Each inverse magnifies the rounding errors of those after it. So forward keeps a few numbers per
layer and sample, and where a rebuilt input misses them, backward computes it again from the first.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_private import forward_hooks, version
from ...domains import Domain
from ...ops.dispatch.precision import full_precision
from ...ops.graphs import leaves_beside
from ...ops.modules import snapshot
from ..certificates.spaces import noise
from .base import Pushed

_PROBES = 4


def reversibly(layers: nn.ModuleList, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
    for index, layer in enumerate(layers):
        if forward_hooks(layer):
            raise ValueError(
                f"reversible is True, but layers[{index}] has forward hooks, which its inverse "
                "would not undo. Remove them, or use reversible=False."
            )
    tensors = [*layers.parameters(), *layers.buffers(), *domain._own()._leaves()]
    sources = list({id(t): t for t in tensors if t.requires_grad}.values())
    before = _hidden_state(layers, u.device)
    v, log = _Reversible.apply(snapshot(layers), domain, with_log, u, *sources)
    if _hidden_state(layers, u.device) != before:
        raise ValueError(
            "reversible is True, but a layer draws random numbers or updates a buffer, so backward "
            "could not repeat it. Turn dropout and batch statistics off, or use reversible=False."
        )
    return v, log if with_log else None


def _hidden_state(layers: nn.Module, device: torch.device) -> list[Any]:
    state = (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )
    return [
        state.numpy().tobytes(),
        *map(version, layers.buffers()),
    ]


class _Reversible(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layers: Any, domain: Domain, with_log: bool, u: Tensor, *sources: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.layers, ctx.domain, ctx.with_log, ctx.sources = layers, domain, with_log, sources
        v, total, ctx.sketches, sketch = u, u.new_zeros(len(u)), [], _sketcher(u)
        for layer in layers:
            ctx.sketches.append(sketch(v))
            v, log = layer._pushed(v, domain, with_log)
            total = total if log is None else total + log
        ctx.save_for_backward(u, v, *sources)
        return v, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_log: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph is True, but a reversible Chain has first derivatives only. Build it "
                "with reversible=False."
            )
        first, v = (t.detach() for t in ctx.saved_tensors[:2])
        layers, domain, sketch = list(ctx.layers), ctx.domain, _sketcher(first)
        totals: list[Tensor | None] = [None] * len(ctx.sources)
        with full_precision(v.device):
            for index, layer in reversed(list(enumerate(layers))):
                v = layer._pulled(v, domain) if index > 0 else first
                if index > 0 and _has_drifted(sketch(v), ctx.sketches[index], domain):
                    v = first
                    for earlier in layers[:index]:
                        v = earlier._pushed(v, domain, with_log=False)[0]
                inputs = [v.detach().requires_grad_(), *ctx.sources]
                with torch.enable_grad():
                    out, log = layer._pushed(inputs[0], domain, ctx.with_log)
                    scalar = (out * grad).sum() + (0 if log is None else (log * grad_log).sum())
                strangers = [weakref.ref(leaf) for leaf in leaves_beside(scalar, inputs)]
                grad, *own = torch.autograd.grad(scalar, inputs, allow_unused=True)
                del scalar, out, log
                _check_temporary(strangers, index)
                totals = [
                    b if a is None else a if b is None else a + b
                    for a, b in zip(totals, own, strict=True)
                ]
        return None, None, None, grad, *totals


def _sketcher(like: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives each sample's products with a few random directions."""
    directions = functools.cache(lambda size: noise(like, size, _PROBES))
    return lambda u: u.flatten(1) @ directions(u.shape[1:].numel())


def _has_drifted(rebuilt: Tensor, true: Tensor, domain: Domain) -> bool:
    tolerance = torch.finfo(true.dtype).eps ** (2 / 3)
    is_near = (rebuilt - true).norm(dim=1) <= tolerance * true.norm(dim=1)
    return bool(domain._summed((~is_near).sum()))  # all ranks must decide alike


def _check_temporary(leaves: list[weakref.ref[Tensor]], index: int) -> None:
    """Those that a layer makes for its own derivatives die with its graph."""
    if any(leaf() is not None for leaf in leaves):
        gc.collect()
    if any(leaf() is not None for leaf in leaves):
        raise RuntimeError(
            f"reversible is True, but layers[{index}] reads a tensor that it does not own, which "
            "would get no gradient. Make that a parameter of the layer."
        )
