"""The `check` command: each op against its float64 twin on each back end, and a card's trials.

The jobs run in a second process, which tells this one each job and each op as it starts. If that
process faults, crashes or hangs, a new one repeats the job with the op's kernels switched off. So
one bad kernel hides no other.
"""

import argparse
import itertools
import multiprocessing
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

import torch

from .. import __version__
from ..ops.dispatch import availability, backend, faults
from ..ops.formula import cuda
from .jobs import Findings, all_jobs

_START_SECONDS = 300  # for a new process, whose imports may come from a cold disk


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: all that there are")
    parser.add_argument("--quick", action="store_true", help="hold a card's trials at tiny sizes")
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds until an op counts as hung (60)"
    )


def work(args: argparse.Namespace, first: int, disabled: set[str], pipe: Connection) -> None:
    """Runs the jobs from `first` on, until one raises."""
    lock = threading.Lock()  # backward has a thread of its own

    def tell(*message: object) -> None:
        with lock:
            pipe.send(message)

    faults.DISABLED |= disabled
    faults.observer = lambda op: tell("op", op)
    for job in itertools.islice(all_jobs(args.device, is_quick=args.quick), first, None):
        print(f"{job.back_end}: {job.name}", flush=True)
        tell("job", (job.back_end, job.name))
        try:
            findings = job.run()
        except Exception as error:
            traceback.print_exc()
            cause = error.__cause__ if isinstance(error, faults.KernelFault) else error
            return tell("fault", f"{type(cause).__name__}: {cause}".partition("\n")[0])
        print(*[f"  {failure}\n" for failure in findings.failures], sep="", end="", flush=True)
        tell("findings", findings)
    tell("end", None)


@dataclass
class _Run:
    args: argparse.Namespace
    done: int = 0  # jobs
    disabled: set[str] = field(default_factory=set)
    findings: dict[str, Findings] = field(default_factory=lambda: defaultdict(Findings))

    def in_new_process(self, worker: Callable[..., None]) -> bool:
        """Whether it has reached the end."""
        spawning = multiprocessing.get_context("spawn")
        ours, theirs = spawning.Pipe(duplex=False)
        process = spawning.Process(
            target=worker, args=(self.args, self.done, self.disabled, theirs)
        )
        process.start()
        theirs.close()
        job, running = ("", ""), list[str]()
        try:
            while True:
                kind, content = self._next(ours, process, has_started=any(job))
                if kind == "job":
                    job, running = content, []
                elif kind == "op":
                    running = [*running, content] if content else running[:-1]
                elif kind == "end":
                    return True
                elif not any(job):
                    raise SystemExit(f"The check's second process did not start: {content}.")
                elif kind == "findings":
                    self._note(*job, content)
                    self.done += 1
                else:
                    self._after_fault(*job, content, running[-1] if running else None)
                    return False
        finally:
            process.kill()
            process.join()

    def _next(self, pipe: Connection, process: Any, *, has_started: bool) -> tuple[str, Any]:
        seconds = self.args.patience if has_started else _START_SECONDS
        if not pipe.poll(seconds if seconds < 1e6 else None):
            return "fault", f"no answer for {seconds:g} s; on a slow machine, raise --patience"
        try:
            return pipe.recv()
        except EOFError:
            process.join()
            return "fault", f"the process ended with status {process.exitcode}"

    def _after_fault(self, back_end: str, name: str, cause: str, op: str | None) -> None:
        failure = f"FAULT in {op or 'no op of ours'} ({cause})"
        print(f"  {failure}", flush=True)
        self._note(back_end, name, Findings([failure]))
        if op in faults.names - self.disabled - faults.DISABLED:
            self.disabled.add(op)
        else:
            self.done += 1

    def _note(self, back_end: str, name: str, findings: Findings) -> None:
        findings.failures = [f"{back_end}: {failure} for {name}" for failure in findings.failures]
        self.findings[back_end].add(findings)

    def print_summary(self) -> None:
        print()
        for back_end, found in self.findings.items():
            errors = ", ".join(f"{error:.1e} in {name}" for name, error in found.errors.items())
            verdict = "FAILED" if found.failures else "ok"
            summary = f"{back_end}: {verdict}; {len(found.ops)} native ops; largest error {errors}"
            print(*found.failures, summary, sep="\n")
        if faults.DISABLED:
            print(
                f"Not checked, since they are switched off: {', '.join(sorted(faults.DISABLED))}."
            )
        if self.disabled:
            setting = ",".join(sorted(self.disabled | faults.DISABLED))
            print(f"FREDHOLM_DISABLE={setting} runs the ops that faulted in plain torch.")


def _print_setting(kind: str | None) -> None:
    sets, cards = backend.module.instruction_sets(), torch.cuda.device_count()
    print(f"fredholm {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"CPU kernels: {', '.join(sets)}; using {backend.instruction_set}")
    print(f"CUDA kernels: {backend.module.cuda_architectures or 'not built'}; {cards} GPUs")
    problems = availability.problems(backend.module)
    for problem in problems:
        print(f"CUDA is unavailable. {problem}")
    for index in range(cards * (kind != "cpu" and not problems)):
        if isinstance(reason := cuda.card_at(index), str):
            print(f"Formulas and fast sums have no kernels on cuda:{index}, because {reason}.")
    if faults.DISABLED:
        print(f"FREDHOLM_DISABLE switches off {', '.join(sorted(faults.DISABLED))}.")
    if not find_spec("pywt"):
        print("PyWavelets is missing, so wavelets are left out.")
    sys.stdout.flush()


def main(args: argparse.Namespace, worker: Callable[..., None] = work) -> int:
    if not args.patience > 0:
        raise ValueError(f"--patience is {args.patience:g}. Give a number of seconds above 0.")
    _print_setting(args.device)
    if args.device == "cuda" and availability.problems(backend.module):
        return 1
    run = _Run(args)
    while not run.in_new_process(worker):
        pass
    run.print_summary()
    return 1 if any(found.failures for found in run.findings.values()) else 0
