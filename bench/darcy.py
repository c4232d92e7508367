"""Training on Darcy flow, against FNOs under one protocol."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import fredholm as fh

from . import baselines
from .case import Baseline, Case, Cases, Entrant, Forward, Mode, Options, Source, Values
from .spectral import FNO_PRECISIONS
from .timing import seconds

Pairs = tuple[Tensor, Tensor]

_FILES = ("darcy_train_16.pt", "darcy_test_16.pt", "darcy_test_32.pt")
_BATCH, _WIDTH, _MODES, _SEEDS = 32, 32, (12, 12), 3


def load(directory: Path) -> list[Pairs]:
    """The training set and the two test sets, as (permeability, pressure) with a channel axis."""
    missing = [name for name in _FILES if not (directory / name).is_file()]
    if missing:
        raise ValueError(
            f"--data is {directory}, which lacks {', '.join(missing)}. These files are in "
            "neuraloperator's repository, under neuralop/data/datasets/data."
        )
    sets = [torch.load(directory / name, weights_only=True) for name in _FILES]
    return [(s["x"][:, None].float(), s["y"][:, None].float()) for s in sets]


def relative_error(prediction: Tensor, truth: Tensor) -> Tensor:
    return ((prediction - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).mean()


class _Training:
    """Each call is an epoch: AdamW on the relative L2 error, with a one-cycle schedule."""

    def __init__(
        self, build: Callable[[], nn.Module], data: Pairs, epochs: int, forward: Forward
    ) -> None:
        self.build, self.data, self.epochs, self.forward = build, data, epochs, forward
        self.deviation, self.mean = map(float, torch.std_mean(data[1]))
        self.model = build().to(data[0].device)
        self.restart(seed=0)

    def restart(self, seed: int) -> None:
        """In place, so that a compiled forward pass stays valid."""
        torch.manual_seed(seed)
        with torch.no_grad():
            for old, new in zip(self.model.parameters(), self.build().parameters(), strict=True):
                old.copy_(new)
        self._run = self._epochs()

    def __call__(self) -> Values:
        if next(self._run, None) is None:  # a warm-up outlasted the schedule
            self.restart(seed=0)
            next(self._run)
        return ()

    def _epochs(self) -> Iterator[float]:
        x, y = self.data
        optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=1e-4)
        steps = self.epochs * -(-len(x) // _BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps)
        for _ in range(self.epochs):
            total = x.new_zeros(())
            for batch in torch.randperm(len(x), device=x.device).split(_BATCH):
                loss = self._error(self.forward(self.model, x[batch]), y[batch])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total += loss.detach() * len(batch)
            if not math.isfinite(mean := total.item() / len(x)):
                raise ArithmeticError(f"the training loss is {mean}.")
            yield mean

    def _error(self, output: Tensor, truth: Tensor) -> Tensor:
        return relative_error(output.float() * self.deviation + self.mean, truth)

    @torch.no_grad()
    def test_error(self, x: Tensor, y: Tensor) -> float:
        return self._error(self.model(x), y).item()


def _by_epochs(tests: list[Pairs], entrants: list[Entrant]) -> None:
    """A round is a whole training. They take turns by epochs, so that all see the same machine."""
    runs = [(it, it.work) for it in entrants if isinstance(it.work, _Training)]
    errors: dict[tuple[str, int], list[float]] = {}
    for seed in range(_SEEDS):
        for entrant, run in runs:
            run.restart(seed)
            entrant.times.append(0.0)
        for _ in range(runs[0][1].epochs):
            for entrant, run in runs:
                entrant.times[-1] += seconds(run, run.data[0].device)
        for (entrant, run), (x, y) in itertools.product(runs, tests):
            so_far = errors.setdefault((entrant.name, x.shape[-1]), [])
            so_far.append(run.test_error(x, y))
            entrant.details[f"{entrant.name} error at {x.shape[-1]}"] = statistics.mean(so_far)


def _call(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)


def _case(directory: Path, epochs: int, options: Options) -> Case:
    data, *tests = [(x.to(options.device), y.to(options.device)) for x, y in load(directory)]
    fft, matmul = (
        baselines.fno(transform, data[0].shape[2:], _MODES, options.device)
        for transform in (baselines.whole_fft, baselines.truncated_matmul)
    )
    others = [
        Baseline("torch FNO", fft),
        Baseline("torch FNO by matmul", matmul),
    ]
    if options.has_neuralop:
        from neuralop.models import FNO

        peer = Baseline(
            "FNO",
            _call,
            source=Source.PEER,
            modes=Mode.EAGER,
            precisions=FNO_PRECISIONS,
            use=partial(_Training, partial(FNO, _MODES, 1, 1, _WIDTH), data, epochs),
        )
        others.append(peer)
    build = partial(fh.nn.NeuralOperator, 1, 1, _WIDTH, fh.bases.Fourier(_MODES))
    use = partial(_Training, build, data, epochs)
    return Case(_call, use, others, clock=partial(_by_epochs, tests))


def training(directory: Path, options: Options) -> Cases:
    """Training on Darcy flow, three seeds"""
    epochs = 1 if options.quick else 30
    yield f"{epochs} epochs, width 32; 12x12", partial(_case, directory, epochs, options)
