"""Runs the CUDA kernels on the host, on CPU tensors.

Blocks run one at a time, with a fiber for each thread and shared memory that starts as NaN.
`FREDHOLM_EMULATOR_ORDER`, read at each launch, sets the order of blocks, warps and lanes: `forward`
(the default), `reversed` or `shuffled`. A divergent barrier, a write outside shared memory, a
misaligned copy and a launch beyond the card's limits raise `RuntimeError`.

`FREDHOLM_EMULATOR_CARD`, also read at each launch, picks the card: `small` (the default) has 2
multiprocessors and 64 KB of shared memory for a block, and `large` has an H100's 132 and 227 KB.
`old` is `small` without tensor cores.

`FREDHOLM_EMULATOR_FLAGS` adds flags for the compiler, such as a sanitizer's.

It says nothing about speed, streams, or the accuracy of the GPU's own elementary functions.
"""

import ctypes
import fcntl
import functools
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import cmake
import ninja
import pybind11

SOURCE = Path(__file__).resolve().parent
FLAGS = shlex.split(os.environ.get("FREDHOLM_EMULATOR_FLAGS", ""))
BUILD = SOURCE.parents[1] / "build" / ("emulator-with-flags" if FLAGS else "emulator")


def _cmake(*arguments):
    command = [Path(cmake.CMAKE_BIN_DIR) / "cmake", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"The emulator did not build:\n{result.stdout}")


def _build():
    options = [
        f"-S{SOURCE}",
        f"-B{BUILD}",
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR) / 'ninja'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_CXX_FLAGS={shlex.join(FLAGS)}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    # Another environment or a moved checkout needs a fresh configuration.
    stamp, wanted = BUILD / "options.txt", str(options).replace(sys.executable, sys.prefix)
    if not stamp.exists() or stamp.read_text() != wanted:
        stamp.unlink(missing_ok=True)
        _cmake("--fresh", *options)
        stamp.write_text(wanted)
    _cmake("--build", BUILD)


@functools.cache
def load():
    """Brings the emulated module up to date and returns it. Processes may call this at once."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _build()
        path = BUILD / f"_emulated{sysconfig.get_config_var('EXT_SUFFIX')}"
        spec = importlib.util.spec_from_file_location("_emulated", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def _ask(name, *arguments):
    function = getattr(ctypes.CDLL(load().__file__), name)
    function.restype = ctypes.c_long
    return function(*arguments)


def launches():
    """How many kernels this process has launched."""
    return _ask("emulator_launches")


def blocks_since(launch):
    """The number of blocks in each launch since `launches()` gave `launch`, for up to 64."""
    return [_ask("emulator_blocks", ctypes.c_long(i)) for i in range(launch, launches())]


def products():
    """How many tensor-core instructions this process has run, by the format of their factors."""
    formats = ("tf32", "bfloat16", "float16")  # Precision in csrc/common/context.h, after kFull
    return Counter({name: _ask("emulator_products", i) for i, name in enumerate(formats, 1)})
