"""Recover the connectivity of an Amari neural field from noisy steady states.

A steady state solves u(x) = stimulus(x) + the integral of k(|x - y|) sigmoid(4 u(y) - 2). A network
for k is trained through the solver, on states seen at every fourth node.
"""

import argparse
from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from options import count, parse
from torch import Tensor, nn

import fredholm as fh

GRID = fh.Grid(64, rule="midpoint")
SENSORS = slice(2, None, 4)
NOISE = 0.02


def mexican_hat(x: Tensor, y: Tensor) -> Tensor:
    square = (x - y) ** 2
    return 9 * torch.exp(-square / (2 * 0.06**2)) - 4 * torch.exp(-square / (2 * 0.2**2))


class Connectivity(nn.Module):
    """An unknown function of the distance, which starts as 0."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.last = nn.Linear(1, 32), nn.Linear(32, 1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return 3 * self.last(self.hidden(10 * (x - y).abs() - 1).tanh())


def field(k: Callable[[Tensor, Tensor], Tensor]) -> fh.nn.IntegralEquation:
    kernel = fh.kernels.Hammerstein(fh.kernels.Linear(k), lambda u: torch.sigmoid(4 * u - 2))
    return fh.nn.IntegralEquation(kernel)


def stimuli(count: int) -> Tensor:
    waves = torch.randn(count, 1, 16) / (2 + torch.arange(16) / 4)
    return 0.5 + fh.synthesize(waves, fh.bases.Cosine(16), GRID)


def train(model: fh.nn.IntegralEquation, inputs: Tensor, seen: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-2, steps)
    for _ in range(steps):
        # A half-trained field may be near a fold for some stimulus. That sample sits the step out.
        solution = model.solve(inputs, GRID, throw=False)
        misfit = (solution.value[..., SENSORS] - seen)[solution.converged]
        optimizer.zero_grad()
        misfit.square().mean().backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=600)
    args = parse(parser, "neural_field.png")
    torch.manual_seed(0)
    truth, model = field(mexican_hat), field(learned := Connectivity()).to(args.device)
    inputs, unseen = stimuli(64).to(args.device), stimuli(64).to(args.device)
    seen = truth(inputs, GRID)[..., SENSORS]
    train(model, inputs, seen + NOISE * torch.randn_like(seen), args.steps)

    x, origin = GRID.points.to(inputs), inputs.new_zeros(1)
    with torch.no_grad():
        kernels = mexican_hat(x, origin).cpu(), learned(x, origin).cpu()
        states = truth(unseen, GRID).cpu(), model(unseen, GRID).cpu()
    for name, (exact, found) in (("the kernel", kernels), ("unseen states", states)):
        print(f"test error of {name}: {(found - exact).norm() / exact.norm():.4f}")

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    right.plot(GRID.points, unseen[0, 0].cpu(), ":", color="grey", label="stimulus")
    for label, style, kernel, state in zip(
        ("true", "recovered"), ("-", "--"), kernels, states, strict=True
    ):
        left.plot(GRID.points, kernel, style, label=label)
        right.plot(GRID.points, state[0, 0], style, label=label)
    left.set(title="connectivity", xlabel="distance")
    right.set(title="steady state for an unseen stimulus", xlabel="x")
    right.legend()
    figure.savefig(args.picture, dpi=100)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
