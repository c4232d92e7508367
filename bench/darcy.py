"""Training on Darcy flow, against neuraloperator's FNO under one protocol."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import fredholm as fh

from .timing import Row, summary

Pairs = tuple[Tensor, Tensor]

_FILES = ("darcy_train_16.pt", "darcy_test_16.pt", "darcy_test_32.pt")
_BATCH = 32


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


class Standardized(nn.Module):
    """A model whose output is scaled by the mean and deviation of the training targets."""

    def __init__(self, model: nn.Module, targets: Tensor) -> None:
        super().__init__()
        self.model, self.mean, self.deviation = model, targets.mean().item(), targets.std().item()

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x) * self.deviation + self.mean


def train(model: nn.Module, data: Pairs, epochs: int) -> Iterator[float]:
    """Yields each epoch's mean loss. AdamW on the relative L2 error, with a one-cycle schedule."""
    x, y = data
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * -(-len(x) // _BATCH))
    for _ in range(epochs):
        total = x.new_zeros(())
        for batch in torch.randperm(len(x), device=x.device).split(_BATCH):
            loss = relative_error(model(x[batch]), y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach() * len(batch)
        yield total.item() / len(x)


def compare(directory: Path, device: torch.device, epochs: int) -> Row:
    """Three seeds. The two models take turns by epochs, so that both see the same machine."""
    from neuralop.models import FNO

    data, *tests = [(x.to(device), y.to(device)) for x, y in load(directory)]
    builders: dict[str, Callable[[], nn.Module]] = {
        "ours": lambda: fh.nn.NeuralOperator(1, 1, 32, fh.bases.Fourier((12, 12))),
        "FNO": lambda: FNO((12, 12), 1, 1, 32),
    }
    times: dict[str, list[float]] = {name: [] for name in builders}
    errors: dict[str, list[float]] = {}
    for seed in range(3):
        torch.manual_seed(seed)
        models = {
            name: Standardized(build(), data[1]).to(device) for name, build in builders.items()
        }
        runs = {name: train(model, data, epochs) for name, model in models.items()}
        for name in runs:
            times[name].append(0.0)
        for _ in range(epochs):
            for name, run in runs.items():
                start = time.perf_counter()
                next(run)
                times[name][-1] += time.perf_counter() - start
        for name, model in models.items():
            for x, y in tests:
                errors.setdefault(f"{name} error at {x.shape[-1]}", []).append(
                    relative_error(model(x), y).item()
                )
    details = {name: statistics.mean(values) for name, values in errors.items()}
    return Row(
        "darcy",
        f"{epochs} epochs, width 32; 12x12",
        "FNO",
        *summary(times["ours"], times["FNO"]),
        3,
        details=details,
    )
