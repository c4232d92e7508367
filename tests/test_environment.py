"""The package in the surroundings that users put it in."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import fredholm as fh

TRAIN = """
import torch, fredholm as fh
with fh.record_paths() as taken:
    fh.nn.NeuralOperator(1, 1, 4, fh.bases.Fourier(4))(torch.ones(1, 1, 16)).sum().backward()
print(fh.ops.backend.instruction_set, *{path for _, path in taken})
"""


def python(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_runs_without_a_compiler_or_a_home_on_a_chosen_instruction_set(tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    slowest = fh.ops.backend.module.instruction_sets()[0]
    result = python(TRAIN, PATH=str(home), HOME=str(home), FREDHOLM_ISA=slowest)
    assert result.stdout.split() == [slowest, "native"], result.stderr
    assert not list(home.iterdir())


def test_an_unknown_instruction_set_is_refused():
    result = python("import fredholm", FREDHOLM_ISA="avx9")
    assert "FREDHOLM_ISA is 'avx9'" in result.stderr


def spectrum(u):
    return fh.analyze(u, fh.bases.Fourier((12, 12)))


def test_python_threads_call_at_once():
    inputs = torch.randn(8, 4, 8, 64, 64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(spectrum, inputs))
    torch.testing.assert_close(results, [spectrum(u) for u in inputs])


def test_forked_workers_call_after_the_parent_used_its_threads():
    inputs = torch.randn(2, 4, 8, 64, 64)
    expected = [spectrum(u) for u in inputs]
    loader = torch.utils.data.DataLoader(
        inputs,
        batch_size=None,
        collate_fn=spectrum,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), expected)
