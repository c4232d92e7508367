"""The trial at first use: on a card, a kind of call takes the fastest path with the right values.

Cards differ tenfold in their ratio of tensor-core to plain arithmetic, so no rule suits all. Each
path with a kernel of ours is first compared with one in plain torch, the judge.

A kernel that is generated from a user's formula answers for that formula alone. The formula may
also amplify rounding or sit on a jump, so a disagreement counts against the kernel only if the
judge agrees with itself when its arguments move by a few roundings.
"""

import math
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import occupy_stream
from . import backend, faults, paths
from .signature import leaves

if TYPE_CHECKING:
    from .choice import Choice

# The rounding of a factor, and the relative L2 distance at which two paths agree. A wrong index or
# layout gives a distance near 1.
_ROUNDING = {"full": 2.0**-24, "tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_TOLERANCE = {"full": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
_DOUBLE_TOLERANCE = 1e-9
_DOUBLE_ROUNDING = 2.0**-53
_NUDGES = (8, -8)  # in roundings
_DOUBT_FACTOR = 4  # how far beyond the judge's own scatter a right kernel may lie
_MOST_DOUBT = 25  # in tolerances; beyond it, a wrong kernel could hide in the scatter
_ROUNDS = 3
_ROUND_SECONDS = 1e-3
_MOST_HEAD_START = 0.02  # in seconds; a path that takes longer to queue waits for the card anyway
_FASTEST_CLOCK = 3e9  # of any card, in cycles per second
_MARGIN = 1.05  # by which a path must beat the likely best, so that noise rarely decides


class Outcome(NamedTuple):
    op: str
    device: torch.device
    precision: str
    shapes: list[tuple[int, ...]]  # of the first call's tensors
    ranking: tuple[str, ...]  # the right paths, the best first
    seconds: dict[str, float]  # of the card, on the slice; empty under deterministic algorithms


outcomes: dict[Hashable, Outcome] = {}
undecided = 0  # how many calls have found no outcome for their kind
dropped: set[tuple[str, str, str | None]] = set()  # an op, its path, and any formula
_verified: set[tuple[str, torch.device, torch.dtype]] = set()
_lock = threading.RLock()  # a path may call another op, whose trial then runs inside


def is_trusted(op: str, path: str, formula: str | None = None) -> bool:
    return (op, path, formula) not in dropped


def trusted(choice: "Choice[Any]", order: Sequence[str], args: NamedTuple) -> Sequence[str]:
    """The paths that have not been dropped for this call."""
    formula = choice.probe.formula(args)
    return [path for path in order if is_trusted(choice.name, path, formula)]


def ranking(choice: "Choice[Any]", order: Sequence[str], args: NamedTuple) -> Sequence[str]:
    """The paths for this call, the best first. `order` is the fixed rule's."""
    like = args[0]
    precision = backend.precision_for(like, dict(leaves(args)).get("precision", "float32"))
    is_timed = not torch.are_deterministic_algorithms_enabled()
    kind = (choice.name, like.device, like.dtype, precision, is_timed, choice.probe.kind(args))
    if kind not in outcomes:
        global undecided
        with _lock, paths.unrecorded():
            undecided += 1
            if kind not in outcomes and not torch.cuda.is_current_stream_capturing():
                _hold(kind, _Trial(choice, args, precision), order, is_timed=is_timed)
    ranked = outcomes[kind].ranking if kind in outcomes else order
    return trusted(choice, ranked, args) if dropped else ranked


def _hold(kind: Hashable, trial: "_Trial", order: Sequence[str], *, is_timed: bool) -> None:
    try:
        with faults.Blaming(trial.choice.name, trial.device, waits=True):
            right = trial.right_paths(order)
            seconds = trial.times(right) if is_timed and len(right) > 1 else {}
    except torch.OutOfMemoryError:  # the real call may still fit; the next one tries again
        return
    if seconds:
        likely = right[0]
        right.sort(key=lambda path: seconds[path] * (1 if path == likely else _MARGIN))
    outcomes[kind] = trial.outcome(tuple(right), seconds)


def verified(op: str, like: Tensor, agrees: Callable[[], bool]) -> bool:
    """For a kernel that is no `Choice`: whether it may run. `agrees` compares it with its twin."""
    key = (op, like.device, like.dtype)
    if op in faults.DISABLED or paths.forced == "reference" or not backend.serves(like.device):
        return False
    if not like.is_cuda or paths.forced == "native":
        return True
    if key not in _verified and not torch.cuda.is_current_stream_capturing():
        # A kernel without a name of its own is part of the op that calls it.
        blaming = (
            faults.Blaming(op, like.device, waits=True) if op in faults.names else nullcontext()
        )
        with _lock, paths.unrecorded(), blaming:
            if is_trusted(op, "native") and not agrees():
                _drop(op, "native", like.device, "gave wrong values")
            _verified.add(key)
    return is_trusted(op, "native")


class _Trial:
    def __init__(self, choice: "Choice[Any]", args: NamedTuple, precision: str) -> None:
        self.choice, self.real, self.precision = choice, args, precision
        self.device, self.formula = args[0].device, choice.probe.formula(args)

    def outcome(self, ranked: tuple[str, ...], seconds: dict[str, float]) -> Outcome:
        shapes = [tuple(t.shape) for _, t in leaves(self.real) if isinstance(t, Tensor)]
        is_double = self.real[0].dtype == torch.float64
        precision = "float64" if is_double else self.precision.replace("full", "float32")
        return Outcome(self.choice.name, self.device, precision, shapes, ranked, seconds)

    def right_paths(self, order: Sequence[str]) -> list[str]:
        """In the given order. The twin is among them only if there is no other judge."""
        choice = self.choice
        self.args = choice.probe.stirred(choice.probe.sliced(self.real), seed=0)
        usable = trusted(choice, order, self.real)
        judges = sorted(set(usable) - {"native"}, key=lambda path: (path != "matmul", path))
        for judge in (*judges, "reference"):
            if (expected := choice.run(judge, self.args)) is not None:
                break
        right = [p for p in usable if p == judge or self._is_right(p, judge, expected)]
        return [*right, judge] if judge == "reference" else right

    def _is_right(self, path: str, judge: str, expected: Any) -> bool:
        choice = self.choice
        try:
            if (out := choice.run(path, self.args)) is None:
                return False
            distance = self._distance(out, expected)
            del out
            # A sum can still cancel by chance, or a ReLU flip. Two of three draws then decide.
            if distance <= 1 or all(self._agrees_again(path, judge, seed) for seed in (1, 2)):
                return True
            if self.formula is not None and distance <= self._doubt(judge, expected):
                return distance <= _MOST_DOUBT
            fault = "gave wrong values"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if faults.is_poisoned(self.device):
                raise
            fault = f"failed ({error})"
        _drop(choice.name, path, self.device, fault, self.formula)
        return False

    def _agrees_again(self, path: str, judge: str, seed: int) -> bool:
        args = self.choice.probe.stirred(self.choice.probe.sliced(self.real), seed)
        return self._distance(self.choice.run(path, args), self.choice.run(judge, args)) <= 1

    def _doubt(self, judge: str, expected: Any) -> float:
        """The distance that rounding in the formula can explain."""
        is_double = self.args[0].dtype == torch.float64
        rounding = _DOUBLE_ROUNDING if is_double else _ROUNDING[self.precision]
        nudged = (self.choice.probe.nudged(self.args, steps * rounding) for steps in _NUDGES)
        scatter = max(self._distance(self.choice.run(judge, args), expected) for args in nudged)
        return 1 + _DOUBT_FACTOR * scatter

    def _distance(self, out: Any, expected: Any) -> float:
        """In units of the tolerance, on the places where the judge is finite."""
        tolerance = _DOUBLE_TOLERANCE
        if self.args[0].dtype != torch.float64:
            tolerance = _TOLERANCE[self.precision]
            if self.choice.probe.jumps(self.args):  # about that share of the terms flips
                tolerance = max(tolerance, 4 * math.sqrt(_ROUNDING[self.precision]))
        pairs = [(out, expected)] if isinstance(out, Tensor) else zip(out, expected, strict=True)
        worst = 0.0
        for ours, theirs in pairs:
            if theirs.numel() == 0:
                continue
            truth = theirs.nan_to_num(0, 0, 0)
            scale = truth.abs().amax().clamp(min=torch.finfo(truth.dtype).tiny / tolerance)
            error = (torch.where(theirs.isfinite(), ours - truth, 0) / scale).norm()
            allowed = tolerance * (1 + 8 / truth.numel()) * (truth / scale).norm().clamp(min=1)
            worst = max(worst, float((error / allowed).nan_to_num(math.inf)))
        return worst

    def times(self, candidates: Sequence[str]) -> dict[str, float]:
        """The card's own, since the host's time for a slice says nothing of the whole call."""
        self._queuing = dict.fromkeys(candidates, _ROUND_SECONDS)
        best = {path: self._seconds(path, 1) for path in candidates}
        for turn in range(_ROUNDS):
            for path in candidates:
                if turn == 0 or best[path] < 3 * min(best.values()):
                    repeats = max(1, min(8, int(_ROUND_SECONDS / max(best[path], 1e-6))))
                    best[path] = min(best[path], self._seconds(path, repeats))
        return best

    def _seconds(self, path: str, repeats: int) -> float:
        """The stream is kept busy until all launches are queued, so that they run without gaps."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        head_start = min(2 * repeats * self._queuing[path], _MOST_HEAD_START)
        with torch.cuda.device(self.device):
            occupy_stream(int(head_start * _FASTEST_CLOCK))
            start.record()
            began = time.perf_counter()
            for _ in range(repeats):
                self.choice.run(path, self.args)
            self._queuing[path] = (time.perf_counter() - began) / repeats
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats


def _drop(op: str, path: str, device: torch.device, fault: str, formula: str | None = None) -> None:
    dropped.add((op, path, formula))
    place = "its place" if formula is None else "its place for that formula"
    warnings.warn(
        f"fredholm's {path} path of {op} {fault} on {device}, so this process uses plain torch in "
        f"{place}. Your results are not affected. Please run `python -m fredholm check` and "
        "report its output.",
        stacklevel=2,
    )
