"""Solve Laplace's equation inside a closed surface, and differentiate the result in its shape.

The solution is the double layer D s of a density s on the surface. With boundary values g, that
density solves s = -2 g + 2 D s. The boundary values come from a harmonic function, so the solution
is known. Every sum takes linear time, and no matrix is stored.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from options import parse
from scipy.spatial import ConvexHull
from torch import Tensor

import fredholm as fh

DOUBLE_LAYER = fh.kernels.Laplace("double")
TOL = 1e-4
PROBE = (0.3, 0.2, 0.0)  # where the solution is differentiated


def harmonic(points: Tensor) -> Tensor:
    x, y, z = points.unbind(1)
    return torch.exp(x) * torch.cos(y) + x * z


def pebble(triangles: int) -> tuple[Tensor, Tensor]:
    """The vertices and the triangles of a sphere with bumps."""
    count = triangles // 2 + 2
    steps = torch.arange(count, dtype=torch.float64)
    z, angle = 1 - (2 * steps + 1) / count, math.pi * (3 - math.sqrt(5)) * steps
    x, y = (1 - z**2).sqrt() * torch.stack([angle.cos(), angle.sin()])
    sphere = torch.stack([x, y, z], 1)
    radius = 1 + 0.15 * torch.sin(4 * x) * torch.cos(3 * y) + 0.1 * torch.cos(5 * z + x)
    return (sphere * radius[:, None]).float(), torch.from_numpy(ConvexHull(sphere).simplices)


def interior_solution(surface: fh.Points, g: Tensor, inside: Tensor) -> tuple[Tensor, int]:
    """Its values at the points `inside`, and the steps that the solver took."""
    density = fh.solve(2 * DOUBLE_LAYER, -2 * g, surface, tol=TOL)
    query = fh.Points(inside, torch.ones_like(inside[:, 0]))
    u = fh.kernel_integral(DOUBLE_LAYER, density.value, surface, query=query, tol=TOL)
    return u.flatten(), int(density.steps)


def draw(path: Path, vertices: Tensor, pull: Tensor, inside: Tensor, u: Tensor) -> None:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    front = vertices[:, 2] > 0
    for axes, points, values, title, colors in (
        (left, inside, u, "solution in the plane z = 0", "viridis"),
        (middle, inside, u - harmonic(inside), "its error", "RdBu_r"),
        (right, vertices[front], pull[front], "change at the dot if the top moves out", "magma"),
    ):
        shown = axes.tripcolor(*points[:, :2].T, values, shading="gouraud", cmap=colors)
        figure.colorbar(shown, ax=axes)
        axes.set(title=title, aspect="equal", xlim=(-1.3, 1.3), ylim=(-1.3, 1.3))
    right.plot(*PROBE[:2], "co")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triangles", type=int, default=40_000)
    args = parse(parser, "boundary.png")
    if args.triangles < 100:
        parser.error(f"--triangles is {args.triangles}; use at least 100.")

    vertices, triangles = (t.to(args.device) for t in pebble(args.triangles))
    plane = torch.cartesian_prod(*[torch.linspace(-0.7, 0.7, 71)] * 2, torch.zeros(1))
    inside = torch.cat([torch.tensor([PROBE]), plane[plane.norm(dim=1) <= 0.7]]).to(args.device)
    g = harmonic(vertices)[None, None]

    print(f"solving on {len(triangles)} triangles", flush=True)
    start = time.perf_counter()
    surface = fh.Points.from_mesh(vertices.requires_grad_(), triangles)
    u, steps = interior_solution(surface, g, inside)
    error = (u - harmonic(inside)).norm() / harmonic(inside).norm()
    print(f"{steps} steps in {time.perf_counter() - start:.1f} s: relative error {error:.1e}")

    # Each vertex keeps its value as it moves. Moving them all moves the solution, so the gradients
    # must add up to minus the solution's own gradient.
    start = time.perf_counter()
    (gradient,) = torch.autograd.grad(u[0], vertices)
    expected = -torch.func.grad(lambda points: harmonic(points).sum())(inside[:1])[0]
    miss = (gradient.sum(0) - expected).norm() / expected.norm()
    print(f"shape gradient in {time.perf_counter() - start:.1f} s: relative error {miss:.1e}")

    assert surface.normals is not None
    pull = (gradient * surface.normals).sum(1) / surface.weights
    draw(args.picture, *(t.detach().cpu() for t in (vertices, pull, inside, u)))
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
