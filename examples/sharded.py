"""Train a neural operator on a mesh whose points are spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py

Each rank holds its own points of every function. The layers exchange only coefficients.
"""

import argparse
import os

import torch
import torch.distributed.nn  # imported later, it would keep the group alive: see docs/scaling.md
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fredholm as fh

BASIS = fh.bases.Sine((6, 6))


def train(points: int, steps: int, device: torch.device) -> None:
    torch.manual_seed(0)  # all ranks draw the same functions
    everywhere = torch.quasirandom.SobolEngine(2).draw(points)
    own = everywhere[dist.get_rank() :: dist.get_world_size()].to(device)
    mesh = fh.Sharded(fh.Points(own, own.new_full((len(own),), 1 / points), bounds=(0, 1)))
    waves = torch.arange(1, 7, device=device) ** 2
    smoothing = 2 / (waves[:, None] + waves)  # Poisson's equation, up to a factor

    model = DistributedDataParallel(fh.nn.NeuralOperator(1, 1, 16, BASIS, 2).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(1, steps + 1):
        a = torch.randn(8, 1, 6, 6).to(device) * smoothing.sqrt()
        f, u = (fh.synthesize(b, BASIS, mesh) for b in (a, a * smoothing))
        # Every rank has this same loss, so DDP's mean over the ranks is its gradient.
        error = fh.relative_error(model(f, mesh), u, mesh).mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step}: error {error.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda with a card each")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("this example needs its ranks. Start it with torchrun.")
    if args.steps < 1 or args.points < 100:
        parser.error(f"--steps is {args.steps} and --points {args.points}; use at least 1 and 100.")
    cards, ranks = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    if args.device == "cuda" and cards < ranks:
        parser.error(f"--device is cuda, but {ranks} ranks have {cards} GPUs. Give each its own.")
    device = torch.device("cpu")
    if args.device != "cpu" and cards >= ranks:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args.points, args.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
