"""Every private name of torch that the package uses, with the reason and a way to do without it.

The names are looked up once. If a version of torch lacks any, there is one warning, and results
stay right. The hooks that torch documents for subclasses of `nn.Module`, such as
`_load_from_state_dict` and `_apply`, do not count as private.
"""

import functools
import itertools
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

names: list[str] = []
missing: list[str] = []
_SAMPLES = {"Module()": nn.Module(), "Tensor()": torch.empty(0, device="cpu")}


def _find(name: str) -> Any:
    """The object of that dotted name, or None."""
    names.append(name)
    owner, _, attribute = name.rpartition(".")
    try:
        found = _SAMPLES[owner] if owner in _SAMPLES else pkgutil.resolve_name(owner)
        return getattr(found, attribute)
    except (ImportError, AttributeError):
        missing.append(name)
        return None


def _has_all(owner: str, attributes: Sequence[str]) -> bool:
    found = [_find(f"{owner}.{attribute}") for attribute in attributes]
    return all(one is not None for one in found)


# An op with a kernel of its own at the Autograd key is right under every transform, which
# `custom_op` and `autograd.Function` are not. The ops' registration builds that kernel from these.
SingleLevelFunction = _find("torch.autograd.function._SingleLevelFunction")
single_level_functions = _find("torch._functorch.utils.enable_single_level_autograd_function")
below_autograd = _find("torch._C._AutoDispatchBelowAutograd")
KEYS_BELOW_AUTOGRAD = _find("torch._C._after_autograd_keyset")
set_forward_mode = _find("torch.autograd.forward_ad._set_fwd_grad_enabled")
# The public forms of these read the dual level from Python, which does not know that of torch.func.
make_dual, unpack_dual = _find("torch._make_dual"), _find("torch._unpack_dual")
# torch has one dual level for all threads. Its public switch would tell every other thread too that
# a transform is at work.
enter_dual_level = _find("torch._C._enter_dual_level")
exit_dual_level = _find("torch._C._exit_dual_level")
# The batches of `is_grads_batched` cannot be unpacked as duals.
is_legacy_batch = _find("torch._C._functorch.is_legacy_batchedtensor")
_transforms_active = _find("torch._C._are_functorch_transforms_active")

# A user's kernel is traced on tensors without memory. The tracer reads their sizes past its own
# `__torch_function__`, and notices custom autograd functions and compiled code.
tensor_without_memory = _find("torch.Tensor._make_wrapper_subclass")
without_subclasses = _find("torch._C.DisableTorchFunctionSubclass")
is_forward_mode_enabled = _find("torch._C._is_fwd_grad_enabled")
compiler_callback = _find("torch._C._dynamo.eval_frame.get_eval_frame_callback")
_SWITCHES = (
    _find("torch.utils._python_dispatch._disable_current_modes"),
    _find("torch._C._DisableFuncTorch"),
)

# Without any name above, every op runs its twin in plain torch, and nothing is traced.
HAS_FUSED_OPS = not missing


@contextmanager
def untraced() -> Iterator[None]:
    """For arithmetic on constants, which no transform or compiler should see."""
    with ExitStack() as stack:
        for switch in filter(None, _SWITCHES):
            stack.enter_context(switch())
        yield


class _Probe(torch.autograd.Function):
    """torch.func refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _refuses(call: Callable[[], Any]) -> bool:
    try:
        call()
    except RuntimeError:
        return True
    return False


def is_in_torch_func() -> bool:
    if _transforms_active is not None:
        return _transforms_active()
    return not torch.compiler.is_dynamo_compiling() and _refuses(_Probe.apply)


_HAS_LEVEL = _has_all("torch.autograd.forward_ad", ["_current_level"])


def is_in_dual_level() -> bool:
    """Whether any tensor can have a tangent of `torch.autograd.forward_ad`."""
    if _HAS_LEVEL:
        return forward_ad._current_level >= 0
    if torch.compiler.is_dynamo_compiling():
        return False
    return not _refuses(lambda: forward_ad.make_dual(torch.zeros(()), torch.zeros(())))


# Where torch's dispatcher has nothing to add, an op skips it, which spares the host.
keys_of = _find("torch._C._dispatch_keys")
_THREAD_KEYS = [
    _find(f"torch._C._dispatch_tls_local_{kind}_set") for kind in ("include", "exclude")
]
_is_profiling = _find("torch._C._autograd._profiler_enabled")
_HAS_KEYS = None not in (keys_of, *_THREAD_KEYS, _is_profiling)


def thread_keys() -> tuple[int, int] | None:
    """They tell of autocast, inference mode, tracing, dispatch modes and torch.func."""
    if not _HAS_KEYS or _is_profiling():
        return None
    return _THREAD_KEYS[0]().raw_repr(), _THREAD_KEYS[1]().raw_repr()


# Whether backward may run again, so that what it has computed must stay.
keeps_graph = _find("torch._C._autograd._get_current_graph_task_keep_graph") or (lambda: True)

_HAS_VERSIONS = _has_all("Tensor()", ["_version"])


def is_called_by_inductor() -> bool:
    """Whether one of the nearest callers is code that it has generated."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
    names = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return any(name.startswith("torch._inductor.runtime") for name in names)


def version(t: Tensor) -> int:
    """It changes when the tensor is changed in place, which tells so without reading it."""
    if t.is_inference():
        return 0
    return t._version if _HAS_VERSIONS else hash(repr(t.detach().flatten().tolist()))


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The public way builds a Stream object, which takes about as long as a launch.
_raw_stream = (
    _find("torch._C._cuda_getCurrentRawStream") if torch.backends.cuda.is_built() else None
)
current_stream = _raw_stream or _public_stream

# It keeps the current stream busy for that many cycles. Without it, a trial times the host too.
occupy_stream = _find("torch.cuda._sleep") or (lambda cycles: None)

# A fast path may replace only a module without hooks, and nothing public lists them.
_KINDS = ("forward", "forward_pre", "backward", "backward_pre")
_HAS_HOOKS = _has_all("Module()", [f"_{kind}_hooks" for kind in _KINDS])
_HAS_GLOBAL_HOOKS = _has_all(torch_module.__name__, [f"_global_{kind}_hooks" for kind in _KINDS])
# The modules of the hooks with which torch counts operations and memory.
WATCHERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")


def _registered(*registers: Callable[..., Any]) -> list[Any]:
    """The handle of a new hook leads to the others of its kind."""
    found = []
    for register in registers:
        with register(lambda *_: None) as handle:
            found += [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]
    return found


def forward_hooks(module: nn.Module) -> list[Any]:
    """Those before its `forward`, and then those after it."""
    if _HAS_HOOKS:
        return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return _registered(module.register_forward_pre_hook, module.register_forward_hook)


def has_own_hooks(module: nn.Module) -> bool:
    if not _HAS_HOOKS:
        backward = (module.register_full_backward_pre_hook, module.register_full_backward_hook)
        if _refuses(lambda: _registered(*backward)):  # because it has one of the older kind
            return True
        return bool(forward_hooks(module) or _registered(*backward))
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return bool(module._backward_hooks or module._backward_pre_hooks)


def global_hooks() -> list[Any]:
    if not _HAS_GLOBAL_HOOKS:
        return _registered(
            torch_module.register_module_forward_hook,
            torch_module.register_module_forward_pre_hook,
            torch_module.register_module_full_backward_hook,
            torch_module.register_module_full_backward_pre_hook,
        )
    return [
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_backward_hooks.values(),
        *torch_module._global_backward_pre_hooks.values(),
    ]


# Every call of a layer reads its parts, for which the public iterators are slow. And nothing public
# copies a module with other tensors.
_STORES = ("_parameters", "_buffers", "_modules")
_HAS_STORES = _has_all("Module()", _STORES)


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    return module._parameters.values() if _HAS_STORES else module.parameters(recurse=False)


def stores(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The attributes that hold its own parameters, buffers and submodules by their names."""
    if _HAS_STORES:
        return {name: getattr(module, name) for name in _STORES}
    return {
        name: store
        for name, store in vars(module).items()
        if isinstance(store, dict)
        and all(
            isinstance(key, str) and getattr(module, key, store) is part
            for key, part in store.items()
        )
    }


def uncompiled(module: Any) -> Any:
    """What `torch.compile` has wrapped, or else the argument."""
    return getattr(module, "_orig_mod", module)


# As pytrees, domains and neighbour lists can be arguments of exported and transformed functions.
_register_node = _find("torch.utils._pytree.register_pytree_node")
_AttributeKey = _find("torch.utils._pytree.GetAttrKey")


def register_pytree(
    kind: type,
    parts: Callable[[Any], tuple[dict[str, Tensor], Any]],
    rebuild: Callable[[Iterable[Any], Any], Any],
) -> None:
    """`parts` gives the tensors by their attributes, and all else that `rebuild` needs."""

    def flattened(node: Any) -> tuple[list[Tensor], Any]:
        tensors, context = parts(node)
        return list(tensors.values()), context

    def with_keys(node: Any) -> tuple[list[tuple[Any, Tensor]], Any]:
        tensors, context = parts(node)
        return [(_AttributeKey(name), t) for name, t in tensors.items()], context

    if _register_node is not None:
        _register_node(
            kind,
            flattened,
            rebuild,
            flatten_with_keys_fn=with_keys if _AttributeKey else None,
            serialized_type_name=f"fredholm.{kind.__name__}",
        )


def has_imported_compiler() -> bool:
    """`torch.compiler.disable` would import it, which takes a second and 100 MB."""
    return "torch._dynamo" in sys.modules


def may_break_graph() -> bool:
    """While `torch.compile` reads the code: whether it accepts a call outside its graph."""
    try:  # only now, for the same reason
        from torch._dynamo.symbolic_convert import InstructionTranslator

        reader = InstructionTranslator.current_tx()
        return not (reader.one_graph or reader.export or reader.error_on_graph_break)
    except (ImportError, AttributeError):
        if not missing:
            _warn_once("torch._dynamo.symbolic_convert.InstructionTranslator")
        return False


# As by `assume_constant_result`, which would import the compiler.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _warn_once(lacking: str) -> None:
    warnings.warn(
        f"torch {torch.__version__} lacks {lacking}, which fredholm uses. Results stay right, but "
        "may take longer and need more memory. Install a newer fredholm, or an older torch.",
        RuntimeWarning,
        stacklevel=2,
    )


if missing:
    _warn_once(", ".join(missing))
