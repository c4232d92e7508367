"""Learn the pressure in the air around a car from its surface alone.

Each car has its own mesh and its own probes. A `LatentOperator` carries the surface's normals to a
coarse grid, and from there to the probes. The last sixth of the cars is the test set.
"""

import argparse
from pathlib import Path

import torch
from car_data import BOUNDS, Cars, generated
from matplotlib.figure import Figure
from options import count, parse
from torch import Tensor
from training import train

import fredholm as fh

LATENT, BATCH = fh.Grid((20, 12, 12), rule="midpoint", bounds=BOUNDS), 4


def predicted(model: fh.nn.LatentOperator, cars: Cars) -> tuple[Tensor, fh.Points]:
    surface = fh.Points(cars.points, cars.weights)
    air = fh.Points(cars.probes, torch.ones_like(cars.heights[:, 0]))
    return 0.3 * model(cars.normals.mT, surface, air, 4 * cars.heights), air


def error_on(model: fh.nn.LatentOperator, cars: Cars) -> Tensor:
    found, air = predicted(model, cars)
    return fh.relative_error(found, cars.pressure, air).mean()


def draw(path: Path, cars: Cars, found: Tensor) -> None:
    figure = Figure(figsize=(13, 5), layout="constrained")
    for k, row in enumerate(figure.subplots(2, 3)):
        is_near, truth = cars.probes[k, :, 1].abs() < 0.45, cars.pressure[k, 0]
        panels = {
            "pressure": truth,
            "prediction": found[k, 0],
            "10 x error": 10 * (found[k, 0] - truth),
        }
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            axes.scatter(*cars.points[k, :, ::2].T, 4, "0.4")
            dots = axes.scatter(*cars.probes[k, is_near, ::2].T, 30, values[is_near], cmap="RdBu_r")
            dots.set_clim(-0.6, 0.6)
            axes.set(title=title, aspect="equal", xlim=BOUNDS[0], ylim=(-1.8, 2.2))
    figure.colorbar(dots, ax=figure.axes)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cars", type=count, default=132)
    parser.add_argument("--steps", type=count, default=1500)
    args = parse(parser, "cars.png")
    if args.cars < 12:
        parser.error(f"--cars is {args.cars}; use at least 12.")
    torch.manual_seed(0)
    cars, split = Cars(*(t.to(args.device) for t in generated(args.cars))), args.cars * 5 // 6
    model = fh.nn.LatentOperator(3, 1, 24, LATENT, query_channels=1).to(args.device)
    train(
        model, lambda: error_on(model, cars.take(torch.randint(split, (BATCH,)))), args.steps, 8e-3
    )

    with torch.no_grad():
        seen, new = cars.take(slice(args.cars - split)), cars.take(slice(split, None))
        print(f"training error {error_on(model, seen):.4f}, test error {error_on(model, new):.4f}")
        draw(args.picture, Cars(*(t.cpu() for t in new)), predicted(model, new)[0].cpu())
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
