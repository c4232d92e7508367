"""Learn an Urysohn operator from 32 random nodes per sample, then use it on 128 clustered ones.

The operator is T(u)(x) = integral of G(x, y, u(y)) dy over [0, 1]. The model sums a network over
the nodes with quadrature weights, so it learns G itself and not the nodes.
"""

import argparse

import torch
from options import count, parse
from torch import Tensor, nn

import fredholm as fh

TRUTH = fh.kernels.Urysohn(lambda x, y, u: torch.exp(-4 * (x - y) ** 2) * torch.sin(2 * u + x))
BASIS = fh.bases.Cosine(5)


def examples(domain: fh.Points) -> tuple[Tensor, Tensor]:
    """A random smooth function on each mesh, and its image to the accuracy of float32."""
    coefficients = torch.randn(len(domain.points), 1, 5) / torch.arange(2, 7)
    coefficients = coefficients.to(domain.points.device)
    exact = fh.Grid(32, rule="gauss")
    image = fh.kernel_integral(
        TRUTH, fh.synthesize(coefficients, BASIS, exact), exact, query=domain
    )
    return fh.synthesize(coefficients, BASIS, domain), image


def meshes(points: Tensor, device: str) -> fh.Points:
    return fh.Points.from_samples(points.to(device), bounds=(0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=1500)
    args = parse(parser)
    torch.manual_seed(0)

    net = nn.Sequential(nn.Linear(3, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    model = fh.nn.KernelIntegral(fh.kernels.MLP(net, inputs=("x", "y", "u_y"))).to(args.device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, args.steps)
    for step in range(1, args.steps + 1):
        domain = meshes(torch.rand(32, 32, 1), args.device)
        u, image = examples(domain)
        loss = fh.relative_error(model(u, domain), image, domain).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:5} of {args.steps}: training error {loss.item():.4f}", flush=True)

    uniform = meshes(torch.rand(256, 32, 1), args.device)
    clustered = meshes(torch.rand(256, 128, 1) ** 3, args.device)
    unweighted = fh.Points(clustered.points, torch.full((128,), 1 / 128, device=args.device))
    for name, domain, given in (
        ("32 random nodes", uniform, uniform),
        ("128 clustered nodes", clustered, clustered),
        ("the same, with equal weights", clustered, unweighted),
    ):
        u, image = examples(domain)
        with torch.no_grad():
            error = fh.relative_error(model(u, given), image, domain).mean()
        print(f"relative L2 test error on {name}: {error:.4f}")


if __name__ == "__main__":
    main()
