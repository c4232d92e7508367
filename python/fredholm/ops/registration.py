"""Makes a native kernel a torch op that is right under every transform.

`custom_op` and `autograd.Function` each give silently wrong results under some mix of `jvp`, `vmap`
and `compile`, so every op gets a kernel of its own at the Autograd key. That takes a few private
names of torch, which appear in this file only.
"""

import re
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import _disable_current_modes

from ..domains.checks import is_exporting_to_onnx
from . import paths
from .choice import Choice
from .replay import replayed

Shape = tuple[int, ...]
Op = Callable[..., Any]
Result = TypeVar("Result")

_library = torch.library.Library("fredholm", "FRAGMENT")
_REMEMBERED_CALLS = 256
# With these keys alone, torch would next call our kernel, so a second dispatch can be saved.
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_PLAIN = {
    torch._C.DispatchKeySet(key).raw_repr()
    for key in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
}

# Every op takes this as an unused last argument. torch.compile's disk cache knows an op by its name
# and arguments alone, and would otherwise serve the backward graph of an older version.
REVISION = (
    f"{zlib.crc32(b''.join(p.read_bytes() for p in sorted(Path(__file__).parent.rglob('*.py')))):x}"
)


class _Thread(threading.local):
    is_pushing = False


_thread = _Thread()
_dual_level = threading.RLock()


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
    """
    arguments, returns = schema.split(") -> ")
    name = _library.define(
        f"{arguments}, str revision) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,)
    )
    op = getattr(torch.ops.fredholm, name).default
    declared = re.findall(r"Tensor(\??) (\w+)", arguments)
    count = len(declared)
    required = [i for i, (optional, _) in enumerate(declared) if not optional]
    integers = [name in ("offsets", "indices") for _, name in declared]
    joins_ops = reference is not None
    twin = reference if reference is not None else _recorded_twin(cast(Choice, compute))
    passed: set[tuple[Any, ...]] = set()  # recent calls that need no second check

    takes_sizes = "SymInt[]" in arguments

    def apply(*args: Any) -> Any:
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

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    derivatives = _Derivatives(twin, vjp, jvp, unsaved, kept, takes_none=joins_ops and bool(vjp))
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


def _autograd_kernel(
    name: str, op: Op, kernel: Op, count: int, derivatives: _Derivatives
) -> Callable[..., Any]:
    reference, vjp, jvp, unsaved, kept, takes_none = derivatives

    def below(is_plain: bool, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return kernel(*args) if is_plain else op(*args)

    def forward(ctx: Any, *args: Any) -> Any:
        *args, is_plain = args  # type: ignore[assignment]
        ctx.options = args[count:-1]
        if not is_plain and torch._C._are_functorch_transforms_active():
            # Function.apply turns both modes off, but outer levels of torch.func still need them.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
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
        tensors, outputs, needs = saved[:count], saved[count:], ctx.needs_input_grad
        out = None if vjp is None else vjp(needs, *grads, *tensors, *options, *outputs)
        if out is None:
            wanted = {i: t for i, t in enumerate(tensors) if needs[i]}

            def twin(moved: dict[int, Tensor]) -> Any:
                return reference(*[moved.get(i, t) for i, t in enumerate(tensors)], *options)

            (pulled,) = torch.func.vjp(twin, wanted)[1](grads if len(grads) > 1 else grads[0])
            out = [pulled.get(i) for i in range(count)]
        return (*out, *[None] * (len(options) + 2))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fredholm_{name}", (_SingleLevelFunction,), methods)

    def autograd(keys: Any, *args: Any) -> Any:
        duals = [(t, None) if t is None else torch._unpack_dual(t, 0) for t in args[:count]]
        if any(tangent is not None for _, tangent in duals):
            primals, tangents = zip(*duals, strict=True)
            pushed = None if jvp is None else jvp(tangents, *primals, *args[count:-1])
            if pushed is None:
                return reference(*args[:-1])
            out = op(*primals, *args[count:])
            if isinstance(out, Tensor):
                return torch._make_dual(out, pushed, 0)
            return tuple(torch._make_dual(*pair, 0) for pair in zip(out, pushed, strict=True))
        is_plain = (keys & _BELOW_AUTOGRAD).raw_repr() in _PLAIN
        if not (
            torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in args[:count])
        ):
            return below(is_plain, *args)
        if not torch._C._are_functorch_transforms_active():
            return function.apply(*args, is_plain)
        with enable_single_level_autograd_function():
            return function.apply(*args, is_plain)

    return autograd


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work."""
    is_dual = forward_ad._current_level >= 0 or _thread.is_pushing
    return torch._C._are_functorch_transforms_active() or is_dual


def pushed_forward(function: Callable[[Tensor], Tensor], u: Tensor, step: Tensor) -> Tensor:
    """The derivative at u along the step, by forward mode.

    torch has one dual level for all threads. Its public switch would tell every other thread too
    that a transform is at work.
    """
    with _dual_level, forward_ad._set_fwd_grad_enabled(True):
        level, _thread.is_pushing = torch._C._enter_dual_level(), True
        try:
            out = function(torch._make_dual(u, step, level))
            tangent = torch._unpack_dual(out, level)[1]
            return torch.zeros_like(out) if tangent is None else tangent
        finally:
            _thread.is_pushing = False
            torch._C._exit_dual_level(level=level)


def is_inside_compiled_call() -> bool:
    """Also between the graphs of a compiled function."""
    frames = torch._C._dynamo.eval_frame
    return torch.compiler.is_dynamo_compiling() or bool(frames.get_eval_frame_callback())


def may_break_graph() -> bool:
    """While `torch.compile` reads the code: whether it accepts a call outside its graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    reader = InstructionTranslator.current_tx()
    return not (reader.one_graph or reader.export or reader.error_on_graph_break)


# As by `assume_constant_result`, which would import the compiler.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def outside_graph(function: Callable[..., Result]) -> Callable[..., Result]:
    """For one that is faster in Python. It stays inside a compiled graph that must be whole."""
    if torch.compiler.is_dynamo_compiling() and may_break_graph():
        return torch.compiler.disable(function)
    return function


def is_eager() -> bool:
    """Whether ops simply run: nothing compiles or transforms them."""
    return not (torch.compiler.is_compiling() or is_transformed())


def may_vary(t: Tensor) -> bool:
    """False only if no derivative in `t` can be asked for."""
    if torch._C._are_functorch_transforms_active():
        return True
    # The batches of `is_grads_batched` cannot be unpacked.
    if torch._C._functorch.is_legacy_batchedtensor(t) or torch._unpack_dual(t, 0)[1] is not None:
        return True
    return t.requires_grad and torch.is_grad_enabled()


@contextmanager
def untraced() -> Iterator[None]:
    """For arithmetic on constants, which no transform or compiler should see."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def stand_in(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass, without memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def keeps_graph() -> bool:
    """In backward: whether it may run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def expect(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    expect_shape(name, tensor.shape, shape)


def expect_shape(name: str, found: Sequence[int], shape: Sequence[int]) -> None:
    if tuple(found) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(found)}, but it must be {tuple(shape)}.")
