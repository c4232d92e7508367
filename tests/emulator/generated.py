"""A card for generated kernels, which the host compiler builds and the emulator runs.

The package's own launch code and `cuda.bindings` run unchanged, against the driver in driver.cpp.
Built kernels stay in build/emulator/generated, named by their source.
"""

import ctypes
import ctypes.util
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import threading

from . import BUILD, FLAGS, SOURCE, load

_HEADERS = [SOURCE / "include" / name for name in ("generated.h", "hooks.h")]
_COMPILER = [
    os.environ.get("CXX", "g++"),
    *("-std=c++17", "-O0", "-pipe", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
    *("-fno-exceptions", "-fno-asynchronous-unwind-tables", f"-I{SOURCE / 'include'}"),
    # A misaligned 16-byte access is a fault on a GPU, so here it traps too.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    *FLAGS,
]


def _compile(target, *arguments, source=None):
    """Another process sees all of the target or none of it."""
    unfinished = target.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    command = [*_COMPILER, *arguments, "-o", unfinished]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"The generated kernel did not build:\n{result.stderr}")
    unfinished.rename(target)


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def _header():
    """It is precompiled, in a folder for these headers and options."""
    folder = BUILD / "generated" / _digest(_COMPILER, *(path.read_text() for path in _HEADERS))
    folder.mkdir(parents=True, exist_ok=True)
    header, precompiled = folder / "all.h", folder / "all.h.gch"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not precompiled.exists():
            header.write_text("#include <generated.h>\n")
            _compile(precompiled, "-x", "c++-header", header)
    return header


def image_of(source):
    target = _header().with_name(f"{_digest(source)}.so")
    if not target.exists():
        kernels = re.findall(r"(\w+)\(const Arguments args\)", source)
        whole = "\n".join([source, *(f"EXPORT_KERNEL({name})" for name in kernels)])
        # The process already has the C libraries, and linking them takes a third of the time.
        options = ("-shared", "-nostdlib", "-include", _header(), "-x", "c++", "-")
        _compile(target, *options, source=whole)
    return bytes(target)


@functools.cache
def driver():
    """Loads it as the process's libcuda.so.1. There can be only one of those."""
    if ctypes.util.find_library("cuda"):
        import pytest

        pytest.skip("this machine has CUDA's own driver, which the emulator's cannot join")
    emulated, ours = ctypes.CDLL(load().__file__), ctypes.CDLL(str(BUILD / "libcuda.so.1"))
    ctypes.c_void_p.in_dll(ours, "emulator_handle").value = emulated._handle
    return emulated


@functools.cache
def _card(name):
    from fredholm.ops.formula.driver import Card

    driver()
    return Card(0, image_of)


def card_at(index):
    """Takes the place of `card_at` in ops/formula/cuda.py."""
    return _card(os.environ.get("FREDHOLM_EMULATOR_CARD"))
