"""Builds and loads the stand-in's C++."""

import ctypes
import fcntl
import functools
import os
import subprocess
import zlib
from pathlib import Path

import torch

SOURCE = Path(__file__).resolve().parent
BUILD = SOURCE.parents[1] / "build" / "standin"
TORCH = Path(torch.__file__).parent

Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class State(ctypes.Structure):
    """The struct of that name in device.h."""

    _fields_ = (
        ("allocated", ctypes.c_int64),
        ("peak", ctypes.c_int64),
        ("sync_debug_mode", ctypes.c_int32),
        ("capturing", ctypes.c_bool),
        ("poisoned", ctypes.c_bool),
        ("on_wait", Observer),
        ("on_launch", Observer),
    )


def _build(target):
    unfinished = target.with_suffix(".part")
    command = [
        os.environ.get("CXX", "g++"),
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra"),
        *("-isystem", TORCH / "include", SOURCE / "kernels.cpp", "-o", unfinished),
        *(f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"The stand-in device did not build:\n{result.stdout}")
    unfinished.rename(target)


@functools.cache
def load():
    """Brings the library up to date and returns it. Processes may call this at once."""
    sources = ("device.h", "streams.h", "kernels.cpp")
    checksum = zlib.crc32(b"".join((SOURCE / name).read_bytes() for name in sources))
    target = BUILD / f"torch-{torch.__version__}-{checksum:08x}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _build(target)
    loaded = ctypes.CDLL(str(target))
    tensor, stream = ctypes.c_void_p, ctypes.c_int64
    loaded.standin_use.argtypes = (tensor, stream, ctypes.c_bool, ctypes.c_char_p)
    loaded.standin_use.restype = ctypes.c_char_p
    loaded.standin_occupy.argtypes = (stream, ctypes.c_double, ctypes.c_double)
    loaded.standin_record_stream.argtypes = (tensor, stream)
    return loaded


@functools.cache
def state():
    """Installs the device, the first time."""
    load().standin_install.restype = ctypes.POINTER(State)
    return load().standin_install().contents
