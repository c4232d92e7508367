"""The chord iteration from anchors."""

import copy

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import DOMAINS, F64, dense_jacobian, functions, network

GRID = fh.Grid(12, rule="midpoint")


class PlusSquares(nn.Module):
    def forward(self, u, domain):
        return u + fh.integrate(u**2, domain)[..., None]


def expanding(kind):
    """Monotone, and far from a contraction."""
    kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.3), lambda u: 6 * u + 2 * u.sin())
    if kind == "urysohn":
        kernel = fh.kernels.Urysohn(lambda x, y, u: (6 * u + 2 * u.sin()) / (1 + (x - y) ** 2))
    if kind == "linear":
        kernel = fh.kernels.Gaussian(0.3)
    integral = fh.nn.KernelIntegral(kernel, 2)
    activation = nn.Softplus() if kind == "any" else "leaky_relu"
    layer = fh.nn.OperatorLayer(integral, activation=activation, negative_slope=0.3).double()
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([[1, 0.3], [-0.3, 1]]))
    return layer


def test_roots_also_where_the_plain_chord_iteration_cycles():
    zero = torch.zeros(1, 1, 12, dtype=F64)
    atlas = fh.nn.InverseAtlas.from_data(PlusSquares(), zero, GRID, fallback=False)
    assert (atlas.inverse(zero + 0.2, GRID) - 0.1708203932).abs().max() < 1e-10
    assert (atlas.inverse(zero + 0.8, GRID) - (1.05**0.5 - 0.5)).abs().max() < 1e-10
    with pytest.raises(fh.ConvergenceError, match=r"residual.*Add anchors"):
        atlas.inverse(zero - 0.26, GRID)
    atlas.fallback = True
    with pytest.raises(fh.ConvergenceError, match="may take this value nowhere"):
        atlas.inverse(zero - 0.26, GRID)


@pytest.mark.parametrize("kind", ["hammerstein", "urysohn", "linear", "any"])
@pytest.mark.parametrize("where", ["gauss", "points"])
def test_inverse_gradients_and_determinant(kind, where):
    layer, domain = expanding(kind), DOMAINS[where]()
    atlas = fh.nn.InverseAtlas.from_data(
        layer, functions(domain, 40) / 4, domain, 5, fallback=kind == "any"
    )
    u = (functions(domain, 6) / 4).requires_grad_()
    back = atlas.inverse(atlas(u, domain), domain)
    assert (back - u).abs().max() < 1e-9
    pull = functions(domain, 6)
    grads = torch.autograd.grad(back, [u, layer.weight], pull)
    assert (grads[0] - pull).abs().max() < 1e-9 and grads[1].abs().max() < 1e-9
    expected = torch.linalg.slogdet(dense_jacobian(layer, u[0].detach(), domain))[1]
    assert abs(atlas.log_jacobian(u[:2], domain)[0] - expected) < 1e-9
    assert torch.autograd.gradcheck(lambda u: atlas.log_jacobian(u, domain), u[:1], fast_mode=True)


def test_anchors_are_factored_once_until_the_layer_changes(monkeypatch):
    from fredholm.nn.invertible import charts

    calls, factor = [], charts.jacobians
    monkeypatch.setattr(charts, "jacobians", lambda *args: calls.append(1) or factor(*args))
    layer, u = expanding("hammerstein"), functions(GRID, 20) / 4
    atlas = fh.nn.InverseAtlas.from_data(layer, u, GRID, 4, fallback=False)
    for factor_of_w, count in ((1, 1), (1, 1), (1.01, 1), (10, 2)):
        with torch.no_grad():
            layer.weight *= factor_of_w
        assert (atlas.inverse(atlas(u, GRID), GRID) - u).abs().max() < 1e-9
        assert len(calls) == count


def test_smooth_kernels_get_thin_factors():
    grid, layer = fh.Grid(100, rule="gauss"), expanding("hammerstein")
    atlas = fh.nn.InverseAtlas.from_data(layer, functions(grid, 9), grid, 3, fallback=False)
    u = functions(grid, 20)
    assert (atlas.inverse(atlas(u, grid), grid) - u).abs().max() < 1e-9
    assert atlas._charts.factors[0].shape[2] <= 32


def test_a_reload_and_a_finer_grid():
    layer, fine = expanding("hammerstein").float(), fh.Grid(40, rule="gauss")
    atlas = fh.nn.InverseAtlas.from_data(layer, torch.randn(20, 2, 12) / 4, GRID, 4)
    loaded, u = fh.nn.InverseAtlas(copy.deepcopy(layer)), torch.randn(3, 2, 40) / 4
    with pytest.raises(ValueError, match="no anchors yet"):
        loaded.inverse(u, fine)
    loaded.load_state_dict(atlas.state_dict())
    chain = fh.nn.Chain(fh.nn.Coupling(nn.Tanh(), [True, False]), loaded)
    with torch.inference_mode():
        assert (chain.inverse(chain(u, fine), fine) - u).abs().max() < 1e-3


def test_an_atlas_certifies_only_what_its_layer_is():
    atlas = fh.nn.InverseAtlas(PlusSquares(), 1)
    assert atlas.certify(GRID).verdict == "refuted"
    assert fh.nn.InverseAtlas(expanding("linear")).certify(GRID).verdict == "bijective"


def test_limits():
    with pytest.raises(ValueError, match="at most 4096"):
        fh.nn.InverseAtlas.from_data(nn.Tanh(), torch.ones(2, 1, 5000), fh.Grid(5000, rule="left"))
    with pytest.raises(ValueError, match="as many channels"):
        module = nn.Sequential(nn.Conv1d(1, 2, 1), network(12, 12))
        fh.nn.InverseAtlas.from_data(module, torch.ones(2, 1, 12), GRID)
