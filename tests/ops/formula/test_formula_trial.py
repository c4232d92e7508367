"""The trial catches a wrong generated kernel, and does not blame a kernel for its formula."""

import pytest
import torch

import fredholm as fh
import standin
from formula_programs import (
    DISTANCE,
    KERNELS,
    MIXED,
    NUMBERS,
    graph,
    linear,
    program,
    query,
    rows,
    source,
)
from fredholm.ops.dispatch import probe, trial
from fredholm.ops.formula import cuda
from fredholm.ops.formula.graph import apply
from fredholm.ops.formula.op import formula

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fredholm")]

YUKAWA, MULTIQUADRIC = KERNELS["yukawa"], KERNELS["multiquadric"]


@pytest.fixture(autouse=True)
def _a_new_process_where_native_is_fastest(monkeypatch):
    monkeypatch.setattr(trial, "outcomes", {})
    monkeypatch.setattr(trial, "dropped", set())
    monkeypatch.setattr(trial._Trial, "_seconds", lambda _, path, __: 1 + (path != "native"))


def on_card(text, queries=30, length=2):
    return [t.float().cuda() for t in rows(text, queries=queries, sources=40, length=length)]


def path_of(text, x, y, offsets=None, indices=None):
    with fh.record_paths() as taken:
        formula(x, y, offsets, indices, text, NUMBERS, False)
    ((_, path),) = taken
    return path


def plant(monkeypatch, faulty, change):
    """That program's kernel gives change(run, x), where run(x) is the right one."""
    run = cuda.run

    def planted(text, x, *rest):
        return change(lambda x: run(text, x, *rest), x) if text == faulty else run(text, x, *rest)

    monkeypatch.setattr(cuda, "run", planted)


@pytest.mark.parametrize("on_graph", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float64", "tf32"])
def test_a_right_kernel_passes_on_a_slice(precision, on_graph, monkeypatch, allow_tf32):
    monkeypatch.setattr(probe, "MOST_NUMBERS", 400)
    if precision == "tf32":
        allow_tf32()
    x, y = (t.double() if precision == "float64" else t for t in on_card(MIXED))
    edges = [t.cuda() for t in graph([9] * 30, sources=40)] if on_graph else []
    before = x.clone()
    assert path_of(MIXED, x, y, *edges) == "native"
    assert [outcome.ranking for outcome in trial.outcomes.values()] == [("native", "reference")]
    assert torch.equal(x, before)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize("data", [1, 0])
def test_a_wrong_kernel_is_dropped_for_its_formula_alone(monkeypatch, factor, data):
    plant(monkeypatch, YUKAWA, lambda run, x: run(x) * factor)
    x, y = on_card(YUKAWA)
    y[..., :3] = torch.cat([x, x[:, :10] + 1], 1)  # the mask has a jump on the diagonal
    y[..., 3:] *= data
    with pytest.warns(UserWarning, match="formula gave wrong values.*that formula") as seen:
        assert path_of(YUKAWA, x, y) == "reference"
        assert path_of(YUKAWA, *on_card(YUKAWA, queries=100)) == "reference"
        with fh.force_path("matmul"):
            assert path_of(YUKAWA, x, y) == "reference"
    assert len(seen) == 1
    assert path_of(MULTIQUADRIC, x, y) == "native"


def test_a_gradient_of_zeros_hides_no_fault(monkeypatch):
    text = program((2, 0), (1, 0), sums=[apply("sin", query(0) * source(0)) * query(1)])
    plant(monkeypatch, text, lambda run, x: -run(x))
    x, y = on_card(text)
    x[..., 1] = 0
    with pytest.warns(UserWarning, match="wrong values"):
        assert path_of(text, x, y) == "reference"


def test_a_kernel_that_does_not_compile_is_dropped(monkeypatch):
    def refuse(run, x):
        raise RuntimeError("NVRTC_ERROR_COMPILATION")

    plant(monkeypatch, YUKAWA, refuse)
    with pytest.warns(UserWarning, match="NVRTC_ERROR_COMPILATION"):
        assert path_of(YUKAWA, *on_card(YUKAWA)) == "reference"


@pytest.mark.parametrize(("frequency", "path"), [(1e4, "native"), (1e7, "reference")])
def test_a_formula_that_amplifies_rounding_is_no_fault(monkeypatch, frequency, path):
    """If nothing but noise is left to compare, the twin runs."""
    text = linear(apply("cos", DISTANCE * frequency))
    plant(monkeypatch, text, lambda run, x: run(x * (1 + 2**-23)))  # as another rounding would
    assert path_of(text, *on_card(text)) == path
    assert not trial.dropped


def test_points_on_a_jump_are_no_fault(monkeypatch):
    text = program((1, 0), (1, 1), products=[[(apply("floor", query(0) * source(0)), 0)]])
    plant(monkeypatch, text, lambda run, x: run(x * (1 - 2**-23)))
    x, y = ((t.abs() + 1).round() for t in on_card(text))
    assert path_of(text, x, y) == "reference"
    assert not trial.dropped


@pytest.mark.standin
@pytest.mark.parametrize(("length", "on_graph"), [(2, False), (40, False), (2, True)])
def test_a_call_is_two_launches_and_never_waits(length, on_graph):
    x, y = on_card(YUKAWA, length=length)
    edges = [t.cuda() for t in graph([9] * 30, sources=40)] if on_graph else [None, None]
    assert cuda.why_unavailable(x) is None
    first = formula(x, y, *edges, YUKAWA, NUMBERS, False)
    with standin.capturing(), standin.watch() as seen:
        second = formula(x, y, *edges, YUKAWA, [0.2], False)
    assert seen.waits == []
    assert seen.launches[1:] == ["fredholm::formula"] * 2  # after clearing the totals
    assert not torch.allclose(first, second)


def test_backward_runs_on_autograds_thread():
    x, y = (t.requires_grad_() for t in on_card(MULTIQUADRIC))
    found, expected = (
        torch.autograd.grad(formula(*sides, None, None, MULTIQUADRIC, NUMBERS, False).sum(), (x, y))
        for sides in ((x, y), (x.cpu().double(), y.cpu().double()))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [outcome.ranking[0] for outcome in trial.outcomes.values()] == ["native"] * 3
