"""Train every model on three nonlinear problems, and print their errors and times.

The problems are an Urysohn operator, an Amari neural field and, with --data, Burgers' equation from
neuraloperator's small files. The first two are also tested on twice as many nodes.
"""

import argparse
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from options import count, parse
from torch import Tensor, nn

import fredholm as fh

Operator = Callable[[Tensor, fh.Domain], Tensor]


@dataclass
class Split:
    inputs: Tensor
    targets: Tensor
    domain: fh.Grid


@dataclass
class Problem:
    train: Split
    tests: list[Split]
    basis: fh.bases.Basis
    solver: Operator | None


def urysohn(u: Tensor, domain: fh.Domain) -> Tensor:
    kernel = fh.kernels.Urysohn(lambda x, y, u: torch.exp(-4 * (x - y) ** 2) * torch.sin(2 * u + x))
    return fh.kernel_integral(kernel, u, domain)


def amari(stimulus: Tensor, domain: fh.Domain) -> Tensor:
    """v' = -v + k * sigmoid(4 v - 2) + stimulus from rest to the time 3, with a Mexican hat k."""
    v = torch.zeros_like(stimulus)
    for _ in range(30):
        rate = torch.sigmoid(4 * v - 2)
        near, far = (fh.kernel_integral(fh.kernels.Gaussian(s), rate, domain) for s in (0.08, 0.2))
        v = v + 0.1 * (14 * near - 5 * far + stimulus - v)
    return v


def generated(solver: Operator, samples: int, device: str) -> Problem:
    """Inputs are sums of six cosines with uniform random coefficients."""
    known, unseen = (
        (2 * torch.rand(count, 1, 6) - 1) / (1 + torch.arange(6) / 2) for count in (samples, 400)
    )

    def split(coefficients: Tensor, nodes: int) -> Split:
        grid = fh.Grid(nodes, rule="midpoint")
        inputs = fh.synthesize(coefficients.to(device), fh.bases.Cosine(6), grid)
        return Split(inputs, solver(inputs, grid), grid)

    tests = [split(unseen, 32), split(unseen, 64)]
    return Problem(split(known, 32), tests, fh.bases.Cosine(16), solver)


def burgers(folder: Path, device: str) -> Problem:
    """From the first state to the last."""

    def split(name: str) -> Split:
        data = torch.load(folder / f"burgers_{name}_16.pt", weights_only=True)
        grid = fh.Grid(data["x"].shape[1], rule="left")
        first, last = (t.to(device, torch.float32) for t in (data["x"][:, None], data["y"][:, -1:]))
        return Split(first, last, grid)

    return Problem(split("train"), [split("test")], fh.bases.Fourier(16), None)


def linear_map(train: Split) -> Operator:
    """Least squares between the principal components, with a constant term."""

    def components(samples: Tensor) -> fh.bases.Basis:
        sizes = torch.linalg.svdvals(samples.flatten(1))
        return fh.bases.Custom.from_data(
            samples, train.domain, int((sizes > 1e-4 * sizes[0]).sum())
        )

    def features(u: Tensor, domain: fh.Domain) -> Tensor:
        coordinates = fh.analyze(fh.resample(u, domain, train.domain), first)[:, 0]
        return nn.functional.pad(coordinates, (0, 1), value=1).double()

    first, second = components(train.inputs), components(train.targets)
    images = fh.analyze(train.targets, second)[:, 0].double()
    # On a GPU, lstsq takes the features to be independent, which the constant may not be.
    known = features(train.inputs, train.domain).cpu()
    matrix = torch.linalg.lstsq(known, images.cpu()).solution.to(images.device)
    return lambda u, domain: fh.synthesize(
        (features(u, domain) @ matrix).float()[:, None], second, domain
    )


def builders(problem: Problem) -> dict[str, Callable[[], nn.Module]]:
    data = problem.train.inputs, problem.train.targets, problem.train.domain
    operator = functools.partial(fh.nn.NeuralOperator, 1, 1, 32, problem.basis)
    transformer = functools.partial(fh.nn.GeneralizedTransformer.from_data, *data)
    leray_schauder = functools.partial(fh.nn.LeraySchauderOperator.from_data, *data)
    return {
        "NeuralOperator": operator,
        "Mixture of NeuralOperators": lambda: fh.nn.Mixture.from_data(operator, data[0], data[2]),
        "GeneralizedTransformer": transformer,
        "the same, with Deep Sets": lambda: transformer(expert="deep_sets"),
        "LeraySchauderOperator": leray_schauder,
        "the same, with a transformer": lambda: leray_schauder(
            network="transformer", hidden_channels=32
        ),
        "GavurinOperator": lambda: fh.nn.GavurinOperator.from_data(*data),
    }


def trained(model: nn.Module, train: Split, steps: int, norm: float | fh.Sobolev) -> nn.Module:
    model.to(train.inputs.device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps)
    for _ in range(steps):
        rows = torch.randperm(len(train.inputs), device=train.inputs.device)[:32]
        prediction = model(train.inputs[rows], train.domain)
        optimizer.zero_grad()
        fh.relative_error(prediction, train.targets[rows], train.domain, norm).mean().backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def clock(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def report(name: str, build: Callable[[], Operator], problem: Problem) -> Operator:
    first, device = problem.tests[0], problem.train.inputs.device
    start = clock(device)
    model = build()
    built = clock(device) - start
    with torch.no_grad():
        errors = [
            fh.relative_error(model(t.inputs, t.domain), t.targets, t.domain).mean()
            for t in problem.tests
        ]
        times = []
        for _ in range(5):
            start = clock(device)
            prediction = model(first.inputs, first.domain)
            times.append(clock(device) - start)
    errors.append(fh.relative_error(prediction, first.targets, first.domain, fh.Sobolev(1)).mean())
    cells = "".join(f"{error:10.4f}" for error in errors)
    print(f"{name:<30}{cells}{built:10.1f}{1e3 * min(times):10.1f}", flush=True)
    return model


def compare(name: str, problem: Problem, steps: int, norm: float | fh.Sobolev) -> None:
    train = problem.train
    columns = [*[f"L2 at {t.domain.shape[0]}" for t in problem.tests], "H1", "fit s", "test ms"]
    print(f"\n{name:<30}" + "".join(f"{column:>10}" for column in columns))
    report("linear map", lambda: linear_map(train), problem)
    models = {
        label: report(label, lambda build=build: trained(build(), train, steps, norm), problem)  # type: ignore[misc]
        for label, build in builders(problem).items()
    }
    # Without a solver, the patches imitate the trained network.
    solver = problem.solver or models["NeuralOperator"]
    patches = functools.partial(fh.nn.TaylorPatches.from_data, solver, train.inputs, train.domain)
    report("TaylorPatches", lambda: patches(count=256, outside="widen"), problem)
    if problem.solver is not None:
        report("the solver itself", lambda: solver, problem)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of burgers_{train,test}_16.pt")
    parser.add_argument("--only", choices=["urysohn", "amari", "burgers"])
    parser.add_argument("--loss", choices=["l2", "sobolev"], default="l2")
    parser.add_argument("--steps", type=count, default=2000)
    parser.add_argument("--samples", type=int, default=1000, help="for the generated problems")
    parser.add_argument("--seed", type=int, default=0)
    args = parse(parser)
    if args.samples < 8:
        parser.error(f"--samples is {args.samples}; use at least 8.")
    problems = {
        "urysohn": lambda: generated(urysohn, args.samples, args.device),
        "amari": lambda: generated(amari, args.samples, args.device),
    }
    if args.data or args.only == "burgers":
        for name in ("burgers_train_16.pt", "burgers_test_16.pt"):
            if not args.data or not (args.data / name).is_file():
                parser.error(f"--data is {args.data}, but it must be a folder that holds {name}.")
        problems["burgers"] = lambda: burgers(args.data, args.device)
    for name in [args.only] if args.only else problems:
        torch.manual_seed(args.seed)
        compare(name, problems[name](), args.steps, fh.Sobolev(1) if args.loss == "sobolev" else 2)


if __name__ == "__main__":
    main()
