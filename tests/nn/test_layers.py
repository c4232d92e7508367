import io
import math

import pytest
import torch
from torch import nn

import fredholm as fh
import oracles
from fredholm.bases import Cosine, Custom, Fourier, Legendre
from fredholm.nn import FiniteRank, NeuralOperator, OperatorLayer
from oracles import ACTIVATIONS, as_function, assert_close, assert_matches, linear, random_points

BOX = (-1.0, 2.0)
DOMAINS = {
    "left": lambda: fh.Grid((9, 8), rule="left", bounds=BOX),
    "gauss": lambda: fh.Grid((6, 7), rule="gauss", bounds=BOX),
    "meshes": lambda: random_points(2, 30, 2, bounds=BOX),
    "window": lambda: fh.Grid((5, 6), rule="trapezoid", bounds=(0, 0.5)),
}


def on(domain, device):
    return domain.to(device) if isinstance(domain, fh.Points) else domain


def finite_rank(layer, u, parameters, domain, query):
    if layer.coupling == "convolution":
        k = [torch.arange(-(n // 2), n // 2 + 1) for n in layer.basis.shape]
        k = torch.cartesian_prod(*k[:-1], k[-1][k[-1] >= 0]).double().view(-1, len(k))
        low, high = domain.bounds[0]
        source, target = (
            torch.exp(2j * math.pi * ((d.points - low) / (high - low)) @ k.T.to(torch.cdouble))
            for d in (domain, query)
        )
        c = (
            (u.flatten(2) * domain.weights[..., None, :]).to(torch.cdouble)
            @ source.conj()
            / (high - low) ** k.shape[1]
        )
        mixed = torch.einsum("bik,iok->bok", c, torch.view_as_complex(parameters[0]).flatten(2)) * (
            1 + (k[:, -1] > 0)
        )
        return (mixed @ target.mT).real.unflatten(2, query.shape)
    c = oracles.analyze(u, layer.basis, domain).flatten(2)
    if layer.coupling == "diagonal":
        c = torch.einsum("bik,iok->bok", c, parameters[0].flatten(2))
    else:
        c = torch.einsum(
            "bik,ikol->bol" if layer.coupling == "dense" else "bik,ikr,rol->bol", c, *parameters
        )
    return oracles.synthesize(c, layer.basis, query, domain.bounds)


@pytest.mark.parametrize("coupling", ["dense", "low_rank", "diagonal", "convolution"])
@pytest.mark.parametrize(
    ("source", "target"),
    [("left", "left"), ("gauss", "window"), ("meshes", "left"), ("left", "meshes")],
)
def test_finite_rank_matches_its_formula(device, coupling, source, target):
    domain, query = DOMAINS[source](), DOMAINS[target]()
    layer = FiniteRank(3, 2, Fourier((4, 6)), coupling)
    call, parameters = as_function(layer, on(domain, device), on(query, device))
    inputs = [torch.randn(2, 3, *domain.shape), *parameters]
    taken = assert_matches(
        call, lambda u, *p: finite_rank(layer, u, p, domain, query), inputs, torch.float64, device
    )
    assert taken == {"native"}


def unit_multipliers(modes):
    layer = FiniteRank(1, 1, Fourier(modes))
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([1.0, 0.0]))
    return layer


def test_odd_grid_sizes(device):
    assert_close(
        unit_multipliers((4, 4)).to(device)(torch.ones(1, 1, 9, 8, device=device)),
        torch.ones(1, 1, 9, 8),
    )


def test_change_of_resolution(device):
    grids = [fh.Grid((n, n), rule="left") for n in (8, 16)]
    waves = [
        torch.sin(2 * math.pi * g.points.diff(dim=1)).view(1, 1, *g.shape).float().to(device)
        for g in grids
    ]
    layer = unit_multipliers((12, 12)).to(device)
    assert_close(layer(waves[0], query=grids[1]), waves[1])
    assert_close(layer(waves[1], query=grids[0]), waves[0])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_at_any_size(device, half):
    ones = torch.ones(1, 1, 20, 20, 10, dtype=half, device=device)
    out = unit_multipliers((4, 4, 4)).to(device, half)(ones)
    assert out.dtype == half and torch.equal(out, ones)


@pytest.mark.parametrize("coupling", ["convolution", "dense"])
def test_autocast(device, coupling):
    model = NeuralOperator(1, 1, 6, Fourier((4, 4)), 2, coupling=coupling).to(device)
    u = torch.randn(2, 1, 12, 10, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = model(u)
    results = [(y, torch.autograd.grad(y.square().sum(), u)[0]) for y in (mixed, model(u))]
    for pair in zip(*results, strict=True):
        assert_close(*pair, 2e-2)


@pytest.mark.parametrize("path", ["native", "fft"])
@pytest.mark.parametrize("coupling", ["convolution", "low_rank"])
@pytest.mark.parametrize(
    ("source", "target"), [("left", None), ("meshes", None), ("gauss", "window")]
)
def test_operator_layer_matches_its_formula(device, path, coupling, source, target):
    domain = DOMAINS[source]()
    query = target and DOMAINS[target]()
    layer = OperatorLayer(
        FiniteRank(3, 2, Fourier((4, 6)), coupling), activation="leaky_relu", negative_slope=0.2
    )
    call, parameters = as_function(layer, on(domain, device), query)

    def formula(u, weight, bias, *inner):
        skip = fh.resample(u, domain, query or domain)
        return ACTIVATIONS["leaky_relu"](
            linear(skip, weight, bias)
            + finite_rank(layer.integral, u, inner, domain, query or domain)
        )

    with fh.force_path(path):
        assert_matches(
            call, formula, [torch.randn(2, 3, *domain.shape), *parameters], torch.float64, device
        )


class Mean(nn.Module):
    def forward(self, u, domain, query=None):
        return fh.integrate(u, domain).view(*u.shape[:2], *[1] * len(domain.shape)).expand_as(u)


@pytest.mark.parametrize("source", ["left", "meshes"])
@pytest.mark.parametrize("varying", [(True, True), (False, True), (True, False)])
def test_any_integral_with_w_and_b_that_vary(source, varying):
    domain = DOMAINS[source]()
    weight, bias = nn.Linear(2, 9) if varying[0] else None, nn.Linear(2, 3) if varying[1] else False
    layer = OperatorLayer(Mean(), 3, 3, activation=nn.Softplus(), weight=weight, bias=bias).double()
    u = torch.randn(2, 3, *domain.shape, dtype=torch.float64)
    matrices = weight(domain.points).unflatten(-1, (3, 3)) if weight else layer.weight
    z = (matrices @ u.flatten(2).mT[..., None])[..., 0] + (bias(domain.points) if bias else 0)
    assert_close(
        layer(u, domain), nn.functional.softplus(z.mT.reshape(u.shape) + Mean()(u, domain))
    )


def test_neural_operator_matches_its_formula(device):
    domain = fh.Grid((9, 8), rule="midpoint")
    model = NeuralOperator(2, 3, 5, Cosine((4, 3)), n_layers=2)
    call, parameters = as_function(model)
    gelu = ACTIVATIONS["gelu"]

    def formula(u, *p):
        v = torch.cat([u, domain.points.T.reshape(1, 2, 9, 8).expand(2, -1, -1, -1)], 1)
        v = linear(gelu(linear(v, *p[0:2])), *p[2:4])
        v = gelu(
            linear(v, *p[4:6]) + finite_rank(model.layers[0].integral, v, p[6:7], domain, domain)
        )
        v = linear(v, *p[7:9]) + finite_rank(model.layers[1].integral, v, p[9:10], domain, domain)
        return linear(gelu(linear(v, *p[10:12])), *p[12:14])

    assert assert_matches(
        call, formula, [torch.randn(2, 2, 9, 8), *parameters], torch.float64, device
    ) == {"native"}
    assert model.to(device)(torch.randn(0, 2, 9, 8, device=device)).shape == (0, 3, 9, 8)


def test_neural_operator_gives_one_function_on_every_domain():
    model = NeuralOperator(1, 1, 4, Legendre((4, 4))).double()
    query = fh.Grid((5, 5), rule="trapezoid")
    domains = [fh.Grid((24, 24), rule="gauss"), fh.Grid((33, 29), rule="clenshaw_curtis")]
    outputs = [model(d.points.prod(1).sin().view(1, 1, *d.shape), d, query) for d in domains]
    assert_close(*outputs, 1e-6)


def test_padding_changes_neither_outputs_nor_gradients():
    model, cloud = (
        NeuralOperator(1, 1, 4, Fourier((4, 4)), 2),
        random_points(20, 2, dtype=torch.float32),
    )
    u = torch.randn(1, 1, 20)
    padded = fh.Points(
        torch.cat([cloud.points, torch.full((3, 2), math.nan)]),
        torch.cat([cloud.weights, torch.zeros(3)]),
        (0, 1),
    )
    outputs = [
        model(torch.cat([u, torch.full((1, 1, 3), math.nan)], 2), padded)[..., :20],
        model(u, cloud),
    ]
    assert_close(*outputs)
    for pair in zip(
        *(torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in outputs),
        strict=True,
    ):
        assert_close(*pair)


def test_a_training_step_saves_one_activation_per_layer():
    model, saved = NeuralOperator(1, 1, 16, Fourier((4, 4))), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t
    ):
        model(torch.randn(2, 1, 64, 64))
    assert sum(t.numel() for t in saved.values()) < 5.5 * 2 * 16 * 64 * 64


def test_custom_basis_from_callables_trains_and_matches_legendre():
    grid = fh.Grid(7, rule="gauss")
    slope = nn.Linear(1, 1).double()
    nn.init.constant_(slope.weight, 2 * math.sqrt(3))
    nn.init.constant_(slope.bias, -math.sqrt(3))
    basis = Custom.from_callables([lambda x: x[..., 0] ** 0, slope])
    u = torch.randn(2, 3, 7, dtype=torch.float64)
    c = fh.analyze(u, basis, grid)
    assert_close(c, fh.analyze(u, Legendre(2), grid))
    assert_close(fh.synthesize(c, basis, grid), fh.synthesize(c, Legendre(2), grid))
    assert all(g.abs() > 0 for g in torch.autograd.grad(c.square().sum(), list(basis.parameters())))


def test_custom_basis_from_values_is_orthonormalised_and_resampled():
    grid, cloud = fh.Grid(6, rule="gauss", bounds=BOX), random_points(2, 9, 1, bounds=BOX)
    basis = Custom.from_values(grid.points.T ** torch.arange(4)[:, None], grid)
    c = torch.randn(2, 3, 4, dtype=torch.float64)
    for domain in (grid, cloud):
        assert_close(fh.synthesize(c, basis, domain), fh.synthesize(c, Legendre(4), domain))


@pytest.mark.parametrize(
    "domain", [fh.Grid((7, 5), rule="simpson", bounds=(0.1, 0.7)), random_points(35, 2)], ids=str
)
def test_principal_components_span_the_data_and_survive_a_checkpoint(domain):
    data = (torch.randn(40, 2, 3) @ torch.randn(3, 35)).view(40, 2, *domain.shape)
    basis = Custom.from_data(data, domain, 3)
    c = fh.analyze(data, basis)
    assert_close(fh.synthesize(c, basis, domain), data)
    assert (c.square().sum((0, 1)).diff() < 0).all()

    model, file = NeuralOperator(2, 1, 4, basis, 2), io.BytesIO()
    torch.save(nn.Sequential(model).state_dict(), file)
    file.seek(0)
    fresh = nn.Sequential(NeuralOperator(2, 1, 4, Custom(3), 2, dimension=2))
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(fresh(data), model(data, domain))
