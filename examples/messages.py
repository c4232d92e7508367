"""Learn a step of heat conduction by passing messages along the edges of a mesh file.

Each sample has its own conductivity on each edge. The target is one implicit step, which couples
all vertices, while the model only sees three edges far.
"""

import argparse
import itertools
from pathlib import Path

import meshio
import torch
from options import count, parse
from torch import Tensor, nn
from tqdm import trange

import fredholm as fh

WIDTH = 24
ANNULUS = Path(__file__).parents[1] / "tests/domains/meshes/annulus.msh"


def read(path: Path) -> tuple[Tensor, Tensor]:
    """The vertices in units of a typical edge, and each edge of its simplices once."""
    file = meshio.read(path)
    kind = next((name for name in ("tetra", "triangle") if name in file.cells_dict), None)
    if kind is None:
        raise SystemExit(f"{path} has the cells {[*file.cells_dict]}, but no triangle or tetra.")
    points, cells = torch.tensor(file.points).float(), torch.tensor(file.cells_dict[kind]).long()
    sides = torch.cat([cells[:, pair] for pair in itertools.combinations(range(cells.shape[1]), 2)])
    edges = sides.sort(1).values.unique(dim=0).T
    length = (points[edges[0]] - points[edges[1]]).norm(dim=1).median()
    return nn.functional.pad(points / length, (0, 3 - points.shape[1])), edges


def samples(batch: int, n: int, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Temperatures, conductivities in both directions, and the temperatures one step later."""
    u = torch.randn(batch, n, device=edges.device)
    conductivity = torch.rand(batch, edges.shape[1] // 2, device=edges.device).repeat(1, 2)
    total, later = torch.zeros_like(u).index_add(1, edges[1], conductivity / 4), u
    for _ in range(40):  # Jacobi's iteration
        later = u.index_add(1, edges[1], conductivity / 4 * later[:, edges[0]]) / (1 + total)
    return u[:, None], conductivity[:, None], later[:, None]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lifting, self.projection = nn.Conv1d(1, WIDTH, 1), nn.Conv1d(WIDTH, 1, 1)
        self.layers = nn.ModuleList()
        for _ in range(3):
            first, last = nn.Linear(3 + 1 + 2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            net = nn.Sequential(first, nn.LayerNorm(WIDTH), nn.SiLU(), last)
            kernel = fh.kernels.MLP(net, inputs=("x-y", "edge", "u_x", "u_y"))
            self.layers.append(fh.nn.KernelIntegral(kernel))

    def forward(self, u: Tensor, mesh: fh.Points, graph: fh.Neighbors, values: Tensor) -> Tensor:
        v = self.lifting(u)
        for layer in self.layers:
            v = v + layer(v, mesh, neighbors=graph, edge_values=values) / 6
        return self.projection(v)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", type=Path, default=ANNULUS, help="any file that meshio reads")
    parser.add_argument("--steps", type=count, default=1000)
    args = parse(parser)
    torch.manual_seed(0)
    points, edges = read(args.mesh)
    edges = torch.cat([edges, edges.flip(0)], 1).to(args.device)
    # With weights of 1, the integral is the plain sum of the messages.
    vertices = fh.Points(points, torch.ones(len(points))).to(args.device)
    graph, model = fh.Neighbors.from_edges(edges, vertices), Model().to(args.device)
    print(f"{vertices} has {graph}")

    def error(batch: int) -> Tensor:
        u, conductivity, later = samples(batch, len(points), edges)
        return (model(u, vertices, graph, conductivity) - later).norm() / later.norm()

    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, args.steps)
    for _ in trange(args.steps):
        optimizer.zero_grad()
        error(8).backward()
        optimizer.step()
        schedule.step()
    print(f"relative test error: {error(64).item():.3f}")


if __name__ == "__main__":
    main()
