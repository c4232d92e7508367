"""The benchmark's sweep has a row for each public name."""

import torch

import public_api
from fredholm.bench import sweep
from fredholm.bench.case import Options

# Results, errors, base classes, settings, and arithmetic on a few numbers.
WITHOUT_WORK = {"Certificate", "ConvergenceError", "Solution", "Domain", "Basis", "Kernel"}
WITHOUT_WORK |= {"clear_caches", "force_path", "record_paths", "quadrature_nodes"}
OF_SEVERAL_PROCESSES = {"Sharded"}


def test_each_public_name_has_a_row():
    names = {name for prefix in public_api.MODULES for name in public_api.public(prefix)}
    covered = {name for row in sweep.ROWS for name in row.covers}
    assert covered == names - WITHOUT_WORK - OF_SEVERAL_PROCESSES


def test_the_sizes_follow_the_seed():
    def names(seed):
        options = Options(torch.device("cpu"), True, False, False, seed)
        return [name for name, _ in sweep.sweep(options)]

    assert names(1) == names(1) != names(2)
