"""One case at one precision: ours against every form of every baseline, checked and interleaved."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

import fredholm as fh

from .case import Baseline, Case, Entrant, Forward, Loop, Mode, Options, Source, Values
from .precision import FLOAT32, Precision
from .report import BEST, Row
from .results import Results
from .timing import Machine, on_threads, peak_megabytes, seconds, summary

# Waiting for a GPU takes some ten microseconds, which is a thousandth of this.
_GPU_LEAST_SECONDS = 0.01
_LONG_CALL, _LONG_CASE, _FEWEST_ROUNDS = 1.0, 10.0, 3  # the first two in seconds
_RIVALS = {"matmul", "fft", "filter_bank", "reference"}  # to which a kernel can lose its trial


@dataclasses.dataclass
class Comparison:
    group: str
    name: str
    case: Case
    precision: Precision
    options: Options
    machine: Machine
    results: Results

    def run(self, rounds: int) -> list[Row]:
        """A baseline that fails is recorded and left out. A failure of ours is raised."""
        if self.options.compiled:
            torch.compiler.reset()
        # Forms that share code share dynamo's limit, beyond which they would quietly run eagerly.
        limits = torch.compiler.config.patch(  # type: ignore[attr-defined]
            recompile_limit=64, fail_on_recompile_limit_hit=True
        )
        with on_threads(self.case.threads), limits:
            work = self.case.use(self.precision.lowered(self.case.ours, self.options.device))
            ours = Entrant("ours", work, Source.FREDHOLM)
            if not self.case.baselines:
                return [self._alone(ours)]
            exact = self._in_float32()
            with self.precision.settings():
                # On a card, this first call also tries the candidates for each of its ops.
                values = ours.work()
                _difference(values, exact, self.precision, "ours in float32")
                others = list(self._admitted(values))
                with fh.record_paths() as taken:
                    self._warm_up(ours)
                native = self._native(ours, values, taken)
                del values, exact
                others = self._timed(ours, [*others, *native], rounds)
        native_ms = None
        if native and others and others[-1] is native[0]:
            native_ms = 1e3 * statistics.median(others.pop().times)
        elif not self.options.on_cpu and _RIVALS.isdisjoint(path for _, path in taken):
            native_ms = 1e3 * statistics.median(ours.times)
        rows = [self._row(ours, other, _distinct(taken), native_ms) for other in others]
        return rows + self._against_best(rows)

    def _in_float32(self) -> Values:
        """Our own values, which check a lower precision even where no baseline can."""
        if self.precision is FLOAT32:
            return ()
        with FLOAT32.settings():
            return self.case.use(self.case.ours)()

    def _forms(self) -> Iterator[tuple[str, Baseline, Mode]]:
        for baseline in self.case.baselines:
            if self.precision not in baseline.precisions:
                continue
            if Mode.EAGER in baseline.modes:
                yield baseline.name, baseline, Mode.EAGER
            if Mode.COMPILED in baseline.modes and self.options.compiled:
                suffix = ", compiled" if Mode.EAGER in baseline.modes else ""
                yield baseline.name + suffix, baseline, Mode.COMPILED

    def _admitted(self, values: Values) -> Iterator[Entrant]:
        for name, baseline, mode in self._forms():
            with self._guard(name):
                forward = _compiled(baseline.forward) if mode is Mode.COMPILED else baseline.forward
                use = baseline.use or self.case.use
                work = use(self.precision.lowered(forward, self.options.device))
                entrant = Entrant(name, work, baseline.source)
                theirs = work()
                if baseline.compared:
                    entrant.difference = _difference(values, theirs, self.precision, name)
                del theirs
                self._warm_up(entrant)
                yield entrant

    def _native(self, ours: Entrant, values: Values, taken: list[tuple[str, str]]) -> list[Entrant]:
        """Ours with every op on its kernel, if one has lost its trial and so would go untimed."""
        if self.options.on_cpu or self.case.clock or _RIVALS.isdisjoint(path for _, path in taken):
            return []
        entrant = Entrant("our native kernels", fh.force_path("native")(ours.work), Source.FREDHOLM)
        with self._guard(entrant.name):
            _difference(values, entrant.work(), self.precision, entrant.name)
            self._warm_up(entrant)
            return [entrant]
        return []

    def _warm_up(self, entrant: Entrant) -> None:
        """Measures its memory, and how many calls make a timing."""
        device, start = self.options.device, time.perf_counter()
        entrant.megabytes = peak_megabytes(entrant.work, device)
        if time.perf_counter() - start > _LONG_CALL and self.options.on_cpu:
            return
        least = max(self.case.least_seconds, 0 if self.options.on_cpu else _GPU_LEAST_SECONDS)
        once = seconds(entrant.work, device)
        entrant.calls = 1 if self.options.quick else max(1, math.ceil(least / once))

    def _timed(self, ours: Entrant, others: list[Entrant], rounds: int) -> list[Entrant]:
        """Those of the others that ran to the end."""
        if self.case.clock is not None:
            self.case.clock([ours, *others])
            return others
        start = time.perf_counter()
        for done in range(rounds):
            if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _LONG_CASE:
                break
            ours.times.append(seconds(ours.work, self.options.device, ours.calls))
            for other in others:
                with self._guard(other.name):
                    other.times.append(seconds(other.work, self.options.device, other.calls))
            others = [other for other in others if len(other.times) == len(ours.times)]
        return others

    def _guard(self, baseline: str) -> AbstractContextManager[None]:
        return self.results.guard(
            group=self.group, case=self.name, precision=self.precision.name, baseline=baseline
        )

    def _alone(self, ours: Entrant) -> Row:
        """One run of a case that is too large for any baseline, for its memory."""
        with self.precision.settings(), fh.record_paths() as taken:
            start = time.perf_counter()
            ours.megabytes = peak_megabytes(ours.work, self.options.device)
            ours.times = [time.perf_counter() - start] * 2
        itself = dataclasses.replace(ours, name="itself", megabytes=None)
        return self._row(ours, itself, _distinct(taken))

    def _row(
        self, ours: Entrant, other: Entrant, paths: list[str], native_ms: float | None = None
    ) -> Row:
        own = statistics.median(ours.times)
        return Row(
            self.group,
            self.name,
            other.name,
            *summary(ours.times, other.times),
            source=other.source.name.lower(),
            ours_mb=ours.megabytes,
            baseline_mb=other.megabytes,
            matmul_share=self.case.operations / own / self.machine.matmul_rates[self.precision]
            or None,
            copy_share=self.case.traffic / own / self.machine.copy_rate or None,
            details=ours.details | other.details,
            precision=self.precision.name,
            difference=other.difference,
            paths=paths,
            native_ms=native_ms,
        )

    def _against_best(self, rows: list[Row]) -> list[Row]:
        plain = [row for row in rows if row.source == "torch"]
        if not plain:
            return []
        best = min(plain, key=lambda row: row.ratio)
        failed = sum(it.source is Source.TORCH for _, it, _ in self._forms()) - len(plain)
        return [
            dataclasses.replace(
                best,
                baseline=BEST,
                best=best.baseline,
                details={"plain baselines that failed": failed} if failed else {},
            )
        ]


def _compiled(forward: Forward) -> Forward:
    if isinstance(forward, Loop):
        return Loop(forward.drive, _compiled(forward.body))
    return torch.compile(forward, dynamic=False)


def _difference(ours: Values, theirs: Values, precision: Precision, name: str) -> float | None:
    """The largest relative difference, which must be within the precision's tolerance."""
    differences = []
    for index, (a, b) in enumerate(zip(ours, theirs, strict=bool(theirs))):
        if a is None or b is None:  # the gradient of a parameter that one of them skipped
            continue
        a, b = (t.detach().to(torch.cfloat if t.is_complex() else torch.float) for t in (a, b))
        if a.shape != b.shape:
            raise ArithmeticError(f"value {index} has shape {a.shape}, but {b.shape} in {name}.")
        differences.append(float((a - b).norm() / b.norm().clamp(min=1e-30)))
        if not differences[-1] < precision.tolerance:
            raise ArithmeticError(
                f"value {index} of ours differs from {name} by {differences[-1]:.1e}, and "
                f"{precision.name} allows {precision.tolerance:.0e}."
            )
    return max(differences, default=None)


def _distinct(taken: list[tuple[str, str]]) -> list[str]:
    return [f"{op}: {path}" for op, path in dict.fromkeys(taken)]
