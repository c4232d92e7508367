"""Train a bijective model forward on Fisher-KPP, then recover initial states from noisy final ones.

The model is inverted in closed form after a Wiener filter. An FNO is inverted by gradient descent
under a Gaussian prior. The problem and the model are those of `fredholm.bench.reaction`.
"""

import argparse
import time

import torch
from matplotlib.figure import Figure
from options import count, parse
from torch import Tensor, nn

import fredholm as fh
from fredholm.bench import reaction

GRID = fh.Grid(128, rule="left")
NOISE = 0.02


def filtered(seen: Tensor, clean: Tensor) -> Tensor:
    """Shrinks each coefficient to the share of its variance that is signal in the clean states."""
    known = fh.analyze(clean, reaction.BASIS)
    mean, signal = known.mean(0), known.var(0)
    share = signal / (signal + NOISE**2 / GRID.shape[0])
    a = mean + share * (fh.analyze(seen, reaction.BASIS) - mean)
    return fh.synthesize(a, reaction.BASIS, GRID)


def descended(model: nn.Module, seen: Tensor, inputs: Tensor, steps: int) -> Tensor:
    """The most probable input under the Gaussian of the training inputs."""
    known = fh.analyze(inputs, reaction.BASIS)
    z = torch.zeros(len(seen), *known.shape[1:], device=seen.device, requires_grad=True)

    def state() -> Tensor:
        return fh.synthesize(known.mean(0) + known.std(0) * z, reaction.BASIS, GRID)

    optimizer = torch.optim.Adam([z])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (((model(state()) - seen) / NOISE).square().sum() + z.square().sum()).backward()
        optimizer.step()
        schedule.step()
    return state().detach()


def error(found: Tensor, true: Tensor) -> Tensor:
    return fh.norm(found - true, GRID)


def clock(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=1000)
    args = parse(parser, "inversion.png")
    torch.manual_seed(0)
    states = reaction.initial_states(1024 + 64, GRID)
    (inputs, u), (outputs, v) = (
        reaction.standardised(t).to(args.device).split([1024, 64])
        for t in (states, reaction.evolve(states))
    )
    chain, fno = reaction.bijective_model(), fh.nn.NeuralOperator(1, 1, 16, reaction.BASIS)
    reaction.train(chain.to(args.device), inputs, outputs, args.steps, 0.2)
    reaction.train(fno.to(args.device), inputs, outputs, args.steps, 1e-2)
    for name, model in (("the chain", chain), ("the FNO", fno)):
        print(f"test error of {name}, forward: {error(model(u), v).mean():.4f}")

    seen, found = v + NOISE * torch.randn_like(v), {}
    for name, invert in (
        ("the inverse alone", lambda: chain.inverse(seen)),
        ("the filter and the inverse", lambda: chain.inverse(filtered(seen, outputs))),
        ("descent on the FNO", lambda: descended(fno, seen, inputs, 200)),
    ):
        invert()  # the first call prepares the inverse's matrices
        start = clock(args.device)
        found[name] = invert()
        elapsed = 1e3 * (clock(args.device) - start)
        print(f"test error of {name}, in {elapsed:.1f} ms: {error(found[name], u).mean():.4f}")

    # The inverse of y is within |y - chain(u)| / lower of u. That misfit holds the noise and the
    # model's error, and the training states tell how large it gets.
    trial = filtered(outputs + NOISE * torch.randn_like(outputs), outputs)
    misfit, lower = error(trial, chain(inputs)).quantile(0.95), chain.certify(GRID).lower
    best = found["the filter and the inverse"]
    print(f"certified: a misfit below {misfit:.4f} means an error below {misfit / lower:.4f}")
    print(f"states within that error: {int((error(best, u) <= misfit / lower).sum())} of {len(u)}")

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    (left, right), x = figure.subplots(1, 2), GRID.points
    left.plot(x, seen[0, 0].cpu(), ".", color="grey", label="measured")
    left.plot(x, chain(best)[0, 0].cpu(), label="the recovered state, forward")
    right.plot(x, u[0, 0].cpu(), "k", label="true")
    for name in list(found)[1:]:
        right.plot(x, found[name][0, 0].cpu(), "--", label=name)
    for axes, title in ((left, "final state"), (right, "initial state")):
        axes.set(title=title, xlabel="x")
        axes.legend(fontsize=8)
    figure.savefig(args.picture, dpi=100)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
