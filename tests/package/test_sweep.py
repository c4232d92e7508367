"""The benchmark's sweep has a row for each public name."""

from pathlib import Path

import torch

from fredholm.bench import sweep
from fredholm.bench.case import Options

# Results, errors, base classes, settings, and arithmetic on a few numbers.
WITHOUT_WORK = {"Certificate", "ConvergenceError", "Solution", "Domain", "Basis", "Kernel"}
WITHOUT_WORK |= {"clear_caches", "force_path", "record_paths", "quadrature_nodes"}
OF_SEVERAL_PROCESSES = {"Sharded"}


def test_each_public_name_has_a_row():
    lines = (Path(__file__).parents[1] / "public_api.txt").read_text().splitlines()
    paths = [line.partition("(")[0].split(".")[1:] for line in lines]
    names = {path[path[0] in ("bases", "kernels", "nn", "interop")] for path in paths}
    covered = {name for row in sweep.ROWS for name in row.covers}
    assert covered == names - WITHOUT_WORK - OF_SEVERAL_PROCESSES


def test_the_sizes_follow_the_seed():
    def names(seed):
        options = Options(torch.device("cpu"), True, False, False, seed)
        return [name for name, _ in sweep.sweep(options)]

    assert names(1) == names(1) != names(2)
