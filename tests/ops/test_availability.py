"""Each reason for which CUDA can be unavailable is named, with its remedy."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from fredholm.ops.dispatch import availability, backend
from fredholm.ops.dispatch.availability import Driver


def build(architectures="80-real 90", toolkit="12.9.86", refusal=""):
    return SimpleNamespace(
        cuda_architectures=architectures, cuda_toolkit=toolkit, cuda_refusal=lambda index: refusal
    )


@pytest.fixture
def machine(monkeypatch):
    def pretend(driver, cards=(), torch_cuda="12.8", hip=None, visible=None):
        monkeypatch.setattr(availability, "driver", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: divmod(cards[i], 10))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return pretend


@pytest.mark.parametrize(
    ("driver", "settings", "cause", "remedy"),
    [
        (Driver((13, 0), 0), {"torch_cuda": None}, "built without CUDA", "CUDA build of torch"),
        (None, {}, "no NVIDIA driver", "--gpus all"),
        (None, {"visible": ""}, "no NVIDIA driver", "Install one"),
        (Driver((12, 4), 0), {"torch_cuda": "13.0"}, "driver 580", "torch built with CUDA 12"),
        (Driver((12, 4), 100), {"visible": ""}, "CUDA_VISIBLE_DEVICES is ''", "Unset it"),
        (Driver((12, 4), 100), {"visible": "7"}, "CUDA_VISIBLE_DEVICES is '7'", "Unset it"),
        (Driver((12, 4), 100), {}, "finds no card", "scheduler"),
        (Driver((12, 4), 803), {"visible": "0"}, "status 803", "restart"),
    ],
)
def test_why_torch_sees_no_card(machine, driver, settings, cause, remedy):
    machine(driver, **settings)
    (problem,) = availability.problems(build())
    assert cause in problem and remedy in problem


@pytest.mark.parametrize(
    ("card", "module", "cause", "remedy"),
    [
        (90, build(""), "without nvcc", "FREDHOLM_CUDA=ON"),
        (70, build(refusal="no image"), "sm_75 or newer", "newer card"),
        (90, build(toolkit="13.0.88", refusal="old"), "driver 580", "nvcc 12"),
        (75, build(refusal="no image"), "no code for this sm_75", "CUDAARCHS=75"),
        (120, build("90-real", refusal="no image"), "no code for this sm_120", "CUDAARCHS=120"),
        (120, build(refusal="bad PTX"), "only PTX of CUDA 12.9", "Update the driver"),
        (86, build(refusal="device is busy"), "device is busy", "nvidia-smi"),
    ],
)
def test_why_a_card_is_not_served(machine, card, module, cause, remedy):
    machine(Driver((12, 8), 0), [card])
    (problem,) = availability.problems(module)
    assert problem.startswith("cuda:0") and cause in problem and remedy in problem


def test_a_served_card_has_no_problem(machine):
    machine(Driver((12, 0), 0), [90, 86])
    assert availability.problems(build()) == []


def test_both_torch_and_the_build_are_named_at_once(machine):
    machine(None, torch_cuda=None)
    first, second = availability.problems(build(""))
    assert "torch" in first and "nvcc" in second


def test_rocm_is_not_sent_to_look_for_nvcc(machine):
    machine(None, [94], torch_cuda=None, hip="7.0")
    assert "ROCm" in availability.why_card_is_not_served(build(""), 0)


def test_the_first_call_on_a_card_warns_with_the_reason(machine, monkeypatch):
    machine(Driver((12, 8), 0), [75])
    monkeypatch.setattr(backend, "module", build(refusal="no image"))
    with pytest.warns(UserWarning, match="cuda:0.*no code for this sm_75"):
        assert not backend._serves_card.__wrapped__(0)


@pytest.mark.parametrize(("status", "expected"), [(0, Driver((12, 8), 100)), (34, None)])
def test_the_drivers_version_is_decoded_and_a_stub_is_no_driver(monkeypatch, status, expected):
    from cuda.bindings import driver

    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (driver.CUresult(status), 12080))
    monkeypatch.setattr(driver, "cuInit", lambda flags: (driver.CUresult(100),))
    assert availability.driver() == expected
