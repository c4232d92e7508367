"""A rule and a family of functions for each axis."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import oracles
from fredholm.bases import Cosine, Custom, Fourier, Legendre, Product, Sine, Wavelet
from oracles import RULES, assert_close, assert_matches, random_points, valid_count

CHANNEL = fh.Grid((12, 9), rule=("left", "gauss"), bounds=[(0, 4), (-1, 1)])


@st.composite
def problems(draw):
    factors, rules, shape = [], [], []
    for axes in draw(st.sampled_from([(1, 1), (1, 2), (2, 1), (1, 1, 1)])):
        family = draw(st.sampled_from([Fourier, Cosine, Sine, Legendre]))
        factors.append(family([draw(st.integers(1, 7)) for _ in range(axes)]))
        for _ in range(axes):
            rules.append(draw(st.sampled_from(RULES)))
            shape.append(valid_count(rules[-1], draw(st.integers(1, 14))))
    return Product(*factors), fh.Grid(shape, rule=rules, bounds=(-1, 3))


@given(problems(), st.sampled_from(["native", "matmul", "fft"]))
def test_transforms_on_a_grid_match_the_formula(device, dtype, problem, path):
    basis, grid = problem
    for op, oracle, shape in (
        (fh.analyze, oracles.analyze, grid.shape),
        (fh.synthesize, oracles.synthesize, basis.shape),
    ):
        with fh.force_path(path):
            taken = assert_matches(
                lambda x, op=op: op(x, basis, grid),
                lambda x, oracle=oracle: oracle(x, basis, grid),
                [torch.randn(2, 3, *shape)],
                dtype,
                device,
            )
        assert "reference" not in taken


@given(problems())
def test_transforms_on_points_match_the_formula(device, problem):
    basis = problem[0]
    points = random_points(2, 45, len(basis.shape), bounds=(-1, 3))
    assert assert_matches(
        lambda u: fh.synthesize(fh.analyze(u, basis, points.to(device)), basis, points.to(device)),
        lambda u: oracles.synthesize(oracles.analyze(u, basis, points), basis, points),
        [torch.randn(2, 3, 45)],
        torch.float64,
        device,
        1e-11,
    ) == {"native"}


def test_a_product_of_one_family_is_that_family():
    u, grid = torch.randn(1, 2, 16, 8), fh.Grid((16, 8), rule=["left", "left"])
    assert grid == fh.Grid((16, 8), rule="left") and grid.rule == "left"
    for family in (Fourier, Wavelet):
        product = Product(family(8), family(4))
        assert_close(fh.analyze(u, product), fh.analyze(u, family((8, 4)), grid))


@pytest.mark.parametrize(
    ("basis", "rules"),
    [
        (Product(Fourier(4), Legendre(3)), ("left", "gauss")),
        (Product(Sine(3), Fourier(5)), ("midpoint", "left")),
        (Product(Fourier(2), Cosine(2), Fourier(4)), ("left", "trapezoid", "left")),
    ],
    ids=["channel", "periodic last", "two periodic"],
)
def test_a_convolution_is_fused_and_commutes_with_periodic_shifts(device, basis, rules):
    grid = fh.Grid([8] * len(rules), rule=rules)
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 3, basis)).to(device, torch.float64)
    torch.nn.init.normal_(layer.integral.weight)
    u = torch.randn(2, 2, *grid.shape, dtype=torch.float64, device=device)
    with fh.record_paths() as taken:
        out = layer(u, grid)
    assert taken == [("project", "native"), ("mix", "native"), ("layer", "native")]
    for axis, rule in enumerate(rules, 2):
        moved = layer(u.roll(3, axis), grid)
        assert torch.allclose(moved, out.roll(3, axis)) == (rule == "left")
    points = fh.Points(grid.points, grid.weights, grid.bounds).to(device)
    assert_close(layer(u.flatten(2), points), out.flatten(2))


def test_each_axis_integrates_interpolates_and_differentiates_by_its_own_rule():
    def on(domain, function):
        return function(*domain.points.unbind(-1)).view(1, 1, *domain.shape)

    def field(x, y):
        return (1 + torch.sin(torch.pi * x)) * y**6

    u = on(CHANNEL, field)
    assert_close(fh.integrate(u, CHANNEL), torch.tensor([[8 / 7]], dtype=torch.float64))
    other = fh.Grid((7, 20), rule=("midpoint", "trapezoid"), bounds=CHANNEL.bounds)
    for query in (other, random_points(30, 2)):
        assert_close(fh.resample(u, CHANNEL, query), on(query, field), 1e-11)
    along, across = fh.gradient(u, CHANNEL).unbind(2)
    assert_close(along, on(CHANNEL, lambda x, y: torch.pi * torch.cos(torch.pi * x) * y**6), 1e-11)
    assert_close(across, on(CHANNEL, lambda x, y: (1 + torch.sin(torch.pi * x)) * 6 * y**5), 1e-11)


@pytest.mark.parametrize("coupling", ["convolution", "diagonal", "dense"])
def test_an_invertible_layer_inverts(coupling):
    layer = fh.nn.BijectiveFiniteRank(2, Product(Fourier(4), Legendre(3)), coupling).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    u = torch.randn(2, 2, *CHANNEL.shape, dtype=torch.float64)
    assert_close(layer.inverse(layer(u, CHANNEL), CHANNEL), u, 1e-9)
    jacobian = torch.func.jacrev(lambda x: layer(x, CHANNEL))(u[:1]).view(u[0].numel(), -1)
    assert_close(layer.log_jacobian(u[:1], CHANNEL), jacobian.slogdet()[1][None], 1e-9)


def test_a_stored_grid_keeps_its_rules():
    u = torch.randn(6, 1, *CHANNEL.shape)
    basis, loaded = Custom.from_data(u, CHANNEL, 3), Custom(3)
    loaded.load_state_dict(basis.state_dict())
    query = random_points(9, 2)
    c = torch.randn(1, 1, 3)
    assert torch.equal(fh.synthesize(c, loaded, query), fh.synthesize(c, basis, query))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="one for each axis"):
        fh.Grid((4, 4), rule=("left",))
    with pytest.raises(ValueError, match="rule is 'gaus'"):
        fh.Grid((4, 4), rule=("left", "gaus"))
    with pytest.raises(TypeError, match="bases on a box"):
        Product(Fourier(4), Custom(3))
    with pytest.raises(ValueError, match="at most 4 axes"):
        Product(Fourier((2, 2, 2)), Sine((2, 2)))
    with pytest.raises(ValueError, match="no grid of its own"):
        fh.analyze(torch.ones(1, 1, 4, 4), Product(Fourier(2), Legendre(2)))
