"""Every model survives the ways in which users average, store and load its weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import fredholm as fh
from models import (
    GRID,
    MODELS,
    SMALL,
    assert_same,
    constructed,
    inputs,
    results,
    trained,
    with_gradients,
)

AVERAGERS = {
    "ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
    "ema_singly": {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
    "swa": {},
    "swa_at_once": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
}
MEANS = {
    "of_2": lambda t: (t + t) / 2,
    "of_3": lambda t: torch.stack([t] * 3).mean(0),
    "of_7": lambda t: sum([t / 7] * 7).to(t.dtype),
    "running": lambda t: t.lerp(t, 0.1),
}


def averaged(model, **options):
    average = swa_utils.AveragedModel(model, use_buffers=True, **options)
    for _ in range(8):
        average.update_parameters(model)
    return average.module


def loaded(model, state, **options):
    model.load_state_dict(state, **options)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_an_average_of_equal_weights_is_the_model(name):
    model, u = trained(name), inputs()
    expected = results(model, u)
    for options in AVERAGERS.values():
        assert_same(results(averaged(model, **options), u), expected)
    for mean in MEANS.values():
        state = {key: mean(t) for key, t in model.state_dict().items()}
        assert_same(results(loaded(constructed(name), state), u), expected)


def test_an_averaged_coupling_of_many_modes_inverts():
    keep, u = torch.arange(64)[None] % 2 == 0, torch.randn(3, 1, 128)
    layer = fh.nn.Coupling(nn.Linear(32, 32), keep, fh.bases.Cosine(64))
    average = averaged(layer, **AVERAGERS["ema"])
    torch.testing.assert_close(average(u), layer(u))
    torch.testing.assert_close(average.inverse(average(u)), u)


@pytest.mark.parametrize("norm", [1, torch.inf, fh.Sobolev(1, 3), fh.Holder(1, 0.3)], ids=str)
@pytest.mark.parametrize("change", [*MEANS.values(), torch.Tensor.bfloat16])
def test_settings_are_loaded_exactly(norm, change):
    grid = fh.Grid(421, rule="trapezoid", bounds=(0.1, 0.7))
    u = inputs(8, grid)
    model = fh.nn.GavurinOperator.from_data(u, u, grid, query=grid, count=2, norm=norm, **SMALL)
    state = {key: change(t) for key, t in model.state_dict().items()}
    found = loaded(fh.nn.GavurinOperator(2, 2, **SMALL), state)
    assert (found.domain, found.cover.norm, found.outputs_apart) == (grid, norm, True)


def test_a_coupling_takes_the_saved_mask_but_not_a_mix_of_two():
    def coupling(*keep):
        return fh.nn.Coupling(nn.Tanh(), [bool(one) for one in keep])

    saved, other, u = coupling(1, 0, 0, 1), coupling(0, 1, 0, 1), torch.randn(2, 4, 12)
    mixed = {"keep": (saved.state_dict()["keep"] + other.state_dict()["keep"]) / 2}
    with pytest.raises(ValueError, match="Average only checkpoints of one model"):
        other.load_state_dict(mixed)
    with pytest.raises(ValueError, match="has 2 kept entries, but this Coupling has 1"):
        coupling(1, 0, 0, 0).load_state_dict(saved.state_dict())
    assert loaded(other, saved.state_dict())(u, GRID).equal(saved(u, GRID))


@pytest.mark.parametrize("name", MODELS)
def test_built_on_the_meta_device_and_then_loaded(name):
    model, u = trained(name), inputs()
    with torch.device("meta"):
        emptied, assigned = constructed(name), constructed(name)
    expected = with_gradients(model, u)
    emptied = loaded(emptied.to_empty(device="cpu"), model.state_dict())
    assert_same(with_gradients(emptied, u), expected)
    assigned = loaded(assigned, model.state_dict(), assign=True)
    assert_same(with_gradients(assigned, u), expected)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_safetensors_saves_and_loads(name, tmp_path):
    from safetensors.torch import load_model, save_model

    model, u = trained(name), inputs()
    save_model(model, tmp_path / "model.safetensors")
    for target in (constructed(name), trained(name)):
        load_model(target, tmp_path / "model.safetensors")
        assert_same(results(target, u), results(model, u))


@pytest.mark.parametrize("name", MODELS)
def test_copies_of_a_used_model_are_their_own(name):
    model, u = trained(name), inputs()
    expected = with_gradients(model, u)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for tensor in model.state_dict().values():
        tensor.zero_()
    for each in copies:
        assert_same(with_gradients(each, u), expected)
