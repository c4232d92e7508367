"""A subclass, a hook or an adapter is never certified as its parent."""

import time

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fredholm as fh
from fredholm.nn.certificates import collisions
from fredholm.nn.certificates.spaces import Nodes
from invertible_cases import assert_bounds_hold, dense_jacobian, functions

GRID = fh.Grid(6, rule="midpoint")


def changed(out):
    return -40 * out


def subclassed(module):
    def forward(self, *args):
        return changed(parent.forward(self, *args))

    parent = type(module)
    module.__class__ = type("Changed", (parent,), {"forward": forward})


def called_otherwise(module):
    def call(self, *args):
        return changed(parent.__call__(self, *args))

    parent = type(module)
    module.__class__ = type("Changed", (parent,), {"__call__": call})


def hooked(module):
    module.register_forward_hook(lambda module, args, out: changed(out))


def with_kernel(kernel):
    integral = fh.nn.KernelIntegral(kernel, 1)
    layer = fh.nn.OperatorLayer(integral, activation=nn.LeakyReLU(0.5), bias=False)
    nn.init.ones_(layer.weight)
    return layer


def network(inputs):
    return nn.Sequential(nn.Linear(inputs, 2), nn.Tanh(), nn.Linear(2, 1))


LAYERS = {
    "hammerstein": lambda: with_kernel(
        fh.kernels.Hammerstein(fh.kernels.Gaussian(0.2), network(1))
    ),
    "mlp": lambda: with_kernel(fh.kernels.MLP(network(4))),
    "ridge": lambda: with_kernel(fh.kernels.Ridge(0.3, 1.0, 0.0)),
    "operator": lambda: fh.nn.NeuralOperator(1, 1, 1, fh.bases.Cosine(3), 1),
    "chain": lambda: fh.nn.Chain(fh.nn.BijectiveFiniteRank(1, fh.bases.Cosine(3))),
}
PARTS = {
    "hammerstein": ["", "activation", "integral", "integral.kernel", "integral.kernel.kernel"],
    "mlp": ["integral.kernel", *[f"integral.kernel.net{end}" for end in ("", ".0", ".1")]],
    "ridge": ["integral.kernel"],
    "operator": ["", "lifting", "lifting.first", "projection.second", "layers.0.integral"],
    "chain": ["", "layers.0"],
}


@pytest.mark.parametrize("change", [subclassed, called_otherwise, hooked])
@pytest.mark.parametrize(("name", "part"), [(n, part) for n in PARTS for part in PARTS[n]])
def test_the_bounds_are_not_those_of_the_parent(name, part, change, monkeypatch):
    monkeypatch.setattr(collisions, "_MOST_EVALUATIONS", 0)
    layer = LAYERS[name]().double()
    before = fh.certify(layer, GRID)
    change(layer.get_submodule(part))
    found = fh.certify(layer, GRID)
    assert found.upper > 2 * before.upper
    assert_bounds_hold(layer, GRID, found, functions(GRID, channels=1))


@pytest.mark.parametrize("change", [subclassed, hooked])
def test_a_changed_gaussian_has_the_singular_values_of_its_integral(change):
    kernel = fh.kernels.Gaussian(0.1)
    change(kernel)
    layer = with_kernel(kernel).double()
    layer.activation = nn.LeakyReLU(1.0)
    x = GRID.points
    values = torch.linalg.svdvals(torch.eye(6) - 40 / 6 * torch.exp(-50 * (x - x.T) ** 2))
    found = fh.certify(layer, GRID)
    assert (found.lower, found.upper) == pytest.approx(values[[-1, 0]].tolist(), 1e-7)
    with pytest.raises(ValueError, match="a hook or a subclass"):
        fh.nn.Contractive(kernel)


@pytest.mark.parametrize("factor", [torch.tanh, lambda u: -9.0 * (u > 1e3)])
def test_a_changed_linear_kernel_that_reads_u_is_not_linear(factor):
    kernel = fh.kernels.Gaussian(0.1)
    kernel.register_forward_hook(lambda module, args, out: out * factor(args[3]))
    found = fh.certify(with_kernel(kernel).double(), GRID)
    assert found.verdict in ("refuted", "unknown") and found.upper == torch.inf


def test_a_changed_basis_is_judged_by_its_own_functions():
    class Tripled(fh.bases.Cosine):
        def _values(self, axis, x, order=0):
            return 3 * super()._values(axis, x, order)

    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 2, Tripled(3)), activation="identity").double()
    nn.init.normal_(layer.integral.weight)
    found = fh.certify(layer, GRID)
    values = torch.linalg.svdvals(dense_jacobian(layer, functions(GRID)[0], GRID))
    assert (found.lower, found.upper) == pytest.approx(values[[-1, 0]].tolist(), 1e-7)
    layer.activation = "gelu"
    assert_bounds_hold(layer, GRID, fh.certify(layer, GRID), functions(GRID))


def test_the_steepest_slope_is_found_far_from_the_origin():
    layer = fh.nn.Volterra(fh.kernels.Linear(lambda x, y: 3 * (x - y)))
    far, near = (layer.certify(fh.Grid(8, rule="left", bounds=(a, a + 1))) for a in (1.7e9, 0))
    assert (far.lower, far.upper) == pytest.approx((near.lower, near.upper))


def test_a_hook_for_all_modules_or_on_a_compiled_wrapper_voids_the_proof():
    layer = fh.nn.BijectiveFiniteRank(1, fh.bases.Cosine(3))
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: 0 * out):
        assert fh.certify(layer, GRID).verdict in ("refuted", "unknown")
    wrapper = torch.compile(layer, backend="eager")
    assert fh.certify(wrapper, GRID).verdict == "bijective"
    wrapper.register_forward_hook(lambda module, args, out: 0 * out)
    with torch.compiler.set_stance("force_eager"):
        assert fh.certify(wrapper, GRID).verdict in ("refuted", "unknown")


def test_parametrized_weights_are_judged_as_they_act():
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 2, fh.bases.Cosine(3)), activation="identity")
    for owner, name in ((layer, "weight"), (layer, "bias"), (layer.integral, "weight")):
        parametrize.register_parametrization(owner, name, nn.Softplus())
    found = fh.certify(layer.double(), GRID)
    values = torch.linalg.svdvals(dense_jacobian(layer, functions(GRID)[0], GRID))
    assert (found.lower, found.upper) == pytest.approx(values[[-1, 0]].tolist(), 1e-7)


def test_a_module_that_works_in_place_gets_a_true_witness():
    class Folding(nn.Module):
        def forward(self, u):
            return u.sub_(1).square_()

    first, second = fh.certify(Folding(), GRID, in_channels=1).witness
    torch.testing.assert_close((first - 1) ** 2, (second - 1) ** 2)
    assert not torch.allclose(first, second)


def test_a_bound_leaves_the_grid_alone_if_a_kernel_works_in_place():
    def bounds(shift):
        layer = fh.nn.Volterra(fh.kernels.Linear(lambda x, y: x * shift(y)))
        found = layer.certify(fh.Grid(14, rule="left"))
        return found.lower, found.upper

    assert bounds(lambda y: y.sub_(0.5)) == bounds(lambda y: y - 0.5)
    assert fh.Grid(14, rule="left")._coordinates(torch.empty(0)).min() == 0


def test_the_search_counts_evaluations_and_ignores_the_clock(monkeypatch):
    calls, ones = [], torch.ones(1, 1, 6, dtype=torch.float64)

    def cube(u):
        calls.append(u)
        return u**3

    def search():
        calls.clear()
        return collisions.preimages(cube, 8 * ones, 50 * ones, Nodes(GRID, 1, ones))

    monkeypatch.setattr(time, "monotonic", lambda: 1e3 * len(calls))
    torch.testing.assert_close(search().value, 2 * ones)
    monkeypatch.setattr(collisions, "_MOST_EVALUATIONS", 5)
    assert not search().solved.any() and len(calls) == 1 + 5
