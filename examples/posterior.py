"""Recover a Darcy coefficient from 16 noisy pressures, with samples of its posterior.

The pressure p solves -div(exp(a) grad p) = 1 in a square, with p = 0 on its walls. A flow learns
the law of a given the readings from simulated pairs. Its intervals are then checked on new pairs.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from options import count, parse
from scipy.linalg import solveh_banded
from torch import Tensor
from tqdm import tqdm
from training import train

import fredholm as fh

NODES, NOISE, BATCH = 20, 0.02, 256  # the noise is relative
GRID, BASIS = fh.Grid((NODES, NODES), rule="midpoint"), fh.bases.Cosine((6, 6))
WELLS = slice(2, None, 5)  # on each axis


def pressure(a: np.ndarray) -> np.ndarray:
    """For (nodes, nodes), by finite volumes. Each face conducts as its two half cells in series."""
    walled = np.pad(np.exp(-a), 1)
    down, across = (
        2 / (walled[1:] + walled[:-1])[:, 1:-1],
        2 / (walled[:, 1:] + walled[:, :-1])[1:-1],
    )
    bands = np.zeros((NODES + 1, NODES, NODES))
    bands[0] = down[1:] + down[:-1] + across[:, 1:] + across[:, :-1]
    bands[1, :, :-1], bands[NODES, :-1] = -across[:, 1:-1], -down[1:-1]
    source = np.full(NODES**2, NODES**-2)
    return solveh_banded(bands.reshape(NODES + 1, -1), source, lower=True).reshape(a.shape)


def simulated(size: int, device: str) -> tuple[Tensor, Tensor]:
    """Fields from the prior, and the logarithms of their readings."""
    k = torch.arange(BASIS.shape[0], device=device) ** 2
    a = fh.synthesize(
        0.5 * torch.randn(size, 1, *BASIS.shape, device=device) / (1 + (k[:, None] + k) / 4),
        BASIS,
        GRID,
    )
    fields = tqdm(a[:, 0].cpu().numpy(), "simulating", leave=False)
    readings = a.new_tensor(np.log([pressure(own)[WELLS, WELLS].ravel() for own in fields]))
    return a, readings + NOISE * torch.randn_like(readings)


def draw(path: Path, truth: Tensor, samples: Tensor) -> None:
    figure = Figure(figsize=(15, 3), layout="constrained")
    panels = {"true a, and the wells": truth, "a sample": samples[0], "another": samples[1]}
    panels |= {"posterior mean": samples.mean(0), "standard deviation": samples.std(0)}
    top, wells = float(truth.abs().max()), GRID.points.view(NODES, NODES, 2)[WELLS, WELLS]
    for axes, (title, field) in zip(figure.subplots(1, 5), panels.items(), strict=True):
        colors = {"cmap": "magma"} if "dev" in title else {"cmap": "RdBu_r", "clim": (-top, top)}
        figure.colorbar(axes.imshow(field[0].T, origin="lower", extent=(0, 1, 0, 1), **colors))
        axes.set(title=title, xticks=[], yticks=[])
    figure.axes[0].plot(*wells.flatten(0, 1).T, "k.")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=count, default=40_000)
    parser.add_argument("--steps", type=count, default=3000)
    args = parse(parser, "posterior.png")
    if args.samples < 200:
        parser.error(f"--samples is {args.samples}; use at least 200.")
    torch.manual_seed(0)
    (a, readings), (truths, tests) = (simulated(size, args.device) for size in (args.samples, 200))
    flow = fh.nn.Flow.from_data(a, GRID, BASIS, condition=readings)

    def loss() -> Tensor:
        rows = torch.randint(len(a), (BATCH,), device=args.device)
        return -flow.log_prob(a[rows], GRID, condition=readings[rows]).mean()

    before = flow.log_prob(truths, GRID, condition=tests).mean().item()
    train(flow, loss, args.steps, 3e-3)
    with torch.no_grad():
        after = flow.log_prob(truths, GRID, condition=tests).mean()
        samples = torch.stack([flow.sample(200, GRID, condition=own[None]) for own in tests], 1)
    print(f"log-density of the true fields: {after:.1f}, and {before:.1f} under a linear posterior")
    print(f"error of the mean: {fh.relative_error(samples.mean(0), truths, GRID).mean():.2f}")
    ranks = (samples < truths).float().mean(0)
    print(f"90% intervals cover {((ranks - 0.5).abs() <= 0.45).float().mean():.3f}")
    draw(args.picture, truths[0].cpu(), samples[:, 0].cpu())
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
