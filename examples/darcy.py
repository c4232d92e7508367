"""Learn Darcy flow, the map from a permeability a to the pressure u with -div(a grad u) = 1.

The model trains on a coarse grid and is then tested on a finer one that it has never seen.
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from options import count, parse
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

import fredholm as fh

Pairs = tuple[Tensor, Tensor]  # permeability and pressure, each (samples, 1, n, n)


def solve(a: np.ndarray) -> np.ndarray:
    """Five-point differences on the nodes j / n, with u = 0 on the boundary."""
    n = len(a) - 1
    difference = (sparse.eye(n, n - 1) - sparse.eye(n, n - 1, -1)) * n
    down, right = (
        sparse.kron(difference, sparse.eye(n - 1)),
        sparse.kron(sparse.eye(n - 1), difference),
    )
    between_rows, between_columns = (a[1:] + a[:-1])[:, 1:-1] / 2, (a[:, 1:] + a[:, :-1])[1:-1] / 2
    matrix = down.T @ sparse.diags(between_rows.ravel()) @ down
    matrix += right.T @ sparse.diags(between_columns.ravel()) @ right
    interior = spsolve(matrix.tocsc(), np.ones((n - 1) ** 2), "MMD_AT_PLUS_A")
    return np.pad(interior.reshape(n - 1, n - 1), 1)


def generate(samples: int) -> list[Pairs]:
    """Two materials, placed by the sign of a Gaussian field. Training keeps every second node."""
    total, n = samples + 50, 64
    k = torch.arange(24.0) * torch.pi
    spectrum = 1 / (k[:, None] ** 2 + k**2 + 9)
    spectrum[0, 0] = 0
    grid = fh.Grid((n + 1, n + 1), rule="trapezoid")
    phase = (
        fh.synthesize(torch.randn(total, 1, 24, 24) * spectrum, fh.bases.Cosine((24, 24)), grid) > 0
    )
    pressure = torch.empty(phase.shape)
    for index in range(total):
        pressure[index, 0] = torch.from_numpy(solve(np.where(phase[index, 0], 12.0, 3.0)))
        if (index + 1) % 100 == 0:
            print(f"solved {index + 1} of {total} equations", flush=True)
    return [
        (phase[part, :, :n:step, :n:step].float(), pressure[part, :, :n:step, :n:step])
        for part, step in (
            (slice(samples), 2),
            (slice(samples, None), 2),
            (slice(samples, None), 1),
        )
    ]


def draw(path: Path, results: list[tuple[Tensor, Tensor, Tensor]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5), layout="constrained")
    for row, tensors in zip(figure.subplots(2, 4), results, strict=True):
        a, truth, prediction = (t[0, 0].cpu() for t in tensors)
        panels = {
            "permeability": a,
            "pressure": truth,
            "prediction": prediction,
            "error": prediction - truth,
        }
        for axes, (title, image) in zip(row, panels.items(), strict=True):
            figure.colorbar(axes.imshow(image), ax=axes)
            axes.set(title=f"{title}, {len(a)}×{len(a)}", xticks=[], yticks=[])
    figure.savefig(path, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of neuraloperator's small Darcy files")
    parser.add_argument(
        "--samples", type=count, default=640, help="how many to generate without it"
    )
    parser.add_argument("--epochs", type=count, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--native", action="store_true", help="no trials: always our kernels")
    args = parse(parser, "darcy.png")
    torch.manual_seed(args.seed)
    if args.data:
        files = [args.data / f"darcy_{name}.pt" for name in ("train_16", "test_16", "test_32")]
        if missing := [file.name for file in files if not file.is_file()]:
            parser.error(
                f"--data is {args.data}, which lacks {', '.join(missing)}. Leave it out to "
                "generate data."
            )
        loaded = [torch.load(file, weights_only=True) for file in files]
        sets = [(d["x"][:, None].float(), d["y"][:, None].float()) for d in loaded]
    else:
        sets = generate(args.samples)
    with fh.force_path("native" if args.native else None):
        train(sets, args)


def mean_error(prediction: Tensor, truth: Tensor) -> Tensor:
    return fh.relative_error(prediction, truth, fh.Grid(truth.shape[2:], rule="left")).mean()


def train(sets: list[Pairs], args: argparse.Namespace) -> None:
    (inputs, targets), *tests = [(a.to(args.device), u.to(args.device)) for a, u in sets]
    model = fh.nn.NeuralOperator(1, 1, 32, fh.bases.Fourier((12, 12))).to(args.device)
    deviation, mean = torch.std_mean(targets)

    def predict(a: Tensor) -> Tensor:
        return model(a) * deviation + mean

    steps = -(-len(inputs) // 32)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, args.epochs * steps)
    start = time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        losses = []
        for batch in torch.randperm(len(inputs), device=args.device).split(32):
            losses.append(mean_error(predict(inputs[batch]), targets[batch]))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        loss, elapsed = torch.stack(losses).mean().item(), time.perf_counter() - start
        print(
            f"epoch {epoch:3} of {args.epochs}: training error {loss:.4f}, {elapsed:.1f} s",
            flush=True,
        )

    with fh.record_paths() as taken:
        mean_error(predict(inputs[:32]), targets[:32]).backward()
    print(
        f"paths on {args.device}:", ", ".join(f"{op} {path}" for op, path in dict.fromkeys(taken))
    )
    with torch.no_grad():
        results = [(a, u, predict(a)) for a, u in tests]
    for _, truth, prediction in results:
        n = truth.shape[-1]
        print(f"relative L2 test error at {n}x{n}: {mean_error(prediction, truth):.4f}")
    if find_spec("matplotlib"):
        draw(args.picture, results)
        print(f"saved {args.picture}")
    else:
        print("matplotlib is missing, so there is no picture")


if __name__ == "__main__":
    main()
