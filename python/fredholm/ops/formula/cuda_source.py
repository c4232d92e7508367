"""CUDA source for a program. With the sums over the sources j where the mask holds,

    feature o = sum_j sums[o],    block w = sum_j sum_t coefficient_t * (block t of source j).

The loops are written by hand in `cuda_kernels`: queries in registers for short blocks, matrix
products through shared memory for long ones, and a warp per query for a graph. `cuda_layout` picks
one. This file adds the program's sizes and one function for each scope, so that a value of one
point is computed once and only values of both stay in the loop over the pairs.

A program's text is not trusted. After `validate`, the source takes from it only the templates
below, integers, and floats that are formatted here. The call's numbers are kernel parameters.
"""

import ctypes
import functools
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources

from .cuda_layout import THREADS, Layout, Tiling
from .graph import ONE, Node, Scope, in_order
from .program import Program
from .rounding import exact_nodes

SUM, FINISH = "fredholm_formula_sum", "fredholm_formula_finish"

# One entry for each operation that `lowering` leaves. Operands are plain names of the type T.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "exact_quotient({0}, {1})",
    "quotient": "exact_quotient({0}, {1})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",  # fmax would lose a NaN
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "fmod": "fmod({0}, {1})",
    "floor": "floor({0})",
    "round": "rint({0})",
    "sqrt": "exact_root({0})",
    "root": "exact_root({0})",
    "inverse_root": "{0} == 0 ? T(0) : exact_quotient(T(1), exact_root({0}))",
    "pow": "pow({0}, {1})",
    "exp": "exp({0})",
    "expm1": "expm1({0})",
    "log": "log({0})",
    "log1p": "log1p({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "atan2": "atan2({0}, {1})",
    "tanh": "tanh({0})",
    "sigmoid": "exact_quotient(T(1), 1 + exp(-{0}))",
    "erf": "erf({0})",
    "erfc": "erfc({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "select": "{0} != 0 ? {1} : {2}",
    "below": "{0} == {1} ? T(0) : {0} - {1}",
    "detach": "{0}",
}
OPERAND_COUNTS = {op: len(set(re.findall(r"{\d}", text))) for op, text in EXPRESSIONS.items()}

# Without a branch, and with the same special values. `rounding` says where they may be used.
_QUICKER = {
    "div": "{0} / {1}",
    "sqrt": "sqrt({0})",
    "root": "sqrt({0})",
    "inverse_root": "{0} == 0 ? T(0) : 1 / sqrt({0})",
    "sigmoid": "1 / (1 + exp(-{0}))",
}
OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # only this file may fuse: x * s - y * s has to be 0 where x is y
    "--prec-div=false",
    "--prec-sqrt=false",
    "--ftz=false",
    "--diag-suppress=177",  # unused names would bury an error in the log
)

_HELD = {Scope.NEITHER: "uniforms", Scope.QUERY: "query", Scope.SOURCE: "source"}


def source_of(program: Program, layout: Layout, tiling: Tiling, itemsize: int) -> str:
    """For a validated program."""
    number = "float" if itemsize == 4 else "double"
    counts = {**_counts(program, layout, tiling), **tiling.constants}
    lines = [
        f"using T = {number};",
        f"using Total = {'double' if tiling.is_by_edges else number};",
        *(f"constexpr int {name} = {count:d};" for name, count in counts.items()),
        *(
            f"__device__ constexpr int {name}[] = {{{''.join(f'{k:d}, ' for k in table)}-1}};"
            for name, table in _tables(program, layout).items()
        ),
        _text_of("common"),
        *_Writer(program, layout, itemsize).functions(),
        _text_of(tiling.kernel),
    ]
    return "\n".join(lines)


def number_slots(layout: Layout) -> int:
    """Even and not 0, so that the kernel's arguments end without padding."""
    return len(layout.numbers) // 2 * 2 + 2


@functools.cache
def _text_of(kernel: str) -> str:
    return (resources.files(__package__) / "cuda_kernels" / f"{kernel}.h").read_text()


def _counts(program: Program, layout: Layout, tiling: Tiling) -> dict[str, int]:
    return {
        "kThreads": THREADS,
        "kQueries": tiling.queries,
        "kSources": tiling.sources,
        "kSharedBytes": tiling.shared_bytes,
        "kQueryFeatures": len(program.queries.features),
        "kQueryBlocks": len(program.queries.blocks),
        "kSourceFeatures": len(program.sources.features),
        "kSourceBlocks": len(program.sources.blocks),
        "kOutFeatures": len(program.sums),
        "kOutBlocks": len(program.products),
        "kNumbers": number_slots(layout),
        "kUniforms": len(layout.held[Scope.NEITHER]),
        "kQueryValues": len(layout.held[Scope.QUERY]),
        "kSourceValues": len(layout.held[Scope.SOURCE]),
        "kQuerySlots": len(layout.query_blocks),
        "kSourceSlots": len(layout.source_blocks),
        "kDots": len(layout.dots),
        "kSums": len(layout.sums),
        "kScores": program.scores,
        "kIsHard": program.is_hard,
        "kProducts": len(layout.products),
        "kTerms": len(layout.terms),
        "kIsOnBlocks": tiling.is_on_blocks,
        "kHasMask": program.mask is not ONE,
    }


def _tables(program: Program, layout: Layout) -> dict[str, Sequence[int]]:
    def places(kept: list[int], count: int) -> list[int]:
        return [kept.index(k) if k in kept else -1 for k in range(count)]

    owners = [product for product, _, _ in layout.terms]
    return {
        "kQueryBlockIn": layout.query_blocks,
        "kSourceBlockIn": layout.source_blocks,
        "kQuerySlotOfDot": [layout.query_blocks.index(dot.value[0]) for dot in layout.dots],
        "kSourceSlotOfDot": [layout.source_blocks.index(dot.value[1]) for dot in layout.dots],
        "kSourceSlotOfTerm": [layout.source_blocks.index(block) for _, _, block in layout.terms],
        "kProductOfTerm": owners,
        "kFirstTermOfProduct": [*map(owners.index, range(len(layout.products))), len(owners)],
        "kScoreOfSum": [program.scores and program.score_of_sum(o) for o in layout.sums],
        "kScoreOfProduct": [program.score_of_product(w) for w in layout.products],
        "kSumOfFeature": places(layout.sums, len(program.sums)),
        "kProductOfBlock": places(layout.products, len(program.products)),
    }


class _Writer:
    def __init__(self, program: Program, layout: Layout, itemsize: int) -> None:
        self.program, self.layout, self.itemsize = program, layout, itemsize
        self.exact = exact_nodes(program.mask, program.roots, program.sums[: program.scores])
        self.held = {
            node: f"{_HELD[scope]}[{k}]"
            for scope, nodes in layout.held.items()
            for k, node in enumerate(nodes)
        }

    def functions(self) -> Iterator[str]:
        program, layout = self.program, self.layout
        for scope, signature in (
            (Scope.NEITHER, "of_numbers(const T* numbers, T* out)"),
            (Scope.QUERY, "of_query(const T* uniforms, const T* row, T* out)"),
            (Scope.SOURCE, "of_source(const T* uniforms, const T* row, T* out)"),
        ):
            results = {f"out[{k}]": node for k, node in enumerate(layout.held[scope])}
            yield from (f"FH_DEVICE void {signature} {{", *self._body(scope, results), "}")

        points = "const T* uniforms, const T* query, const T* source"
        # The kernels ask this before they compute the dots.
        reads_dots = any(node.op == "dot" for node in in_order([program.mask]))
        yield f"FH_DEVICE bool may_keep({points}) {{"
        yield from self._body(Scope.PAIR, {"const T mask": ONE if reads_dots else program.mask})
        yield "  return mask != 0;\n}"

        results = {
            "const T mask": program.mask,
            **{f"terms.sums[{k}]": program.sums[o] for k, o in enumerate(layout.sums)},
            **{f"terms.coefficients[{k}]": node for k, (_, node, _) in enumerate(layout.terms)},
        }
        yield f"FH_DEVICE Terms of_pair({points}, const T* dots) {{\n  Terms terms;"
        yield from self._body(Scope.PAIR, results)
        yield "  terms.is_kept = mask != 0;\n  return terms;\n}"

    def _body(self, scope: int, results: Mapping[str, Node]) -> Iterator[str]:
        """Computes the nodes of this scope, and reads those of the others."""
        names: dict[Node, str] = {}
        for node in in_order(results.values()):
            if node.op == "constant":
                names[node] = self._literal(node.value)
            elif node.scope == scope:
                names[node] = f"v{len(names)}"
                yield f"  const T {names[node]} = {self._expression(node, names)};"
            elif node in self.held:
                names[node] = self.held[node]
        for target, node in results.items():
            yield f"  {target} = {names[node]};"

    def _expression(self, node: Node, names: Mapping[Node, str]) -> str:
        if node.op == "number":
            return f"numbers[{self.layout.numbers.index(node.value)}]"
        if node.op == "dot":
            return f"dots[{self.layout.dots.index(node)}]"
        if node.op in ("query", "source"):
            return f"row[{node.value:d}]"
        operands = [names[arg] for arg in node.args]
        if node.scope != Scope.PAIR or node in self.exact:
            return EXPRESSIONS[node.op].format(*operands)
        if node.op in ("add", "sub"):
            signs = ("", "-" if node.op == "sub" else "")
            for k, product in enumerate(node.args):
                if product.op == "mul" and product.scope == Scope.PAIR:
                    a, b = (names[factor] for factor in product.args)
                    return f"fma({signs[k]}{a}, {b}, {signs[1 - k]}{operands[1 - k]})"
        return _QUICKER.get(node.op, EXPRESSIONS[node.op]).format(*operands)

    def _literal(self, value: float) -> str:
        rounded = ctypes.c_float(value).value if self.itemsize == 4 else value
        if math.isfinite(rounded):
            return f"T({rounded.hex()})"
        (bits,) = struct.unpack("q", struct.pack("d", rounded))
        return f"T(__longlong_as_double({bits:d}LL))"
