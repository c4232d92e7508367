"""Some rectangles of the matrix of all pairs, as csrc/integral/blocks.h reads them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MOST_QUERIES = 128  # of a task


class Blocks(NamedTuple):
    """Each task joins a run of queries to some runs of sources. No two tasks share a query."""

    tasks: Tensor  # (tasks, 4): where its queries begin and end, and then its rows of `runs`
    runs: Tensor  # (runs, 2): where the sources begin and end

    @classmethod
    def of_rectangles(cls, queries: Tensor, sources: Tensor) -> "Blocks":
        """From (rectangles, 2) twice. Two runs of queries must be equal or apart."""
        order = (queries[:, 0] * (sources[:, 0].max() + 1) + sources[:, 0]).argsort()
        queries, sources = queries[order], sources[order]
        starts_task = _differs_from_previous(queries[:, 0], queries[:, 0])
        starts_run = starts_task | _differs_from_previous(sources[:, 0], sources[:, 1])
        firsts, ends = _groups(starts_run)
        runs = torch.stack([sources[firsts, 0], sources[ends - 1, 1]], 1)
        first_runs, end_runs = _groups(starts_task[firsts])
        own = queries[firsts[first_runs]]

        parts = (own[:, 1] - own[:, 0] + MOST_QUERIES - 1) // MOST_QUERIES
        tasks = torch.column_stack([own, first_runs, end_runs, parts.cumsum(0) - parts])
        tasks = tasks.repeat_interleave(parts, 0)
        tasks[:, 0] += MOST_QUERIES * (torch.arange(len(tasks), device=own.device) - tasks[:, 4])
        tasks[:, 1].clamp_(max=tasks[:, 0] + MOST_QUERIES)
        return cls(tasks[:, :4].contiguous(), runs)

    @classmethod
    def on_diagonal(cls, count: int, queries: int, sources: int, device: torch.device) -> "Blocks":
        """All pairs within each of `count` samples that lie end to end."""
        samples = torch.arange(count, device=device)[:, None]
        begins = torch.arange(0, queries, MOST_QUERIES, device=device)
        ends = (begins + MOST_QUERIES).clamp(max=queries)
        columns = (samples * queries + begins, samples * queries + ends, samples, samples + 1)
        tasks = torch.stack(torch.broadcast_tensors(*columns), 2).flatten(0, 1)
        return cls(tasks, torch.cat([samples, samples + 1], 1) * sources)

    @property
    def fields(self) -> tuple[Tensor, Tensor, int]:
        return self.tasks, self.runs, len(self.tasks)

    def listed(self) -> Iterator[tuple[slice, Tensor]]:
        """The queries and the sources of each task, for a twin."""
        for begin, end, first_run, end_run in self.tasks.tolist():
            runs = self.runs[first_run:end_run].tolist()
            yield slice(begin, end), torch.cat([torch.arange(*run) for run in runs])


NO_BLOCKS = (None, None, 0)  # in place of `fields`


def _differs_from_previous(values: Tensor, previous: Tensor) -> Tensor:
    return torch.cat([values.new_ones(1, dtype=torch.bool), values[1:] != previous[:-1]])


def _groups(is_first: Tensor) -> tuple[Tensor, Tensor]:
    """Where each group begins and ends."""
    firsts = is_first.nonzero()[:, 0]
    return firsts, torch.cat([firsts[1:], firsts.new_full((1,), len(is_first))])
