"""The transforms on a sphere against SciPy's harmonics, and the layers that stand on them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy.spatial.transform import Rotation

import fredholm as fh
from fredholm.bases import Fourier, Harmonics
from fredholm.ops.coefficients.modes import gram_bound
from oracles import assert_close, assert_matches, harmonics

F64 = torch.float64
RULES = ["gauss", "clenshaw_curtis", "midpoint"]
SPHERE = fh.Sphere((8, 16), rule="gauss")


def directions(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, 3, dtype=F64), dim=-1)


def analysis(u, degree, domain):
    return (u.flatten(2) * domain.weights[..., None, :]) @ harmonics(degree, domain.points)


def synthesis(c, domain):
    matrix = harmonics(math.isqrt(c.shape[2]), domain.points)
    return (c @ matrix.mT).unflatten(2, domain.shape)


def stirred(model):
    for parameter in model.double().parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@st.composite
def problems(draw):
    degree = draw(st.integers(1, 14))
    rule = draw(st.sampled_from(RULES))
    least = max(2, degree if rule == "gauss" else 2 * degree - 1)  # for which analysis is a sum
    usual = fh.Sphere(
        (draw(st.integers(least, 40)), draw(st.integers(2 * degree - 1, 40))), rule=rule
    )
    lat, lon = usual.latitudes, usual.longitudes + draw(st.sampled_from([0, -180, 17.5]))
    turned = [t.flip(0) if draw(st.booleans()) else t for t in (lat, lon)]
    leading = (draw(st.integers(1, 2)), draw(st.integers(1, 19)))
    return degree, fh.Sphere.from_coordinates(*turned), leading


@given(problems(), st.sampled_from(["native", "matmul", "reference"]))
def test_transforms_match_scipy(device, dtype, problem, path):
    degree, sphere, leading = problem
    basis = Harmonics(degree)
    for ours, oracle, shape in (
        (
            lambda u: fh.analyze(u, basis, sphere),
            lambda u: analysis(u, degree, sphere),
            sphere.shape,
        ),
        (lambda c: fh.synthesize(c, basis, sphere), lambda c: synthesis(c, sphere), basis.shape),
    ):
        with fh.force_path(path):
            inputs = [torch.randn(*leading, *shape)]
            assert assert_matches(ours, oracle, inputs, dtype, device) == {path}


@pytest.mark.parametrize(("shape", "degree"), [((70, 512), 67), ((131, 140), 70)])
def test_larger_transforms_match_the_twin(device, shape, degree):
    sphere, basis = fh.Sphere(shape, rule="gauss"), Harmonics(degree)

    def both(u):
        return fh.synthesize(fh.analyze(u, basis, sphere), basis, sphere)

    def twin(u):
        with fh.force_path("reference"):
            return both(u)

    assert assert_matches(both, twin, [torch.randn(1, 2, *shape)], F64, device) == {"native"}


@pytest.mark.parametrize("rule", RULES)
def test_analysis_undoes_synthesis_with_enough_latitudes(rule):
    sphere, c = fh.Sphere((9 if rule == "gauss" else 17, 17), rule=rule), torch.randn(1, 2, 81)
    assert_close(fh.analyze(fh.synthesize(c, Harmonics(9), sphere), Harmonics(9), sphere), c)


def test_too_few_longitudes_drop_orders_in_analysis_alone(device):
    sphere, c = fh.Sphere((6, 6), rule="gauss"), torch.randn(1, 1, 36, dtype=F64)
    assert_close(fh.synthesize(c.to(device), Harmonics(6), sphere), synthesis(c, sphere))
    u, orders = torch.randn(1, 1, 6, 6, dtype=F64), [m for n in range(6) for m in range(-n, n + 1)]
    expected = analysis(u, 6, sphere) * (torch.tensor(orders).abs() < 3)
    assert_close(fh.analyze(u.to(device), Harmonics(6), sphere), expected)


@pytest.mark.slow
def test_the_recurrence_is_stable_to_degree_1000(dtype):
    sphere, basis = fh.Sphere((1001, 2002), rule="gauss"), Harmonics(1001)
    c = torch.randn(1, 1, 1001**2, dtype=dtype)
    again = fh.analyze(fh.synthesize(c, basis, sphere), basis, sphere)
    assert (again - c).norm() < (2e-6 if dtype == torch.float32 else 1e-12) * c.norm()
    heights = sphere.points[::2002, 2].numpy()
    c = torch.zeros_like(c).index_fill_(2, torch.tensor(1000**2 + 1000), 1)
    exact = special.eval_legendre(1000, heights) * np.sqrt(2001 / (4 * np.pi))
    meridian = fh.synthesize(c, basis, sphere)[0, 0, :, 0]
    # Near a pole, the slope of 6e6 magnifies the rounding of the height.
    assert_close(meridian, torch.from_numpy(exact), 1e-6 if dtype == torch.float32 else 1e-8)


@pytest.mark.parametrize("meshes", [(), (2,)])
def test_points_match_scipy(device, dtype, meshes):
    points = directions(*meshes, 40)
    points[..., :2, :] = torch.tensor([[0, 0, 1], [0, 0, -1]])
    domain, basis = fh.Points(points, torch.rand(*meshes, 40, dtype=F64)), Harmonics(7)
    assert_matches(
        lambda u: fh.synthesize(fh.analyze(u, basis, domain.to(device)), basis, domain.to(device)),
        lambda u: synthesis(analysis(u, 7, domain), domain),
        [torch.randn(2, 3, 40)],
        dtype,
        device,
    )


def test_points_have_gradients_at_the_poles_too():
    points = torch.cat([torch.tensor([[0.0, 0, 1], [0, 0, -1]]), directions(3)]).requires_grad_()
    c = torch.randn(1, 1, 16, dtype=F64)

    def values(p):
        return fh.synthesize(c, Harmonics(4), fh.Points(p, torch.ones(5)))

    assert torch.autograd.gradcheck(values, points)


def test_a_convolution_has_a_matrix_per_degree_and_commutes_with_rotations():
    layer = stirred(fh.nn.FiniteRank(2, 3, Harmonics(6)))
    assert layer.coupling == "convolution" and layer.weight.shape == (2, 3, 6)
    rotation = torch.from_numpy(Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix())
    turned = fh.Points(SPHERE.points @ rotation, SPHERE.weights)
    c = torch.randn(2, 2, 36, dtype=F64)
    u, u_turned = synthesis(c, SPHERE), synthesis(c, turned).unflatten(2, SPHERE.shape)
    assert_close(layer(u_turned, SPHERE).flatten(2), layer(u, SPHERE, turned), 1e-11)
    degrees = torch.arange(36).sqrt().long()
    mixed = torch.einsum("bik,iok->bok", c, layer.weight[..., degrees])
    assert_close(layer(u, SPHERE), synthesis(mixed, SPHERE))


def test_a_model_gives_the_same_function_on_any_sphere_and_on_points(where):
    model = stirred(fh.nn.NeuralOperator(2, 1, 5, Harmonics(4), 2)).to(where)
    u = torch.randn(2, 2, *SPHERE.shape, dtype=F64, device=where)
    out = model(u, SPHERE)
    points = fh.Points(SPHERE.points, SPHERE.weights).to(where)
    assert_close(model(u.flatten(2), points), out.flatten(2), 1e-11)
    other = fh.Sphere.from_coordinates(SPHERE.latitudes.flip(0), SPHERE.longitudes - 180)
    assert_close(model(u.flip(2).roll(8, 3), other), out.flip(2).roll(8, 3), 1e-11)
    assert model(u, SPHERE, fh.Sphere((5, 7), rule="midpoint")).shape == (2, 1, 5, 7)


@pytest.mark.slow
def test_a_model_compiles_whole_and_exports():
    torch.compiler.reset()
    model = stirred(fh.nn.NeuralOperator(2, 1, 5, Harmonics(4), 2))
    u = torch.randn(2, 2, *SPHERE.shape, dtype=F64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(model, (u, SPHERE)).module()
    for other in (compiled, exported):
        assert_close(other(u, SPHERE), model(u, SPHERE))


COARSE = [
    fh.Sphere((4, 9), rule="clenshaw_curtis"),
    fh.Sphere.from_coordinates([90, 45, 0, -45], [0, 60, 120, 180, 240, 300, 360]),
]


@pytest.mark.parametrize("domain", COARSE, ids=str)
def test_the_bound_of_a_projection_is_its_norm(domain):
    basis, count, roots = Harmonics(3), len(domain.points), domain.weights.sqrt()
    each = torch.diag(1 / roots).view(count, 1, *domain.shape)
    matrix = fh.synthesize(fh.analyze(each, basis, domain), basis, domain).view(count, -1) * roots
    assert gram_bound(basis, domain, each) == pytest.approx(torch.linalg.matrix_norm(matrix, 2))


@pytest.mark.parametrize("domain", [SPHERE, *COARSE], ids=str)
@pytest.mark.parametrize("coupling", ["convolution", "diagonal", "dense", "low_rank"])
def test_a_bijective_layer_inverts_and_knows_its_determinant(coupling, domain):
    layer = stirred(fh.nn.BijectiveFiniteRank(2, Harmonics(3), coupling))
    u = torch.randn(1, 2, *domain.shape, dtype=F64)
    assert_close(layer.inverse(layer(u, domain), domain), u, 1e-9)
    jacobian = torch.func.jacrev(lambda x: layer(x, domain))(u).view(u.numel(), -1)
    assert_close(layer.log_jacobian(u, domain), jacobian.slogdet()[1][None], 1e-9)


def test_the_other_invertible_layers_invert():
    basis, u = Harmonics(3), torch.randn(2, 2, *SPHERE.shape, dtype=F64)
    for layer in (
        fh.nn.InjectiveReLU(2, basis),
        fh.nn.Contractive(fh.kernels.Gaussian(0.3), 2),
    ):
        layer = stirred(layer)
        assert_close(layer.inverse(layer(u, SPHERE), SPHERE), u, 1e-6)
    flow = fh.nn.Flow(basis, 2, 2, hidden_features=4).double()
    assert flow(flow.sample(3, SPHERE), SPHERE).isfinite().all()


def test_a_certificate_knows_the_matrices_of_the_degrees():
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(1, 1, Harmonics(3)), activation="identity")
    with torch.no_grad():
        layer.weight.fill_(1)
        layer.integral.weight.copy_(torch.tensor([0.5, -0.75, 2]))
    certificate = fh.certify(layer, SPHERE)
    assert (certificate.lower, certificate.upper) == pytest.approx((0.25, 3), rel=1e-4)


def test_bad_arguments_are_named():
    u = torch.ones(1, 1, *SPHERE.shape)
    with pytest.raises(ValueError, match=r"use fh\.bases\.Harmonics"):
        fh.analyze(u, Fourier((2, 2)), SPHERE)
    with pytest.raises(ValueError, match=r"needs an fh\.Sphere"):
        fh.analyze(u, Harmonics(2), fh.Grid(SPHERE.shape, rule="left"))
    with pytest.raises(ValueError, match="from_coordinates"):
        fh.analyze(u, Harmonics(2))
    with pytest.raises(ValueError, match="length 6371"):
        fh.analyze(
            torch.ones(1, 1, 4), Harmonics(2), fh.Points(6371 * directions(4), torch.ones(4))
        )
    with pytest.raises(ValueError, match="at most 1536"):
        Harmonics(2000)
