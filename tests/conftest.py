import collections
import contextlib
import os
import random
import tempfile

# A thread that spins while another test process has its core makes small ops many times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

import standin
from fredholm.ops.dispatch import backend, replay, trial
from fredholm.ops.formula import cuda
from fredholm.ops.integral import select

# A graph cached by an earlier run would hide a changed backward.
_compile_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compile_cache.name

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


# A GPU machine may lack these. A test that needs a missing one is skipped.
OPTIONAL = ("neuralop", "pywt", "matplotlib", "safetensors", "meshio", "cmake", "ninja")
OPTIONAL += ("onnx", "cuda")
QUICK_CASES = 5


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="give torch the stand-in CUDA device")
    parser.addoption("--quick", action="store_true", help="one back end, and a few quick cases")


def pytest_configure(config):
    if config.getoption("standin"):
        standin.activate()


def _is_quick(item):
    best = backend.module.instruction_sets()[-1]
    chosen = item.callspec.params.get("device", best) if hasattr(item, "callspec") else best
    is_emulated = "emulated_module" in item.fixturenames
    return chosen == best and not is_emulated and not item.get_closest_marker("slow")


def _sampled(items):
    """A few of each test's cases, the same in every run."""
    cases = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("gpu") or torch.cuda.is_available():
            cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        yield from random.Random(0).sample(own, min(len(own), QUICK_CASES))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        kept = set(_sampled(filter(_is_quick, items)))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    for item in items:
        on_cuda = hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda"
        if on_cuda or item.get_closest_marker("hardware") or item.get_closest_marker("standin"):
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip("no GPU"))
        elif item.get_closest_marker("hardware") and standin.is_active():
            item.add_marker(pytest.mark.skip("the stand-in cannot do this"))
        elif item.get_closest_marker("standin") and not standin.is_active():
            item.add_marker(pytest.mark.skip("only the stand-in can do this"))


@contextlib.contextmanager
def _skipping_without_optional_packages():
    try:
        yield
    except (ImportError, pytest.Collector.CollectError) as error:
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError) and str(cause.name).startswith(OPTIONAL):
                pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with _skipping_without_optional_packages():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skipping_without_optional_packages():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skipping_without_optional_packages():
        return (yield)


@pytest.fixture(autouse=True)
def _seed_and_threads(request):
    """The kernels' tests split their work. For the others, a second thread only costs time."""
    torch.manual_seed(0)
    torch.set_num_threads(2 if "device" in request.fixturenames else 1)


@pytest.fixture(autouse=True)
def _no_recordings():
    """Another test's would bypass what this one patches."""
    replay.known.clear()


@pytest.fixture(autouse=True)
def _fused_however_small(request, monkeypatch):
    """The tests of a kernel or a method are small, but must not end in the path for few pairs."""
    folder = request.path.relative_to(request.config.rootpath).parts[1]
    is_of_kernel = folder in ("csrc", "ops", "solvers") or "device" in request.fixturenames
    if is_of_kernel and not request.node.get_closest_marker("dense"):
        monkeypatch.setattr(select, "_MOST_DENSE", 0)


@pytest.fixture(autouse=True)
def _on_a_side_stream(request):
    """So the stand-in notices any work that strays to the default stream."""
    if not (standin.is_active() and request.node.get_closest_marker("gpu")):
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(mode=True)
    yield
    torch.use_deterministic_algorithms(mode=False)


@pytest.fixture(scope="session")
def emulated_module():
    import emulator

    return emulator.load()


@pytest.fixture
def emulation(emulated_module, monkeypatch):
    """Takes CPU tensors through the CUDA kernels, the generated ones included."""
    from emulator import generated

    monkeypatch.setattr(backend, "module", emulated_module)
    monkeypatch.setattr(backend, "instruction_set", "cuda")
    monkeypatch.setattr(backend, "current_stream", lambda index: 0)
    monkeypatch.setattr(cuda, "card_at", generated.card_at)


@pytest.fixture(params=[*backend.module.instruction_sets(), "emulator", "cuda"])
def device(request, monkeypatch):
    """Runs a test on every back end. The emulator takes CPU tensors through the CUDA kernels."""
    if request.param == "cuda":  # by the fixed rule, or a trial could pass over the kernel
        monkeypatch.setattr(trial, "ranking", lambda choice, order, args: order)
        return torch.device("cuda")
    if request.param == "emulator":
        request.getfixturevalue("emulation")
    else:
        monkeypatch.setattr(backend, "instruction_set", request.param)
    return torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Runs a test once on each kind of device, for code that differs in Python alone."""
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    return torch.set_num_threads


@pytest.fixture
def allow_tf32():
    """Call it to let CUDA's matrix products use TF32 for the rest of one test."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    yield lambda: setattr(matmul, "fp32_precision", "tf32")
    matmul.fp32_precision = previous
