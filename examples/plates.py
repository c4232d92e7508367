"""Learn the stress in plates with a void, from the mesh alone.

Every plate has its own mesh in the unit square. The last sixth of the plates is the test set.
--data takes a saved dict of points (plates, n, 2), and of weights and stress (plates, n).
"""

import argparse
import pickle
import time
from pathlib import Path
from typing import NamedTuple

import plate_data
import plate_models
import torch
from matplotlib.figure import Figure
from options import count, parse
from torch import Tensor, nn
from training import schedule_of

import fredholm as fh

BATCH = 4


class Plates(NamedTuple):
    points: Tensor  # (plates, n, 2)
    weights: Tensor  # (plates, n), like the stress
    stress: Tensor


class Samples(NamedTuple):
    """Plates as the model sees them."""

    u: Tensor
    points: Tensor
    weights: Tensor
    stress: Tensor

    def take(self, index: slice | Tensor) -> "Samples":
        return Samples(*(t[index] for t in self))


class Surrogate(nn.Module):
    """A model with the stress's unit."""

    def __init__(self, name: str, training: Samples) -> None:
        super().__init__()
        self.model = plate_models.built(name, training.u.shape[1])
        self.deviation, self.mean = map(float, torch.std_mean(training.stress))

    def forward(self, plates: Samples) -> Tensor:
        mesh = fh.Points(plates.points, plates.weights, bounds=(0, 1))
        return self.model(plates.u, mesh)[:, 0] * self.deviation + self.mean


def loaded(path: Path) -> Plates:
    data = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(data, dict) or not all(
        isinstance(data.get(k), Tensor) for k in Plates._fields
    ):
        raise ValueError("it is not a dict of the tensors points, weights and stress")
    plates = Plates(*(data[name].float() for name in Plates._fields))
    points, weights, stress = shapes = [tuple(t.shape) for t in plates]
    if len(stress) != 2 or stress[0] < 12 or weights != stress or points != (*stress, 2):
        raise ValueError(
            f"its tensors have the shapes {shapes}, not (plates, n, 2) and twice (plates, n) for "
            "at least 12 plates"
        )
    if not all(t.isfinite().all() for t in plates):
        raise ValueError("some of its numbers are not finite")
    if plates.points.min() < 0 or plates.points.max() > 1 or plates.weights.min() < 0:
        raise ValueError("its points leave the unit square, or a weight is negative")
    return plates


def mean_error(prediction: Tensor, plates: Samples) -> Tensor:
    """All present nodes count alike, as is usual for this problem."""
    nodes = fh.Points(plates.points, (plates.weights > 0).float())
    return fh.relative_error(prediction[:, None], plates.stress[:, None], nodes).mean()


def optimizers_of(model: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the hidden layers' matrices, and AdamW for all else."""
    hidden: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_hidden = (
            parameter.dim() == 2 and min(parameter.shape) >= 8 and "lifting.first" not in name
        )
        (hidden if is_hidden else others).append(parameter)
    return [
        torch.optim.Muon(hidden, lr=8e-3, weight_decay=0.03),
        torch.optim.AdamW(others, lr=7e-3, betas=(0.9, 0.99), weight_decay=0.03, fused=True),
    ]


def train(model: Surrogate, plates: Samples, epochs: int) -> None:
    size, optimizers, start = len(plates.stress), optimizers_of(model), time.perf_counter()
    steps = epochs * -(-size // BATCH)
    schedules = [schedule_of(own, steps) for own in optimizers]
    for epoch in range(1, epochs + 1):
        losses = []
        for index in torch.randperm(size, device=plates.stress.device).split(BATCH):
            batch = plates.take(index)
            loss = mean_error(model(batch), batch)
            loss.backward()
            losses.append(loss.detach())
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        error, elapsed = torch.stack(losses).mean().item(), time.perf_counter() - start
        print(
            f"epoch {epoch:3} of {epochs}: training error {error:.4f}, {elapsed:.0f} s", flush=True
        )


def draw(path: Path, meshes: Tensor, stress: Tensor, predictions: Tensor) -> None:
    figure = Figure(figsize=(10.5, 6), layout="constrained")
    rows = zip(figure.subplots(2, 3), meshes, stress, predictions, strict=False)
    for row, points, truth, prediction in rows:
        error = prediction - truth
        top, reach = float(truth.max()), float(error.abs().max())
        panels = [("stress", truth, 0, top), ("prediction", prediction, 0, top)]
        for axes, (title, values, low, high) in zip(
            row, [*panels, ("error", error, -reach, reach)], strict=True
        ):
            colors = "viridis" if low == 0 else "coolwarm"
            dots = axes.scatter(
                *points.T.cpu(), c=values.cpu(), s=22, cmap=colors, vmin=low, vmax=high
            )
            figure.colorbar(dots, ax=axes)
            axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def parsed() -> tuple[argparse.Namespace, Plates]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a saved dict of points, weights and stress")
    parser.add_argument("--samples", type=int, default=360, help="how many to generate without it")
    parser.add_argument("--model", choices=plate_models.NAMES, default=plate_models.NAMES[0])
    parser.add_argument("--epochs", type=count, help="default: 45 with --data, and 20 without")
    parser.add_argument(
        "--validate", action="store_true", help="test on a tenth of the training set instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parse(parser, "plates.png")
    if args.epochs is None:
        args.epochs = 45 if args.data else 20
    if args.samples < 12:
        parser.error(f"--samples is {args.samples}; use at least 12.")
    if args.data is None:
        print(f"solving {args.samples} plates", flush=True)
        return args, Plates(**plate_data.generated(args.samples))
    try:
        return args, loaded(args.data)
    except (OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        cause = error if isinstance(error, OSError | ValueError) else "torch.load cannot read it"
        parser.error(f"--data is {args.data}, but {cause}. Leave it out to generate plates.")


def main() -> None:
    args, plates = parsed()
    torch.manual_seed(args.seed)
    plates = Plates(*(t.to(args.device) for t in plates))
    end = len(plates.stress)
    split = end - end // 6
    if args.validate:
        split, end = split - split // 10, split
    samples = Samples(*plate_models.prepared(args.model, *plates[:2]), plates.stress)
    training, test = samples.take(slice(split)), samples.take(slice(split, end))
    model = Surrogate(args.model, training).to(args.device)
    train(model, training, args.epochs)
    with torch.no_grad():
        predictions = model(test)
    draw(args.picture, plates.points[split:], test.stress, predictions)
    print(f"saved {args.picture}")
    print(f"test error {mean_error(predictions, test):.4f}")


if __name__ == "__main__":
    main()
