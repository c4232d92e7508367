"""Sharded points, DDP and FSDP2 on two gloo ranks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fredholm as fh
import ranks

pytestmark = pytest.mark.slow

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# Runs a script. A gloo thread that outlives it would abort the rank's exit, but only now and then.
LEAVES_NO_THREADS = """
import pathlib, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
FLAGS, EXITING = 6, 4  # /proc can still list a joined thread, with this flag
stats = [s.read_text().rpartition(")") for s in pathlib.Path("/proc/self/task").glob("*/stat")]
threads = [name for name, _, rest in stats if not int(rest.split()[FLAGS]) & EXITING]
assert not any("gloo" in name for name in threads), threads
"""


def test_two_ranks_match_one_process(tmp_path):
    command = [sys.executable, ranks.__file__]
    started = [subprocess.Popen([*command, rank, tmp_path], env=ENVIRONMENT) for rank in "01"]
    assert [process.wait() for process in started] == [0, 0]
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"]
    assert not any(reports), "\n".join(f"{k}: {v}" for k, v in (reports[1] | reports[0]).items())


def test_the_example_gives_the_same_losses_on_one_rank_and_two():
    example, losses = Path(__file__).parents[2] / "examples" / "sharded.py", []
    for count in "12":
        options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *options,
            "--nproc-per-node",
            count,
        ]
        command += ["--no-python", sys.executable, "-c", LEAVES_NO_THREADS]
        command += [example, "--points", "501", "--steps", "40"]
        result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
        assert result.returncode == 0, result.stderr
        losses.append([float(value) for value in re.findall(r"error ([\d.]+)", result.stdout)])
    assert losses[0] == pytest.approx(losses[1], abs=2e-3) and losses[0][-1] < losses[0][0] / 2


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fh.Sharded(fh.Points(torch.rand(3, 1), torch.ones(3)))
