"""Learn the solution operator of Poisson's equation on a disc, without a single solution.

The model maps f to the u with -Δu = f and u = 0 on the rim. Its loss is the residual of that
equation on an unstructured mesh. Exact solutions serve only for the test, on a finer mesh.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from options import count, parse
from scipy import spatial, special
from torch import Tensor

import fredholm as fh

# The disc's first modes J_m(k r) cos(m t - phase), whose negative Laplacians are k² times them.
MODES = [(m, k) for m in range(4) for k in special.jn_zeros(m, 2)]


def disc(count: int) -> tuple[fh.Points, np.ndarray]:
    """Triangles on a sunflower's seeds and on a ring of points for the rim."""
    rim = int(2 * math.sqrt(math.pi * count))
    radii = np.concatenate([np.sqrt(np.arange(0.5, count) / (count + rim / 2)), np.ones(rim)])
    turns = np.concatenate([np.arange(count) * (3 - math.sqrt(5)) / 2, np.arange(rim) / rim])
    vertices = radii[:, None] * np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], 1)
    triangles = spatial.Delaunay(vertices).simplices
    return fh.Points.from_mesh(vertices, triangles, bounds=(-1, 1)).to(torch.float32), triangles


def modes_on(mesh: fh.Points) -> tuple[Tensor, Tensor]:
    """The modes as (modes, points), and their eigenvalues."""
    x, y = mesh.points.cpu().double().numpy().T
    r, angle = np.hypot(x, y), np.arctan2(y, x)
    waves = [(m, k, wave) for m, k in MODES for wave in (np.cos, np.sin)[: 1 + (m > 0)]]
    values = np.stack([special.jv(m, k * r) * wave(m * angle) for m, k, wave in waves])
    return mesh.points.new_tensor(values), mesh.points.new_tensor([k * k for _, k, _ in waves])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=1500)
    args = parse(parser, "physics.png")
    torch.manual_seed(0)

    model = fh.nn.NeuralOperator(1, 1, 16, fh.bases.Legendre((8, 8)), n_layers=2, coupling="dense")
    model.to(args.device)

    def solution(f: Tensor, mesh: fh.Points) -> Tensor:
        """The first factor makes it 0 on the rim. The second is about the size of u over f."""
        return (1 - mesh.points.square().sum(1)) / 20 * model(f, mesh)

    mesh = disc(600)[0].to(args.device)
    modes, _ = modes_on(mesh)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=args.steps + 1)
    for step in range(1, args.steps + 1):
        f = torch.randn(16, 1, len(modes), device=args.device) @ modes
        residual = fh.laplacian(solution(f, mesh), mesh) + f
        loss = (fh.norm(residual, mesh) / fh.norm(f, mesh)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(
                f"step {step:5d} of {args.steps}: relative residual {loss.item():.4f}", flush=True
            )

    finer, triangles = disc(2400)
    finer = finer.to(args.device)
    modes, eigenvalues = modes_on(finer)
    draws = torch.randn(100, 1, len(modes), device=args.device)
    f, exact = draws @ modes, draws / eigenvalues @ modes
    with torch.no_grad():
        found = solution(f, finer)
    draw(args.picture, finer, triangles, {"f": f, "exact u": exact, "error": found - exact})
    print(f"saved {args.picture}")
    print(f"test error {fh.relative_error(found, exact, finer).mean():.4f}")


def draw(path: Path, mesh: fh.Points, triangles: np.ndarray, fields: dict[str, Tensor]) -> None:
    figure, (x, y) = Figure(figsize=(10, 2.8), layout="constrained"), mesh.points.cpu().T
    for axes, (title, field) in zip(figure.subplots(1, len(fields)), fields.items(), strict=True):
        values, most = field[0, 0].cpu(), float(field[0].abs().max())
        colours = axes.tripcolor(x, y, triangles, values, cmap="RdBu_r", vmin=-most, vmax=most)
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
        figure.colorbar(colours)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
