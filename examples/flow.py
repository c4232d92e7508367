"""A flow on the last states of Burgers trajectories, against a Gaussian of full covariance.

The folder holds burgers_train_16.pt and burgers_test_16.pt from the neuraloperator repository.
"""

import argparse
import copy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fredholm as fh

BASIS = fh.bases.Fourier(14)  # all that 16 nodes resolve


def last_states(path: Path) -> Tensor:
    return torch.load(path, weights_only=True)["y"][:, -1:]


def train(flow: fh.nn.Flow, states: Tensor, held_back: Tensor, steps: int) -> None:
    """Keeps the parameters under which the states held back are likeliest."""
    optimizer = torch.optim.AdamW(flow.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps)
    best, kept = 0.0, copy.deepcopy(flow.state_dict())
    for step, batch in enumerate(torch.randint(len(states), (steps, 128), device=states.device), 1):
        optimizer.zero_grad()
        (-flow.log_prob(states[batch]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 10)
        optimizer.step()
        schedule.step()
        if step % 20 == 0 and (gain := flow.log_prob(held_back).mean().item()) > best:
            best, kept = gain, copy.deepcopy(flow.state_dict())
    flow.load_state_dict(kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the Burgers files")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--picture", type=Path, default=Path("flow.png"))
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU. Run `python -m fredholm check`.")
    paths = [args.data / f"burgers_{part}_16.pt" for part in ("train", "test")]
    if not all(path.is_file() for path in paths):
        parser.error(f"--data is {args.data}, which lacks {paths[0].name} or {paths[1].name}.")
    if args.steps < 1 or not args.picture.parent.is_dir():
        parser.error(
            f"--steps is {args.steps} and --picture {args.picture}; use at least 1, and a folder "
            "that exists."
        )
    torch.manual_seed(0)
    states, test = (last_states(path).to(args.device) for path in paths)
    flow = fh.nn.Flow.from_data(states, None, BASIS, floor=1e-6)
    gaussian, split = copy.deepcopy(flow), len(states) // 8  # a flow starts as its Gaussian
    train(flow, states[split:], states[:split], args.steps)

    flow.requires_grad_(False)
    gaussian.requires_grad_(False)
    for name, model in (("the Gaussian", gaussian), ("the flow", flow)):
        print(f"test log-density of {name}: {model.log_prob(test, relative=False).mean():.2f}")
    gain, a = flow.log_prob(test), fh.analyze(test, BASIS)
    print(f"gain: {gain.mean():.2f} ± {gain.std() / len(gain) ** 0.5:.2f} nats")
    for grid in (fh.Grid(n, rule="left") for n in (64, 256)):
        change = (flow.log_prob(fh.synthesize(a, BASIS, grid), grid) - gain).abs().max()
        print(f"largest change on {grid.shape[0]} nodes: {change:.1e}")

    # Each mode's phase is locked to the first's, which is what steepens a wave.
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    drawn = [a, *(fh.analyze(model.sample(len(a), grid), BASIS) for model in (gaussian, flow))]
    titles = ("test states", "the Gaussian", "the flow")
    for (top, bottom), title, b in zip(
        figure.subplots(2, 3, sharey="row").T, titles, (b.cpu() for b in drawn), strict=True
    ):
        top.plot(grid.points, fh.synthesize(b[:6], BASIS, grid)[:, 0].T)
        top.set(title=title, xlabel="x")
        bottom.plot(b[:, 0, 1] * b[:, 0, 2], b[:, 0, 3], ".", markersize=3)
        bottom.set(xlabel="a₁ b₁", ylabel="a₂" if title == titles[0] else None)
    figure.savefig(args.picture, dpi=100)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
