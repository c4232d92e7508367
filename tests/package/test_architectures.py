"""Which cards a build compiles for, with scripts in the places of nvcc and nvidia-smi."""

import subprocess
from pathlib import Path

import cmake
import pytest

CHOICE = Path(__file__).parents[2] / "cmake" / "architectures.cmake"
TOOLKITS = {
    "12.4": [50, 70, 75, 80, 86, 87, 89, 90],
    "12.9": [50, 70, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121],
}
ARCHITECTURES, FLAGS = "CMAKE_CUDA_ARCHITECTURES", "FREDHOLM_CODE_FLAGS"
TODAY = "75-real;80-real;90-real;100-real;120"


@pytest.fixture
def chosen(tmp_path):
    def program(name, lines, status=0):
        echoes = "".join(f"echo '{line}'\n" for line in lines)
        (tmp_path / name).write_text(f"#!/bin/sh\n{echoes}exit {status}\n")
        (tmp_path / name).chmod(0o755)

    def choose(toolkit, cards=None, status=0, environment=None, read=ARCHITECTURES, **variables):
        program("nvcc", [f"sm_{card}" for card in TOOLKITS[toolkit]])
        if cards is not None:
            program("nvidia-smi", cards, status)
        script = tmp_path / "script.cmake"
        script.write_text(
            f'cmake_minimum_required(VERSION 3.24)\ninclude("{CHOICE}")\n'
            f'fredholm_choose_architectures()\nmessage("${{{read}}}")\n'
        )
        variables = {"FREDHOLM_CUDA": "AUTO", "CMAKE_CUDA_COMPILER": tmp_path / "nvcc"} | variables
        command = [
            Path(cmake.CMAKE_BIN_DIR) / "cmake",
            *(f"-D{k}={v}" for k, v in variables.items()),
        ]
        environment = {"PATH": str(tmp_path)} | (environment or {})
        result = subprocess.run(
            [*command, "-P", script], capture_output=True, text=True, env=environment
        )
        assert result.returncode == 0, result.stderr
        return result.stderr.strip()

    return choose


@pytest.mark.parametrize(
    ("toolkit", "cards", "expected"),
    [
        ("13.0", ["9.0"], "90"),
        ("12.9", ["12.0", "8.6", "8.6"], "86-real;120"),
        ("12.9", ["6.1", "8.9"], "89"),
        ("12.4", ["12.0"], "90"),
        ("12.9", ["11.0", "12.1"], "100;121"),
    ],
)
def test_a_source_build_compiles_for_the_cards_present(chosen, toolkit, cards, expected):
    assert chosen(toolkit, cards) == expected


@pytest.mark.parametrize(
    ("cards", "status"),
    [(None, 0), ([], 0), (["[N/A]"], 0), (["7.0"], 0), (["NVML library version: 580.9"], 18)],
    ids=["no nvidia-smi", "no card", "no answer", "too old", "broken driver"],
)
def test_without_a_usable_card_it_compiles_for_todays(chosen, cards, status):
    assert chosen("13.0", cards, status) == TODAY


@pytest.mark.parametrize(
    ("toolkit", "processor", "expected"),
    [
        ("12.4", "x86_64", "75-real;80-real;90"),
        ("12.9", "x86_64", TODAY),
        ("12.9", "aarch64", "75-real;80-real;90-real;100;120"),
        ("13.0", "aarch64", "75-real;80-real;90-real;100-real;110-real;120"),
    ],
)
def test_a_wheel_serves_every_card_with_what_its_toolkit_knows(
    chosen, toolkit, processor, expected
):
    settings = {"FREDHOLM_CUDA": "ALL", "CMAKE_SYSTEM_PROCESSOR": processor}
    assert chosen(toolkit, ["8.6"], environment={"CUDAARCHS": "80"}, **settings) == expected


def test_the_users_choice_wins_over_the_card(chosen):
    assert chosen("13.0", ["9.0"], environment={"CUDAARCHS": "80;86"}) == "80;86"
    assert chosen("13.0", ["9.0"], CMAKE_CUDA_ARCHITECTURES="89-real") == "89-real"
    assert chosen("13.0", ["9.0"], environment={"CUDAARCHS": "120"}, read=FLAGS) == ""


def test_cards_after_sm_90_share_its_ptx(chosen):
    flags = chosen("13.0", read=FLAGS).split(";")
    assert [flag.removeprefix("--generate-code=arch=") for flag in flags] == [
        "compute_75,code=sm_75",
        "compute_80,code=sm_80",
        "compute_90,code=sm_90",
        "compute_90,code=sm_100",
        "compute_90,code=sm_120",
        "compute_90,code=compute_90",
    ]
