"""Fill in the hidden half of a temperature field on the sphere.

The model sees each field's departure from the mean of the training years. The last fifth of the
fields is the test set.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from options import parse
from scipy.io import netcdf_file
from torch import Tensor

import fredholm as fh

BATCH = 8


def random_fields(count: int, sphere: fh.Sphere, degree: int) -> Tensor:
    """(count, 1, *sphere.shape), with most of their variance in the low degrees."""
    degrees = torch.arange(degree**2).sqrt().floor()
    coefficients = torch.randn(count, 1, degree**2) / (1 + degrees / 2) ** 2
    return fh.synthesize(coefficients, fh.bases.Harmonics(degree), sphere)


def generated() -> tuple[Tensor, fh.Sphere]:
    """A dozen patterns of changing strength and some weather, on a warm belt."""
    sphere = fh.Sphere((32, 64), rule="gauss")
    belt = 300 - 45 * sphere.points[:, 2].float().view(sphere.shape) ** 2
    patterns = torch.randn(200, 12) @ random_fields(12, sphere, 16).flatten(1)
    weather = random_fields(200, sphere, 24)
    return belt + patterns.view_as(weather) / 2 + weather / 2, sphere


def loaded(folder: Path, variable: str) -> tuple[Tensor, fh.Sphere]:
    fields, spheres = [], set()
    for path in sorted(folder.glob("*.nc")):
        with netcdf_file(path, mmap=False, maskandscale=True) as file:
            found = file.variables
            if variable not in found or found[variable].dimensions[1:] != ("lat", "lon"):
                raise ValueError(f"{path.name} has no variable {variable} over (time, lat, lon)")
            spheres.add(fh.Sphere.from_coordinates(found["lat"].data, found["lon"].data))
            fields.append(np.ma.filled(found[variable][:].astype(np.float32), np.nan))
    if len(spheres) != 1:
        raise ValueError(f"its .nc files have {len(spheres)} grids instead of one")
    joined = torch.from_numpy(np.concatenate(fields))[:, None]
    if len(joined) < 10 or not joined.isfinite().all():
        raise ValueError("it has fewer than 10 fields, or some of their values are missing")
    return joined, spheres.pop()


def with_gaps(fields: Tensor, sphere: fh.Sphere) -> Tensor:
    """Two channels: the field where it is known, and 1 there. The gaps are like continents."""
    heights = random_fields(len(fields), sphere, 12).to(fields.device)
    is_known = heights > heights.flatten(1).median(1).values.view(-1, 1, 1, 1)
    return torch.cat([fields * is_known, is_known.float()], 1)


def error_in_gaps(prediction: Tensor, fields: Tensor, given: Tensor, sphere: fh.Sphere) -> Tensor:
    """Relative to that of filling them with the mean."""
    gaps = 1 - given[:, 1:]
    error, size = (fh.norm(gaps * u, sphere) for u in (prediction - fields, fields))
    return error.norm() / size.norm()


def train(model: torch.nn.Module, fields: Tensor, sphere: fh.Sphere, steps: int) -> None:
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(1, steps + 1):
        batch = fields[torch.randint(len(fields), (BATCH,), device=fields.device)]
        given = with_gaps(batch, sphere)
        loss = error_in_gaps(model(given, sphere), batch, given, sphere)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % math.ceil(steps / 10) == 0:
            elapsed = time.perf_counter() - start
            print(f"step {step:4} of {steps}: error {loss.item():.3f}, {elapsed:.0f} s", flush=True)


def draw(path: Path, sphere: fh.Sphere, panels: dict[str, Tensor]) -> None:
    longitudes, order = ((sphere.longitudes + 180) % 360 - 180).deg2rad().sort()
    reach = max(float(field.nan_to_num().abs().quantile(0.99)) for field in panels.values())
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    row = figure.subplots(1, len(panels), subplot_kw={"projection": "mollweide"})
    for axes, (title, field) in zip(row, panels.items(), strict=True):
        place = (longitudes, sphere.latitudes.deg2rad())
        image = axes.pcolormesh(*place, field.cpu()[:, order], cmap="coolwarm")
        image.set_clim(-reach, reach)
        axes.set(title=title, xticks=[], yticks=[], facecolor="dimgray")
    figure.colorbar(image, ax=row, label="departure from the mean")
    figure.savefig(path, dpi=80)


def parsed() -> tuple[argparse.Namespace, Tensor, fh.Sphere]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of netCDF 3 files on one global grid")
    parser.add_argument("--variable", default="TREFHT", help="its name in those files")
    parser.add_argument("--steps", type=int, default=600)
    args = parse(parser, "climate.png")
    if args.steps < 10:
        parser.error(f"--steps is {args.steps}; use at least 10.")
    try:
        return args, *(generated() if args.data is None else loaded(args.data, args.variable))
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"--data is {args.data}, but {error}. Leave it out to generate fields.")


def main() -> None:
    torch.manual_seed(0)
    args, fields, sphere = parsed()
    mean = fh.integrate(fields[:1].double(), sphere).item() / (4 * math.pi)
    print(f"{len(fields)} fields on {sphere}; the first has the global mean {mean:.4f}")
    split = len(fields) - len(fields) // 5
    departures = (fields - fields[:split].mean(0)).to(args.device)
    unit = departures[:split].std()
    training, test = (departures / unit).tensor_split([split])

    basis = fh.bases.Harmonics(min(24, sphere.shape[0]))
    model = fh.nn.NeuralOperator(2, 1, 24, basis).to(args.device)
    train(model, training, sphere, args.steps)
    given = with_gaps(test, sphere)
    with torch.no_grad():
        filled = torch.where(given[:, 1:] > 0, test, model(given, sphere))

    shown = {"given": given[0, 0] / given[0, 1], "filled in": filled[0, 0], "truth": test[0, 0]}
    draw(args.picture, sphere, {title: unit * field for title, field in shown.items()})
    print(f"saved {args.picture}")
    print(f"test error {error_in_gaps(filled, test, given, sphere):.4f}")


if __name__ == "__main__":
    main()
