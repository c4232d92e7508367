"""The stand-in device behaves like a card. Most of these tests also run on one, to show that."""

import contextlib
import copy
import io
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fredholm as fh
import standin
from oracles import assert_close
from waits import waits_in

pytestmark = pytest.mark.gpu

WAITING = {
    "item": lambda x: x[0, 0].item(),
    "bool": lambda x: bool(x.sum() > 0),
    "to_host": lambda x: x.cpu(),
    "from_host": lambda x: x.new_tensor([1.0, 2.0]),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
    "list_of_indices": lambda x: x[[0, 2]],
    "repeat_interleave": lambda x: torch.repeat_interleave(x[0].argsort()),
    "solve": lambda x: torch.linalg.solve(x, x),
}
NOT_WAITING = {
    "arithmetic": lambda x: (2 * x + torch.tensor(1.0)) @ x,
    "from_host_unblocked": lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True),
    "masked_assignment": lambda x: x.__setitem__(x > 0, 0),
    "indices": lambda x: x[x[0].argsort()],
    "sized_repeat_interleave": lambda x: torch.repeat_interleave(x[0].argsort(), output_size=6),
    "fft": lambda x: torch.fft.rfft(x),
}


@pytest.mark.parametrize("name", [*WAITING, *NOT_WAITING])
def test_which_ops_wait(name):
    x, op = torch.randn(4, 4, device="cuda"), (WAITING | NOT_WAITING)[name]
    op(x)
    assert bool(waits_in(lambda: op(x))) == (name in WAITING)


def test_mixed_devices_are_refused():
    x = torch.ones(3, 3, device="cuda")
    for op in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
        with pytest.raises(RuntimeError, match="same device"):
            op(x, torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())


def test_outputs_are_resized_and_views_share_memory():
    x, out = torch.arange(6.0, device="cuda"), torch.empty(0, device="cuda")
    x.view(2, 3)[1].neg_()
    assert torch.add(x, 1, out=out) is out
    assert out.tolist() == [1, 2, 3, -2, -3, -4]


def test_tensors_are_copied_saved_and_loaded():
    x, file = torch.randn(5, device="cuda"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in (copy.deepcopy(x), torch.load(file)):
        assert other.is_cuda and other.data_ptr() != x.data_ptr() and torch.equal(other, x)


def test_autocast_and_backward_on_the_devices_thread():
    x, threads = torch.randn(4, 4, device="cuda", requires_grad=True), []
    with torch.autocast("cuda", torch.float16):
        product = x @ x
        out = product.softmax(1)
    product.register_hook(lambda grad: threads.append(threading.get_ident()))
    out[:, 0].sum().backward()
    assert (product.dtype, out.dtype, x.grad.dtype) == (torch.float16, torch.float32, torch.float32)
    assert threads != [threading.get_ident()]


@pytest.mark.parametrize("product", [torch.mm, torch.bmm])
def test_half_factors_give_a_float32_product(product):
    x = torch.randn(*[16] * (2 if product is torch.mm else 3), device="cuda").half()
    out = product(x, x, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_close(out, product(x.double(), x.double()), 1e-6)


def test_products_round_to_tf32_only_when_allowed(allow_tf32):
    x = torch.randn(256, 256, device="cuda")
    exact = x.double() @ x.double()
    assert_close(x @ x, exact, 1e-5)
    allow_tf32()
    assert 1e-4 < (x @ x - exact).norm() / exact.norm() < 2e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_flash_attention_needs_halves_and_no_mask():
    q = torch.randn(1, 2, 5, 8, device="cuda")
    half = q.half()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = scaled_dot_product_attention(half, half, half)
        for arguments in ((q, q, q), (half, half, half, half[..., :5].contiguous())):
            with pytest.raises(RuntimeError, match="No available kernel"):
                scaled_dot_product_attention(*arguments)
    assert_close(out.float(), (q @ q.mT / 8**0.5).softmax(-1) @ q, 5e-3)


def test_the_device_has_its_own_random_numbers():
    on_host = torch.get_rng_state()
    with torch.random.fork_rng():
        first = torch.rand(3, device="cuda")
        assert torch.equal(torch.get_rng_state(), on_host)
    assert torch.equal(torch.rand(3, device="cuda"), first)
    assert not torch.equal(torch.rand(3), first.cpu())


def test_memory_is_counted_and_events_are_timed():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start.record()
    torch.ones(1024, device="cuda")
    end.record()
    end.synchronize()
    assert torch.cuda.max_memory_allocated() - before == 4096
    assert torch.cuda.memory_allocated() == before
    assert start.elapsed_time(end) > 0


def test_a_compiled_layer_gives_the_same():
    layer = fh.nn.KernelIntegral(fh.kernels.Gaussian(torch.tensor(0.3))).cuda()
    u, grid = torch.randn(2, 1, 9, device="cuda"), fh.Grid(9, rule="gauss")
    assert_close(torch.compile(layer, fullgraph=True)(u, grid), layer(u, grid))


@pytest.mark.standin
def test_watching_sees_launches_and_waits():
    u, basis = torch.ones(1, 1, 8, device="cuda"), fh.bases.Cosine(4)
    with fh.force_path("native"):
        fh.analyze(u, basis)
        with standin.watch() as seen:
            fh.analyze(u.view(1, 1, 8).sin(), basis).sum().item()
    assert seen.launches[0] == "sin"
    assert any(name.startswith("fredholm::") for name in seen.launches)
    assert len(seen.waits) == 1 and __file__ in seen.waits[0]


@pytest.mark.standin
def test_a_wait_raises_during_a_pretended_capture():
    x = torch.ones(1, device="cuda")
    with standin.capturing():
        assert torch.cuda.is_current_stream_capturing()
        with pytest.raises(RuntimeError, match="capturing"):
            x.item()
    assert x.item() == 1 and not torch.cuda.is_current_stream_capturing()


@pytest.mark.standin
def test_child_processes_inherit_the_device():
    child = "import fredholm as fh, torch; u = torch.ones(1, 1, 8).cuda(); "
    child += "print(fh.analyze(u, fh.bases.Cosine(1)).device)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    command = [sys.executable, Path(standin.__file__).parent, "-c", parent]
    assert subprocess.check_output(command, text=True) == "cuda:0\n"


@pytest.mark.standin
@pytest.mark.parametrize("order", ["none", "wait_stream", "event", "synchronize", "item"])
@pytest.mark.parametrize("second", ["reads", "writes", "is ours"])
def test_a_race_between_streams_raises(order, second):
    basis, first, side = fh.bases.Cosine(4), torch.cuda.current_stream(), torch.cuda.Stream()
    use = {"reads": torch.sin, "writes": torch.sin_, "is ours": lambda u: fh.analyze(u, basis)}
    with fh.force_path("native"):
        use[second](torch.ones(1, 1, 8, device="cuda"))
        x = torch.ones(1, 1, 8, device="cuda")
        {
            "none": lambda: side.wait_stream(torch.cuda.Stream()),
            "wait_stream": lambda: side.wait_stream(first),
            "event": lambda: side.wait_event(first.record_event()),
            "synchronize": first.synchronize,
            "item": lambda: x.sum().item(),
        }[order]()
        race = pytest.raises(RuntimeError, match="race between streams")
        with torch.cuda.stream(side), race if order == "none" else contextlib.nullcontext():
            use[second](x)
    torch.cuda.synchronize()


@pytest.mark.standin
@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_must_outlive_its_use_on_another_stream(is_recorded):
    x, side = torch.ones(3, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x.sin()
    if is_recorded:
        x.record_stream(side)
    del x
    with contextlib.nullcontext() if is_recorded else pytest.raises(RuntimeError, match="freed"):
        torch.ones(3, device="cuda")


def test_deterministic_algorithms_refuse_what_varies(deterministic):
    x = torch.rand(4, 4, device="cuda")
    counts = x.argsort()[0]
    for refused in (lambda: x.median(0), lambda: counts.bincount(x[0])):
        with pytest.raises(RuntimeError, match="deterministic"):
            refused()
    assert counts.bincount().cumsum(0).tolist() == [1, 2, 3, 4]


@pytest.mark.standin
def test_the_inverse_fft_needs_a_hermitian_spectrum():
    x = torch.randn(6, 64, device="cuda")
    spectrum = torch.fft.rfft2(x)
    with standin.watch() as seen:
        assert_close(torch.fft.irfft2(spectrum), x)
        assert seen.undefined == []
        spectrum[0, 0] += 99j
        assert (torch.fft.irfft2(spectrum) - x).abs().min() > 0.1
    assert seen.undefined == ["_fft_c2r"]
