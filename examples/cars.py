"""Learn the air pressure on car surfaces from their normals, with the triangles' areas as weights.

Each car has its own mesh. The model integrates over the nearby triangles, and its last step moves
from their centroids to the vertices, where the pressure is known. The last car is held out.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fredholm as fh

WIDTH = 16


class Car(NamedTuple):
    surface: fh.Points
    vertices: fh.Points
    radius: float
    neighbors: fh.Neighbors  # searched once, and used by every layer and step
    features: Tensor
    pressure: Tensor


def prepare(record: dict[str, Tensor], device: str) -> Car:
    centroids, areas, normals, vertices, pressure = (
        record[name].to(device, torch.float32)
        for name in ("centroids", "triangle_areas", "triangle_normals", "vertices", "press")
    )
    radius = 3 * float((centroids.amax(0) - centroids.amin(0)).norm()) / len(centroids) ** 0.5
    surface = fh.Points(centroids, areas)
    return Car(
        surface,
        fh.Points(vertices, torch.ones_like(vertices[:, 0])),
        radius,
        fh.find_neighbors(surface, radius),
        torch.cat([normals, 2 * centroids - 1], 1).T[None],
        pressure[None],
    )


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lifting = nn.Conv1d(6, WIDTH, 1)
        self.integrals = nn.ModuleList()
        for _ in range(2):
            net = nn.Sequential(nn.Linear(6 + 2 * WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
            self.integrals.append(fh.nn.KernelIntegral(fh.kernels.MLP(net)))
        self.projection = nn.Sequential(nn.Conv1d(WIDTH, 32, 1), nn.GELU(), nn.Conv1d(32, 1, 1))

    def forward(self, car: Car) -> Tensor:
        v = self.lifting(car.features)
        for integral in self.integrals:
            v = v + 4 * integral(v, car.surface, neighbors=car.neighbors)
        # A weighted mean over the triangles around each vertex.
        pressure = self.projection(v)
        both = torch.cat([pressure, torch.ones_like(pressure)], 1)
        sums = fh.kernel_integral(
            fh.kernels.Wendland(car.radius), both, car.surface, query=car.vertices
        )
        return sums[:, :1] / sums[:, 1:].clamp(min=1e-12)


def relative_error(prediction: Tensor, truth: Tensor) -> Tensor:
    return (prediction - truth).norm() / truth.norm()


def draw(path: Path, car: Car, prediction: Tensor) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    x, y, z = car.vertices.points.cpu().T
    low, high = car.pressure.quantile(0.01).item(), car.pressure.quantile(0.99).item()
    panels = {"pressure": car.pressure, "prediction": prediction}
    for place, (title, values) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, 2, place, projection="3d", title=title)
        dots = axes.scatter(z, x, y, c=values.flatten().cpu(), s=8, vmin=low, vmax=high)
        axes.set_box_aspect((2.5, 1, 0.8))
        axes.set_axis_off()
    figure.colorbar(dots, ax=figure.axes)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder of mini_car.pt")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", type=Path, default=Path("cars.png"))
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU. Run `python -m fredholm check`.")
    if not (args.data / "mini_car.pt").is_file():
        parser.error(
            f"--data is {args.data}, which lacks mini_car.pt. That file is in neuraloperator's "
            "repository, under neuralop/data/datasets/data."
        )
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; use at least 1.")
    if not args.picture.parent.is_dir() or args.picture.suffix not in (".png", ".svg", ".pdf"):
        parser.error(
            f"--picture is {args.picture}. Name a png, svg or pdf in a folder that exists."
        )
    torch.manual_seed(0)
    records = torch.load(args.data / "mini_car.pt", weights_only=True)
    *training, test = [prepare(record, args.device) for record in records]
    print(f"{test.surface} has {test.neighbors}")
    deviation, mean = torch.std_mean(torch.cat([car.pressure for car in training], 2))

    model = Model().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, args.steps)
    start = time.perf_counter()
    for step in range(1, args.steps + 1):
        car = training[step % len(training)]
        loss = relative_error(model(car) * deviation + mean, car.pressure)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            elapsed = time.perf_counter() - start
            print(f"step {step:4}: training error {loss.item():.3f}, {elapsed:.1f} s", flush=True)

    with torch.no_grad():
        prediction = model(test) * deviation + mean
    print(
        f"relative test error on the held-out car: {relative_error(prediction, test.pressure):.3f}"
    )
    draw(args.picture, test, prediction)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
