"""What every invertible layer promises: an inverse, a determinant, bounds and a checkpoint."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import (
    BIJECTIVE,
    DOMAINS,
    F64,
    INJECTIVE,
    LAYERS,
    assert_bounds_hold,
    built,
    dense_jacobian,
    functions,
    network,
    scattered,
)

GRID = fh.Grid(12, rule="midpoint")


def close(a, b, tolerance):
    assert (a - b).abs().max() <= tolerance * max(1, b.abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("where", DOMAINS)
@pytest.mark.parametrize("name", LAYERS)
def test_inverse_determinant_and_bounds(name, where):
    layer, domain = built(name), DOMAINS[where]()
    u = functions(domain)
    close(layer.inverse(layer(u, domain), domain), u, 1e-10)
    found = layer.certify(domain)
    assert found.verdict == ("bijective" if name in BIJECTIVE else "injective")
    assert found.lower > 0 or "affine" in name
    assert_bounds_hold(layer, domain, found, u)
    if name in BIJECTIVE:
        close(layer(layer.inverse(u, domain), domain), u, 1e-10)
        expected = torch.linalg.slogdet(dense_jacobian(layer, u[1], domain))[1]
        assert abs(layer.log_jacobian(u, domain)[1] - expected) < 1e-9


@pytest.mark.parametrize("where", ["left", "points"])
@pytest.mark.parametrize("name", LAYERS)
def test_guarantees_survive_parameters_a_hundred_times_larger(name, where):
    layer, domain = built(name), DOMAINS[where]()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter *= 100
    u, found = functions(domain), layer.certify(domain)
    assert found.verdict in ("bijective", "injective")
    assert_bounds_hold(layer, domain, found, u)
    if found.lower > 1e-4:
        v = layer(u, domain)
        close(layer.inverse(v, domain), u, 1e-11 * max(1, v.abs().max()) / found.lower)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_of_the_inverse_and_the_determinant(name):
    layer, domain = built(name, 0.2), DOMAINS["points"]()
    v = layer(functions(domain, 2), domain).detach().requires_grad_()
    tensors, weights = [v, *layer.parameters()], functions(domain, 2)

    def loss():
        u = layer.inverse(v, domain, project=True)
        return (u * weights).sum() + (
            layer.log_jacobian(u, domain).sum() if name in BIJECTIVE else 0
        )

    moves = [torch.randn_like(t) for t in tensors]
    grads = torch.autograd.grad(loss(), tensors)
    values = []
    with torch.no_grad():
        for step in (1e-6, -2e-6):
            for t, move in zip(tensors, moves, strict=True):
                t += step * move
            values.append(loss())
    slope = sum((grad * move).sum() for grad, move in zip(grads, moves, strict=True))
    close(slope, (values[0] - values[1]) / 2e-6, 1e-6)


@pytest.mark.parametrize("name", LAYERS)
def test_checkpoints_copies_batches_and_meshes(name):
    layer, meshes = built(name), scattered(14, absent=1, meshes=(3,))
    u = functions(meshes)
    v = layer(u.masked_fill(u == 0, torch.nan), meshes)
    close(layer.inverse(v, meshes), u, 1e-10)
    own = fh.Points(meshes.points[1], meshes.weights[1], bounds=(0, 1))
    close(layer(u[1:2], own), v[1:2], 1e-12)
    loaded = LAYERS[name]().double()
    with torch.no_grad():
        loaded(u, meshes)  # what it remembers of its old parameters must not last
        loaded.load_state_dict(layer.state_dict())
        for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            close(other(u, meshes), v, 1e-13)
    empty = torch.zeros(0, 2, 12, dtype=F64)
    assert layer.inverse(layer(empty, GRID), GRID).shape == empty.shape
    with torch.inference_mode():
        close(layer.inverse(v.clone(), meshes), u, 1e-10)


@pytest.mark.parametrize("coupling", ["convolution", "diagonal", "dense", "low_rank"])
@pytest.mark.parametrize("rule", ["left", "gauss"])
@pytest.mark.parametrize("weight", [True, "field"])
def test_singular_values_are_exact_in_two_dimensions(coupling, rule, weight):
    grid, basis = fh.Grid((5, 6), rule=rule), fh.bases.Fourier((3, 3))
    weight = network(2, 4) if weight == "field" else weight
    layer = fh.nn.BijectiveFiniteRank(
        2, basis, coupling, activation="identity", max_condition=7, weight=weight
    ).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=3)
    u = functions(grid)
    values = torch.linalg.svdvals(dense_jacobian(layer, u[0], grid))
    close(layer.singular_values(grid), values, 1e-12)
    close(layer.log_jacobian(u, grid), values.log().sum(), 1e-12)
    close(layer.inverse(layer(u, grid), grid), u, 1e-12)
    found = layer.certify(grid)
    assert found.lower <= values[-1] and values[0] <= found.upper <= 7.001 * found.lower
    if weight is True:
        assert (found.lower, found.upper) == pytest.approx(values[[-1, 0]].tolist(), 1e-10)


def test_a_basis_of_ones_own():
    u = functions(GRID, 20)
    layer = fh.nn.BijectiveFiniteRank(2, fh.bases.Custom.from_data(u, GRID, 4), "dense").double()
    close(layer.inverse(layer(u, GRID), GRID), u, 1e-12)


@pytest.mark.parametrize("where", DOMAINS)
def test_the_sign_of_a_log_determinant(where):
    domain = DOMAINS[where]()
    volume = float(domain.weights.sum())
    layer = fh.nn.Contractive(fh.kernels.Linear(lambda x, y: 0.9 / volume)).double()
    close(
        layer.log_jacobian(functions(domain, 2, 1), domain),
        torch.tensor(1.9, dtype=F64).log(),
        1e-12,
    )


def test_half_the_mean_is_inverted_by_a_third():
    layer, z = fh.nn.Contractive(fh.kernels.Linear(lambda x, y: 0.5)).double(), functions(GRID)
    close(layer.inverse(z, GRID), z - z.mean(2, keepdim=True) / 3, 1e-13)


def test_a_narrow_gaussian_is_bounded_on_the_grid_and_not_in_the_continuum():
    grid, layer = fh.Grid(8, rule="midpoint"), fh.nn.Contractive(fh.kernels.Gaussian(0.01)).double()
    with torch.no_grad():
        layer.gain.fill_(-0.5 / (0.01 * math.sqrt(2 * math.pi)))  # half a unit mass, of norm 2.5
    values = torch.linalg.svdvals(dense_jacobian(layer, functions(grid, 1, 1)[0], grid))
    assert 0.0999 < layer.certify(grid).lower <= values[-1]


def test_the_gain_can_always_move():
    layer = fh.nn.Contractive(fh.kernels.Linear(lambda x, y: 5.0)).double()
    for gain in (1.0, 1.5, -40.3):
        with torch.no_grad():
            layer.gain.fill_(gain)
        out = layer(torch.ones(1, 1, 12, dtype=F64), GRID).mean()
        assert abs(torch.autograd.grad(out, layer.gain)[0]) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (fh.kernels.Attention(2), "variance of the values"),
        (fh.kernels.Ridge(1.0, 1.0, 0.0, argument="u_x"), "grows with u"),
        (fh.kernels.MLP(network(2, 2), ("u_y",), "diagonal"), "multiplies u"),
        (fh.kernels.MLP(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), ("u_y",)), "LayerNorm"),
        (fh.kernels.Hammerstein(fh.kernels.Gaussian(1.0), torch.exp), "exp is not"),
        (fh.kernels.Urysohn(lambda x, y, u: u**2), "pass lipschitz"),
    ],
)
def test_kernels_without_a_bound_are_refused(kernel, reason):
    with pytest.raises(ValueError, match=f"no Lipschitz bound.*{reason}"):
        fh.nn.Contractive(kernel)


def test_a_bound_of_ones_own_is_marked_as_such():
    layer = fh.nn.Contractive(
        fh.kernels.Urysohn(lambda x, y, u: (3 * u).sin()), lipschitz=3
    ).double()
    u, found = functions(GRID), layer.certify(GRID)
    assert "if the given lipschitz holds" in found.reason
    assert_bounds_hold(layer, GRID, found, u)
    close(layer.inverse(layer(u, GRID), GRID), u, 1e-11)


def test_volterra_needs_no_smallness_and_refuses_u_at_x():
    layer = fh.nn.Volterra(
        fh.kernels.Urysohn(lambda x, y, u: 8 * (x - y) * u.sin() + u**2)
    ).double()
    u = functions(GRID)
    close(layer.inverse(layer(u, GRID), GRID), u, 1e-11)
    assert layer.log_jacobian(u, GRID).eq(0).all() and layer.certify(GRID).verdict == "bijective"
    with pytest.raises(ValueError, match=r"reads u\(x\)"):
        fh.nn.Volterra(fh.kernels.Nonlinear(lambda x, y, u_x, u_y: u_x.tanh() * u_y))


@pytest.mark.parametrize("name", INJECTIVE)
def test_a_value_outside_the_range(name):
    layer, u = built(name), functions(GRID)
    v = layer(u, GRID)
    noise = 1e-3 * torch.randn_like(v)
    noise[0] = 0
    with pytest.raises(ValueError, match=r"v\[1\] lies outside the range.*project=True"):
        layer.inverse(v + noise, GRID)
    error = fh.norm(layer.inverse(v + noise, GRID, project=True) - u, GRID)
    assert (error <= 2 * fh.norm(noise, GRID) / layer.certify(GRID).lower + 1e-12).all()
    with pytest.raises(TypeError, match="no determinant"):
        layer.log_jacobian(u, GRID)


@pytest.mark.parametrize("name", ["diagonal", "contractive_urysohn", "modes", "relu"])
def test_bad_input(name):
    layer, u = built(name), functions(GRID)
    v = layer(u, GRID).detach()
    u[2, 0, 3] = v[1, 1, 0] = torch.nan
    with pytest.raises(ValueError, match=r"u\[2\] contains NaN"):
        layer(u, GRID)
    with pytest.raises(ValueError, match=r"v\[1\] contains NaN"):
        layer.inverse(v, GRID)
    with pytest.raises(TypeError, match="float32 but the layer's parameters"):
        layer(u.float(), GRID)
    with torch.no_grad():
        next(layer.parameters()).fill_(torch.inf)
    with pytest.raises(ValueError, match=r"contains NaN or infinity. Restore"):
        layer.certify(GRID)


@pytest.mark.parametrize(
    "domain", [fh.Grid(3, rule="left"), fh.Grid(3, rule="gauss"), scattered(3)]
)
@pytest.mark.parametrize("name", ["convolution", "dense", "modes", "relu"])
def test_a_grid_too_coarse_for_the_modes(name, domain):
    layer = built(name)
    for call in (lambda: layer(functions(domain), domain), lambda: layer.certify(domain)):
        with pytest.raises(ValueError, match=r"too coarse for the basis.*more points"):
            call()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: fh.nn.BijectiveFiniteRank(1, fh.bases.Cosine(2), activation="relu"),
            "bi-Lipschitz",
        ),
        (lambda: fh.nn.BijectiveFiniteRank(1, fh.bases.Cosine(2), max_condition=1.5), "Raise it"),
        (lambda: fh.nn.Contractive(fh.kernels.Gaussian(1.0), contraction=1), "below 1"),
        (lambda: fh.nn.Coupling(nn.Tanh(), [True, True]), "Keep some"),
        (lambda: fh.nn.Coupling(nn.Tanh(), [0, 1]), "must be booleans"),
        (lambda: fh.nn.Lifting(3, 3), "at least 4"),
        (lambda: fh.nn.Chain(fh.nn.Lifting(1, 2), fh.nn.Lifting(3, 4)), "gives 2 channels"),
        (lambda: fh.nn.Chain(nn.Tanh()), "has no inverse"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_low_rank_layer_is_continuous_in_its_subspace():
    layer, u, outputs = built("low_rank"), functions(GRID), []
    with torch.no_grad():
        for pivot in (1e-9, -1e-9):
            layer.mixing.subspace[0, 0] = pivot
            outputs.append(layer(u, GRID))
    close(*outputs, 1e-7)


def test_points_that_are_edited_behind_torchs_back():
    layer, mesh = built("dense"), scattered(15)
    u = functions(mesh)
    layer(u, mesh)
    mesh.points.numpy()[:] **= 1.5
    close(layer.inverse(layer(u, mesh), mesh), u, 1e-10)


@pytest.mark.parametrize("name", ["fields", "modes", "convolution"])
def test_half_precision_and_autocast(name):
    layer, u = built(name, 0.1).float(), functions(GRID).float()
    with torch.no_grad():
        with torch.autocast("cpu"):
            getattr(layer, "singular_values", layer.certify)(GRID)
        close(layer.inverse(v := layer(u, GRID), GRID), u, 1e-5)
        close(layer.half()(u.half(), GRID).float(), v, 1e-2)
    assert layer.log_jacobian(u.half(), GRID).dtype == torch.float32  # it can pass 65504


def test_under_vmap_a_value_outside_the_range_gives_nan():
    layer = built("lifting")
    v = layer(functions(GRID), GRID).detach()
    v[1, 0] += 1
    back = torch.vmap(lambda one: layer.inverse(one[None], GRID))(v)
    assert back.isnan().flatten(1).all(1).tolist() == [False, True, False]
