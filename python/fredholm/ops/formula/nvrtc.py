"""Compiles CUDA source with the NVRTC that comes with torch.

torch's own wrapper is private and asks for a toolkit's headers, which most machines lack.
"""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any


class Compiler:
    """Threads may share one."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = c_char_p
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        self._architectures = list(known)

    def target_for(self, architecture: int) -> str | None:
        """Machine code if NVRTC knows the card, or else PTX, which the driver compiles for it."""
        if architecture in self._architectures:
            return f"sm_{architecture}"
        older = [known for known in self._architectures if known < architecture]
        return f"compute_{max(older)}" if older else None

    def image(self, source: str, *, target: str, options: Sequence[str]) -> bytes:
        """What the driver loads as a module."""
        program = c_void_p()
        no_headers = (0, None, None)
        self._call(
            "nvrtcCreateProgram", byref(program), source.encode(), b"formula.cu", *no_headers
        )
        try:
            words = [word.encode() for word in (f"--gpu-architecture={target}", *options)]
            try:
                self._call(
                    "nvrtcCompileProgram", program, len(words), (c_char_p * len(words))(*words)
                )
            except RuntimeError as error:
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"{error}\n{log}") from None
            return self._output(program, "CUBIN" if target.startswith("sm_") else "PTX")
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise RuntimeError(f"{name} gave {self._library.nvrtcGetErrorString(status).decode()}.")
