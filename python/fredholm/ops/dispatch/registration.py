"""Makes a native kernel a torch op that is right under every transform.

`custom_op` and `autograd.Function` each give silently wrong results under some mix of `jvp`, `vmap`
and `compile`, so every op gets a kernel of its own at the Autograd key.
"""

import re
import zlib
from collections import namedtuple
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ... import _torch_private as private
from ..._common.checks import WAITING, is_exporting_to_onnx
from . import paths
from .choice import Choice
from .precision import without_autocast
from .replay import replayed

Shape = tuple[int, ...]
Op = Callable[..., Any]
# Named tuples, with an entry for each tensor argument of an op.
Needs = Any  # whether it needs a gradient
Tangents = Any  # its tangent, or None

_library = torch.library.Library("fredholm", "FRAGMENT")
_REMEMBERED_CALLS = 256
# With these keys alone, torch would next call our kernel, so a second dispatch can be saved.
_PLAIN = {
    torch.DispatchKeySet(key).raw_repr() for key in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
}

# Every op takes this as an unused last argument. torch.compile's disk cache knows an op by its name
# and arguments alone, and would otherwise serve the backward graph of an older version.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
REVISION = f"{zlib.crc32(b''.join(path.read_bytes() for path in _SOURCES)):x}"


def define(
    schema: str,
    *,
    shapes: Callable[..., Shape | list[Shape]],
    compute: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    vjp: Callable[..., Sequence[Tensor | None] | None] | None = None,
    jvp: Callable[..., Any] | None = None,
    batched: Sequence[int] = (),
    unsaved: Sequence[int] = (),
    kept: Sequence[int] = (),
    replays: bool = False,
    waits: bool = False,
) -> Op:
    """Registers fredholm::`schema`, whose tensor arguments come first, and returns its caller.

    Tensors named offsets or indices are int64, and all others share one floating dtype.

    Args:
        shapes: (*args) checks the arguments and gives the shape of the output, or a list of them.
            Outputs are contiguous, and zero if any input that is not optional is empty.
        compute: (*args) gives the output. It is a `Choice`, whose twin serves the derivatives not
            given here, unless the op joins several others.
        reference: for an op that joins others, (*args) gives the same by calling them. Transforms
            then see those ops, and `vjp` gets None for an output without a gradient.
        vjp: (needs, *grads, *args, *kept outputs), made of ops, so that it can be differentiated
            again. It may return None to leave a case to the twin.
        jvp: (tangents, *args), likewise. A tangent may be None.
        batched: the arguments whose first axis is the output's and holds independent samples.
            `vmap` over these is one call; over any other it is a loop.
        unsaved: the arguments that backward does not keep alive. `vjp` gets their shapes instead.
        kept: the outputs that `vjp` gets.
        replays: whether `replay` may repeat the native calls of `compute`.
        waits: whether it reads values on the host, so that a compiler keeps it out of CUDA graphs.
    """
    arguments, returns = schema.split(") -> ")
    tags = (torch.Tag.pt2_compliant_tag, *WAITING * waits)
    name = _library.define(f"{arguments}, str revision) -> {returns}", tags=tags)
    op = getattr(torch.ops.fredholm, name).default
    declared = re.findall(r"Tensor(\??) (\w+)", arguments)
    count = len(declared)
    required = [i for i, (optional, _) in enumerate(declared) if not optional]
    integers = [name in ("offsets", "indices") for _, name in declared]
    joins_ops = reference is not None
    twin = reference if reference is not None else _recorded_twin(cast(Choice, compute))
    passed: set[tuple[Any, ...]] = set()  # recent calls that need no second check

    takes_sizes = "SymInt[]" in arguments

    def as_twin(*args: Any) -> Any:
        sizes = checked_shapes(args)
        if any(args[i].numel() == 0 for i in required):
            return _each(args[0].new_zeros, sizes)
        with without_autocast(args[0].device):
            out = twin(*args)
        return out.contiguous() if isinstance(out, Tensor) else tuple(t.contiguous() for t in out)

    def apply(*args: Any) -> Any:
        if not private.HAS_FUSED_OPS:
            return as_twin(*args)
        if is_exporting_to_onnx():
            return twin(*args)
        if takes_sizes and torch.jit.is_tracing():
            return op(*map(_without_traced_sizes, args), REVISION)
        return op(*args, REVISION)

    def checked_shapes(args: Sequence[Any]) -> Any:
        dtype, device = args[0].dtype, args[0].device
        usable = dtype in (torch.float32, torch.float64)
        for t, is_integer in zip(args, integers, strict=False):
            if t is None:
                continue
            if not usable or t.dtype != (torch.int64 if is_integer else dtype):
                raise TypeError(
                    f"fredholm::{name} needs all float32 or all float64, with int64 indices, not "
                    f"{dtype} and {t.dtype}."
                )
            if t.device != device:
                raise ValueError(f"fredholm::{name} needs one device, not {device} and {t.device}.")
        return shapes(*args)

    def fake(*args: Any) -> Any:
        return _each(args[0].new_empty, checked_shapes(args[:-1]))

    def kernel(*args: Any) -> Any:
        args = args[:-1]
        signature = (
            name,
            *[t if t is None else (t.shape, t.dtype, t.device) for t in args[:count]],
            *[tuple(option) if type(option) is list else option for option in args[count:]],
        )
        if signature not in passed:
            sizes = checked_shapes(args)
            if any(args[i].numel() == 0 for i in required):
                return _each(args[0].new_zeros, sizes)
            if len(passed) >= _REMEMBERED_CALLS:
                passed.clear()
            passed.add(signature)
        return replayed(signature, compute, args, count) if replays else compute(*args)

    def vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        tensors, rest = list(args[:count]), args[count:-1]
        if any(dim is not None and i not in batched for i, dim in enumerate(dims[:count])):
            slices = [
                [t] * info.batch_size if dim is None else t.unbind(dim)
                for t, dim in zip(tensors, dims, strict=False)
            ]
            results = [apply(*each, *rest) for each in zip(*slices, strict=True)]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(map(torch.stack, zip(*results, strict=True))), 0
        for i in batched:
            t, dim = tensors[i], dims[i]
            t = t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            tensors[i], samples = t.flatten(0, 1), t.shape[1]
        return apply(*tensors, *rest).unflatten(0, (info.batch_size, samples)), 0

    if not private.HAS_FUSED_OPS:
        return apply
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    by_tensor: Any = namedtuple("by_tensor", [name for _, name in declared])  # type: ignore[misc]
    takes_none = joins_ops and vjp is not None
    derivatives = _Derivatives(twin, vjp, jvp, unsaved, kept, takes_none, by_tensor._make)
    _library.impl(
        name, _autograd_kernel(name, op, kernel, count, derivatives), "Autograd", with_keyset=True
    )
    torch.library.register_fake(op, fake, lib=_library)
    if joins_ops:
        _library.impl(name, lambda *args: twin(*args[:-1]), "FuncTorchBatched")
    else:
        torch.library.register_vmap(op, vmap, lib=_library)
    for device in ("cpu", "cuda"):
        torch.library.register_autocast(op, device, torch.float32, lib=_library)
    return apply


def _recorded_twin(choice: Choice) -> Callable[..., Any]:
    def twin(*args: Any) -> Any:
        paths.record(choice.name, "reference")
        return choice.reference(*args)

    return twin


def _without_traced_sizes(argument: Any) -> Any:
    """`jit.trace` gives sizes as tensors, which it cannot record in a list for our ops."""
    if not isinstance(argument, tuple | list):
        return argument
    return [int(entry) if isinstance(entry, Tensor) else entry for entry in argument]


def _each(function: Callable[[Any], Tensor], outputs: Any) -> Any:
    return tuple(map(function, outputs)) if isinstance(outputs, list) else function(outputs)


class _Derivatives(NamedTuple):
    reference: Callable[..., Any]
    vjp: Callable[..., Sequence[Tensor | None] | None] | None
    jvp: Callable[..., Any] | None
    unsaved: Sequence[int]
    kept: Sequence[int]
    takes_none: bool  # for an output without a gradient
    by_tensor: Callable[[Sequence[Any]], Any]


def _autograd_kernel(
    name: str, op: Op, kernel: Op, count: int, derivatives: _Derivatives
) -> Callable[..., Any]:
    reference, vjp, jvp, unsaved, kept, takes_none, by_tensor = derivatives

    def below(is_plain: bool, *args: Any) -> Any:
        with private.below_autograd():
            return kernel(*args) if is_plain else op(*args)

    def forward(ctx: Any, *args: Any) -> Any:
        *args, is_plain = args  # type: ignore[assignment]
        ctx.options = args[count:-1]
        if not is_plain and private.is_in_torch_func():
            # Function.apply turns both modes off, but outer levels of torch.func still need them.
            with torch.enable_grad(), private.set_forward_mode(mode=True):
                out = below(is_plain, *args)
        else:
            out = below(is_plain, *args)
        saved = list(args[:count])
        ctx.shapes = {i: saved[i].shape for i in unsaved}
        for i in unsaved:
            saved[i] = None
        outputs = (out,) if isinstance(out, Tensor) else out
        ctx.save_for_backward(*saved, *[outputs[i] for i in kept])
        if takes_none:
            ctx.set_materialize_grads(False)
        return out

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, options = list(ctx.saved_tensors), ctx.options
        for i, shape in ctx.shapes.items():
            saved[i] = shape
        tensors, outputs = saved[:count], saved[count:]
        needs = by_tensor(ctx.needs_input_grad[:count])
        out = None if vjp is None else vjp(needs, *grads, *tensors, *options, *outputs)
        if out is None:
            wanted = {i: t for i, t in enumerate(tensors) if needs[i]}

            def twin(moved: dict[int, Tensor]) -> Any:
                return reference(*[moved.get(i, t) for i, t in enumerate(tensors)], *options)

            (pulled,) = torch.func.vjp(twin, wanted)[1](grads if len(grads) > 1 else grads[0])
            out = [pulled.get(i) for i in range(count)]
        return (*out, *[None] * (len(options) + 2))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fredholm_{name}", (private.SingleLevelFunction,), methods)

    def autograd(keys: Any, *args: Any) -> Any:
        duals = [(t, None) if t is None else private.unpack_dual(t, 0) for t in args[:count]]
        if any(tangent is not None for _, tangent in duals):
            if private.is_called_by_inductor():
                raise RuntimeError(
                    "a dual tensor was passed into a compiled function, whose other kernels drop "
                    "its tangent. Call torch.func.jvp inside that function, or do not compile it."
                )
            primals, tangents = zip(*duals, strict=True)
            pushed = None if jvp is None else jvp(by_tensor(tangents), *primals, *args[count:-1])
            if pushed is None:
                return reference(*args[:-1])
            out = op(*primals, *args[count:])
            if isinstance(out, Tensor):
                return private.make_dual(out, pushed, 0)
            return tuple(private.make_dual(*pair, 0) for pair in zip(out, pushed, strict=True))
        is_plain = (keys & private.KEYS_BELOW_AUTOGRAD).raw_repr() in _PLAIN
        if not (
            torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in args[:count])
        ):
            return below(is_plain, *args)
        if not private.is_in_torch_func():
            return function.apply(*args, is_plain)
        with private.single_level_functions():
            return function.apply(*args, is_plain)

    return autograd


def expect(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    expect_shape(name, tensor.shape, shape)


def expect_shape(name: str, found: Sequence[int], shape: Sequence[int]) -> None:
    if tuple(found) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(found)}, but it must be {tuple(shape)}.")
