"""Fill the gaps that clouds leave in a temperature field, and say how sure each value is.

The field is generated: broad weather and fine terrain, in kelvin on a map in kilometres. A sensor
with noise sees it at scattered points. Nothing of this is told to the process.
"""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from options import count, parse
from torch import Tensor

import fredholm as fh

MAP = fh.Grid((240, 160), rule="midpoint", bounds=((0, 600), (0, 400)))
NOISE = 0.3


def scene(sensors: int, device: str) -> tuple[Tensor, fh.Points, Tensor]:
    """The readings, their places, and the true field on the map."""
    places = torch.rand(sensors, 2, device=device) * torch.tensor([600, 400], device=device)
    both = torch.cat([places, MAP.points.to(places)])
    matern = fh.kernels.Matern
    weather = fh.nn.GaussianProcess(9 * matern(90, 1.5) + matern(12, 0.5), noise=0, mean=288.0)
    field = weather.sample(1, fh.Points(both, torch.ones_like(both[:, 0])))
    clouds = torch.rand(14, 2, device=device) * places.amax(0)
    radii = 12 + 50 * torch.rand(14, device=device)
    is_clear = (torch.cdist(places, clouds) > radii).all(1)
    readings = field[..., :sensors] + NOISE * torch.randn(sensors, device=device)
    return readings, fh.Points(places, is_clear.float()), field[0, 0, sensors:].view(MAP.shape)


def draw(path: Path, seen: fh.Points, u: Tensor, mean: Tensor, spread: Tensor) -> None:
    figure, is_clear = Figure(figsize=(14, 3.2), layout="constrained"), seen.weights > 0
    left, middle, right = figure.subplots(1, 3)
    colors = {"cmap": "RdYlBu_r", "vmin": mean.min(), "vmax": mean.max()}
    image = {"extent": (0, 600, 0, 400), "origin": "lower"}
    for axes, shown, title in (
        (left, left.scatter(*seen.points[is_clear].T, 1, u[is_clear], **colors), "readings, K"),
        (middle, middle.imshow(mean.T, **colors, **image), "posterior mean, K"),
        (right, right.imshow(spread.T, cmap="magma", vmin=0, **image), "standard deviation, K"),
    ):
        figure.colorbar(shown, ax=axes)
        axes.set(title=title, aspect="equal", xlim=(0, 600), ylim=(0, 400), xlabel="km")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sensors", type=count, default=100_000)
    args = parse(parser, "gaps.png")
    if args.sensors < 100:
        parser.error(f"--sensors is {args.sensors}; use at least 100.")
    torch.manual_seed(0)
    u, seen, truth = scene(args.sensors, args.device)

    print(f"filling the gaps between {int(seen.weights.sum())} readings", flush=True)
    start = time.perf_counter()
    process = fh.nn.GaussianProcess.from_data(u, seen)
    posterior = process.posterior(u, seen)
    mean, spread = posterior.mean(MAP)[0, 0], posterior.variance(MAP)[0, 0].sqrt()
    print(f"{time.perf_counter() - start:.1f} s; the noise is {process.noise:.2f} K, truly {NOISE}")
    covered = ((mean - truth).abs() < 1.96 * spread).float().mean()
    print(f"error {(mean - truth).square().mean().sqrt():.2f} K; 95% intervals cover {covered:.3f}")

    draw(args.picture, seen.to("cpu"), *(t.cpu() for t in (u[0, 0], mean, spread)))
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
