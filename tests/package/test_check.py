"""The `check` command reaches every kernel, and one bad kernel hides no other."""

import argparse
import subprocess
import sys

import pytest
import torch

import planted_faults
from fredholm import _check
from fredholm._check.jobs import all_jobs
from fredholm.ops.dispatch import backend

pytestmark = pytest.mark.slow


def check(worker, *options):
    _check.add_arguments(parser := argparse.ArgumentParser())
    return _check.main(parser.parse_args(["--quick", *options]), worker)


def test_it_passes_on_every_instruction_set_without_optional_packages(tmp_path, monkeypatch):
    hide = "import sys; sys.modules.update(pywt=None, neuralop=None, matplotlib=None, cuda=None)"
    (tmp_path / "sitecustomize.py").write_text(hide)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-m", "fredholm", "check", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name in backend.module.instruction_sets():
        assert f"cpu {name}: ok" in result.stdout
    assert "wavelets are left out" in result.stdout
    assert torch.cuda.is_available() or "CUDA is unavailable" in result.stdout


def test_it_reaches_every_kernel(monkeypatch):
    call, called = backend.call, set()

    def noted(kernel, *args, **options):
        called.add(kernel)
        return call(kernel, *args, **options)

    monkeypatch.setattr(backend, "call", noted)
    own = [job for job in all_jobs("cpu", is_quick=True) if backend.instruction_set in job.back_end]
    assert [job.run().failures for job in own] == [[]] * len(own)
    assert len({job.name for job in own}) == len(own)
    kernels = {name for name in dir(backend.module) if not name.startswith(("_", "cuda_"))}
    assert called == kernels - {"instruction_sets"}


def test_it_goes_on_after_a_crash_and_a_hang(capfd):
    assert check(planted_faults.on_the_processor, "--device=cpu", "--patience=8") == 1
    during, summary = capfd.readouterr().out.split("\n\n")
    assert during.count(": Legendre on Grid[301]\n") == 3 and during.endswith(": solve")
    assert "FAULT in mix (the process ended with status -6) for Legendre" in summary
    assert "FAULT in mlp_backward (no answer for 8 s; on a slow" in summary
    assert "in float64, native for gradient" in summary and "for solve" not in summary
    assert "FREDHOLM_DISABLE=mix,mlp_backward " in summary


@pytest.mark.standin
def test_it_goes_on_after_an_illegal_address(capfd):
    assert check(planted_faults.with_an_illegal_address, "--device=cuda") == 1
    assert "FREDHOLM_DISABLE=nearest,stencil,stencil_transposed " in capfd.readouterr().out


@pytest.mark.standin
def test_it_fails_if_a_trial_drops_a_kernel(capfd):
    assert check(planted_faults.wrong_in_a_trial_alone, "--device=cuda") == 1
    assert "a trial DROPPED the native path of mix" in capfd.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_a_card_that_was_asked_for_must_be_there():
    assert check(_check.work, "--device=cuda") == 1
