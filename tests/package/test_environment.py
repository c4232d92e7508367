"""The package in the surroundings that users put it in."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fredholm as fh

pytestmark = pytest.mark.slow

TRAIN = """
import torch, fredholm as fh
with fh.record_paths() as taken:
    fh.nn.NeuralOperator(1, 1, 4, fh.bases.Fourier(4))(torch.ones(1, 1, 16)).sum().backward()
print(fh.ops.dispatch.backend.instruction_set, *{path for _, path in taken})
"""


def python(program, timeout=120, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )


def test_runs_without_a_compiler_or_a_home_on_a_chosen_instruction_set(tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    slowest = fh.ops.dispatch.backend.module.instruction_sets()[0]
    result = python(TRAIN, PATH=str(home), HOME=str(home), FREDHOLM_ISA=slowest)
    assert result.stdout.split() == [slowest, "native"], result.stderr
    assert not list(home.iterdir())


def test_an_unknown_instruction_set_is_refused():
    result = python("import fredholm", FREDHOLM_ISA="avx9")
    assert "FREDHOLM_ISA is 'avx9'" in result.stderr


def test_kernels_are_disabled_by_the_names_of_their_ops():
    result = python(TRAIN + "print(taken)", FREDHOLM_DISABLE="layer, mlp_backward")
    for op, path in (("layer", "matmul"), ("mlp_backward", "matmul"), ("mlp", "native")):
        assert repr((op, path)) in result.stdout, result.stderr
    refusal = python("import fredholm", FREDHOLM_DISABLE="layer,gauss").stderr
    assert "FREDHOLM_DISABLE has gauss, but" in refusal and " radial, " in refusal


def spectrum(u):
    return fh.analyze(u, fh.bases.Fourier((12, 12)))


def test_python_threads_call_at_once(threads):
    threads(2)
    inputs = torch.randn(8, 4, 8, 64, 64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(spectrum, inputs))
    torch.testing.assert_close(results, [spectrum(u) for u in inputs])


def test_forked_workers_call_after_the_parent_used_its_threads(threads):
    threads(2)
    inputs = torch.randn(2, 4, 8, 64, 64)
    expected = [spectrum(u) for u in inputs]
    loader = torch.utils.data.DataLoader(
        inputs,
        batch_size=None,
        collate_fn=spectrum,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), expected)


INTERRUPT = """
import os, signal, threading, time, torch, fredholm as fh
from torch import nn
net = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))
grid = fh.Grid(8, rule="left")
def integral(kernel, n):
    return fh.kernel_integral(kernel, torch.ones(1, 1, n), fh.Grid(n, rule="left"))
x, before = torch.randn(10_000, 5000), integral(fh.kernels.Cauchy(1.0), 8)
import torch._dynamo  # torch imports it at first use, and an interrupt there would break it
def cloud(*shape):
    return fh.Points(torch.rand(shape), torch.ones(shape[0]))
waves = fh.kernels.Linear(lambda x, y: sum(torch.sin(i * (x - y)) for i in range(200)))
for call in (  # each would take many seconds
    lambda: fh.kernel_integral(fh.kernels.Cauchy(1.0), torch.ones(1, 1, 10**6), cloud(10**6, 1)),
    lambda: integral(fh.kernels.MLP(net, ("x", "y")), 20_000),
    lambda: fh.distances(x, x, None, norm=1),
    lambda: fh.distances(x, x, None, norm=3),
    lambda: fh.find_neighbors(cloud(200_000, 8), 0.35),
    lambda: fh.kernel_integral(waves, x.view(1, 1, -1)[..., :10**7], cloud(10**7, 1), query=grid),
    lambda: fh.laplacian(torch.ones(1, 1, 300_000), cloud(300_000, 3)),
):
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    try:
        call()
    except KeyboardInterrupt:
        print(time.monotonic() - start)
assert integral(fh.kernels.Cauchy(1.0), 8).equal(before)
"""


def test_ctrl_c_ends_a_long_call():
    result = python("import signal; signal.signal(2, signal.default_int_handler)" + INTERRUPT)
    seconds = [float(line) for line in result.stdout.split()]
    assert result.returncode == 0 and len(seconds) == 7 and max(seconds) < 5, result


LEAK = """
import torch, fredholm as fh
from torch import nn
basis, u = fh.bases.Fourier(4), torch.randn(4, 2, 16)
net = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 2))
parts = nn.ModuleList([
    fh.nn.NeuralOperator(2, 2, 4, basis, 1),
    fh.nn.KernelIntegral(fh.kernels.MLP(net), 2, radius=0.3),
    fh.nn.IntegralEquation(fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), torch.tanh)),
    fh.nn.Chain(fh.nn.BijectiveFiniteRank(2, fh.bases.Cosine(3)), reversible=True),
])
centers = nn.Parameter(torch.randn(3, 2, 16))
optimizer = torch.optim.SGD([centers, *parts.parameters()], 1e-4)
for step in range(10_001):
    mesh = fh.Points((torch.arange(16) + torch.rand(16))[:, None] / 16, torch.ones(16) / 16, (0, 1))
    v = fh.leray_schauder(u, centers, mesh, 1.0, outside="widen")
    for part in parts:
        v = part(v, mesh)
    optimizer.zero_grad()
    (v - u).square().mean().backward()
    optimizer.step()
    if step in (1000, 10_000):
        print(4096 * int(open("/proc/self/statm").read().split()[1]))
"""


@pytest.mark.release
def test_ten_thousand_training_steps_leak_nothing():
    result = python(LEAK, 1200, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    early, late = map(int, result.stdout.split())
    assert late - early < 2e6  # about 200 bytes a step


@pytest.mark.release
def test_a_tensor_of_more_than_two_billion_elements():
    """It takes 18 GB. Only the last sample lies beyond 2**31."""
    basis, grid = fh.bases.Cosine(4), fh.Grid(1 << 12, rule="midpoint")
    u = torch.zeros((1 << 19) + 1, 1, 1 << 12)
    u[-1] = last = torch.randn(1, 1 << 12)
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(1, 1, basis)).requires_grad_(False)
    for op in (
        lambda u: fh.analyze(u, basis),
        lambda u: fh.distances(u, torch.ones(2, 1, 1 << 12), grid, norm=1),
        layer,
    ):
        torch.testing.assert_close(op(u)[[0, -1]], op(torch.stack([0 * last, last])))
