"""The `bench` command."""

import argparse
import datetime
import functools
import os
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

import fredholm as fh
from fredholm.ops.dispatch import backend

from . import (
    acceleration,
    chart,
    darcy,
    equations,
    families,
    formulas,
    graphs,
    host,
    integral,
    inversion,
    linear,
    meshes,
    models,
    partition,
    report,
    search,
    slices,
    spectral,
    summation,
    sweep,
    transforms,
)
from .case import Case, Cases, Options
from .compare import Comparison
from .precision import BFLOAT16, FLOAT32, PRECISIONS, Precision
from .results import Results
from .timing import Machine, measure_machine

_MODULES = (
    families,
    spectral,
    acceleration,
    transforms,
    host,
    integral,
    formulas,
    graphs,
    summation,
    search,
    meshes,
    partition,
    slices,
    models,
    equations,
    linear,
    inversion,
    sweep,
)
GROUPS: dict[str, Callable[[Options], Cases]] = {
    name: group for module in _MODULES for name, group in module.GROUPS.items()
}

# Page faults on large temporaries would otherwise move the baselines' CPU times threefold.
_STEADY_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6"}
_PEERS = (
    *("neuraloperator", "pykeops", "torch-harmonics", "ducc0", "finufft", "fmm3dpy", "gpboost"),
    *("torch-geometric", "scipy"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, "darcy"], help="run these groups")
    parser.add_argument("--match", default="", help="run the cases with this text in their name")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes of the sweep")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--threads", type=int, help="default: torch's own")
    parser.add_argument("--rounds", type=int, default=11, help="timings per contestant; 3 if slow")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=[precision.name for precision in PRECISIONS],
        help="default: float32 on the CPU, and all that the card has on a GPU",
    )
    compiling = parser.add_mutually_exclusive_group()
    compiling.add_argument("--no-compile", action="store_true", help="skip the compiled baselines")
    compiling.add_argument("--compile", action="store_true", help="keep them under --quick")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to try the command")
    parser.add_argument("--data", type=Path, help="the folder of the Darcy files, to train on them")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--append", action="store_true", help="keep that file's other groups")
    parser.add_argument("--plot", type=Path, help="draw the ratios here (needs matplotlib)")
    parser.add_argument("--chart", type=Path, help="draw only the headline ratios here (likewise)")


def _check(args: argparse.Namespace) -> None:
    if args.rounds < 2 or (args.threads is not None and args.threads < 1):
        raise ValueError(
            f"--rounds is {args.rounds} and --threads {args.threads}; use at least 2 and 1."
        )
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU. Run `python -m fredholm check`.")
    pictures = {"--plot": args.plot, "--chart": args.chart}
    for flag, path in {"--json": args.json, **pictures}.items():
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} is {path}. Name a file in a folder that exists.")
    if args.append and not args.json:
        raise ValueError("--append is given, but --json is missing. Name the file to append to.")
    for flag, path in pictures.items():
        if path and (not find_spec("matplotlib") or path.suffix not in (".png", ".svg", ".pdf")):
            raise ValueError(
                f"{flag} is {path}, which needs matplotlib and a png, svg or pdf name."
            )
    if args.data:
        darcy.load(args.data)
    elif "darcy" in (args.only or ()):
        raise ValueError("--only has darcy, but --data is missing. Give the folder of its files.")


def _precisions(names: Sequence[str] | None, device: torch.device) -> list[Precision]:
    if device.type == "cpu":
        present, default = [FLOAT32, BFLOAT16], [FLOAT32]
    else:
        is_ampere = torch.cuda.get_device_capability(device) >= (8, 0)
        present = default = list(PRECISIONS) if is_ampere else [FLOAT32]
    if names is None:
        return default
    if absent := set(names) - {precision.name for precision in present}:
        raise ValueError(
            f"--precisions has {', '.join(sorted(absent))}, which this {device.type} device lacks. "
            f"Choose from {', '.join(precision.name for precision in present)}."
        )
    return [precision for precision in present if precision.name in names]


def _setting(options: Options, machine: Machine) -> dict[str, object]:
    rates = {
        "matmul_gflops" + ("" if precision is FLOAT32 else f"_{precision.name}"): rate
        for precision, rate in machine.matmul_rates.items()
    }
    return {
        "fredholm": fh.__version__,
        "torch": torch.__version__,
        "device": f"{platform.machine()} {backend.instruction_set}"
        if options.on_cpu
        else torch.cuda.get_device_name(),
        "processor": torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "quick": options.quick,
        "seed": options.seed,
        "date": datetime.date.today().isoformat(),
        "peers": {
            name: found.version for name in _PEERS for found in metadata.distributions(name=name)
        },
        **{name: round(2 * rate / 1e9, 1) for name, rate in rates.items()},
        "copy_gb_per_s": round(machine.copy_rate / 1e9, 1),
    }


def main(args: argparse.Namespace) -> int:
    _check(args)
    if sys.platform == "linux" and not _STEADY_ALLOCATOR.keys() <= os.environ.keys():
        # Both are read at start-up.
        os.execve(sys.executable, sys.orig_argv, _STEADY_ALLOCATOR | _QUIET_PROFILER | os.environ)
    warnings.filterwarnings("ignore", module="torch")
    if args.threads:
        torch.set_num_threads(args.threads)
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    precisions = _precisions(args.precisions, device)
    options = Options(
        device,
        has_neuralop=bool(find_spec("neuralop")),
        compiled=args.compile or not (args.no_compile or args.quick),
        quick=args.quick,
        seed=args.seed,
    )
    groups = dict(GROUPS)
    if args.data:
        groups["darcy"] = functools.update_wrapper(
            functools.partial(darcy.training, args.data), darcy.training
        )
    # The cases of `families` are in the other groups too.
    names = [name for name in groups if name in (args.only or groups.keys() - {"families"})]

    machine = measure_machine(options, list(dict.fromkeys([FLOAT32, *precisions])))
    results = Results(_setting(options, machine), args.json)
    if args.append:
        results.keep_others(names)
    results.save()
    print(", ".join(f"{name} {value}" for name, value in results.setting.items()))
    if not options.has_neuralop:
        print("neuraloperator is not installed, so only its plain-torch stand-ins run.")

    def run_case(group: str, name: str, build: Callable[[], Case]) -> None:
        torch.manual_seed(0)
        with FLOAT32.settings():
            case = build()
        name += case.note
        for precision in filter(case.precisions.__contains__, precisions):
            with results.guard(group=group, case=name, precision=precision.name):
                comparison = Comparison(group, name, case, precision, options, machine, results)
                results.add(comparison.run(args.rounds))

    for group in names:
        print(f"\n{groups[group].__doc__}\n{report.HEADER}", flush=True)
        for name, build in groups[group](options):
            if args.match in name:
                with results.guard(group=group, case=name):
                    run_case(group, name, build)
        for line in report.geometric_means([row for row in results.rows if row.group == group]):
            print(line)
    print("", *report.overview(results.rows), *map(report.failure, results.failures), sep="\n")
    if args.plot:
        report.plot(results.rows, args.plot)
    if args.chart:
        chart.draw([report.Row(**record) for record in results.records()], args.chart)
    return 1 if results.failures else 0
