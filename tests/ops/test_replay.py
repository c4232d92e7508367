"""From its third run on, a spectral op repeats its native calls without its Python."""

import threading

import pytest
import torch

import fredholm as fh
from fredholm.ops.dispatch import backend, replay
from oracles import assert_close

MODELS = {
    "convolution": lambda: fh.nn.FiniteRank(3, 3, fh.bases.Fourier((4, 6))),
    "diagonal": lambda: fh.nn.FiniteRank(3, 3, fh.bases.Cosine((3, 5))),
    "layer": lambda: fh.nn.OperatorLayer(fh.nn.FiniteRank(3, 3, fh.bases.Fourier((4, 6)))),
    "operator": lambda: fh.nn.NeuralOperator(3, 3, 5, fh.bases.Fourier((4, 4)), 2),
}


def results(model, u, grad):
    out = model(u)
    wanted = [t for t in (u, *model.parameters()) if t.requires_grad]
    return [out, *torch.autograd.grad(out, wanted, grad)]


def compare_with_twin(model, u, grad):
    found = results(model, u, grad)
    with fh.force_path("reference"):
        for ours, theirs in zip(found, results(model, u, grad), strict=True):
            assert_close(ours, theirs)


@pytest.fixture
def kernels(monkeypatch):
    call, seen = backend.call, []

    def noting(kernel, *args, **options):
        seen.append(kernel)
        return call(kernel, *args, **options)

    monkeypatch.setattr(backend, "call", noting)
    return seen


@pytest.mark.parametrize("needs_u", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_replay_follows_new_values(name, needs_u, device, dtype, kernels):
    model = MODELS[name]().to(device, dtype)
    records = []
    for _ in range(4):
        u, grad = (torch.randn(2, 3, 9, 14, device=device, dtype=dtype) for _ in range(2))
        for parameter in model.parameters():
            parameter.data = torch.randn_like(parameter) / 3
        kernels.clear()
        with fh.record_paths() as taken:
            compare_with_twin(model, u.requires_grad_(needs_u), grad)
        records.append(taken)
    assert kernels == ["replay"] * (8 if name == "operator" else 2)
    assert records[-1] == records[0]


@pytest.mark.parametrize("name", MODELS)
def test_layouts_aliases_and_threads_may_change_between_runs(name, threads):
    model = MODELS[name]()
    u = torch.randn(2, 3, 30, 14).requires_grad_()
    for _ in range(3):
        compare_with_twin(model, u, u.detach())
    for count in (1, 1, 1, 2, 2):
        threads(count)
        compare_with_twin(model, u, torch.randn_like(u))
    compare_with_twin(model, u, u.detach())
    strided = torch.randn(14, 30, 3, 2).permute(3, 2, 1, 0).requires_grad_()
    compare_with_twin(model, strided, torch.ones(()).expand_as(u))


def test_steps_in_torch_are_not_replayed(kernels):
    layer = fh.nn.FiniteRank(1, 1, fh.bases.Fourier(1000))
    for _ in range(4):
        with fh.record_paths() as taken:
            compare_with_twin(layer, torch.randn(1, 1, 1024), torch.randn(1, 1, 1024))
    assert ("project", "fft") in taken and "replay" not in kernels


def test_a_forced_path_overrides_a_recording():
    layer, u = MODELS["layer"](), torch.randn(2, 3, 9, 14)
    for _ in range(3):
        layer(u)
    with fh.force_path("matmul"), fh.record_paths() as taken:
        layer(u)
    assert {path for _, path in taken} == {"matmul"}


def test_a_recording_outlives_the_cache_of_plans():
    layer, u = MODELS["convolution"](), torch.randn(2, 3, 9, 14)
    expected, *_ = [layer(u) for _ in range(3)]
    for count in range(5, 80):
        fh.analyze(torch.randn(1, 1, count), fh.bases.Fourier(4))
    assert any(isinstance(one, tuple) for one in replay.known.values())
    assert torch.equal(layer(u), expected)


def test_threads_share_recordings():
    layer, inputs = MODELS["layer"](), torch.randn(4, 20, 2, 3, 9, 14)
    found = [[] for _ in inputs]
    workers = [
        threading.Thread(target=out.extend, args=(map(layer, some),))
        for out, some in zip(found, inputs, strict=True)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    outputs = torch.cat([out for some in found for out in some])
    assert_close(outputs, layer(inputs.flatten(0, 2)))
