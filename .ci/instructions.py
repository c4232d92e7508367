"""Counts the machine instructions of the tensor-core kernels, for sm_90. It needs no card.

    python .ci/instructions.py [module or cubin ...]     by default, the installed module

cuobjdump and nvdisasm must be on the PATH. PyPI has nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm.

Per HMMA: over all of a kernel's product blocks, which are the runs of instructions without a branch
that load factors and multiply at least eight times, or four times in a loop of their own. They
include what the compiler moves there, such as loading the biases and clearing the sums. In the half
form these are the network's own products, without those in TF32 that apply it to shared values.

Per pair: a warp's instructions for one tile, over its 16 pairs, for the benchmark's network
(64-64-16, GELU, diagonal, all pairs). The kernels loop over stages and skip what a network lacks,
so this is the shortest way round the tile loop that does exactly the work in WORK. That leaves out
what happens once in a run of tiles, and is a lower bound. Backward, each of a block's six warps
also sums one square of the weights' gradient.
"""

import heapq
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

PAIRS_PER_TILE = 16
FORMATS = {"2": "bfloat16", "3": "float16"}  # Precision in csrc/common/context.h
GATE = r"MUFU\.(TANH|EX2)"  # once in each GELU
# How often one tile runs the instructions that match each pattern.
WORK = {
    "HalfKernel": {
        r"HMMA\.16816": 48,
        GATE: 64,
        r"LDG\S*\.128": 18,
        "F2FP": 32,
        "REDG": 1,
        r"HMMA\.1688": 0,
    },
    "HalfBackwardKernel": {
        r"HMMA\.16816": 2 * 48 + 60,
        GATE: 64,
        r"LDG\S*\.128": 20,
        r"LDSM\.16\.M88": 34,
        "STSM": 24,
        "REDG": 6,
        "BAR": 2,
        r"HMMA\.1688": 0,
    },
}


class Block(NamedTuple):
    instructions: list[str]
    successors: list[int]

    def count(self, pattern: str) -> int:
        return sum(
            re.match(rf"(@\S+ )?({pattern})", text) is not None for text in self.instructions
        )


Kernel = dict[int, Block]  # by address


def kernels(path: str) -> Iterator[tuple[str, Kernel]]:
    """Those that use tensor cores, with their names."""
    listing = subprocess.check_output(["cuobjdump", "-sass", "-arch", "sm_90", path], text=True)
    for part in listing.split("Function : ")[1:]:
        if "HMMA" in part:
            name = subprocess.check_output(["c++filt", part.split()[0]], text=True)
            name = re.sub(r"fredholm::(cuda::)?|\(anonymous namespace\)::|OnTensorCores<", "", name)
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", part)
            code = {int(address, 16): text for address, text in lines}
            yield name.removeprefix("void entry<").split(">")[0] + ">", split_at_branches(code)


def split_at_branches(code: dict[int, str]) -> Kernel:
    exits: dict[int, list[int]] = {}
    for address, text in code.items():
        following = [address + 16] if address + 16 in code else []
        if match := re.search(r"\bBRA\b.*0x([0-9a-f]+)$", text):
            always = re.fullmatch(r"BRA(\.U)? 0x\w+", text)
            exits[address] = [int(match[1], 16), *([] if always else following)]
        elif re.search(r"\b(EXIT|RET|BRX)\b", text):
            exits[address] = following if text.startswith("@") else []
    starts = {0, *(address + 16 for address in exits)}.union(*exits.values())
    blocks: Kernel = {}
    for address, text in code.items():
        if address in starts:
            block = blocks[address] = Block([], [])
        block.instructions.append(text)
        block.successors[:] = exits.get(address, [address + 16] if address + 16 in code else [])
    return blocks


def per_hmma(kernel: Kernel) -> float:
    in_half = any(block.count(r"HMMA\.16816") for block in kernel.values())
    hmma = r"HMMA\.16816" if in_half else "HMMA"
    products = [
        block
        for address, block in kernel.items()
        if block.count("LD") > 0 and block.count(hmma) >= (4 if address in block.successors else 8)
    ]
    return sum(len(b.instructions) for b in products) / sum(b.count("HMMA") for b in products)


def without_cheaper_activations(kernel: Kernel) -> Kernel:
    """GELU's blocks have the most arithmetic for each gate."""
    costs = {
        address: block.count("FMUL|FFMA|FADD") / block.count(GATE)
        for address, block in kernel.items()
        if block.count(GATE) > 0
    }
    cheaper = {address for address, cost in costs.items() if cost < max(costs.values()) - 1}
    return {address: block for address, block in kernel.items() if address not in cheaper}


def still_possible(kernel: Kernel, does: dict[int, list[int]], end: int) -> dict[int, set[int]]:
    """For each block, the kinds of work that it or a block between it and `end` does."""
    kinds = {address: {i for i, n in enumerate(does[address]) if n > 0} for address in kernel}
    size = 0
    while size < (size := sum(map(len, kinds.values()))):
        for address, block in reversed(kernel.items()):
            kinds[address].update(*(kinds.get(to, ()) for to in block.successors if to != end))
    return kinds


def shortest_round(kernel: Kernel, work: dict[str, int]) -> list[int]:
    """The blocks of the shortest way that does `work` between two gathers of a tile's parts."""
    does = {address: [block.count(kind) for kind in work] for address, block in kernel.items()}
    start = next(address for address, block in kernel.items() if block.count(r"LDG\S*\.128") >= 8)
    possible = still_possible(kernel, does, start)
    queue = [(0, start, tuple(work.values()), list[int]())]
    seen = set()
    while queue:
        length, address, left, way = heapq.heappop(queue)
        if way and address == start:
            if not any(left):
                return way
        elif address in kernel and (address, left) not in seen:
            seen.add((address, left))
            if any(n > 0 and i not in possible[address] for i, n in enumerate(left)):
                continue
            left = tuple(a - b for a, b in zip(left, does[address], strict=True))
            length += len(kernel[address].instructions)
            for successor in kernel[address].successors if min(left) >= 0 else []:
                heapq.heappush(queue, (length, successor, left, [*way, address]))
    raise SystemExit("No way round the tile loop does the work in WORK. Has the kernel changed?")


def main() -> None:
    module = None if sys.argv[1:] else importlib.util.find_spec("fredholm._C")
    print(f"{'kernel':44}{'per HMMA':>14}{'per pair':>10}")
    for path in [str(module.origin)] if module else sys.argv[1:]:
        for name, kernel in kernels(path):
            per_pair = ""
            if match := re.fullmatch(r"(\w+)<\(Precision\)(\d), (\d)>", name):
                kind, precision, panels = match.groups()
                name = f"{kind}, {FORMATS[precision]}, to width {32 * int(panels)}"
                if panels == "2":
                    way = shortest_round(without_cheaper_activations(kernel), WORK[kind])
                    total = sum(len(kernel[address].instructions) for address in way)
                    per_pair = f"{total / PAIRS_PER_TILE:.1f}"
            name = name.replace("<float, (Cores)1>", ", tf32").replace("<float>", ", tf32")
            print(f"{name:44}{per_hmma(kernel):14.1f}{per_pair:>10}")


if __name__ == "__main__":
    main()
