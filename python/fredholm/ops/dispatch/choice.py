"""Which of its paths an op takes.

On the CPU, a fixed order decides. On a card, the first call of each kind tries the paths.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from . import backend, faults, paths, trial
from .narrow import Rule, in_single, is_narrow
from .probe import Probe
from .signature import Arguments, leaves


class Choice(Generic[Arguments]):
    """An op's computation on checked tensors that are not empty. Each function takes its arguments.

    Args:
        reference: the twin in plain torch. It is the last resort.
        candidates: per path, it gives the output, or None to decline.
        probe: how a trial cuts the arguments down.
        order: it gives the paths worth trying, the likely best first. By default, all.
        narrow: the rule of narrow.py, if the op takes or gives bfloat16.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[[Arguments], Any],
        candidates: Mapping[str, Callable[[Arguments], Any]],
        probe: Probe | None = None,
        order: Callable[[Arguments], Sequence[str]] | None = None,
        narrow: Rule | None = None,
    ) -> None:
        self.name, self.probe, self.narrow = name, probe or Probe(lambda a: a), narrow
        self._reference, self._candidates, self._order = reference, candidates, order
        if candidates.keys() - {"matmul"}:
            faults.names.add(name)

    def __call__(self, a: Arguments) -> Any:
        trials = trial.undecided
        order = self._paths(a)
        # A kernel that has passed on a slice may still fault at its first full size.
        with faults.Blaming(self.name, a[0].device, waits=trial.undecided != trials):
            for path in order:
                if (out := self.run(path, a)) is not None:
                    paths.record(self.name, path)
                    return out
        paths.record(self.name, "reference")
        return self.run("reference", a)

    def twin(self, a: Arguments) -> Any:
        """For derivatives, which pass through it."""
        paths.record(self.name, "reference")
        return self._reference(a)

    def run(self, path: str, a: Arguments) -> Any:
        """An op's output may neither alias an input, nor be a view, nor have other strides."""
        if self.narrow is None or not (is_narrow(a[0]) or self.narrow(a)):
            return self._run(path, a)
        precision = dict(leaves(a)).get("precision", "bfloat16")
        if path == "native" and backend.takes_narrow(a[0], precision):
            return self._run(path, a)
        return in_single(functools.partial(self._run, path), self.narrow, a)

    def prefers_native(self, a: Arguments) -> bool:
        return next(iter(self._paths(a)), None) == "native"

    def _run(self, path: str, a: Arguments) -> Any:
        if path == "reference":
            with torch.autocast(a[0].device.type, enabled=False):
                out = self._reference(a)
            return _each(lambda t: t.clone(memory_format=torch.contiguous_format), out)
        out = self._candidates[path](a)
        if path == "matmul" and out is not None:
            return _each(lambda t: t.contiguous().detach(), out)
        return out

    def _paths(self, a: Arguments) -> Sequence[str]:
        like, forced = a[0], paths.forced
        if forced == "reference":
            return ()
        is_served = (
            like.is_cpu or backend.serves(like.device)
        ) and self.name not in faults.DISABLED
        if not (like.is_cpu or like.is_cuda or forced == "matmul"):
            return ()
        order = tuple(self._candidates) if self._order is None else self._order(a)
        if forced is not None and forced in self._candidates:
            order = (forced, *order)
        if not is_served:
            return [path for path in order if path == "matmul"]
        if not like.is_cuda or not order:
            return order
        if forced is None:
            return trial.ranking(self, order, a)
        trusted = trial.trusted(self, order, a)
        return [path for path in order if path == forced or path in trusted]


def takes_cpu_kernels(op: str, like: Tensor) -> bool:
    """Whether an op whose kernels exist only for the CPU serves such an input."""
    return (
        like.is_cpu
        and backend.name_for(like) != "cuda"
        and paths.forced in (None, "native")
        and op not in faults.DISABLED
        and f"{op}_backward" not in faults.DISABLED
    )


def settings(like: Tensor) -> Hashable:
    """All that decides an op's path and its rounding, apart from its arguments."""
    if backend.name_for(like) != "cuda":
        return paths.forced, backend.instruction_set
    return (
        paths.forced,
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        len(trial.dropped),
    )


def _each(function: Callable[[Tensor], Tensor], out: Any) -> Any:
    return function(out) if isinstance(out, Tensor) else tuple(map(function, out))
