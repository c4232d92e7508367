"""The check's work, in jobs that each name one case on one back end."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .. import Domain, Points, force_path, nn, record_paths
from ..ops.dispatch import backend, faults, trial
from . import cases

_CPU = torch.device("cpu")
_PLAIN = ("matmul", "reference", "exact")  # the paths without a kernel of ours


class _Precision(NamedTuple):
    name: str
    dtype: torch.dtype
    tolerance: float
    autocast: torch.dtype | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        setting = torch.backends.cuda.matmul
        previous = setting.fp32_precision
        setting.fp32_precision = "tf32" if self.name == "tf32" else "ieee"
        try:
            with torch.autocast("cuda", self.autocast) if self.autocast else nullcontext():
                yield
        finally:
            setting.fp32_precision = previous


_EXACT = [_Precision("float32", torch.float32, 1e-4), _Precision("float64", torch.float64, 1e-10)]
_ROUNDED = [  # on tensor cores
    _Precision("tf32", torch.float32, 2e-2),
    _Precision("bfloat16", torch.float32, 1e-1, torch.bfloat16),
    _Precision("float16", torch.float32, 2e-2, torch.float16),
]


@dataclass
class Findings:
    failures: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)  # the largest at each precision
    ops: set[str] = field(default_factory=set)  # that ran a kernel of ours

    def add(self, other: "Findings") -> None:
        self.failures += other.failures
        self.ops |= other.ops
        for name, error in other.errors.items():
            self.errors[name] = max(self.errors.get(name, 0), error)


class Job(NamedTuple):
    back_end: str
    name: str
    work: Callable[[], Findings]

    def run(self) -> Findings:
        """A kernel that a trial drops is a failure, although the results stay right."""
        before = set(trial.dropped)
        findings = self.work()
        for op, path, _ in trial.dropped - before:
            findings.failures.append(f"a trial DROPPED the {path} path of {op}")
        return findings


def all_jobs(kind: str | None, *, is_quick: bool) -> Iterator[Job]:
    """The same in every process. `kind` is "cpu", "cuda", or None for both."""
    torch.manual_seed(0)
    small, large = list(cases.small()), list(cases.at_training_size(32 if is_quick else 1))
    for index in range(torch.cuda.device_count() * (kind != "cpu")):
        card = torch.device("cuda", index)
        label = f"{card} {torch.cuda.get_device_name(index)}"
        for case in small:
            yield Job(label, case.name, functools.partial(_on_card, case, card))
        for case in large:
            yield Job(label, f"the trials of {case.name}", functools.partial(_tried, case, card))
    for isa, case in itertools.product(backend.module.instruction_sets() * (kind != "cuda"), small):
        yield Job(f"cpu {isa}", case.name, functools.partial(_on_processor, case, isa))


def _on_processor(case: cases.Case, isa: str) -> Findings:
    chosen, backend.instruction_set = backend.instruction_set, isa
    try:
        return _compared(case, _CPU, [case.path])
    finally:
        backend.instruction_set = chosen


def _on_card(case: cases.Case, card: torch.device) -> Findings:
    waited, faults.always_waits = faults.always_waits, True
    try:
        return _compared(case, card, [case.path, "matmul"])
    finally:
        faults.always_waits = waited


def _compared(case: cases.Case, device: torch.device, paths: list[str]) -> Findings:
    findings, u = Findings(), case.input()
    with force_path("reference"):
        expected = _results(case.model, u, case.domain, _CPU, _EXACT[-1])
    for path, precision in itertools.product(paths, _EXACT + _rounded(case, device)):
        with force_path(path), record_paths() as taken:
            actual = _results(case.model, u, case.domain, device, precision)
        errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
        error = torch.stack(errors).max().item()
        ops = {op for op, used in taken if op in faults.names and used not in _PLAIN}
        findings.add(Findings([], {precision.name: error}, ops))
        if not error < precision.tolerance:
            findings.failures.append(f"MISMATCH of {error:.1e} in {precision.name}, {path}")
            if device.type == "cuda":  # the trials compare each op by itself, and so name it
                _results(case.model, u, case.domain, device, precision)
    return findings


def _tried(case: cases.Case, card: torch.device) -> Findings:
    """Prints each choice, with the card's milliseconds for each path."""
    for precision in (_EXACT[0], *_rounded(case, card)):
        known = len(trial.outcomes)
        _results(case.model, case.input(), case.domain, card, precision)
        for outcome in list(trial.outcomes.values())[known:]:
            shape = "x".join(map(str, outcome.shapes[0]))
            times = ", ".join(f"{path} {1e3 * s:.3g} ms" for path, s in outcome.seconds.items())
            chosen = (*outcome.ranking, "reference")[0]
            print(f"  {outcome.op:<20}{outcome.precision:<10}{shape:<18}{chosen:<10}{times}")
    return Findings()


def _rounded(case: cases.Case, device: torch.device) -> list[_Precision]:
    """The precisions of tensor cores, if the card has those and the case has kernels for them."""
    kinds = (nn.OperatorLayer, torch.nn.Linear)
    has_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return _ROUNDED * (has_cores and any(isinstance(part, kinds) for part in case.model.modules()))


def _results(
    model: torch.nn.Module, u: Tensor, domain: Domain, device: torch.device, precision: _Precision
) -> list[Tensor]:
    model = copy.deepcopy(model).to(device, precision.dtype)
    u = u.to(device, precision.dtype, copy=True).requires_grad_()
    with precision.applied():
        out = model(u, domain.to(device) if isinstance(domain, Points) else domain)
        gradients = torch.autograd.grad(out.sin().sum(), [u, *model.parameters()])
    return [t.detach().cpu().double() for t in (out, *gradients)]
