"""Why the CUDA kernels cannot run, and what to do about it.

Each answer is a sentence for the cause and one for the remedy, or "" if nothing is wrong.
"""

import os
import re
from typing import Any, NamedTuple

import torch

_OLDEST_CARD = 75
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
_NO_DEVICE, _INVALID_DEVICE = 100, 101  # CUDA's error codes
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir"


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest CUDA that it knows
    status: int  # of starting it: 0, or CUDA's error code


def driver() -> Driver | None:
    """Asks the driver itself, since neither torch nor the kernels may be able to."""
    try:
        from cuda.bindings import driver as bindings

        status, version = bindings.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    if int(status) != 0:  # the toolkit's stub, for linking
        return None
    return Driver((version // 1000, version % 1000 // 10), int(bindings.cuInit(0)[0]))


def problems(module: Any) -> list[str]:
    """All that keeps the kernels of the compiled `module` from this machine's cards."""
    if not torch.cuda.is_available():
        found = [_why_torch_sees_no_card(), _why_the_build_has_no_kernels(module)]
        return [problem for problem in found if problem]
    reasons = ((i, why_card_is_not_served(module, i)) for i in range(torch.cuda.device_count()))
    return [f"cuda:{index}: {reason}" for index, reason in reasons if reason]


def why_card_is_not_served(module: Any, index: int) -> str:
    """For a card that torch sees."""
    if torch.version.hip:
        return "This torch is built for ROCm, and the kernels are for NVIDIA cards only."
    if absent := _why_the_build_has_no_kernels(module):
        return absent
    with torch.cuda.device(index):
        refusal = module.cuda_refusal(index)
    if not refusal:
        return ""
    major, minor = torch.cuda.get_device_capability(index)
    card, built = 10 * major + minor, module.cuda_architectures
    if card < _OLDEST_CARD:
        return (
            f"The card is sm_{card}, and the kernels need sm_{_OLDEST_CARD} or newer. "
            "Use a newer card."
        )
    found, toolkit = driver(), _version(module.cuda_toolkit)
    if found and found.cuda[0] < toolkit[0]:
        return (
            f"{_too_old(found, 'fredholm', toolkit)} Update the driver, install fredholm's wheel, "
            f"which is built with CUDA 12, or build it with an nvcc {found.cuda[0]}."
        )
    rebuild = f"build it again in its source folder: `CUDAARCHS={card} {_REINSTALL} .`"
    code = _code_for(card, built)
    if code is None:
        return (
            f"fredholm was built for {built}, and has no code for this sm_{card}. Install its "
            f"wheel, or {rebuild}"
        )
    if code == "ptx" and found and found.cuda < toolkit:
        return (
            f"fredholm has only PTX of CUDA {_text(toolkit)} for this sm_{card}, and the driver "
            f"compiles at most that of {_text(found.cuda)}. Update the driver, or {rebuild}"
        )
    return f"The kernels did not load ({refusal}). See whether nvidia-smi shows the card as free."


def _why_the_build_has_no_kernels(module: Any) -> str:
    if module.cuda_architectures:
        return ""
    return (
        "fredholm was built without nvcc, or with FREDHOLM_CUDA=OFF. Install its wheel, or put "
        "nvcc on the PATH and build it again in its source folder: "
        f"`{_REINSTALL} --config-settings cmake.define.FREDHOLM_CUDA=ON .`"
    )


def _why_torch_sees_no_card() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch."
    found = driver()
    if found is None:
        return (
            "cuda.bindings reaches no NVIDIA driver. Install one if nvidia-smi fails, or start the "
            "container with access to the GPUs, as with `docker run --gpus all`."
        )
    if found.cuda[0] < (needed := _version(torch.version.cuda))[0]:
        return (
            f"{_too_old(found, 'torch', needed)} Update the driver, or install a torch built "
            f"with CUDA {found.cuda[0]}."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and found.status in (0, _NO_DEVICE, _INVALID_DEVICE):
        return (
            f"CUDA_VISIBLE_DEVICES is {visible!r}, which leaves no card visible. Unset it, or "
            "name a card that nvidia-smi lists."
        )
    if found.status == _NO_DEVICE:
        return "The driver finds no card. On a cluster, ask the scheduler for one."
    return (
        f"The driver starts with status {found.status}, but torch sees no card. Run nvidia-smi "
        "for the cause; after an update of the driver, restart the machine."
    )


def _code_for(card: int, architectures: str) -> str | None:
    """What the card runs of a list such as "80-real 90": "machine code", "ptx" or None."""
    entries = re.findall(r"(\d+)[a-z]?(?:-(real|virtual))?", architectures)
    if not entries:  # a word of CMake's, such as "native"
        return "machine code"
    older = [(int(number), kind) for number, kind in entries if int(number) <= card]
    if any(number // 10 == card // 10 and kind != "virtual" for number, kind in older):
        return "machine code"
    return "ptx" if any(kind != "real" for _, kind in older) else None


def _too_old(found: Driver, package: str, needed: tuple[int, int]) -> str:
    first = _FIRST_DRIVER.get(needed[0])
    return (
        f"The driver is too old: it serves CUDA up to {_text(found.cuda)}, but {package} was built "
        f"with CUDA {_text(needed)}" + (f", which needs driver {first} or newer." if first else ".")
    )


def _version(text: str) -> tuple[int, int]:
    major, minor, *_ = *map(int, re.findall(r"\d+", text)), 0, 0
    return major, minor


def _text(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
