"""Generated kernels give the twin's values, in the emulator and on a card."""

import json
import math

import pytest
import torch

import fredholm as fh
from formula_programs import (
    CAUSAL,
    DISTANCE,
    KERNELS,
    MIXED,
    NUMBERS,
    SQUARE,
    WITHOUT_BLOCKS,
    dot,
    graph,
    linear,
    number,
    program,
    query,
    rows,
    source,
    with_gradients,
)
from fredholm.ops.dispatch import trial
from fredholm.ops.formula import cuda, cuda_source
from fredholm.ops.formula.cuda_layout import length_class
from fredholm.ops.formula.graph import ONE, OPERATIONS, ZERO, apply, exactly, select, total
from fredholm.ops.formula.lowering import COMPOSITE
from fredholm.ops.formula.op import formula
from fredholm.ops.formula.program import parsed, source_gradient, tangent
from fredholm.ops.formula.rounding import exact_nodes
from fredholm.ops.formula.twin import formula_twin
from fredholm.ops.pairs import Pairs

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}
# A block length and whether there is a graph, for each kernel and for both forms of the graph's.
FORMS = {"registers": (3, False), "planes": (70, False), "short": (3, True), "long": (37, True)}


@pytest.fixture(params=["emulator", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        monkeypatch.setattr(trial, "ranking", lambda choice, order, args: order)
        return torch.device("cuda")
    request.getfixturevalue("emulation")
    return torch.device("cpu")


def summed(text, x, y, edges=None, numbers=NUMBERS):
    offsets, indices = (None, None) if edges is None else (t.to(x.device) for t in edges)
    return formula(x, y, offsets, indices, text, numbers, False)


def native(text, x, y, device, dtype=torch.float32, **options):
    with fh.record_paths() as taken:
        out = summed(text, x.to(device, dtype), y.to(device, dtype), **options)
    assert taken == [("formula", "native")]
    return out.cpu()


def twin(text, x, y, edges=None, numbers=NUMBERS):
    offsets, indices = edges or (None, None)
    return formula_twin(parsed(text), x, y, Pairs(offsets=offsets, indices=indices), numbers)


def assert_agree(found, expected):
    """Each column has its own scale, so a small one cannot hide behind the others."""
    scale = expected.abs().amax((0, 1)).clamp(min=1e-3)
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.double() / scale, expected / scale, rtol=0, atol=tolerance)


def check(text, x, y, device, dtype=torch.float32, **options):
    assert_agree(native(text, x, y, device, dtype, **options), twin(text, x, y, **options))


def case(text, form, queries=70, sources=150, samples=1):
    length, on_graph = FORMS[form]
    x, y = rows(text, queries=queries, sources=sources, length=length, samples=samples)
    degrees = [(0, 1, 31, 32, 33, 0, 70)[i % 7] for i in range(queries)]
    return x, y, graph(degrees, sources) if on_graph else None


def kernel_of(text, length, dtype=torch.float32):
    return cuda.kernel_for(text, length_class(length), dtype.itemsize, on_graph=False)


def test_every_operation_has_an_expression():
    assert cuda_source.EXPRESSIONS.keys() == OPERATIONS.keys() - COMPOSITE.keys()


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 6.0, 3.0, 1e-40, 1e-20, -100.0, 3e38]
SPECIAL += [math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("scope", ["pair", "query"])
def test_every_operation_on_special_values(scope, device, dtype):
    """Each query has one source, so the sums are the operations' own values."""
    a, b = query(0), query(1)
    if scope == "pair":
        a, b = a * source(0), b * source(0)
    counts = cuda_source.OPERAND_COUNTS
    text = program((2, 0), (1, 0), sums=[exactly(op, [a, b, -a][: counts[op]]) for op in counts])
    values = torch.tensor(SPECIAL).to(dtype)
    x, y = torch.cartesian_prod(values, values)[None], torch.ones(1, 1, 1, dtype=dtype)
    found, expected = native(text, x, y, device, dtype), twin(text, x.double(), y.double())
    info = torch.finfo(dtype)
    for k, op in enumerate(counts):
        torch.testing.assert_close(
            found[..., k],
            expected[..., k].to(dtype),
            rtol=16 * info.eps,
            atol=info.tiny,
            equal_nan=True,
            msg=lambda message, op=op: f"{op}: {message}",
        )


def test_constants_and_numbers_of_any_size(device, dtype):
    values = [math.inf, -math.inf, math.nan, 1e300, -1e-300, -0.1, 5e-324, 1e-40]
    sums = [apply("max", value, query(0)) for value in values]
    text = program((1, 0), (1, 0), sums=[*sums, *map(number, range(len(values)))])
    x = torch.full((1, 1, 1), -math.inf)
    found = native(text, x, x, device, dtype, numbers=values)
    expected = torch.tensor(2 * values, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(found[0, 0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", KERNELS)
def test_usual_kernels_and_their_gradients(name, device):
    for text in with_gradients(KERNELS[name]):
        check(text, *rows(text, queries=40, sources=50, length=1), device)


@pytest.mark.parametrize("form", FORMS)
def test_a_program_with_every_part_and_its_derivatives(form, device, dtype):
    for text in [*with_gradients(MIXED), tangent(MIXED, of_queries=True, of_sources=True)]:
        x, y, edges = case(text, form, queries=20, sources=70, samples=2)
        check(text, x, y, device, dtype, edges=edges)


@pytest.mark.parametrize("on_graph", [False, True])
def test_a_program_without_blocks(on_graph, device):
    for text in with_gradients(WITHOUT_BLOCKS):
        x, y, edges = case(text, "short" if on_graph else "registers")
        check(text, x, y, device, edges=edges)


@pytest.mark.parametrize("form", ["registers", "long"])
def test_autograd_to_the_second_order(form, device):
    text = KERNELS["multiquadric"]
    *sides, edges = case(text, form, queries=9, sources=11)

    def derivatives(device):
        x, y = (t.to(device, copy=True).requires_grad_() for t in sides)
        first = torch.autograd.grad(
            summed(text, x, y, edges).sin().sum(), (x, y), create_graph=True
        )
        second = torch.autograd.grad(sum(t.square().sum() for t in first), (x, y))
        return [t.cpu() for t in (*first, *second)]

    with fh.record_paths() as taken:
        found = derivatives(device)
    assert {path for op, path in taken if op == "formula"} == {"native"}
    with fh.force_path("reference"):
        torch.testing.assert_close(found, derivatives("cpu"))


# It has a dot, a product, a sum and a mask.
PULLED = source_gradient(linear(apply("exp", -SQUARE), CAUSAL), is_grad_live=False)


@pytest.mark.parametrize(
    ("length", "queries", "sources"),
    [
        *((1, *sizes) for sizes in [(1, 1), (31, 127), (129, 128), (512, 129), (513, 3), (2, 700)]),
        *((33, *sizes) for sizes in [(1, 1), (63, 65), (64, 64), (65, 63), (3, 300)]),
        *((length, 5, 9) for length in (0, 2, 3, 5, 16, 17, 32, 64, 65, 300)),
    ],
)
def test_the_edges_of_tiles_and_chunks(length, queries, sources, device):
    check(PULLED, *rows(PULLED, queries=queries, sources=sources, length=length), device)


@pytest.mark.parametrize("length", [1, 8, 9, 32, 33])
def test_the_lengths_of_blocks_on_a_graph(length, device):
    x, y = rows(PULLED, queries=5, sources=9, length=length, samples=3)
    check(PULLED, x, y, device, edges=graph([0, 40, 0, 3, 0], sources=9))


def test_a_graph_without_edges(device):
    x, y = rows(PULLED, queries=5, sources=9, length=2)
    assert not native(PULLED, x, y, device, edges=graph([0] * 5, sources=9)).any()


def test_a_result_that_is_always_zero(device):
    text = program((1, 0), (1, 1), sums=[ZERO], products=[[]])
    found = native(text, *rows(text, queries=3, sources=4, length=2), device)
    assert torch.equal(found, torch.zeros(1, 3, 3))


@pytest.mark.parametrize("card", ["small", "large"])
@pytest.mark.parametrize("form", FORMS)
def test_any_order_of_threads_gives_the_same_bits(form, card, emulation, monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", card)
    # On the small card, each block then walks through several tiles.
    x, y, edges = case(PULLED, form, queries=6, sources=2500)
    edges = edges and graph([900, 0, 1, 700, 2, 300], sources=2500)
    results = []
    for order in ("forward", "reversed", "shuffled"):
        monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
        results.append(native(PULLED, x, y, "cpu", edges=edges))
    assert_agree(results[0], twin(PULLED, x, y, edges))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("form", FORMS)
def test_few_queries_still_fill_a_large_card(form, emulation, monkeypatch):
    import emulator

    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "large")
    text = KERNELS["multiquadric"]
    x, y, edges = case(text, form, queries=1, sources=20_000)
    before = emulator.launches()
    check(text, x, y.abs(), "cpu", edges=edges and graph([20_000], sources=20_000))
    summing, _ = emulator.blocks_since(before)
    assert summing >= 132


@pytest.mark.parametrize("form", FORMS)
def test_masked_pairs_add_nothing_even_if_they_are_not_finite(form, device):
    x, y, edges = case(PULLED, form)
    x[..., 0], y[..., 0] = torch.arange(70.0) - 30, torch.arange(150.0) / 8
    expected = twin(PULLED, x, y, edges)
    # In a gradient the sides have changed places, so these sources reach only the first queries.
    y[0, 37, 1], y[0, 39, 4], y[0, 41, 5] = math.nan, math.inf, math.nan
    found = native(PULLED, x, y, device, edges=edges)
    assert_agree(found[:, 36:], expected[:, 36:])
    assert edges or found[0, :35, 5].isnan().all()


@pytest.mark.parametrize("form", FORMS)
def test_a_singular_kernel_without_its_diagonal(form, device):
    for text in with_gradients(KERNELS["yukawa"])[::2]:
        x, y, edges = case(text, form, queries=40, sources=40)
        y[..., :3] = x[..., :3]
        check(text, x, y, device, edges=edges)


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_that_reads_a_dot(form, device):
    text = program(
        (0, 1), (0, 1), mask=apply("lt", 0, dot(0, 0)), sums=[ONE], products=[[(ONE, 0)]]
    )
    x, y, edges = case(text, form, queries=20, sources=70)
    check(text, x, y, device, torch.float64, edges=edges)


def test_scaled_points_that_are_equal_have_no_distance(device):
    gap = query(0) * number(0) - source(0) * number(0)
    text = program((1, 0), (1, 0), sums=[apply("eq", gap, 0)])
    x = torch.rand(1, 50, 1)
    for edges in (None, (torch.arange(51), torch.arange(50))):
        assert torch.equal(native(text, x, x, device, edges=edges), torch.ones_like(x))


def test_pairs_on_the_rim_of_a_radius_fall_as_in_torch(device):
    text = program((3, 0), (3, 0), mask=apply("le", SQUARE, number(0)), sums=[ONE])
    x = torch.cartesian_prod(*[torch.arange(6.0) / 10] * 3)[None]
    expected = twin(text, x, x, numbers=[0.09])
    assert torch.equal(native(text, x, x, device, numbers=[0.09]), expected)


def test_only_values_before_a_jump_are_rounded_exactly():
    ratio, gap = query(0) / source(0), query(0) - source(0)
    assert ratio in exact_nodes(ONE, [apply("floor", ratio)])
    assert ratio in exact_nodes(ONE, [apply("sqrt", 1 - ratio * ratio)])
    assert {DISTANCE, SQUARE} <= exact_nodes(apply("le", DISTANCE, 0.5), [])
    assert gap in exact_nodes(ONE, [select(gap, ratio, 0)])
    assert ratio not in exact_nodes(ONE, [select(gap, ratio, 0)])
    assert not {DISTANCE, SQUARE} & exact_nodes(apply("ne", SQUARE, 0), [1 / DISTANCE])


@pytest.mark.parametrize(
    ("length", "sources", "on_graph"),
    [(1, 1 << 19, False), (33, 1 << 16, False), (1, 1 << 18, True)],
)
def test_long_sums_keep_their_digits(length, sources, on_graph, device):
    """A plain float32 sum of 65,536 equal terms is off by 6e-4."""
    text = program((1, 0), (1, 1), sums=[query(0) * source(0)], products=[[(query(0), 0)]])
    x, y = torch.ones(1, 1, 1).double(), torch.full((1, sources, 1 + length), 0.1).double()
    check(text, x, y, device, edges=graph([sources], sources) if on_graph else None)


def test_a_program_with_many_terms_takes_smaller_tiles(device):
    """A matrix-valued kernel."""
    products = [[(query(w) * source(b), b) for b in range(4)] for w in range(4)]
    text = program((4, 0), (4, 4), products=products)
    tiling = kernel_of(text, length=40).tiling
    assert (tiling.kernel, tiling.sources) == ("planes", 8)
    check(text, *rows(text, queries=9, sources=21, length=40), device)


def test_rows_too_wide_for_shared_memory_are_read_in_place(device):
    wide = 800
    text = program((1, 0), (wide, 0), sums=[total(query(0) * source(k) for k in range(wide))])
    assert kernel_of(text, length=0, dtype=torch.float64).tiling.is_by_edges
    check(text, *rows(text, queries=5, sources=40), device, torch.float64)


def test_more_numbers_than_a_kernel_takes_fall_to_the_twin(device):
    numbers = torch.rand(600).tolist()
    text = program((1, 0), (1, 0), sums=[total(map(number, range(600))) * source(0)])
    x, y = rows(text, queries=2, sources=3)
    with fh.record_paths() as taken:
        found = summed(text, x.to(device), y.to(device), numbers=numbers)
    assert taken == [("formula", "reference")]
    assert_agree(found.cpu(), twin(text, x, y, numbers=numbers))


def test_all_sizes_share_a_few_kernels():
    sources = {kernel_of(PULLED, length).source for length in [*range(300), 10**6]}
    assert len(sources) == 7


def _damaged(part, value):
    """The text of a program in which one node, or the product's block, has been replaced."""
    coefficient = apply("exp", dot(0, 0) * query(0) * source(0) + number(0)) + 2
    fields = json.loads(program((1, 1), (1, 1), products=[[(coefficient, 0)]]))
    if part == "block":
        fields[-1][0][0][1] = value
    else:
        node = next(node for node in fields[2] if node[0] == part)
        node[: len(value)] = value
    return json.dumps(fields)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        *(("query", ["query", [], index]) for index in ("0]; text", 1, -1, 0.5, False, None)),
        ("source", ["source", [], 1]),
        ("source", ["source", [0], 0]),
        ("number", ["number", [], "text"]),
        ("number", ["number", [], len(NUMBERS)]),
        ("constant", ["constant", [], "text"]),
        *(("dot", ["dot", [], blocks]) for blocks in ([0, 1], [1, 0], [0], [0, "text"])),
        ("exp", ["exp", [0, 0]]),
        ("exp", ["spread"]),
        *(("block", block) for block in (1, -1, "text")),
    ],
)
def test_a_damaged_program_is_refused(part, value, device):
    x = torch.ones(1, 2, 3, device=device)
    with pytest.raises(ValueError, match=r"invalid|the call has 3"):
        summed(_damaged(part, value), x, x)


def test_an_unknown_operation_is_refused(device):
    x = torch.ones(1, 2, 3, device=device)
    with pytest.raises(KeyError, match="printf"):
        summed(_damaged("exp", ["printf"]), x, x)


def test_text_beside_an_operation_does_not_reach_the_source():
    text = program((1, 0), (1, 0), sums=[exactly("exp", [query(0)], "a user's words")])
    assert "words" in text and "words" not in kernel_of(text, length=0).source


def test_rows_that_lack_features_are_refused(device):
    x, y = torch.ones(1, 2, 3, device=device), torch.ones(1, 2, 2, device=device)
    with pytest.raises(ValueError, match=r"y has shape .* but it must be"):
        summed(KERNELS["yukawa"], x, y)
