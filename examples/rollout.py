"""Step Burgers' equation through time, with one model for every viscosity and time step.

Both are the model's condition. It sees no coordinates, so it commutes with shifts, as the equation
does. The test rolls it out on its own predictions, at viscosities that it has not seen.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from options import count, parse
from torch import Tensor
from training import train

import fredholm as fh

NODES, FRAMES, BATCH = 64, 16, 32
GRID = fh.Grid(NODES, rule="left")
STEP = 1 / 32  # between two frames
VISCOSITIES = (0.008, 0.08)


def trajectories(size: int, device: str) -> tuple[Tensor, Tensor]:
    """(size, frames + 1, nodes) by a spectral method, and the log viscosities in [-1, 1]."""
    levels = 2 * torch.rand(size, 1, device=device) - 1
    low, high = VISCOSITIES
    k, substeps = 2 * math.pi * torch.arange(NODES + 1, device=device), 40
    half = (-low * (high / low) ** ((levels + 1) / 2) * k**2 * STEP / substeps / 2).exp()
    modes = torch.randn(size, NODES + 1, dtype=torch.complex64, device=device)
    modes = modes * (k > 0) * NODES * (1 + (k / 12) ** 2) ** -1.5

    def change(v: Tensor) -> Tensor:
        return -0.5j * STEP / substeps * k * torch.fft.rfft(torch.fft.irfft(v) ** 2)

    frames = []
    for _ in range(FRAMES + 1):
        frames.append(torch.fft.irfft(modes)[:, ::2])
        for _ in range(substeps):
            modes = half * (half * modes + change(half * (modes + change(modes) / 2)))
    return torch.stack(frames, 1), levels


def advanced(model: fh.nn.NeuralOperator, u: Tensor, levels: Tensor, frames: Tensor) -> Tensor:
    """By that many frames, from 1 to 4."""
    return u + frames[..., None] / 8 * model(
        u, GRID, condition=torch.cat([levels, frames / 2 - 1], 1)
    )


def draw(path: Path, truth: Tensor, found: Tensor, levels: Tensor) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    samples = (int(levels.argmin()), int(levels.argmax()))
    for axes, k, name in zip(figure.subplots(1, 2), samples, ("least", "most"), strict=True):
        axes.plot(GRID.points, truth[k, ::4].T, color="0.7", linewidth=3)
        axes.plot(GRID.points, found[k, ::4].T, linewidth=1)
        axes.set(title=f"the {name} viscous test, at five times; the solver is grey", xlabel="x")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=4000)
    args = parse(parser, "rollout.png")
    torch.manual_seed(0)
    (states, levels), (truth, own) = (trajectories(size, args.device) for size in (400, 100))
    model = fh.nn.NeuralOperator(
        1, 1, 32, fh.bases.Fourier(32), condition_features=2, coordinates=False, residual=True
    ).to(args.device)

    def loss() -> Tensor:
        rows, first, frames = (
            torch.randint(low, high, (BATCH,), device=args.device)
            for low, high in ((0, len(states)), (0, FRAMES - 3), (1, 5))
        )
        found = advanced(model, states[rows, first, None], levels[rows], frames[:, None].float())
        return fh.relative_error(found, states[rows, first + frames, None], GRID).mean()

    train(model, loss, args.steps, 6e-3)
    for frames in (4, 1):
        found = [truth[:, :1]]
        with torch.no_grad():
            for _ in range(FRAMES // frames):
                found.append(advanced(model, found[-1], own, torch.full_like(own, frames)))
        error = fh.relative_error(torch.cat(found[1:], 1), truth[:, frames::frames], GRID).mean()
        print(f"{FRAMES // frames} steps of {frames} frames: test error {error:.4f}")
    draw(args.picture, truth.cpu(), torch.cat(found, 1).cpu(), own.cpu())
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
