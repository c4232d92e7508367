"""Every model under `torch.compile`, `inference_mode` and `jit.trace`."""

import copy
import io

import pytest
import torch

import fredholm as fh
from models import (
    FINER,
    MODELS,
    assert_same,
    call,
    constructed,
    gradients,
    inputs,
    results,
    trained,
    with_gradients,
)


def assert_compiles(function, model, u, domain=FINER, backend="eager"):
    torch.compiler.reset()
    u.requires_grad_()

    def differentiated(function):
        found = function(model, u, domain)
        return found | gradients(sum(t.square().sum() for t in found.values()), model, u)

    compiled = torch.compile(function, backend=backend)
    assert_same(differentiated(compiled), differentiated(function), 2e-5)


def output(model, u, domain):
    return {"forward": call(model, u, domain)}


# Tracing takes seconds for each model, so only a release compiles all of them, with their inverses.
OF_EACH_CLASS = [
    *("neural_operator", "attention", "equation", "mixture", "deep_sets", "leray_schauder"),
    *("gavurin", "taylor", "invertible_lifted_chain", "invertible_volterra_linear"),
    *("invertible_contractive_hammerstein", "injectivized", "atlas", "flow"),
    *("mesh_transformer", "every_option", "latent_grid", "process"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_EACH_CLASS)
def test_a_compiled_model_equals_the_eager_one(name):
    assert_compiles(output, trained(name), inputs())


def test_every_public_class_is_compiled():
    kinds = {type(part) for name in OF_EACH_CLASS for part in constructed(name).modules()}
    assert {getattr(fh.nn, name) for name in fh.nn.__all__} - kinds == {fh.nn.Posterior}  # a result


@pytest.mark.release
@pytest.mark.parametrize("name", MODELS)
def test_all_compiled_methods_equal_the_eager_ones(name):
    assert_compiles(results, trained(name), inputs(), backend="aot_eager")


@pytest.mark.slow
def test_a_contractive_layer_compiles_with_inductor():
    layer, grid = fh.nn.Contractive(fh.kernels.Gaussian(0.1)), fh.Grid(16, rule="midpoint")
    u = torch.randn(3, 1, 16)
    torch.compiler.reset()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer)(u, grid), layer(u, grid))


@pytest.mark.slow
def test_a_compiled_model_calls_its_changed_parts():
    model = trained("neural_operator")
    for part in (model.lifting.first, model.layers[0].integral):
        part.register_forward_hook(lambda module, args, out: 2 * out)
    assert_compiles(output, model, inputs(), backend="aot_eager")


@pytest.mark.parametrize("name", MODELS)
def test_loaded_and_run_in_inference_mode_before_training(name):
    # A grid of its own, so that its tables are first made in that mode.
    grid = fh.Grid(21 + list(MODELS).index(name), rule="midpoint")
    saved, model, u = trained(name), constructed(name), torch.randn(3, 2, 3)
    with torch.inference_mode():
        model.load_state_dict(copy.deepcopy(saved.state_dict()))
        u = fh.synthesize(u, fh.bases.Cosine(3), grid)
        inferred = results(model, u, grid)
    found, expected = (with_gradients(each, u.clone(), grid) for each in (model, saved))
    assert_same(found, expected)
    assert_same(inferred, {key: expected[key] for key in inferred})
    before = copy.deepcopy(list(model.parameters()))
    with torch.no_grad():
        for parameter, old in zip(model.parameters(), before, strict=True):
            assert parameter.add_(1).equal(old + 1)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("basis", [fh.bases.Fourier((4, 4)), fh.bases.Cosine((3, 3))], ids=str)
def test_a_traced_neural_operator_saves_and_trains(basis):
    model = fh.nn.NeuralOperator(1, 2, 4, basis, n_layers=2)
    torch.jit.save(torch.jit.trace(model, torch.randn(2, 1, 9, 8)), file := io.BytesIO())
    traced, u = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(5, 1, 9, 8)
    u.requires_grad_()
    found, expected = (
        {"out": each(u)} | gradients(each(u).square().sum(), each, u) for each in (traced, model)
    )
    assert_same(found, expected)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        traced(torch.randn(2, 1, 8, 9))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_does_not_assume_that_all_points_are_present():
    def total(u, weights):
        return fh.integrate(u, fh.Points(torch.zeros(3, 1), weights))

    traced = torch.jit.trace(total, (torch.ones(1, 1, 3), torch.ones(3)))
    assert traced(torch.tensor([[[1, torch.nan, 2]]]), torch.tensor([1.0, 0, 1])) == 3


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("query", [None, fh.Grid(7, rule="gauss")])
@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("finite_rank")])
def test_a_traced_finite_rank_layer_serves_any_batch(name, query):
    model, u = trained(name).requires_grad_(False), inputs(5)
    traced = torch.jit.trace(lambda u: model(u, query=query), inputs(2))
    torch.testing.assert_close(traced(u), model(u, query=query))
