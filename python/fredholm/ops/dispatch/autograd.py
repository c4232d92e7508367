"""An op's kernel at torch's Autograd key.

`custom_op` and `autograd.Function` each give silently wrong results under some mix of `jvp`, `vmap`
and `compile`, so every op gets a kernel of its own there.
"""

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_private as private

# Named tuples, with an entry for each tensor among an op's leaves.
Needs = Any  # whether it needs a gradient
Tangents = Any  # its tangent, or None
Gradients = Mapping[str, Tensor | None]  # by the same names. Those that are not needed are ignored.

# With these keys alone, torch would next call our kernel, so a second dispatch can be saved.
_PLAIN = {
    torch.DispatchKeySet(key).raw_repr() for key in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
}


class Unsaved(NamedTuple):
    """What `vjp` gets in place of a tensor that backward does not keep alive."""

    shape: torch.Size


class Derivatives(NamedTuple):
    """As `define` takes them."""

    tensors: list[str]  # the names of those leaves
    packed: Callable[[Sequence[Any]], Any]  # from the leaves to the arguments
    twin: Callable[[Any], Any]
    vjp: Callable[..., Gradients | None] | None
    jvp: Callable[..., Any] | None
    unsaved: Sequence[str]
    kept: Sequence[int]
    takes_none: bool  # for an output without a gradient


def product_rule(op: Callable[..., Tensor], a: NamedTuple, tangents: Tangents) -> Tensor:
    """The `jvp` of an op that is linear in each of its tensors."""
    moved = [a._replace(**{name: t}) for name, t in tangents._asdict().items() if t is not None]
    first, *others = [op(*one) for one in moved]
    return sum(others, first)


def autograd_kernel(
    name: str, op: Callable[..., Any], kernel: Callable[..., Any], derivatives: Derivatives
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`op` goes through torch's dispatcher, and `kernel` is where that ends. Both take the leaves
    and then the revision. The second result is the first for a call that skips the dispatcher.
    """
    names, packed, twin, vjp, jvp, _, kept, takes_none = derivatives
    count, unsaved = len(names), [names.index(one) for one in derivatives.unsaved]
    kind: Any = namedtuple("by_tensor", names)  # type: ignore[misc]
    by_tensor, known = kind._make, set(names)

    def below(is_plain: bool, *args: Any) -> Any:
        with private.below_autograd():
            return kernel(*args) if is_plain else op(*args)

    def forward(ctx: Any, is_plain: bool, options: tuple[Any, ...], *tensors: Any) -> Any:
        if not is_plain and private.is_in_torch_func():
            # Function.apply turns both modes off, but outer levels of torch.func still need them.
            with torch.enable_grad(), private.set_forward_mode(mode=True):
                out = below(is_plain, *tensors, *options)
        else:
            out = below(is_plain, *tensors, *options)
        saved = list(tensors)
        ctx.options, ctx.unsaved = options[:-1], [Unsaved(saved[i].shape) for i in unsaved]
        for i in unsaved:
            saved[i] = None
        outputs = (out,) if isinstance(out, Tensor) else out
        ctx.save_for_backward(*saved, *[outputs[i] for i in kept])
        if takes_none:
            ctx.set_materialize_grads(False)
        return out

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = list(ctx.saved_tensors), by_tensor(ctx.needs_input_grad[2:])
        for i, stand_in in zip(unsaved, ctx.unsaved, strict=True):
            saved[i] = stand_in
        tensors, options = saved[:count], ctx.options
        found = vjp and vjp(packed((*tensors, *options)), needs, *grads, *saved[count:])
        if found is None:
            found = by_twin(dict(zip(names, tensors, strict=True)), options, needs, grads)
        if not known.issuperset(found):
            raise KeyError(f"the vjp of {name} gave {list(found)}, but its tensors are {names}.")
        return None, None, *[found.get(one) if needs[i] else None for i, one in enumerate(names)]

    def by_twin(given: dict[str, Any], options: Any, needs: Needs, grads: Any) -> Gradients:
        def at(moved: dict[str, Tensor]) -> Any:
            return twin(packed((*(given | moved).values(), *options)))

        wanted = {one: t for one, t in given.items() if getattr(needs, one)}
        return torch.func.vjp(at, wanted)[1](grads if len(grads) > 1 else grads[0])[0]

    def pushed_forward(duals: list[tuple[Any, Any]], args: Sequence[Any]) -> Any:
        if private.is_called_by_inductor():
            raise RuntimeError(
                "a dual tensor was passed into a compiled function, whose other kernels drop "
                "its tangent. Call torch.func.jvp inside that function, or do not compile it."
            )
        primals, tangents = zip(*duals, strict=True)
        pushed = jvp and jvp(packed((*primals, *args[count:-1])), by_tensor(tangents))
        if pushed is None:
            return twin(packed(args[:-1]))
        if private.is_in_torch_func():
            out = op(*primals, *args[count:])
        else:  # backward must get the tensors with their tangents, which this call must not see
            with private.set_forward_mode(mode=False):
                out = op(*args)
        if isinstance(out, Tensor):
            return private.make_dual(out, pushed, 0)
        return tuple(private.make_dual(*pair, 0) for pair in zip(out, pushed, strict=True))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fredholm_{name}", (private.SingleLevelFunction,), methods)

    def autograd(keys: Any, *args: Any) -> Any:
        duals = [(t, None) if t is None else private.unpack_dual(t, 0) for t in args[:count]]
        if any(tangent is not None for _, tangent in duals):
            return pushed_forward(duals, args)
        is_plain = (keys & private.KEYS_BELOW_AUTOGRAD).raw_repr() in _PLAIN
        with private.single_level_functions() if private.is_in_torch_func() else nullcontext():
            return recorded(is_plain, args)

    def recorded(is_plain: bool, args: Sequence[Any]) -> Any:
        tensors = args[:count]
        if torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors]):
            return function.apply(is_plain, args[count:], *tensors)
        return below(is_plain, *args)

    return autograd, functools.partial(recorded, True)
