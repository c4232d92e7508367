"""Makes a computation a torch op that is right under every transform."""

import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, Protocol, cast

import torch
from torch import Tensor

from ... import _torch_private as private
from ..._common.checks import WAITING, is_exporting_to_onnx, working_dtype
from ..._common.nested import with_each
from .autograd import Derivatives, Gradients, autograd_kernel
from .choice import Choice
from .narrow import FIELDS, Rule, in_single, is_narrow
from .precision import without_autocast
from .replay import replayed
from .signature import Arguments, converters, declared
from .torch_state import needs_dispatch

Shape = tuple[int, ...]
Fields = ParamSpec("Fields")

_library = torch.library.Library("fredholm", "FRAGMENT")
_REMEMBERED_CALLS = 256

# Every op takes this as an unused last argument. torch.compile's disk cache knows an op by its name
# and arguments alone, and would otherwise serve the backward graph of an older version.
_SOURCES = sorted(Path(__file__).resolve().parents[2].rglob("*.py"))
REVISION = f"{zlib.crc32(b''.join(path.read_bytes() for path in _SOURCES)):x}"


class Op(Protocol[Fields]):
    """It is called like the constructor of its arguments."""

    def __call__(self, *args: Fields.args, **kwargs: Fields.kwargs) -> Any: ...

    def direct(self, *args: Fields.args, **kwargs: Fields.kwargs) -> Any:
        """Its computation alone, as a step of another op: no checks, and no derivatives."""


def define(
    name: str,
    arguments: Callable[Fields, Arguments],
    *,
    shapes: Callable[[Arguments], Shape | list[Shape]],
    compute: Callable[[Arguments], Any],
    outputs: int = 1,
    twin: Callable[[Arguments], Any] | None = None,
    joins: Callable[[Arguments], Any] | None = None,
    vjp: Callable[..., Gradients | None] | None = None,
    jvp: Callable[..., Any] | None = None,
    batched: Sequence[str] = (),
    unsaved: Sequence[str] = (),
    kept: Sequence[int] = (),
    replays: bool = False,
    waits: bool = False,
    narrow: Rule | None = None,
) -> Op[Fields]:
    """Registers fredholm::`name`. Each function gets the `arguments`, as in signature.py, first.

    Tensors named offsets or indices are int64, and all others share one floating dtype.

    Args:
        shapes: checks the arguments and gives the shape of the output, or a list of them. Outputs
            are contiguous, and zero if any input that is not optional is empty.
        compute: gives the output. It is usually a `Choice`.
        twin: the same in plain torch, which serves the derivatives that are not given here. By
            default it is that of the `Choice`.
        joins: in place of a twin, the same by calling other ops. Transforms then see those ops,
            and `vjp` gets None for an output without a gradient.
        vjp: (a, needs, *grads, *kept outputs), made of ops, so that it can be differentiated
            again. It may return None to leave a case to the twin.
        jvp: (a, tangents), likewise.
        batched: the tensors whose first axis is the output's and holds independent samples.
            `vmap` over these is one call; over any other it is a loop.
        unsaved: the tensors of which `vjp` reads only the shape.
        kept: the outputs that `vjp` gets.
        replays: whether `replay` may repeat the native calls of `compute`.
        waits: whether it reads values on the host, so that a compiler keeps it out of CUDA graphs.
        narrow: the rule of narrow.py. By default it is that of the `Choice`.
    """
    types = dict(declared(cast(type, arguments)))
    (leaves, packed), tensors = converters(arguments), [n for n in types if "Tensor" in types[n]]
    first = next(iter(arguments.__annotations__.values()))
    if first is not Tensor or tensors != list(types)[: len(tensors)]:
        raise TypeError(f"{name} has {types}, but must begin with a Tensor, and then all others.")
    fields = ", ".join(f"{kind} {field}" for field, kind in types.items())
    returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    tags = (torch.Tag.pt2_compliant_tag, *WAITING * waits)
    _library.define(f"{name}({fields}, str revision) -> {returns}", tags=tags)
    op, count = getattr(torch.ops.fredholm, name).default, len(tensors)
    required = [i for i, field in enumerate(tensors) if types[field] == "Tensor"]
    in_torch = joins or twin or cast("Choice[Arguments]", compute).twin
    if (narrow := compute.narrow if isinstance(compute, Choice) else narrow) is not None:
        in_torch = functools.partial(in_single, in_torch, narrow)
    passed: set[tuple[Any, ...]] = set()  # recent calls that need no second check

    def checked_shapes(flat: Sequence[Any]) -> Any:
        _check_alike(name, tensors, flat, may_be_narrow=narrow is not None)
        return shapes(packed(flat))

    def allocated(new: Callable[..., Tensor], flat: Sequence[Any], sizes: Any) -> Any:
        usual = working_dtype(flat[0].dtype)
        first = torch.bfloat16 if narrow is not None and narrow(packed(flat)) else usual
        if not isinstance(sizes, list):
            return new(sizes, dtype=first)
        return tuple(new(size, dtype=usual if k else first) for k, size in enumerate(sizes))

    def zeros_if_empty(flat: Sequence[Any]) -> Any:
        sizes = checked_shapes(flat)
        is_empty = any(flat[i].numel() == 0 for i in required)
        return allocated(flat[0].new_zeros, flat, sizes) if is_empty else None

    def as_twin(flat: Sequence[Any]) -> Any:
        if (out := zeros_if_empty(flat)) is not None:
            return out
        with without_autocast(flat[0].device):
            out = in_torch(packed(flat))
        return out.contiguous() if isinstance(out, Tensor) else tuple(t.contiguous() for t in out)

    def on_leaves(*flat: Any) -> Any:
        if not private.HAS_FUSED_OPS:
            return as_twin(flat)
        if not needs_dispatch(flat[:count]):
            return undispatched((*flat, REVISION))
        if is_exporting_to_onnx():
            return in_torch(packed(flat))
        if "SymInt[]" in fields and torch.jit.is_tracing():
            return op(*map(_without_traced_sizes, flat), REVISION)
        return op(*flat, REVISION)

    def call(*args: Fields.args, **kwargs: Fields.kwargs) -> Any:
        return on_leaves(*leaves(arguments(*args, **kwargs)))

    def kernel(*args: Any) -> Any:
        flat = args[:-1]
        signature = (
            name,
            *[t if t is None else (t.shape, t.dtype, t.device) for t in flat[:count]],
            *[tuple(option) if type(option) is list else option for option in flat[count:]],
        )
        if signature not in passed:
            if (out := zeros_if_empty(flat)) is not None:
                return out
            if len(passed) >= _REMEMBERED_CALLS:
                passed.clear()
            passed.add(signature)
        return replayed(signature, computed, flat, count) if replays else compute(packed(flat))

    def computed(*flat: Any) -> Any:
        return compute(packed(flat))

    vars(call)["direct"] = lambda *args, **kwargs: compute(arguments(*args, **kwargs))
    if not private.HAS_FUSED_OPS:
        return cast("Op[Fields]", call)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    takes_none = joins is not None and vjp is not None
    derivatives = Derivatives(tensors, packed, in_torch, vjp, jvp, unsaved, kept, takes_none)
    autograd, undispatched = autograd_kernel(name, op, kernel, derivatives)
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(
        op,
        lambda *args: allocated(args[0].new_empty, args[:-1], checked_shapes(args[:-1])),
        lib=_library,
    )
    if joins is not None:
        _library.impl(name, lambda *args: joins(packed(args[:-1])), "FuncTorchBatched")
    else:
        rule = _vmap_rule(on_leaves, count, [tensors.index(field) for field in batched])
        torch.library.register_vmap(op, rule, lib=_library)
    for device in ("cpu", "cuda"):
        torch.library.register_autocast(op, device, torch.float32, lib=_library)
    return cast("Op[Fields]", call)


def _check_alike(
    name: str, tensors: Sequence[str], flat: Sequence[Any], *, may_be_narrow: bool
) -> None:
    def dtype_of(field: str, t: Tensor) -> torch.dtype:
        return torch.float32 if may_be_narrow and field in FIELDS and is_narrow(t) else t.dtype

    dtype, device = dtype_of(tensors[0], flat[0]), flat[0].device
    usable = dtype in (torch.float32, torch.float64)
    for field, t in zip(tensors, flat, strict=False):
        if t is None:
            continue
        if not usable or dtype_of(field, t) != (
            torch.int64 if field in ("offsets", "indices") else dtype
        ):
            raise TypeError(
                f"fredholm::{name} needs all float32 or all float64, with int64 indices, not "
                f"{dtype} and {t.dtype}."
            )
        if t.device != device:
            raise ValueError(f"fredholm::{name} needs one device, not {device} and {t.device}.")


def _vmap_rule(op: Callable[..., Any], count: int, batched: Sequence[int]) -> Callable[..., Any]:
    def rule(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        tensors, rest = list(args[:count]), args[count:-1]
        if any(dim is not None and i not in batched for i, dim in enumerate(dims[:count])):
            size = info.batch_size  # without a sample, one of zeros gives the shapes
            slices = [
                [t] * max(size, 1) if dim is None else t.unbind(dim) or [t.sum(dim)]
                for t, dim in zip(tensors, dims, strict=False)
            ]
            results = [op(*each, *rest) for each in zip(*slices, strict=True)]
            if isinstance(results[0], Tensor):
                return torch.stack(results)[:size], 0
            return tuple(torch.stack(each)[:size] for each in zip(*results, strict=True)), 0
        for i in batched:
            t, dim = tensors[i], dims[i]
            t = t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            tensors[i], samples = t.flatten(0, 1), t.shape[1]
        out = op(*tensors, *rest)
        return with_each(Tensor, lambda t: t.unflatten(0, (info.batch_size, samples)), out), 0

    return rule


def _without_traced_sizes(argument: Any) -> Any:
    """`jit.trace` gives sizes as tensors, which it cannot record in a list for our ops."""
    if not isinstance(argument, tuple | list):
        return argument
    return [int(entry) if isinstance(entry, Tensor) else entry for entry in argument]


def expect(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    expect_shape(name, tensor.shape, shape)


def expect_shape(name: str, found: Sequence[int], shape: Sequence[int]) -> None:
    if tuple(found) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(found)}, but it must be {tuple(shape)}.")
