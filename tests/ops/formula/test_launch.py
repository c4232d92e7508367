"""NVRTC compiles the generated source, and the launch code calls the driver as it must.

NVRTC and `cuda.bindings` are the real ones. The driver is the emulator's, which checks contexts and
handles.
"""

import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fredholm as fh
from formula_programs import KERNELS, MIXED, NUMBERS, program, query, rows, source, with_gradients
from fredholm.ops.dispatch import backend
from fredholm.ops.formula import cuda, driver, nvrtc
from fredholm.ops.formula.cuda import card_at
from fredholm.ops.formula.cuda_layout import Launch
from fredholm.ops.formula.cuda_source import FINISH, OPERAND_COUNTS, OPTIONS, SUM
from fredholm.ops.formula.graph import apply, exactly
from fredholm.ops.formula.program import parsed
from fredholm.ops.formula.twin import formula_twin
from fredholm.ops.pairs import Pairs
from fredholm.ops.summation.gap_kernel import kernel_of, program_of

YUKAWA = KERNELS["yukawa"]
NO_SPILLS = ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"]


def compiled(text, length=1, itemsize=4, *, on_graph=False, target="sm_90", options=()):
    kernel = cuda.kernel_for(text, length, itemsize, on_graph=on_graph)
    return nvrtc.image(kernel.source, target=target, options=(*OPTIONS, *options))


def is_machine_code(image):
    return image.startswith(b"\x7fELF") and all(name.encode() in image for name in (SUM, FINISH))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 8, 32, 64, "graph"])
@pytest.mark.parametrize("name", KERNELS)
def test_usual_kernels_and_their_gradients_do_not_spill(name, length):
    sizes = {"on_graph": True} if length == "graph" else {"length": length}
    for text in with_gradients(KERNELS[name]):
        assert is_machine_code(compiled(text, **sizes, options=NO_SPILLS))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "length"), [("laplace|G|T|G", 1), ("gaussian|A", 32)])
def test_the_kernels_of_a_near_field_do_not_spill(recipe, length):
    kernel = kernel_of(recipe, 3, int(recipe.startswith("gaussian")), torch.float32)
    source = cuda.kernel_on_blocks(program_of(kernel, reads_rows=False), length, 4).source
    options = (*OPTIONS, *NO_SPILLS)
    assert is_machine_code(nvrtc.image(source, target="sm_90", options=options))


def test_a_spill_would_be_noticed():
    sums = [query(k) * source(0) for k in range(150)]
    with pytest.raises(RuntimeError, match="Registers are spilled"):
        compiled(program((150, 0), (1, 0), sums=sums), options=NO_SPILLS)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize(("length", "on_graph"), [(2, False), (64, False), (1, True)])
def test_every_part_of_a_program_compiles(length, on_graph, target, dtype):
    assert is_machine_code(
        compiled(MIXED, length, dtype.itemsize, on_graph=on_graph, target=target)
    )


@pytest.mark.slow
def test_every_operation_and_constant_compiles(dtype):
    operands = [query(0) * source(0), query(0), source(0)]
    sums = [exactly(op, operands[:count]) for op, count in OPERAND_COUNTS.items()]
    sums += [operands[0] + value for value in (torch.inf, torch.nan, 1e300, -5e-324)]
    assert is_machine_code(compiled(program((1, 0), (1, 0), sums=sums), itemsize=dtype.itemsize))


def test_only_smooth_formulas_get_the_quicker_arithmetic():
    """The emulator cannot tell them apart. None of them flushes small numbers to 0."""

    def instructions(node):
        ptx = compiled(program((1, 0), (1, 0), sums=[node]), target="compute_90").decode()
        return set(re.findall(r"\b(?:div|sqrt)\.[\w.]*f32", ptx))

    smooth = apply("sqrt", query(0) / source(0) * query(0) / (query(0) * source(0)))
    assert instructions(smooth) == {"div.full.f32", "sqrt.approx.f32"}
    assert instructions(apply("floor", smooth)) == {"div.rn.f32", "sqrt.rn.f32"}


def test_a_card_that_nvrtc_does_not_know_gets_ptx():
    assert nvrtc.target_for(90) == "sm_90"
    assert nvrtc.target_for(99) == "compute_90"
    assert nvrtc.target_for(30) is None
    ptx = compiled(YUKAWA, target="compute_90")
    assert f".entry {SUM}".encode() in ptx and ptx.endswith(b"\0")


def test_an_error_of_the_compiler_comes_with_its_log():
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC_ERROR_COMPILATION.*missing_name"):
        nvrtc.image("int a = missing_name;", target="sm_90", options=OPTIONS)


def without_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    for module in (driver, nvrtc):
        monkeypatch.delitem(sys.modules, module.__name__)
        monkeypatch.delattr(module.__name__)


def without_nvrtc(monkeypatch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so.13")

    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", missing)


@pytest.mark.parametrize(
    ("prepare", "card", "reason"),
    [
        (without_bindings, (9, 0), "pip install cuda-bindings"),
        (without_nvrtc, (9, 0), "NVRTC did not load"),
        (lambda _: None, (3, 0), "does not compile for sm_30"),
    ],
)
def test_what_cannot_be_compiled_runs_in_plain_torch_and_says_why(
    emulation, monkeypatch, prepare, card, reason
):
    prepare(monkeypatch)
    monkeypatch.setattr(cuda, "card_at", card_at.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: card)
    x, y = rows(YUKAWA, queries=2, sources=3, length=1)
    assert cuda.run(YUKAWA, x, y, Pairs(), NUMBERS) is None
    u, grid = torch.randn(1, 1, 9), fh.Grid(9, rule="gauss")
    with fh.record_paths() as taken:
        out = fh.kernel_integral(fh.kernels.Linear(lambda x, y: (x * y).sum(-1)), u, grid)
    ((_, path),) = taken
    assert path == "tiled" and reason in path.reason
    points = grid.points.float()
    torch.testing.assert_close(out, (u * grid.weights.float()) @ points @ points.T)


def test_the_driver_gets_machine_code_from_torchs_nvrtc(emulated_module, monkeypatch):
    from emulator import generated

    generated.driver()
    images = []

    def cuModuleLoadData(image):
        images.append(image)
        return driver.driver.CUresult.CUDA_ERROR_INVALID_IMAGE, None

    monkeypatch.setattr(driver.driver, "cuModuleLoadData", cuModuleLoadData)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    kernel = cuda.kernel_for(YUKAWA, length=1, itemsize=4, on_graph=False)
    with pytest.raises(RuntimeError, match="cuModuleLoadData gave CUDA error 200"):
        card_at.__wrapped__(1).launch(kernel.source, [Launch(SUM, 1, 32)], b"", stream=0)
    assert images == [compiled(YUKAWA)]


class Machine:
    """Two cards that have compiled nothing yet."""

    def __init__(self):
        from emulator import generated

        self.driver, self.compilations, self.current = generated.driver(), [], 0
        self.driver.emulator_last_stream.restype = ctypes.c_void_p

        def image_of(source):
            self.compilations.append(source)
            return generated.image_of(source)

        self.cards = [driver.Card(index, image_of) for index in range(2)]


@pytest.fixture
def machine(emulation, monkeypatch):
    machine = Machine()
    monkeypatch.setattr(cuda, "card_at", lambda index: machine.cards[machine.current])
    return machine


def check(queries=5, sources=7, length=3, numbers=NUMBERS):
    x, y = rows(YUKAWA, queries=queries, sources=sources, length=length)
    expected = formula_twin(parsed(YUKAWA), x, y, Pairs(), numbers)
    torch.testing.assert_close(cuda.run(YUKAWA, x, y, Pairs(), numbers), expected)


def test_each_card_compiles_once_for_all_numbers_and_similar_sizes(machine):
    for machine.current, compilations in ((0, 1), (1, 2), (0, 2)):
        check()
        check(queries=600, sources=200, length=4, numbers=[2.5])
        assert len(machine.compilations) == compilations


def test_threads_without_a_context_share_one_compilation(machine):
    def contexts_left(_):
        check()
        return machine.driver.emulator_contexts()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(contexts_left, range(8))) == [0] * 8
    assert len(machine.compilations) == 1


def test_kernels_run_on_the_current_stream(machine, monkeypatch):
    stream = 0x7F12_3456_789A  # it must not be cut to 32 bits
    monkeypatch.setattr(backend, "current_stream", lambda index: stream)
    check()
    assert machine.driver.emulator_last_stream() == stream


def test_a_refused_launch_raises_and_restores_the_context(machine):
    kernel = cuda.kernel_for(YUKAWA, length=4, itemsize=8, on_graph=False)
    launch = Launch(SUM, blocks=1, threads=128, shared_bytes=1 << 20)
    with pytest.raises(RuntimeError, match=r"cuLaunchKernel.*too much shared memory"):
        machine.cards[0].launch(kernel.source, [launch], b"", stream=0)
    assert machine.driver.emulator_contexts() == 0
