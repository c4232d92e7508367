"""A user's change to a part of a model counts, and a user's in-place code changes nothing else."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import fredholm as fh
from invertible_cases import LAYERS, built, functions, network
from models import (
    COSINE,
    FINER,
    GRID,
    MODELS,
    assert_same,
    constructed,
    inputs,
    results,
    trained,
    with_gradients,
)


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x @ self.extra.T


class Wrapped(nn.Module):
    """An adapter without the attributes of what it wraps."""

    def __init__(self, inner, extra):
        super().__init__()
        self.inner, self.extra = inner, extra

    def forward(self, x):
        return self.inner(x) + x @ self.extra.T


def subclassed(linear, extra):
    linear.__class__, linear.extra = Adapted, extra
    return linear


def hooked(linear, extra):
    linear.extra = extra
    linear.register_forward_hook(lambda module, args, out: out + args[0] @ module.extra.T)
    return linear


def linears(model):
    """Each with its owner and its name there. torch's transformer reads its own uncalled."""
    return [
        (owner, name, part)
        for owner in model.modules()
        for name, part in owner.named_children()
        if type(part) is nn.Linear and not isinstance(owner, nn.TransformerEncoderLayer)
    ]


def assert_same_or_refused(name, changed, plain, u):
    """A contraction needs a bound, and a rotation keeps a small share only if it has one."""
    try:
        found = results(changed, u)
    except ValueError as error:
        assert "has no Lipschitz bound" in str(error)
        assert any(isinstance(part, fh.nn.Contractive) for part in changed.modules())
        return None
    assert_same(found, results(plain, u), 1e-2 if name == "injectivized" else 1e-4)
    return sum(t.square().sum() for t in found.values())


@pytest.mark.parametrize("adapt", [subclassed, Wrapped, hooked])
@pytest.mark.parametrize("name", [name for name in MODELS if linears(constructed(name))])
def test_an_adapter_on_each_linear_layer_acts_and_trains(name, adapt):
    merged, u = trained(name), inputs()
    model, extras = copy.deepcopy(merged), []
    for owner, key, linear in linears(model):
        extras.append(nn.Parameter(linear.weight.detach() / 2))
        linear.weight.data /= 2
        setattr(owner, key, adapt(linear, extras[-1]))
    if (loss := assert_same_or_refused(name, model, merged, u)) is not None:
        weights = [linear.weight for *_, linear in linears(merged)]
        merged_loss = sum(t.square().sum() for t in results(merged, u).values())
        found, expected = (
            torch.cat([g.flatten() for g in torch.autograd.grad(*pair, materialize_grads=True)])
            for pair in ((loss, extras), (merged_loss, weights))
        )
        assert_same({"grads": found}, {"grads": expected}, 2e-2 if name == "injectivized" else 1e-3)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "taylor"])
def test_a_model_with_every_weight_pruned_trains(name):
    plain, u = trained(name), inputs()
    model, pruned = copy.deepcopy(plain), []
    for path, parameter in plain.named_parameters():
        owner, _, key = path.rpartition(".")
        if "self_attn" not in owner:  # torch's own attention reads its parts uncalled
            prune.l1_unstructured(model.get_submodule(owner), key, int(parameter.numel() > 4))
            pruned.append((model.get_submodule(owner), key, parameter))
    for _ in range(2):
        for owner, key, parameter in pruned:
            original = getattr(owner, f"{key}_orig").data.mul_(0.9)
            parameter.data.copy_(original * getattr(owner, f"{key}_mask"))
        if (loss := assert_same_or_refused(name, model, plain, u)) is not None:
            loss.backward()


@pytest.mark.parametrize("name", MODELS)
def test_hooks_that_only_watch_change_nothing(name):
    plain, u, called = trained(name), inputs(), set()
    model = copy.deepcopy(plain)
    for part in model.modules():
        part.register_forward_hook(lambda module, args, out: called.add(type(module)))
    if assert_same_or_refused(name, model, plain, u) is not None:
        kinds = {type(part) for part in model.modules()}
        assert {kind for kind in kinds if kind in vars(fh.nn).values()} <= called


@pytest.mark.parametrize("name", ["neural_operator", "invertible_contractive_both", "injectivized"])
def test_counting_operations_changes_no_value(name):
    model, u = trained(name), inputs()
    with FlopCounterMode(display=False):
        counted = model(u, FINER)
    torch.testing.assert_close(counted, model(u, FINER))


def test_a_users_hook_for_all_modules_acts():
    model, u = trained("neural_operator"), inputs()
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, out: 2 * out if module is model.projection.second else None
    ):
        doubled = model(u)
    torch.testing.assert_close(doubled, 2 * model(u))


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantize)")
@pytest.mark.parametrize("name", ["neural_operator", "deep_sets", "gavurin", "flow"])
def test_dynamic_quantisation_gives_nearly_the_same(name):
    model, u = trained(name), inputs()
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    with torch.no_grad():
        found, expected = quantised(u, FINER), model(u, FINER)
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_linear_layer_without_a_bias(dtype):
    model, u = trained("neural_operator").to(dtype), inputs().to(dtype)
    nn.init.zeros_(model.projection.second.bias)
    expected = model(u)
    model.projection.second.bias = None
    assert (model(u) - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


def test_unchanged_and_parametrized_parts_stay_fused():
    model = trained("neural_operator")
    with fh.record_paths() as plain:
        model(inputs())
    for part in (model.lifting.first, model.layers[0].integral):
        nn.utils.parametrize.register_parametrization(part, "weight", nn.Tanh())
    u = inputs()
    with fh.record_paths() as taken:
        model(u)
    assert taken == plain[-len(taken) :]
    assert [op for op, _ in taken].count("mlp") == 2 and "expand" not in dict(taken)


def doubled_by_subclass(module):
    class Doubled(type(module)):
        def forward(self, u, *args):
            return super().forward(u.mul_(2), *args)

    module.__class__ = Doubled
    return module


def doubled_by_hook(module):
    module.register_forward_pre_hook(lambda _, args: (args[0].mul_(2), *args[1:]))
    return module


def doubled_on_instance(module):
    forward = module.forward
    module.forward = lambda u, *args: forward(u.mul_(2), *args)
    return module


class DoubledAround(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, u, domain=None, query=None):
        return self.inner(u.mul_(2), domain, query)


DOUBLINGS = [doubled_by_subclass, doubled_by_hook, doubled_on_instance]


@pytest.mark.parametrize("query", [None, GRID])
@pytest.mark.parametrize("double", [*DOUBLINGS, DoubledAround])
def test_a_changed_finite_rank_acts_inside_a_model(double, query):
    merged, u = fh.nn.NeuralOperator(2, 1, 4, COSINE, 2), inputs()
    for layer in merged.layers:
        nn.init.normal_(layer.integral.weight)
    model = copy.deepcopy(merged)
    for layer, other in zip(model.layers, merged.layers, strict=True):
        layer.integral = double(layer.integral)
        other.integral.weight.data *= 2
    torch.testing.assert_close(model(u, query=query), merged(u, query=query))


def test_a_replaced_basis_acts():
    layer, other = (fh.nn.FiniteRank(2, 2, basis) for basis in (fh.bases.Sine(3), COSINE))
    layer.weight, layer.basis, u = other.weight, COSINE, inputs()
    assert layer(u).equal(other(u))


def test_an_appended_layer_counts_in_a_chain():
    chain = fh.nn.Chain(fh.nn.BijectiveFiniteRank(2, COSINE))
    chain.layers.append(fh.nn.Lifting(2, 3))
    with pytest.raises(TypeError, match="not bijective"):
        chain.log_jacobian(inputs())


@pytest.mark.parametrize("double", DOUBLINGS)
@pytest.mark.parametrize("name", [name for name in MODELS if hasattr(constructed(name), "inverse")])
def test_a_changed_invertible_layer_refuses_what_it_cannot_know(name, double):
    layer, u = trained(name), inputs()
    v, chain = layer(u, FINER).detach(), fh.nn.Chain(double(layer))
    for owner in (layer, chain):
        with pytest.raises(ValueError, match="define inverse too"):
            owner.inverse(v, FINER)
        if layer._is_square:
            with pytest.raises(ValueError, match="define log_jacobian too"):
                owner.log_jacobian(u, FINER)


@pytest.mark.parametrize("double", DOUBLINGS)
def test_a_flow_and_a_reversible_chain_refuse_a_changed_layer(double):
    layer, u = double(LAYERS["modes"]()), inputs()
    flow = fh.nn.Flow(fh.bases.Cosine(4), 2, layer)
    with pytest.raises(ValueError, match="define log_jacobian too"):
        flow.log_prob(u)
    with pytest.raises(ValueError, match="define inverse too"):
        flow.sample(2, FINER)
    with pytest.raises(ValueError, match="define inverse too"):
        fh.nn.Flow(COSINE, 2, 1, decoder=layer).log_prob(u)
    with pytest.raises(ValueError, match=r"define inverse too|has forward hooks"):
        fh.nn.Chain(LAYERS["modes"](), layer, reversible=True)(u, FINER).sum().backward()


class Halved(fh.nn.BijectiveFiniteRank):
    """A subclass that changes all three methods."""

    def forward(self, u, domain=None):
        return super().forward(u, domain) / 2

    def inverse(self, v, domain=None):
        return super().inverse(v.mul_(2), domain)

    def log_jacobian(self, u, domain=None):
        return super().log_jacobian(u, domain) - u[0].numel() * torch.tensor(2.0).double().log()


@pytest.mark.parametrize("reversible", [False, True])
def test_a_subclass_with_its_own_inverse_is_used_as_written(reversible):
    layers, u = (built("diagonal"), Halved(2, COSINE).double()), functions(GRID, 1)
    chain = fh.nn.Chain(*layers, reversible=reversible)

    def by_hand(u):
        return layers[1](layers[0](u, GRID), GRID)

    matrix = torch.autograd.functional.jacobian(by_hand, u).view(24, 24)
    v = chain(u.requires_grad_(), GRID)
    torch.testing.assert_close(v, by_hand(u))
    torch.testing.assert_close(torch.autograd.grad(v.sum(), u)[0].flatten(), matrix.sum(0))
    torch.testing.assert_close(chain.inverse(v, GRID), u)
    torch.testing.assert_close(chain.log_jacobian(u, GRID)[0], matrix.slogdet()[1])


class Shifted(nn.Module):
    """Shifts its input, in place or not, and then calls a module."""

    def __init__(self, inner, in_place):
        super().__init__()
        self.inner, self.in_place = inner, in_place

    def forward(self, u):
        return self.inner(u.sub_(0.5) if self.in_place else u - 0.5)


class ShiftedOperator(Shifted):
    in_channels = out_channels = 2

    def forward(self, u, domain, query=None):
        return self.inner(u.sub_(0.5) if self.in_place else u - 0.5, domain)


def spectral():
    return fh.nn.FiniteRank(2, 2, COSINE)


def near_identity():
    layer = fh.nn.OperatorLayer(spectral(), activation="identity")
    nn.init.eye_(layer.weight)
    return layer


# Each takes what wraps a module of vectors, what wraps an operator, and samples.
WITH_USER_CODE = {
    "activation": lambda f, g, u: fh.nn.OperatorLayer(spectral(), activation=f(nn.ReLU(True))),
    "integral": lambda f, g, u: fh.nn.OperatorLayer(g(spectral())),
    "fields": lambda f, g, u: fh.nn.OperatorLayer(
        spectral(), weight=f(network(1, 4)), bias=f(network(1, 2))
    ),
    "invertible_fields": lambda f, g, u: fh.nn.BijectiveFiniteRank(
        2, COSINE, weight=f(network(1, 4)), bias=f(network(1, 2))
    ),
    "channels": lambda f, g, u: fh.nn.Coupling(f(nn.Tanh()), [True, False]),
    "modes": lambda f, g, u: fh.nn.Coupling(g(spectral()), torch.eye(2, 3).bool(), COSINE),
    "reversible": lambda f, g, u: fh.nn.Chain(
        *[fh.nn.Coupling(f(nn.Tanh()), [first, not first]) for first in (True, False)],
        reversible=True,
    ),
    "injectivized": lambda f, g, u: fh.nn.Injectivized(g(spectral()), COSINE, fh.bases.Cosine(8)),
    "atlas": lambda f, g, u: fh.nn.InverseAtlas.from_data(g(near_identity()), u, FINER, 2),
    "experts": lambda f, g, u: fh.nn.Mixture.from_data(
        [f(nn.Linear(20, 20)), g(spectral()), g(spectral())], u, FINER, overlap=3
    ),
    "network": lambda f, g, u: fh.nn.LeraySchauderOperator.from_data(
        u, u, FINER, count=4, rank=3, out_rank=3, network=f(network(3, 3))
    ),
    "taylor": lambda f, g, u: fh.nn.TaylorPatches.from_data(
        f(lambda u: u.mul_(2).sin()), u, FINER, count=2, outside="widen"
    ),
    "differences": lambda f, g, u: fh.nn.TaylorPatches.from_data(
        f(torch.sin), u, FINER, count=2, step=0.1, outside="widen"
    ),
}


@pytest.mark.parametrize("name", WITH_USER_CODE)
def test_user_code_may_work_in_place(name):
    def run(in_place):
        torch.manual_seed(0)
        samples, u = inputs(12), inputs()
        wrappers = [lambda m, k=k: k(m, in_place) for k in (Shifted, ShiftedOperator)]
        model = WITH_USER_CODE[name](*wrappers, samples)
        with torch.no_grad():
            found = {f"first {key}": t for key, t in results(model, u).items()}
        state = torch.cat([u.new_zeros(0), *[t.flatten() for t in model.state_dict().values()]])
        kept = {"samples": samples, "u": u, "state": state, "x": FINER._coordinates(u).clone()}
        return found | with_gradients(model, u) | kept

    expected = run(in_place=False)
    assert_same(run(in_place=True), expected)
