"""The rows and failures of a run, printed and saved as soon as they exist."""

import dataclasses
import gc
import json
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from . import report
from .report import Row

_MUST_MATCH = ("fredholm", "torch", "device", "threads", "quick")


class Results:
    def __init__(self, setting: dict[str, Any], path: Path | None) -> None:
        self.setting, self.path = setting, path
        self.rows: list[Row] = []
        self.failures: list[dict[str, str]] = []
        self._earlier: dict[str, list[dict[str, Any]]] = {"rows": [], "failures": []}

    def keep_others(self, groups: Sequence[str]) -> None:
        """Keeps what the file already holds, except for these groups."""
        if self.path is None or not self.path.exists():
            return
        try:
            saved = json.loads(self.path.read_text())
            self._earlier = {
                kind: [entry for entry in saved[kind] if entry["group"] not in groups]
                for kind in self._earlier
            }
            other = [key for key in _MUST_MATCH if saved[key] != self.setting[key]]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"--json is {self.path}, which holds no results to append to. Name another file."
            ) from None
        if other:
            raise ValueError(
                f"--json is {self.path}, whose results have {other[0]} "
                f"{saved[other[0]]}. Name another file, or leave out --append."
            )

    def add(self, rows: Sequence[Row]) -> None:
        self.rows += rows
        self.save()
        print(*report.lines(rows), sep="\n", flush=True)

    @contextmanager
    def guard(self, **where: str) -> Iterator[None]:
        """Records an exception as a failure, and lets the run go on."""
        try:
            yield
            return
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.failures.append(where | {"error": f"{type(error).__name__}: {first_line}"})
        self.save()
        print(report.failure(self.failures[-1]), flush=True)
        gc.collect()  # the traceback held the tensors, and memory may be what ran out
        if torch.cuda.is_initialized():
            with suppress(RuntimeError):  # after a fault, every CUDA call raises
                torch.cuda.empty_cache()

    def records(self) -> list[dict[str, Any]]:
        """The rows as plain data, after any that the file has kept."""
        return self._earlier["rows"] + [dataclasses.asdict(row) for row in self.rows]

    def save(self) -> None:
        if self.path is None:
            return
        content = self.setting | {
            "rows": self.records(),
            "failures": self._earlier["failures"] + self.failures,
        }
        text = json.dumps(content, indent=1)
        if self.path.is_symlink() or (self.path.exists() and not self.path.is_file()):
            self.path.write_text(text)
            return
        # A run that is killed while it writes leaves the previous file whole.
        draft = self.path.with_name(f"{self.path.name}.draft")
        draft.write_text(text)
        draft.replace(self.path)
