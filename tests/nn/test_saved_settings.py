"""A checkpoint says what its weights mean: loading restores that, or refuses with its name."""

import copy
import functools
import inspect
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fredholm as fh
from models import COSINE, GRID, SMALL, inputs, pairs

B, K = fh.bases, fh.kernels
BOX = fh.Grid(12, rule="midpoint", bounds=(2, 5))


def net(activation=nn.Tanh, sizes=(2, 4, 2)):
    return nn.Sequential(nn.Linear(*sizes[:2]), activation(), nn.Linear(*sizes[1:]))


def rank(basis=COSINE, coupling=None):
    return fh.nn.FiniteRank(2, 2, basis, coupling)


def bump():
    return K.Gaussian(0.2)


def fitted(kind, **options):
    u = inputs(20, GRID)
    return kind.from_data(*pairs(u), GRID, count=2, **options)


def of(kind, *arguments, **fixed):
    """Makes it from an option's name and value. An argument that is a function is called."""
    return lambda **given: kind(
        *[a() if inspect.isfunction(a) else a for a in arguments], **fixed | given
    )


def in_layer(make):
    return lambda **given: fh.nn.KernelIntegral(make(**given), causal=True)


# For each maker, two values of each option that changes the function.
VARIANTS = [
    (rank, {"basis": (B.Sine(3), B.Cosine(3)), "coupling": ("dense", "diagonal")}),
    (lambda wavelet: rank(B.Wavelet(4, wavelet)), {"wavelet": ("db2", "haar")}),
    (lambda shape: rank(B.Cosine(shape), "dense"), {"shape": ((2, 3), (3, 2))}),
    (lambda basis: rank(B.Product(B.Fourier(2), basis)), {"basis": (B.Sine(3), B.Legendre(3))}),
    (
        of(fh.nn.OperatorLayer, rank, activation="leaky_relu"),
        {"activation": ("gelu", "silu"), "negative_slope": (0.1, 0.2)},
    ),
    (of(fh.nn.OperatorLayer, rank), {"activation": (torch.sin, nn.ELU())}),
    *[
        (
            of(kind, bump),
            {"radius": (None, 0.3), "causal": (True, "strict"), "skip_self": (False, True)},
        )
        for kind in (fh.nn.KernelIntegral, fh.nn.IntegralEquation)
    ],
    (fh.nn.KernelIntegral, {"kernel": (K.Gaussian(0.2), K.Cauchy(0.2))}),
    (in_layer(of(K.Matern, lengthscale=0.2, nu=0.5)), {"lengthscale": (1, 2), "nu": (0.5, 1.5)}),
    (in_layer(K.Laplace), {"layer": ("single", "double")}),
    (in_layer(of(K.Abel, bump)), {"alpha": (0.3, 0.5)}),
    (in_layer(of(K.Attention, 2)), {"heads": (1, 2)}),
    (in_layer(of(K.Hammerstein, bump)), {"g": (torch.tanh, torch.sigmoid)}),
    (
        in_layer(of(K.MLP, net, inputs=("x", "y"))),
        {"inputs": (("x", "y"), ("y", "x")), "output": ("diagonal", "integrand")},
    ),
    (lambda activation: K.MLP(net(activation)), {"activation": (nn.Tanh, nn.GELU)}),
    (
        in_layer(of(K.Ridge, a=1, b=1, c=1)),
        {
            **dict.fromkeys(("a", "b", "c", "omega"), (1, 2)),
            "activation": ("sigmoid", "wire"),
            "argument": ("u_x", "u_y"),
        },
    ),
    (of(fh.nn.SliceAttention, 2, heads=1), {"heads": (1, 2), "slices": (3, 4)}),
    (of(fh.nn.NeuralOperator, 2, 2, 3, COSINE), {"scale_coordinates": (True, False)}),
    (
        lambda dimension: fh.nn.MeshTransformer(3 - dimension, 1, 8, dimension=dimension),
        {"dimension": (1, 2)},
    ),
    (
        of(fh.nn.BijectiveFiniteRank, 2, COSINE),
        {
            "max_condition": (10, 100),
            "activation": ("leaky_relu", "smooth_leaky_relu"),
            "negative_slope": (0.5, 0.6),
            "coupling": ("dense", "low_rank"),
        },
    ),
    (of(fh.nn.InjectiveReLU, 2, COSINE), {"max_condition": (10, 100)}),
    (
        of(fh.nn.Lifting, in_channels=1, out_channels=4),
        {"in_channels": (1, 2), "max_condition": (2, 3)},
    ),
    *[
        (
            of(kind, bump, 2, activation="leaky_relu"),
            {
                "radius": (0.2, 0.3),
                "max_condition": (5, 10),
                "negative_slope": (0.5, 0.6),
                "activation": ("identity", "leaky_relu"),
                **own,
            },
        )
        for kind, own in (
            (fh.nn.Volterra, {}),
            (fh.nn.Contractive, {"contraction": (0.5, 0.9), "lipschitz": (None, 2)}),
        )
    ],
    (lambda layer: layer(bump()), {"layer": (fh.nn.Volterra, fh.nn.Contractive)}),
    (of(fh.nn.Coupling, nn.Tanh(), [True, False]), {"max_log_scale": (1, 2)}),
    (
        of(fh.nn.Injectivized, rank, COSINE, B.Cosine(8)),
        {"delta": (0.1, 0.2), "method": ("spare_modes", "projection")},
    ),
    (of(fh.nn.Flow, channels=2), {"basis": (B.Sine(3), COSINE)}),
    (
        functools.partial(fitted, fh.nn.GavurinOperator, **SMALL),
        {"nodes": (2, 3), "center_kind": ("fixed", "trainable")},
    ),
    (functools.partial(fitted, fh.nn.GeneralizedTransformer, hidden_channels=4), {"heads": (1, 2)}),
    (
        functools.partial(fitted, fh.nn.LeraySchauderOperator, network="transformer", **SMALL),
        {"heads": (1, 2)},
    ),
]


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [pytest.param(make, *item, id=item[0]) for make, own in VARIANTS for item in own.items()],
)
def test_other_settings_are_refused_by_name_before_anything_is_loaded(make, name, values):
    saved, other = (make(**{name: value}) for value in values)
    before = copy.deepcopy(other.state_dict())
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=rf"{name}s? is .* in the checkpoint, but"):
            other.load_state_dict(saved.state_dict(), strict=strict)
    assert_close(other.state_dict(), before)
    make(**{name: values[0]}).load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        (of(fh.nn.KernelIntegral, bump), "tol", (None, 1e-3)),
        (of(fh.nn.IntegralEquation, bump), "method", ("auto", "gmres")),
        (of(fh.nn.Chain, fh.nn.Lifting(2, 3)), "reversible", (False, True)),
        (of(fh.nn.OperatorLayer, rank), "activation", ("tanh", torch.tanh)),
        (of(fh.nn.OperatorLayer, rank), "activation", ("leaky_relu", nn.LeakyReLU())),
        (of(fh.nn.OperatorLayer, rank), "activation", ("gelu_tanh", nn.GELU("tanh"))),
        (of(fh.nn.OperatorLayer, rank), "negative_slope", (0.1, 0.2)),
        (rank, "basis", (B.Fourier(4), B.Fourier(5))),
        (rank, "basis", (B.Wavelet(4, "haar"), B.Wavelet(4, "db1"))),
        (rank, "basis", (COSINE, type("Renamed", (B.Cosine,), {})(3))),
    ],
)
def test_settings_that_leave_the_function_alone_may_differ(make, name, values):
    saved, other = (make(**{name: value}) for value in values)
    other.load_state_dict(saved.state_dict())
    u = inputs(2, GRID)
    assert_close(other(u, GRID), saved(u, GRID), atol=1e-3, rtol=1e-3)


def test_weights_can_be_reused_on_purpose_and_inside_any_module():
    saved, other = (nn.Sequential(rank(basis)) for basis in (B.Sine(3), COSINE))
    with pytest.raises(RuntimeError, match=r"Cosine 0\.basis: basis is 'sine'"):
        other.load_state_dict(saved.state_dict())
    other.load_state_dict({k: t for k, t in saved.state_dict().items() if "settings" not in k})
    assert other[0].weight.equal(saved[0].weight)


MAKERS = [
    of(fh.nn.NeuralOperator, 2, 2, 3, COSINE),
    of(fh.nn.MeshTransformer, 2, 2, 8, dimension=1, n_layers=1),
]


def of_older_format(state):
    return {k: t for k, t in state.items() if not k.endswith(("settings", "coordinate_scaling"))}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("scales", [True, False, None])
def test_the_scaling_of_coordinates_is_restored(make, scales):
    saved, other, u = make(scale_coordinates=scales), make(), inputs(2, GRID)
    other(u, BOX)  # which decides for it
    other.load_state_dict(saved.state_dict())
    assert other.scale_coordinates is scales
    assert_close(other(u, BOX), saved(u, BOX))


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("said", [True, False, None])
def test_an_old_checkpoint_loads_unscaled_unless_the_caller_said_otherwise(make, said):
    saved, other = make(scale_coordinates=bool(said)), make(scale_coordinates=said)
    u, far = inputs(2, GRID), fh.Grid(12, rule="midpoint", bounds=(5000, 5003))
    other.load_state_dict(of_older_format(saved.state_dict()))
    assert_close(other(u, far), saved(u, far))
    again = make()
    again.load_state_dict(other.state_dict())
    assert_close(again(u, far), saved(u, far))


def test_loading_nothing_decides_nothing():
    model = MAKERS[0]()
    model.load_state_dict({}, strict=False)
    assert model.scale_coordinates is None


def test_a_running_mean_may_begin_before_training_has_chosen():
    model, u = MAKERS[0](), inputs(2, GRID)
    first, expected = copy.deepcopy(model.state_dict()), model(u, BOX)
    fresh = MAKERS[0]()
    fresh.load_state_dict({k: first[k].lerp(t, 0.01) for k, t in model.state_dict().items()})
    assert fresh.scale_coordinates is True
    assert_close(fresh(u, BOX), expected)


def test_loading_adds_no_expert_that_an_optimiser_would_miss():
    def expert():
        return nn.Linear(12, 12)

    state = fh.nn.Mixture.from_data(expert, inputs(20, GRID), GRID).state_dict()
    model = fh.nn.Mixture(expert)
    optimiser = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="count=4"):
        model.load_state_dict(state)
    model = fh.nn.Mixture(expert, 4)
    optimiser = torch.optim.SGD(model.parameters())
    model.load_state_dict(state)
    assert list(map(id, optimiser.param_groups[0]["params"])) == list(map(id, model.parameters()))


def reloaded(thing):
    torch.save({"thing": thing}, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)["thing"]


def plate():
    points = fh.Grid((5, 5), rule="trapezoid").points
    corners = torch.arange(25).view(5, 5)[:-1, :-1].reshape(-1, 1)
    cells = {"quad": corners + torch.tensor([0, 5, 6, 1])}
    return fh.Points.from_mesh(nn.functional.pad(points, (0, 1)), cells, (-1, 2))


@pytest.mark.parametrize(
    "make",
    [
        plate,
        lambda: fh.Points.stack([plate(), plate()]),
        lambda: fh.Grid((5, 6), rule=("left", "gauss"), bounds=(1, 3)),
        lambda: fh.Sphere((4, 8), rule="gauss"),
    ],
)
def test_domains_load_by_default(make):
    domain = make()
    u = torch.randn(2, 1, *domain.shape)
    expected = fh.gradient(u, domain)
    assert_close(fh.gradient(u, reloaded(domain)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("basis", "domain"),
    [
        *[(kind(4), GRID) for kind in (B.Fourier, B.Cosine, B.Sine, B.Legendre, B.Wavelet)],
        (B.Product(B.Fourier(2), B.Sine(2)), fh.Grid((6, 6), rule="midpoint")),
        (B.Harmonics(2), fh.Sphere((4, 8), rule="gauss")),
        (B.Custom.from_data(torch.randn(5, 1, 25), plate(), 2), plate()),
    ],
)
def test_bases_load_by_default(basis, domain):
    u = torch.randn(2, 1, *domain.shape)
    assert fh.analyze(u, reloaded(basis), domain).equal(fh.analyze(u, basis, domain))


def test_a_mean_in_bfloat16_keeps_the_settings():
    state = fh.nn.NeuralOperator(1, 1, 4, B.Sine(3)).state_dict()
    mean = {key: sum([t.bfloat16() / 7] * 7) for key, t in state.items()}
    fh.nn.NeuralOperator(1, 1, 4, B.Sine(3)).load_state_dict(mean)
    with pytest.raises(RuntimeError, match="n_layers is 4"):
        fh.nn.NeuralOperator(1, 1, 4, B.Sine(3), n_layers=3).load_state_dict(mean)
