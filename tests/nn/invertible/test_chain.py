"""Deep chains: their accuracy after training, and reversible backpropagation."""

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import DOMAINS, built, functions, network, operator


def eight_layers():
    basis = fh.bases.Fourier(8)
    kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), torch.tanh)
    return fh.nn.Chain(
        fh.nn.Lifting(1, 4),
        fh.nn.BijectiveFiniteRank(4, basis),
        fh.nn.Contractive(kernel, 4, activation="leaky_relu"),
        fh.nn.Coupling(operator(2, 2), [True, False, True, False]),
        fh.nn.BijectiveFiniteRank(4, basis, "dense", activation="smooth_leaky_relu"),
        fh.nn.Volterra(fh.kernels.MLP(network(6, 4), ("x", "y", "u_y"))),
        fh.nn.InjectiveReLU(4, basis),
        fh.nn.BijectiveFiniteRank(8, basis),
    )


def test_a_trained_chain_returns_its_input_also_on_a_finer_grid():
    chain, grid = eight_layers(), fh.Grid(16, rule="left")
    u = fh.synthesize(torch.randn(16, 1, 7) / 2, fh.bases.Fourier(6), grid)
    target, losses = (u.roll(2, 2) * u).tanh(), []
    optimizer = torch.optim.Adam(chain.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((chain(u, grid)[:, :1] - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-10)):
        for domain in (grid, fh.Grid(100, rule="left")):
            u = torch.randn(4, 1, *domain.shape, dtype=dtype)
            with torch.no_grad():
                back = chain.to(dtype).inverse(chain(u, domain), domain)
            assert (back - u).abs().max() < tolerance


@pytest.mark.parametrize(
    "names",
    [("dense", "contractive_urysohn", "volterra", "modes_affine"), ("fields", "lifted_chain")],
)
def test_reversible_gradients_are_the_ordinary_ones(names):
    layers, domain = [built(name, 0.2) for name in names], DOMAINS["points"]()
    domain = fh.Points(domain.points.requires_grad_(), domain.weights, bounds=(0, 1))
    u, grads = functions(domain).requires_grad_(), []
    for reversible in (False, True):
        chain = fh.nn.Chain(*layers, reversible=reversible)
        loss = chain(u, domain).sin().sum()
        if len(names) > 2:
            loss = loss + chain.log_jacobian(u, domain).square().sum()
        grads.append(torch.autograd.grad(loss, [u, domain.points, *chain.parameters()]))
    torch.testing.assert_close(*grads, rtol=1e-8, atol=1e-9)


def test_reversible_memory_does_not_grow_with_depth():
    def saved(depth, reversible):
        layers = [fh.nn.BijectiveFiniteRank(2, fh.bases.Cosine(4)) for _ in range(depth)]
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            fh.nn.Chain(*layers, reversible=reversible)(torch.randn(4, 2, 500))
        return sum(size for size in sizes if size >= 4000)

    assert saved(2, True) == saved(12, True) < saved(12, False) / 5


def test_a_chain_too_deep_to_invert_still_gets_its_gradients():
    layers = [
        fh.nn.BijectiveFiniteRank(
            2, fh.bases.Cosine(3), activation="smooth_leaky_relu", negative_slope=0.1
        )
        for _ in range(30)
    ]
    u, grads = torch.randn(3, 2, 12, requires_grad=True), []
    for reversible in (False, True):
        chain = fh.nn.Chain(*layers, reversible=reversible)
        grads.append(torch.autograd.grad(chain(u).square().sum(), u)[0])
    with pytest.raises(ValueError, match="does not determine u"):
        chain.inverse(chain(u))
    assert (grads[1] - grads[0]).norm() < 1e-3 * grads[0].norm()


def test_a_reversible_chain_reports_what_would_spoil_its_gradients():
    grid, outside = DOMAINS["midpoint"](), torch.ones((), requires_grad=True)
    hooked = fh.nn.Coupling(nn.Tanh(), [True, False])
    hooked.register_forward_hook(lambda module, args, out: 2 * out)
    for layer, message in (
        (fh.nn.Coupling(nn.Dropout(), [True, False]), "Remove dropout"),
        (fh.nn.Coupling(nn.BatchNorm1d(1), [True, False]), "batch statistics"),
        (hooked, "has forward hooks"),
        (fh.nn.Volterra(fh.kernels.Linear(lambda x, y: outside * x)), "does not own"),
    ):
        u = torch.randn(2, 2, 12, requires_grad=True)
        with pytest.raises((RuntimeError, ValueError), match=message):
            fh.nn.Chain(layer, reversible=True)(u, grid).sum().backward()


def test_bounds_compose_and_a_scope_counts_only_in_front():
    grid, layers = DOMAINS["midpoint"](), [built("dense"), built("relu")]
    found, parts = fh.certify(fh.nn.Chain(*layers), grid), [one.certify(grid) for one in layers]
    assert (found.verdict, found.lower) == ("injective", parts[0].lower * parts[1].lower)
    marked = fh.nn.Injectivized(operator(2, 2), fh.bases.Cosine(2), fh.bases.Cosine(9)).double()
    assert "span" in fh.nn.Chain(marked, layers[0]).certify(grid).scope
    assert fh.nn.Chain(layers[0], marked).certify(grid).verdict == "unknown"


@pytest.mark.parametrize("depth", [4, 16, 24, 32])
def test_an_inverse_is_right_or_refused(depth):
    grid, u = fh.Grid(32, rule="left"), torch.randn(4, 4, 32)
    chain = fh.nn.Chain(*[fh.nn.BijectiveFiniteRank(4, fh.bases.Fourier(8)) for _ in range(depth)])
    try:
        assert (chain.inverse(chain(u, grid), grid) - u).norm() < 1e-2 * u.norm()
    except ValueError as error:
        assert depth > 16 and "float64" in str(error)
    for given in (u.double(), 0 * u.double()):
        assert (chain.double().inverse(chain(given, grid), grid) - given).abs().max() < 1e-6


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, u):
        return self.function(u)


@pytest.mark.parametrize(
    "part",
    [
        nn.Dropout(0.3),
        nn.RReLU(),
        nn.BatchNorm1d(1),
        Function(lambda u: nn.functional.dropout(u, 0.3)),
        Function(lambda u: u - u.mean(0)),
    ],
)
def test_a_coupling_refuses_a_part_that_its_inverse_cannot_repeat(part):
    grid, u = fh.Grid(32, rule="midpoint"), torch.randn(4, 2, 32)
    layer = fh.nn.Coupling(nn.Sequential(nn.Conv1d(1, 1, 1), part), [True, False])
    with pytest.raises(ValueError, match="random or use batch statistics"):
        layer(u, grid)
    if not isinstance(part, Function):
        torch.testing.assert_close(layer.eval().inverse(layer(u, grid), grid), u)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_coupling_inverts_spectral_normalisation_while_it_trains(wrap):
    layer = fh.nn.Coupling(wrap(nn.Conv1d(8, 8, 1)), [True, False] * 8)
    grid, u = fh.Grid(9, rule="midpoint"), torch.randn(2, 16, 9)
    torch.testing.assert_close(layer.inverse(layer(u, grid), grid), u)
