"""What a generated kernel keeps where, and which of the kernels in `cuda_kernels` suits it."""

from typing import NamedTuple

from .graph import ZERO, Node, Scope, in_order
from .program import Program

THREADS = 128
WARP = 32
LONGEST_IN_REGISTERS = 32

_SHARED_BYTES = 48 << 10  # what every card gives a block without being asked
_FEWEST_SOURCES = 8  # in a tile
_SHORT_LENGTH = 4  # up to here, matrix products would leave most of their threads idle
_PLANE_QUERIES = _CHUNK_COLUMNS = 64
_DOT_ROW_BYTES = 144
_PATCH_NUMBERS = 72  # a thread's sums and factors in a matrix product, and their addresses


class Layout(NamedTuple):
    """The parts of a program that do any work."""

    held: dict[int, list[Node]]  # by scope, the values that are computed outside the pairs' loop
    dots: list[Node]
    sums: list[int]  # the result's features that are not always 0
    products: list[int]  # likewise its blocks
    terms: list[tuple[int, Node, int]]  # a place in `products`, a coefficient and a source's block
    query_blocks: list[int]  # those that are read
    source_blocks: list[int]
    numbers: list[int]
    pair_operations: int
    scores: int


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int = 0


class Tiling(NamedTuple):
    kernel: str  # its file in cuda_kernels
    queries: int  # of a block of threads
    sources: int  # of a tile
    shared_bytes: int
    constants: dict[str, int]  # the others that its file needs
    is_on_blocks: bool = False

    @property
    def is_by_edges(self) -> bool:
        return self.kernel == "edges"


def layout_of(program: Program) -> Layout:
    nodes = in_order(program.roots)
    crossing = {arg for node in nodes for arg in node.args if arg.scope != node.scope}
    crossing.update(program.roots)
    held = {
        scope: [n for n in nodes if n in crossing and n.scope == scope and n.op != "constant"]
        for scope in (Scope.NEITHER, Scope.QUERY, Scope.SOURCE)
    }
    dots = [node for node in nodes if node.op == "dot"]
    products = [w for w, terms in enumerate(program.products) if terms]
    terms = [
        (k, node, block) for k, w in enumerate(products) for node, block in program.products[w]
    ]
    return Layout(
        held=held,
        dots=dots,
        sums=[o for o, node in enumerate(program.sums) if node is not ZERO or o < program.scores],
        products=products,
        terms=terms,
        query_blocks=sorted({node.value[0] for node in dots}),
        source_blocks=sorted({node.value[1] for node in dots} | {block for *_, block in terms}),
        numbers=sorted(node.value for node in nodes if node.op == "number"),
        pair_operations=sum(node.scope == Scope.PAIR for node in nodes) + 4 * program.scores,
        scores=program.scores,
    )


def length_class(length: int) -> int:
    """A power of two. Sizes reach a kernel's source through this alone, so they have 7 at most."""
    return min(1 << max(length - 1, 0).bit_length(), 2 * LONGEST_IN_REGISTERS)


def tiling_for(layout: Layout, length: int, itemsize: int, *, on_graph: bool) -> Tiling:
    """`length` is a `length_class`."""
    if on_graph:
        return _by_edges(layout, itemsize)
    return (
        _in_registers(layout, length if layout.source_blocks else 1, itemsize)
        or _through_planes(layout, itemsize)
        or _by_edges(layout, itemsize)
    )


def tiling_on_blocks(layout: Layout, length: int, itemsize: int) -> Tiling | None:
    """For the tasks of `Blocks`, which have at most one query for each thread."""
    tiling = _in_registers(layout, length, itemsize, most_own=1)
    return None if tiling is None else tiling._replace(is_on_blocks=True)


def _in_registers(layout: Layout, length: int, itemsize: int, most_own: int = 4) -> Tiling | None:
    blocks = len(layout.query_blocks) + len(layout.products)
    numbers = _numbers_of_query(layout) + blocks * length
    registers = numbers * itemsize // 4
    if length > LONGEST_IN_REGISTERS or (length > _SHORT_LENGTH and registers > 80):
        return None
    width = _padded(len(layout.held[Scope.SOURCE]) + len(layout.source_blocks) * length, itemsize)
    sources = THREADS
    while sources * width * itemsize > _SHARED_BYTES:
        sources //= 2
    if sources < _FEWEST_SOURCES:
        return None
    # More queries share each load, until they or the formula's temporaries fill the registers.
    copies = _copies(layout, itemsize)
    own = min(copies, most_own, 4 if registers <= 24 else 2 if registers <= 80 else 1)
    constants = {
        "kOwn": own,
        "kLength": length,
        "kSourceWidth": width,
        "kUnroll": 2 if copies > own and length <= _SHORT_LENGTH else 1,
        "kResident": _resident(layout, own * numbers + width, itemsize, pairs=own),
    }
    return Tiling("registers", own * THREADS, sources, sources * width * itemsize, constants)


def _through_planes(layout: Layout, itemsize: int) -> Tiling | None:
    planes = max(len(layout.dots), len(layout.terms), 1)
    width = _padded(len(layout.held[Scope.SOURCE]), itemsize)
    numbers = _numbers_of_query(layout) + len(layout.sums) + _PATCH_NUMBERS
    constants = {
        "kPlanes": planes,
        "kSourceWidth": width,
        "kUnroll": min(_copies(layout, itemsize), 4),
        "kResident": _resident(layout, numbers, itemsize, pairs=1),
    }
    for sources in (64, 32, 16, _FEWEST_SOURCES):
        chunk = max(
            sources * _CHUNK_COLUMNS * itemsize,
            (_PLANE_QUERIES + sources) * _DOT_ROW_BYTES,
            (layout.scores + 1) * THREADS * itemsize,
        )
        shared = sources * (planes * _PLANE_QUERIES + width) * itemsize + chunk
        if shared <= _SHARED_BYTES:
            return Tiling("planes", _PLANE_QUERIES, sources, shared, constants)
    return None


def _by_edges(layout: Layout, itemsize: int) -> Tiling:
    numbers = _numbers_of_query(layout) + len(layout.sums) + len(layout.terms) + len(layout.dots)
    constants = {
        "kUnroll": 4 if len(layout.terms) <= 4 else 1,
        "kResident": _resident(layout, numbers + WARP, itemsize, pairs=1),
    }
    return Tiling("edges", THREADS // WARP, WARP, shared_bytes=0, constants=constants)


def _numbers_of_query(layout: Layout) -> int:
    return len(layout.held[Scope.QUERY]) + len(layout.sums) + layout.scores


def _copies(layout: Layout, itemsize: int) -> int:
    """How many pairs a loop's body may hold, for the instruction cache and the time to compile."""
    size = layout.pair_operations * (1 if itemsize == 4 else 3)
    return next((copies for copies in (8, 4, 2) if copies * size <= 256), 1)


def _resident(layout: Layout, numbers: int, itemsize: int, *, pairs: int) -> int:
    """The blocks on a multiprocessor. Four leave a thread 128 registers, three 168 and two 255.

    A thread holds `numbers`, and about half the values of each of the `pairs` that it works on.
    """
    registers = (numbers + pairs * layout.pair_operations // 2) * itemsize // 4
    return 4 if registers <= 104 else 3 if registers <= 114 else 2


def _padded(count: int, itemsize: int) -> int:
    """To whole 16-byte loads, and at least one."""
    each = 16 // itemsize
    return max(-(-count // each), 1) * each
