"""A matrix of formulas in the gap x - y and a few parameters.

Its transpose and its derivatives are such matrices too. So each gradient of a fast sum is another
fast sum, with a tolerance of its own. An op takes no Python objects, so it gets a kernel as a
recipe: a base, and the steps that lead from there. The base is "laplace", the name of a radial
profile, whose parameters are one scale or one for each axis, or the text of a `Program`.
"""

import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.profiles import PROFILES, profile
from ..formula.derivatives import gradient
from ..formula.graph import (
    ONE,
    ZERO,
    Node,
    Scope,
    apply,
    exactly,
    in_order,
    leaf,
    substituted,
    total,
)
from ..formula.program import Program, Row, parsed, text_of
from ..formula.selection import is_apart
from ..formula.tracing import formula_of
from ..formula.twin import evaluated
from ..formula.validation import validate

LAPLACE = "laplace"

# The steps
TRANSPOSED = "|T"
GRADIENT = "|G"  # each output becomes one for each axis
APART = "|A"  # the pairs whose gap is 0 are left out
_IN_PARAMETER = "|P"

DIPOLE = LAPLACE + GRADIENT + TRANSPOSED  # the gradient in y, with an input for each axis

Entries = tuple[tuple[Node, ...], ...]


def in_parameter(index: int) -> str:
    """The step that takes the derivative in one parameter."""
    return f"{_IN_PARAMETER}{index}"


def gap(axis: int) -> Node:
    return leaf("query", axis)


def parameter(index: int) -> Node:
    return leaf("source", index)


def apart(dimension: int) -> Node:
    return is_apart([gap(axis) for axis in range(dimension)], [ZERO] * dimension)


class Form(IntEnum):
    """As in csrc/summation/args.h."""

    VALUE = 0
    GRADIENT = 1
    DIPOLE = 2
    SPREAD = 3


class Native(NamedTuple):
    profile: int  # a place in PROFILES, or -1 for Laplace's kernel
    form: Form
    parameter: int = 0  # in which a spread is the derivative


class GapKernel(NamedTuple):
    entries: Entries  # by output and input
    mask: Node
    dimension: int
    live: tuple[bool, ...]  # for each parameter, whether derivatives in it can be asked for
    native: Native | None = None
    power: int | None = None  # if it is known that k(t g) = t^power k(g)

    @property
    def outputs(self) -> int:
        return len(self.entries)

    @property
    def inputs(self) -> int:
        return len(self.entries[0])

    @property
    def components(self) -> tuple[Node, ...]:
        """The distinct entries that are not 0."""
        return tuple(dict.fromkeys(n for row in self.entries for n in row if n is not ZERO))

    @property
    def both_ways(self) -> tuple[Node, ...]:
        """The components at the gap and at its opposite, where they differ by more than a sign."""
        own = self.components
        return tuple(dict.fromkeys(unsigned(node)[0] for node in (*own, *map(reflected, own))))

    def recipe(self) -> str:
        rows = (Row((True,) * self.dimension, ()), Row(self.live, (True,) * self.inputs))
        return text_of(Program(*rows, self.mask, (), _terms(self.entries)))


def unsigned(node: Node) -> tuple[Node, int]:
    return (node.args[0], -1) if node.op == "neg" else (node, 1)


def _terms(entries: Entries) -> tuple[tuple[tuple[Node, int], ...], ...]:
    return tuple(tuple((n, b) for b, n in enumerate(row) if n is not ZERO) for row in entries)


@functools.lru_cache(256)
def kernel_of(recipe: str, dimension: int, parameters: int, dtype: torch.dtype) -> GapKernel:
    before, bar, step = recipe.rpartition("|")
    if not bar:
        return _base(recipe, dimension, parameters, dtype)
    kernel, step = kernel_of(before, dimension, parameters, dtype), bar + step
    form = None if kernel.native is None else kernel.native.form
    if step == TRANSPOSED:
        entries = tuple(tuple(map(reflected, row)) for row in zip(*kernel.entries, strict=True))
        native = _with_form(kernel, {Form.GRADIENT: Form.DIPOLE, Form.DIPOLE: Form.GRADIENT})
        native = native or kernel.native
        return kernel._replace(entries=entries, mask=reflected(kernel.mask), native=native)
    if step == APART:
        return kernel._replace(mask=apart(dimension), native=None)
    if step == GRADIENT:
        entries = tuple(
            tuple(_derivative(node, gap(axis)) for node in row)
            for row in kernel.entries
            for axis in range(dimension)
        )
        native = _with_form(kernel, {Form.VALUE: Form.GRADIENT})
        power = None if kernel.power is None else kernel.power - 1
        return kernel._replace(entries=entries, native=native, power=power)
    if step not in map(in_parameter, range(parameters)):
        raise ValueError(f"The kernel's recipe has the unknown step {step!r}.")
    index = int(step.removeprefix(_IN_PARAMETER))
    entries = tuple(tuple(_derivative(n, parameter(index)) for n in row) for row in kernel.entries)
    native = None
    if kernel.native is not None and form is Form.VALUE:
        native = Native(kernel.native.profile, Form.SPREAD, index)
    return kernel._replace(entries=entries, native=native)


def _with_form(kernel: GapKernel, changes: dict[Form, Form]) -> Native | None:
    if kernel.native is None or kernel.native.form not in changes:
        return None
    return kernel.native._replace(form=changes[kernel.native.form])


def _base(name: str, dimension: int, parameters: int, dtype: torch.dtype) -> GapKernel:
    gaps = [gap(axis) for axis in range(dimension)]
    if name == LAPLACE and dimension in (2, 3) and parameters == 0:
        square = total(g * g for g in gaps)
        native, gain = Native(-1, Form.VALUE), 1 / (4 * math.pi)
        if dimension == 3:
            return GapKernel(
                ((apply("inverse_root", square) * gain,),), ONE, 3, (), native, power=-1
            )
        return GapKernel(((apply("log", square) * -gain,),), apply("ne", square, 0), 2, (), native)
    if name in PROFILES and dimension <= 3 and parameters in (1, dimension):
        scaled = [g * parameter(axis % parameters) for axis, g in enumerate(gaps)]
        square, argument = total(g * g for g in scaled), leaf("dot", (0, 0))
        value, numbers = formula_of(functools.partial(profile, name), argument, dtype)
        known = {leaf("number", k): ONE * number for k, number in enumerate(numbers)}
        (value,) = substituted([value], lambda n: square if n is argument else known.get(n, n))
        native = Native(PROFILES.index(name), Form.VALUE)
        return GapKernel(((value,),), ONE, dimension, (True,) * parameters, native)
    if name.startswith("[") and validate(name) == 0:
        program = parsed(name)
        live, inputs = program.sources
        if (len(program.queries.features), len(live)) == (dimension, parameters):
            rows = [{b: node for node, b in terms} for terms in program.products]
            matrix = tuple(tuple(row.get(b, ZERO) for b in range(len(inputs))) for row in rows)
            return GapKernel(matrix, program.mask, dimension, live)
    raise ValueError(
        f"The kernel {name[:40]!r} does not suit {dimension} axes and {parameters} parameters."
    )


@functools.lru_cache(1024)
def _derivative(node: Node, variable: Node) -> Node:
    return gradient(node, lambda each: each is variable).get(variable, ZERO)


@functools.lru_cache(1024)
def reflected(root: Node, axis: int | None = None) -> Node:
    """At the opposite gap, on one axis or on all. Signs move outward, so that an even formula
    comes back as itself.
    """
    found: dict[Node, tuple[Node, int]] = {}
    for node in in_order([root]):
        if not node.args:
            is_turned = node.scope == Scope.QUERY and axis in (None, node.value)
            found[node] = (node, -1 if is_turned else 1)
            continue
        args, signs = zip(*[found[arg] for arg in node.args], strict=True)
        if node.op in ("mul", "div", "quotient", "neg", "ratio", "over_root"):
            sign = math.prod(signs)
        elif node.op in ("add", "sub", "sin", "tanh", "erf") and len(set(signs)) == 1:
            sign = signs[0]
        elif node.op == "select" and (signs[1] == signs[2] or args[2] is ZERO):
            sign = signs[1]  # the condition's own does not matter
        elif node.op in ("abs", "cos", "bessel_j") or (node.op in ("eq", "ne") and ZERO in args):
            sign = 1
        else:
            args, sign = tuple(arg * own for arg, own in zip(args, signs, strict=True)), 1
        found[node] = (node if args == node.args else apply(node.op, *args), sign)
    node, sign = found[root]
    if sign > 0:
        return node
    return node.args[0] if node.op == "neg" else exactly("neg", [node])  # no rule may move it


def even_axes(kernel: GapKernel) -> tuple[int, ...]:
    nodes = (kernel.mask, *kernel.components)
    return tuple(a for a in range(kernel.dimension) if all(reflected(n, a) is n for n in nodes))


@functools.lru_cache(256)
def program_of(kernel: GapKernel, *, reads_rows: bool) -> str:
    """For the `formula` op. A source's row has its place, any parameters, and the inputs.

    The parameters are there with `reads_rows`. Otherwise they are the call's numbers.
    """
    d = kernel.dimension

    def on_pairs(node: Node) -> Node:
        if node.op == "query":
            return node - leaf("source", node.value)
        if node.op == "source":
            return leaf("source", d + node.value) if reads_rows else leaf("number", node.value)
        return node

    entries = tuple(tuple(substituted(row, on_pairs)) for row in kernel.entries)
    (mask,) = substituted([kernel.mask], on_pairs)
    features = (True,) * (d + len(kernel.live) * reads_rows)
    rows = (Row((True,) * d, ()), Row(features, (True,) * kernel.inputs))
    return text_of(Program(*rows, mask, (), _terms(entries)))


def values_at(
    nodes: Sequence[Node], gaps: Sequence[Tensor], parameters: Sequence[float]
) -> list[Tensor]:
    """The gaps along each axis broadcast against each other. The mask is not applied."""
    shape = torch.broadcast_tensors(*gaps)[0].shape

    def read(node: Node) -> Tensor:
        if node.op == "query":
            return gaps[node.value]
        return gaps[0].new_full((), parameters[node.value] if node.op == "source" else node.value)

    return [t.expand(shape) for t in evaluated(nodes, read)]
