"""The adapters beside other versions of neuraloperator, and beside a user's changes."""

import copy
import pickle
import warnings

import pytest
import torch
from neuralop.layers.spectral_convolution import SpectralConv as Theirs
from neuralop.models import FNO
from neuralop.training.incremental import IncrementalFNOTrainer
from torch import nn
from torch.nn.utils import prune

import fredholm as fh
from fredholm.interop import SpectralConv, accelerate, imitation
from oracles import assert_close
from waits import waits_in

pytestmark = pytest.mark.filterwarnings("ignore:.*installed neuraloperator")

RELEASED = Theirs.forward


def hermitian_forward(self, x, output_shape=None, embedding=None):
    """In 1-D, as the development branch: an even output makes the input's last mode real."""
    size = x.shape[-1] if output_shape is None else output_shape[0]
    modes = torch.fft.rfft(x, norm="forward")
    count = min(self.n_modes[0], modes.shape[-1])
    mixed = torch.einsum("bik,iok->bok", modes[..., :count], self.weight.tensor[..., :count])
    if getattr(self, "enforce_hermitian_symmetry", True) and size % 2 == 0:
        mixed = torch.where(torch.arange(count) == modes.shape[-1] - 1, mixed.real, mixed)
    out = torch.fft.irfft(mixed, size, norm="forward") + self.bias
    return out if embedding is None else out * embedding


@pytest.fixture(autouse=True)
def _nothing_checked():
    imitation._remembered_faults.cache_clear()


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(Theirs, "forward", hermitian_forward)


def is_fused(layer, *args, **options):
    """Also checks that the output is the original's."""
    with fh.record_paths() as taken:
        out = layer(*args, **options)
    assert_close(out, Theirs.forward(layer, *args, **options))
    return bool(taken)


def test_a_layer_that_differs_runs_the_original_with_one_warning(newer):
    layer = accelerate(Theirs(2, 2, 64))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (128, 128, 256):
            assert not is_fused(layer, torch.randn(1, 2, 33), (size,))
        for nodes, size in ((33, 33), (33, 127), (67, 128), (128, 128)):
            assert is_fused(layer, torch.randn(1, 2, nodes), (size,))
    assert ["differs from fredholm's ops" in str(w.message) for w in caught] == [True]


def test_the_check_follows_a_layers_settings_and_copies(newer):
    layer, x = accelerate(Theirs(2, 2, 64)), torch.randn(1, 2, 33)
    layer.enforce_hermitian_symmetry = False
    assert is_fused(layer, x, (128,))
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        other.enforce_hermitian_symmetry = True
        assert not is_fused(other, x, (128,))
    layer.enforce_hermitian_symmetry, layer.n_modes = True, 8
    assert is_fused(layer, x, (128,))


def test_newer_arguments_of_forward_reach_the_original(newer):
    layer, x = accelerate(Theirs(2, 2, 8)), torch.randn(1, 2, 16)
    assert is_fused(layer, x, embedding=None)
    assert not is_fused(layer, x, embedding=torch.tensor(3.0))


def test_the_check_is_small_rare_and_unseen(monkeypatch):
    seen, hooked = [], []

    def noting(self, x, output_shape=None):
        seen.append(tuple(x.shape))
        return RELEASED(self, x, output_shape)

    monkeypatch.setattr(Theirs, "forward", noting)
    layer = Theirs(5, 5, (4, 4))
    layer.register_forward_hook(lambda module, args, out: hooked.append(out.shape))
    accelerate(layer)
    inputs = [torch.randn(3, 5, *grid) for grid in ((40, 32), (64, 50), (41, 32), (63, 20))]
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), fh.record_paths() as taken:
        for x in inputs:
            layer(x)
    assert seen == [(1, 2, 6, 6), (1, 2, 7, 6)]
    assert hooked == [x.shape for x in inputs] and len(taken) == 3 * len(inputs)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_the_check_does_not_wait_for_a_card():
    layer, x = accelerate(Theirs(2, 2, (4, 4)).cuda()), torch.randn(1, 2, 8, 8, device="cuda")
    layer(x).sum().backward()
    imitation._remembered_faults.cache_clear()
    assert not waits_in(lambda: layer(x).sum().backward())


@pytest.mark.slow
def test_the_check_runs_when_a_layer_is_first_called_compiled(newer):
    torch.compiler.reset()
    layer = accelerate(Theirs(2, 2, 64))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for nodes, is_right in ((33, False), (80, True)):
        x = torch.randn(3, 2, nodes)
        with fh.record_paths() as taken:
            assert_close(compiled(x, (128,)), hermitian_forward(layer, x, (128,)))
        assert bool(taken) == is_right
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.randn(3, 2, 90), (128,))


def adapt_weight(layer):
    class Doubled(type(layer.weight), name="doubled"):
        def __getitem__(self, indices):
            return 2 * self.tensor[indices]

    layer.weight.__class__ = Doubled


CHANGES = {
    "weight": adapt_weight,
    "product": lambda layer: setattr(layer, "_contract", lambda x, weight, separable: x),
    "part": lambda layer: layer.add_module("modulator", nn.Linear(2, 2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_runs_the_original(name):
    layer, x = accelerate(Theirs(2, 2, (4, 4))), torch.randn(1, 2, 8, 8)
    assert is_fused(layer, x)
    CHANGES[name](layer)
    assert not is_fused(layer, x)


def test_a_layer_that_is_factorised_later_stays_fused():
    layer = accelerate(Theirs(2, 2, (4, 4)))
    layer.weight = Theirs(2, 2, (4, 4), factorization="cp").weight
    assert is_fused(layer, torch.randn(1, 2, 8, 8))


def test_a_pruned_layer_stays_fused():
    layer = accelerate(Theirs(2, 4, (4, 4)))
    prune.random_unstructured(layer, "bias", 0.5)
    assert is_fused(layer, torch.randn(1, 2, 8, 8))


def test_subclasses_and_unknown_parts_are_left_alone():
    model = nn.ModuleList([type("Mine", (Theirs,), {})(2, 2, 4), Theirs(2, 2, 4)])
    model[1].modulator = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="0: this Mine is a subclass.*\n.*1: .* its modulator"):
        accelerate(model)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("is_new", [False, True], ids=["accelerated", "new"])
@pytest.mark.parametrize("grid", [(9, 8), (12,)], ids=str)
def test_a_traced_fno_equals_the_plain_run(grid, is_new):
    options = {"conv_module": SpectralConv} if is_new else {}
    plain = FNO([4] * len(grid), 1, 1, 4, n_layers=1, **options)
    model = plain if is_new else accelerate(copy.deepcopy(plain))
    model(torch.randn(2, 1, *grid))  # neuraloperator's embedding caches its grid at the first call
    traced, x = torch.jit.trace(model, torch.randn(2, 1, *grid)), torch.randn(2, 1, *grid)
    with fh.record_paths() as taken:
        assert_close(traced(x), plain(x))
    assert ("mix", "native") in taken


def test_newer_keywords_of_spectral_conv():
    layer = SpectralConv(2, 2, 8, enforce_hermitian_symmetry=False, modulation=None)
    other, x = SpectralConv(2, 2, 8, enforce_hermitian_symmetry=True), torch.randn(1, 2, 8)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x, embedding=None), other(x))
    with pytest.raises(TypeError, match="modulation is 'polar'"):
        SpectralConv(2, 2, 8, modulation="polar")
    with pytest.raises(TypeError, match="embedding is 3"):
        layer(x, embedding=3)


@pytest.mark.parametrize("rule", ["incremental_grad", "incremental_loss_gap"])
@pytest.mark.parametrize("is_new", [False, True], ids=["accelerated", "new"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_incremental_trainer_adds_modes(rule, is_new):
    options = {"conv_module": SpectralConv} if is_new else {}
    model = FNO((2, 2), 1, 1, 4, n_layers=2, max_n_modes=(6, 6), **options)
    model = model if is_new else accelerate(model)
    trainer = IncrementalFNOTrainer(
        model,
        n_epochs=5,
        incremental_grad_eps=2,
        incremental_grad_max_iter=1,
        incremental_buffer=1,
        incremental_loss_eps=1e9,
        **{rule: True},
    )
    batches = [{"x": torch.randn(2, 1, 8, 8), "y": torch.randn(2, 1, 8, 8)}]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
    trainer.train(torch.utils.data.DataLoader(batches, None), {}, optimizer, scheduler)
    assert model.fno_blocks.convs[0].n_modes[0] == (4 if rule == "incremental_grad" else 6)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The installed neuraloperator")
@pytest.mark.parametrize("size", [48, 64, 128, 256])
def test_on_a_card_the_values_stay_those_of_the_original_there(size):
    """cuFFT may treat the original's spectrum otherwise than the CPU does."""
    layer, x = Theirs(2, 2, (4, 4)).cuda(), torch.randn(1, 2, 6, size, device="cuda")
    expected = layer(x)
    with fh.record_paths() as taken:
        torch.testing.assert_close(accelerate(layer)(x), expected)
    is_alike = torch.allclose(layer.cpu()(x.cpu()), expected.cpu(), atol=1e-5)
    assert bool(taken) == is_alike
