"""Compiles CUDA source with the NVRTC that comes with torch. It needs `cuda.bindings`.

torch's own wrapper is private and asks for a toolkit's headers, which most machines lack.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import nvrtc


def _call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    status, *results = function(*args)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} gave {status.name}.")
    return results[0] if results else None


def target_for(architecture: int) -> str | None:
    """Machine code if NVRTC knows the card, or else PTX, which the driver compiles for it."""
    known = _call(nvrtc.nvrtcGetSupportedArchs)
    if architecture in known:
        return f"sm_{architecture}"
    older = [one for one in known if one < architecture]
    return f"compute_{max(older)}" if older else None


def image(source: str, *, target: str, options: Sequence[str]) -> bytes:
    """What the driver loads as a module."""
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"formula.cu", 0, [], [])
    try:
        words = [word.encode() for word in (f"--gpu-architecture={target}", *options)]
        try:
            _call(nvrtc.nvrtcCompileProgram, program, len(words), words)
        except RuntimeError as error:
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{error}\n{log}") from None
        return _output(program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def _output(program: Any, kind: str) -> bytes:
    output = bytearray(_call(getattr(nvrtc, f"nvrtcGet{kind}Size"), program))
    _call(getattr(nvrtc, f"nvrtcGet{kind}"), program, output)
    return bytes(output)
