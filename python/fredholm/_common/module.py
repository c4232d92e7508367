"""The base of every module of the package, whose checkpoint says what its weights mean."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .saved import decoded, encoded

State = dict[str, Any]


class Module(nn.Module):
    """It saves `_meaning` under the key `settings`, and refuses a checkpoint that has another.

    Formats 0.1 and 0.2 lack that key, and load into whatever the caller has built.
    """

    _restored: tuple[str, ...] = ()  # the settings that `_prepare_for` takes over instead

    def _meaning(self) -> dict[str, Any]:
        """The settings that change its function, as plain data under the constructor's names."""
        return {}

    def _conflicts(self, state: State, prefix: str) -> Iterator[tuple[str, Any, Any]]:
        """The name of each setting that differs, with the checkpoint's value and its own."""
        own = json.loads(json.dumps(self._meaning()))
        for name, saved in saved_settings(state, prefix).items():
            if name not in self._restored and own.get(name, saved) != saved:
                yield name, saved, own[name]

    def _prepare_for(self, state: State, prefix: str) -> None:
        """Takes over sizes and `_restored` settings, and converts the keys of older formats."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if meaning := self._meaning():
            destination[f"{prefix}settings"] = encoded(meaning)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        # With all its parts, so that nothing is overwritten before a refusal.
        parts = self.named_modules(prefix=prefix[:-1], remove_duplicate=False)
        conflicts = {
            f"{name} is {saved!r} in the checkpoint, but {own!r} here": (
                f"{type(part).__name__}{f' {place}' if place else ''}"
            )
            for place, part in reversed(list(parts))
            if isinstance(part, Module)
            for name, saved, own in part._conflicts(state_dict, f"{place}." if place else "")
        }
        if conflicts:
            lines = "".join(f"\n  {owner}: {text}" for text, owner in reversed(conflicts.items()))
            raise RuntimeError(
                f"The checkpoint's weights mean something else here:{lines}"
                "\nBuild it as the saved one was. To reuse the weights on purpose, leave out those "
                "modules' keys that end in 'settings'."
            )
        self._prepare_for(state_dict, prefix)
        state_dict.pop(f"{prefix}settings", None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to(memory_format=...)` takes any tensor of four or five axes for a convolution's."""

        def in_own_layout(t: Tensor) -> Tensor:
            try:
                out = fn(t)
            except RuntimeError:
                if t.dim() not in (4, 5):
                    raise
                return fn(t.flatten()).view(t.shape)
            return out.contiguous() if t.is_contiguous() else out

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(in_own_layout, recurse=False)


def saved_settings(state: State, prefix: str) -> dict[str, Any]:
    key = f"{prefix}settings"
    return decoded(key, state[key]) if key in state else {}


def kind_of(module: nn.Module) -> str:
    """The name of its nearest class in the package. A subclass may be renamed, and torch's
    parametrizations make one. So the classes that use this have their names in checkpoints.
    """
    return next(k for k in type(module).__mro__ if k.__module__.startswith("fredholm.")).__name__


def unless_tensor(value: Any) -> Any:
    """A setting that may also be a tensor or a function, which has keys of its own or none."""
    return None if isinstance(value, Tensor) or callable(value) else value


def activation_name(function: Any) -> str:
    """For a checkpoint. torch's modules, its functions and our names give the same text."""
    if isinstance(function, nn.LeakyReLU):
        return f"leakyrelu {float(function.negative_slope)}"
    if isinstance(function, nn.GELU) and function.approximate == "tanh":
        return "gelutanh"
    if isinstance(function, nn.Module):
        kinds = [k for k in type(function).__mro__ if k.__module__ == nn.ReLU.__module__]
        function = "identity" if isinstance(function, nn.Identity) else next(iter(kinds), None)
    if not isinstance(function, str):
        if not str(getattr(function, "__module__", "")).startswith("torch"):
            return "the user's own"
        function = getattr(function, "__name__", "")
    name = function.lower().replace("_", "")
    return "leakyrelu 0.01" if name == "leakyrelu" else name
