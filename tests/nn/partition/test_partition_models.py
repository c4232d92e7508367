"""The models with centres: what all promise, and then each one's own properties."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

import fredholm as fh
from oracles import assert_close, random_points
from partition_oracles import bumps

GRID, FINE = fh.Grid(16, rule="gauss"), fh.Grid(65, rule="simpson")
SMALL = {"hidden_channels": 8, "rank": 6, "out_rank": 5}


def quadratic(u, domain):
    return u * fh.integrate(u, domain)[..., None] + u**2 - 3 * u + 1


def operator_expert():
    return fh.nn.NeuralOperator(1, 1, 4, fh.bases.Cosine(4), n_layers=1)


def plain_expert():
    return nn.Linear(16, 16, bias=False)


# The class, the arguments of its constructor, and options for both that and from_data.
MODELS = {
    "mixture": (fh.nn.Mixture, (operator_expert,), {}),
    "attention": (fh.nn.GeneralizedTransformer, (1, 1), {"hidden_channels": 8}),
    "deep_sets": (fh.nn.GeneralizedTransformer, (1, 1), {"expert": "deep_sets"}),
    "mlp": (fh.nn.LeraySchauderOperator, (1, 1), SMALL),
    "transformer": (fh.nn.LeraySchauderOperator, (1, 1), {**SMALL, "network": "transformer"}),
    "gavurin": (fh.nn.GavurinOperator, (1, 1), SMALL),
    "taylor": (fh.nn.TaylorPatches, (), {"outside": "widen"}),
}
KINDS = ["fixed", "trainable", "network"]


def build(name, u, domain=GRID, count=5, **options):
    """With random parameters where training would start from 0."""
    cls, _, own = MODELS[name]
    data = {"mixture": (operator_expert, u), "taylor": (quadratic, u)}.get(name)
    rank = {"rank": 5} if name == "taylor" else {}
    data = data or (u, quadratic(u.nan_to_num(), domain))
    model = cls.from_data(*data, domain, count=count, **rank, **own, **options).to(u.dtype)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "last" in key:
                parameter.normal_(std=0.1)
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_another_resolution_gives_the_same_function(name, kind):
    fine = bumps(40, FINE) ** 0.25  # wide enough for the coarse grid
    u = fh.resample(fine, FINE, GRID)
    model = build(name, u, center_kind=kind)
    expected = model(u, GRID, FINE)
    assert_close(model(fine, FINE), expected, 1e-2)
    assert_close(model(fine, FINE, GRID), model(u), 1e-2)
    assert_close(model.partition(fine, FINE), model.partition(u), 1e-3)
    clouds = random_points(40, 7, 1)
    assert_close(model(u, GRID, clouds), fh.resample(expected, FINE, clouds), 1e-2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_loads_into_a_plain_constructor(name, kind):
    domain = GRID if kind == "trainable" else random_points(11, 1)
    u = bumps(30, domain, torch.float32)
    saved = nn.Sequential(build(name, u, domain, center_kind=kind))
    torch.save(saved.state_dict(), file := io.BytesIO())
    cls, arguments, options = MODELS[name]
    loaded = nn.Sequential(cls(*arguments, center_kind=kind, **options))
    with pytest.raises(ValueError, match="no centres yet"):
        loaded(u)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded(u), saved(u))
    assert torch.equal(loaded[0](u, domain, FINE), copy.deepcopy(saved)[0](u, domain, FINE))


def test_a_checkpoint_of_other_sizes_is_refused():
    u = bumps(30, GRID)
    with pytest.raises(RuntimeError, match="size mismatch"):
        fh.nn.GavurinOperator(2, 1, **SMALL).load_state_dict(build("gavurin", u).state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        fh.nn.Mixture([operator_expert()]).load_state_dict(build("mixture", u).state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_differences(name, kind):
    u = bumps(20, GRID)
    model = build(name, u, center_kind=kind)
    x = bumps(6, GRID).requires_grad_()
    assert torch.autograd.gradcheck(model, [x], fast_mode=True)
    model(x).square().sum().backward()
    moving = [p for p in model.cover.parameters() if p.grad is not None and p.grad.any()]
    assert len(moving) == {"fixed": 0, "trainable": 2, "network": 4}[kind]


@pytest.mark.parametrize("name", MODELS)
def test_absent_points_and_unequal_meshes(name):
    weights = torch.cat([GRID.weights, torch.zeros(2)])
    padded = fh.Points(torch.cat([GRID.points, torch.full((2, 1), math.nan)]), weights, (0, 1))
    u = nn.functional.pad(bumps(20, GRID), (0, 2), value=math.nan)
    model = build(name, u, padded)
    out = model(u)
    assert out[..., :16].isfinite().all()
    meshes = fh.Points(padded.points.expand(20, -1, -1), weights.expand(20, -1), (0, 1))
    assert_close(model(u, meshes)[..., :16], out[..., :16], 1e-9)
    assert_close(model(u[..., :16], GRID), out[..., :16], 1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_other_precisions_and_an_empty_batch(name):
    u = bumps(20, GRID, torch.float32)
    model = build(name, u)
    expected = model(u)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(u).float(), expected, 5e-2)
    assert model(u[:0]).shape == (0, 1, 16)
    with pytest.raises(TypeError, match="float64"):
        model(u.double())
    assert_close(model.double()(u.double()), expected, 1e-4)
    out = model.half()(u.half())
    assert out.dtype == torch.float16
    assert_close(out.float(), expected, 2e-2)


@pytest.mark.parametrize("name", MODELS)
def test_duplicate_samples_in_two_dimensions(name):
    if name == "mixture":
        pytest.skip("its experts are one-dimensional")
    grid = fh.Grid((5, 4), rule="trapezoid")
    u = bumps(3, grid).repeat(4, 2, 1, 1)
    cls, _, options = MODELS[name]
    data = (torch.sin, u) if name == "taylor" else (u, u.sin())
    model = cls.from_data(*data, grid, count=9, center_kind="network", **options)
    assert len(model.centers) == 3
    assert model(u, grid, fh.Grid((3, 7), rule="left")).isfinite().all()


@pytest.mark.parametrize("name", MODELS)
def test_bad_calls(name):
    u = bumps(20, GRID)
    model = build(name, u)
    with pytest.raises(ValueError, match="pass their domain"):
        model(bumps(2, FINE))
    with pytest.raises(ValueError, match="u has 2 channels"):
        model(u.repeat(1, 2, 1), GRID)
    with pytest.raises(ValueError, match="NaN"):
        model(u * math.nan)
    with pytest.raises(TypeError, match="query is a str"):
        model(u, GRID, "fine")
    for options, message in (
        ({"radius": 0}, "radius is 0"),
        ({"count": 0}, "count is 0"),
        ({"overlap": 1}, "overlap is 1"),
        ({"center_kind": "free"}, "center_kind is 'free'"),
    ):
        with pytest.raises(ValueError, match=message):
            build(name, u, **options)
    with pytest.raises(ValueError, match="empty"):
        build(name, u[:0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", [2, math.inf, fh.Sobolev(1)], ids=str)
def test_a_radius_sets_a_cover_of_the_samples(norm, kind):
    u = bumps(60, GRID) + 100
    radius = float(fh.norm(u - u[0], GRID, norm).max()) / 3
    options = {"radius": radius, "norm": norm, "outside": "raise", "center_kind": kind}
    model = fh.nn.Mixture.from_data(plain_expert, u, GRID, **options)
    assert 3 < len(model.experts) == len(model.centers) < 60
    assert_close(model.radius, torch.full_like(model.radius, radius), 0.05)
    assert_close(model.partition(u).sum(1), torch.ones(60, dtype=torch.float64))
    with pytest.raises(ValueError, match="outside every ball"):
        model.partition(u + 5 * radius)


def test_an_expert_runs_only_on_its_samples_and_the_sum_is_the_dense_one():
    u, centers = bumps(30, GRID, torch.float32).requires_grad_(), bumps(6, GRID, torch.float32)
    centers[2] += 50
    experts, seen = [plain_expert() for _ in centers], {}
    model = fh.nn.Mixture.from_centers(experts, centers, GRID, 0.3)
    weights = model.partition(u)
    dense = fh.blend(weights, torch.stack([expert(u) for expert in experts], 1))
    for index, expert in enumerate(experts):
        expert.register_forward_pre_hook(lambda _, x, index=index: seen.update({index: x[0]}))
    out = model(u)
    assert seen.keys() == {j for j in range(6) if weights[:, j].any()} and 2 not in seen
    assert all(torch.equal(x, u[weights[:, j] > 0]) for j, x in seen.items())
    assert_close(out, dense)
    inputs = [u, experts[0].weight]
    for pair in zip(
        *(torch.autograd.grad(y.sin().sum(), inputs) for y in (out, dense)), strict=True
    ):
        assert_close(*pair)


def test_a_mixture_of_plain_vectors_and_bad_experts():
    u = torch.randn(9, 3)
    model = fh.nn.Mixture.from_data([nn.Identity(), nn.Identity()], u, None)
    assert_close(model(u), u)
    with pytest.raises(ValueError, match="built on plain vectors"):
        model(u, GRID)
    with pytest.raises(ValueError, match=r"experts\[1\] gave shape"):
        fh.nn.Mixture.from_data([nn.Identity(), nn.Linear(3, 4)], u, None)(u)
    with pytest.raises(ValueError, match="1 distinct functions, too few for 2"):
        fh.nn.Mixture.from_data([nn.Identity(), nn.Identity()], u[:1], None, radius=1)
    with pytest.raises(TypeError, match="experts is a Linear"):
        fh.nn.Mixture(plain_expert())
    with pytest.raises(ValueError, match="experts has 0 modules"):
        fh.nn.Mixture([])


class Constant(nn.Module):
    def __init__(self, image):
        super().__init__()
        self.image = image

    def forward(self, u, domain):
        return self.image.expand_as(u)


def test_exact_experts_reproduce_the_operator_at_separated_centres():
    u = bumps(40, GRID)
    centers = u[fh.epsilon_net(u, GRID, 0.2)]
    images = quadratic(centers, GRID)
    model = fh.nn.Mixture.from_centers([Constant(image) for image in images], centers, GRID, 0.2)
    assert torch.equal(model(centers), images)


@pytest.mark.parametrize("name", ["attention", "deep_sets"])
def test_permuting_nodes_permutes_the_output(name):
    domain, order = random_points(15, 2), torch.randperm(15)
    u = bumps(20, domain)
    model = build(name, u, domain)
    permuted = fh.Points(domain.points[order], domain.weights[order])
    assert_close(model(u[..., order], permuted), model(u, domain)[..., order], 1e-9)
    assert_close(model(u, domain, permuted), model(u, domain)[..., order], 1e-9)
    # Values alone may not move: the operator knows where they are.
    assert (model(u[..., order], domain) - model(u, domain)[..., order]).abs().max() > 1e-2


def test_any_module_can_replace_the_transformers():
    u = bumps(20, GRID)
    assert_close(fh.nn.GeneralizedTransformer.from_data(u, u, GRID, expert=nn.Tanh)(u), u.tanh())


def test_identical_dependent_centres_and_an_identity_network_give_the_map():
    waves = torch.stack([GRID.points.T.sin(), GRID.points.T.exp()])
    u = torch.tensordot(torch.rand(200, 2, dtype=torch.float64), waves, 1)
    model = fh.nn.LeraySchauderOperator.from_data(u, u, GRID, count=35, network=nn.Identity())
    assert_close(model(u), fh.leray_schauder(u, model.centers, GRID, model.radius))


@pytest.mark.parametrize("name", ["mlp", "gavurin", "taylor"])
def test_outputs_may_have_a_domain_of_their_own(name):
    u, plane = bumps(20, GRID), fh.Grid((3, 4), rule="gauss")
    cls, arguments, options = MODELS[name]

    def operator(u):
        return u[..., :12].reshape(-1, 1, 3, 4)

    data = (operator, u) if name == "taylor" else (u, operator(u))
    saved = cls.from_data(*data, GRID, query=plane, count=3, **options)
    model = cls(*arguments, **options).double()
    model.load_state_dict(saved.state_dict())
    assert model(bumps(2, FINE), FINE).shape == (2, 1, 3, 4)
    assert model(u, GRID, fh.Grid((5, 5), rule="left")).shape == (20, 1, 5, 5)


@pytest.mark.parametrize("step", [None, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_taylor_patches_reproduce_a_quadratic_operator(kind, step):
    options = {"count": 3, "rank": 16, "step": step, "batch_size": 50, "center_kind": kind}
    model = fh.nn.TaylorPatches.from_data(
        quadratic, bumps(5, GRID), GRID, outside="widen", **options
    )
    u = torch.randn(7, 1, 16, dtype=torch.float64)
    assert_close(model(u), quadratic(u, GRID), 1e-10)


def test_taylor_patches_of_a_cube_have_the_known_error():
    centers, u = (torch.linspace(0, 1, n, dtype=torch.float64)[:, None] for n in (11, 20001))
    model = fh.nn.TaylorPatches.from_data(lambda u: u**3, centers, None, count=11, radius=0.1)
    assert (model(u) - u**3).abs().max() == pytest.approx(0.1**3 / (6 * 3**0.5), rel=1e-4)


@pytest.mark.parametrize("black_box", [False, True])
def test_taylor_patches_converge_at_third_order(black_box):
    kernel = fh.kernels.Urysohn(lambda x, y, u: torch.sin(2 * u + x * y))
    waves = torch.stack([GRID.points.T.cos(), GRID.points.T**2])
    samples, u = torch.tensordot(torch.rand(2, 3000, 2, dtype=torch.float64), waves, 1)

    def operator(u, domain):
        u = torch.from_numpy(u.numpy()) if black_box else u
        return fh.kernel_integral(kernel, u, domain)

    def error(radius):
        step = radius / 2 if black_box else None
        model = fh.nn.TaylorPatches.from_data(operator, samples, GRID, radius=radius, step=step)
        return fh.norm(model(u) - operator(u, GRID), GRID).mean()

    assert 2.7 < math.log(error(0.2) / error(0.05), 4) < 3.3
    if black_box:
        with pytest.raises(ValueError, match="Pass a step"):
            fh.nn.TaylorPatches.from_data(operator, samples, GRID)


def test_taylor_patches_refuse_what_they_cannot_serve():
    u = torch.rand(20, 1, 1).expand(-1, 1, 16)
    model = fh.nn.TaylorPatches.from_data(torch.sin, u, GRID, count=2)
    with pytest.raises(ValueError, match="outside the 1 directions"):
        model(u + 0.05 * torch.randn_like(u))
    with pytest.raises(ValueError, match="rank is 900, so the table"):
        fh.nn.TaylorPatches.from_data(torch.sin, torch.rand(9, 1000), None, rank=900)
    with pytest.raises(ValueError, match="expansion of operator at centers"):
        fh.nn.TaylorPatches.from_data(torch.sqrt, u - 0.5, GRID)


@pytest.mark.parametrize("nodes", [1, 2, 5])
def test_a_constant_bilinear_form_gives_half_of_itself_with_any_rule(nodes):
    u = bumps(20, GRID)
    model = build("gavurin", u, count=1, nodes=nodes)
    nn.init.zeros_(model.curvature[-1].weight)
    h = model.encoder.encode(u) - model.encoder.encode(model.centers)
    left, right = model.factors(h).chunk(2, 1)
    z = model.values + h @ model.slopes[0].T + model.last(left * right) / 2
    assert_close(model(u), model.decoder.decode(z, None))


def test_a_gavurin_patch_is_a_quadratic_up_to_third_order():
    model = build("gavurin", bumps(20, GRID), count=1)
    frozen, center = copy.deepcopy(model), model.centers
    with torch.no_grad():
        frozen.first.bias += frozen.first.weight @ model.encoder.encode(center)[0]
        frozen.first.weight.zero_()
    h = bumps(1, GRID) - center
    far, near = ((model(center + t * h) - frozen(center + t * h)).norm() for t in (1e-2, 1e-3))
    assert math.log10(far.item() / near.item()) == pytest.approx(3, abs=0.05)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(u):
        return u * u

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * ctx.saved_tensors[0].detach() * tangent


@pytest.mark.parametrize(
    "operator", [lambda u: u.detach() ** 2, lambda u: u * u.detach(), Square.apply]
)
def test_taylor_patches_notice_lost_derivatives(operator, dtype):
    u = bumps(30, GRID, dtype)
    with pytest.raises(ValueError, match="disagree with the values"):
        fh.nn.TaylorPatches.from_data(operator, u, GRID, count=3, rank=16)
    model = fh.nn.TaylorPatches.from_data(operator, u, GRID, count=3, rank=16, step=0.3)
    assert_close(model(u), u**2, 1e-4)


def test_taylor_patches_accept_their_samples_in_half_precision():
    u = fh.synthesize(torch.rand(200, 1, 2), fh.bases.Cosine(2), GRID)
    with torch.autocast("cpu"):
        model = fh.nn.TaylorPatches.from_data(torch.Tensor.sin, u, GRID)
    assert_close(model(u.bfloat16()).float(), u.sin(), 2e-2)
    assert_close(model.bfloat16()(u).float(), u.sin(), 2e-2)


def test_plain_experts_may_work_in_place_and_never_see_absent_points():
    def expert():
        layers = nn.Sequential(nn.ReLU(inplace=True), plain_expert())
        return torch.compile(layers, backend="eager")

    domain, u = fh.Points(GRID.points, GRID.weights * (torch.arange(16) != 5)), bumps(20, GRID)
    model = fh.nn.Mixture.from_data(expert, u, domain, count=2)
    spoiled = u.index_fill(2, torch.tensor([5]), math.nan).requires_grad_()
    assert torch.equal(model(spoiled), model(u))
    (grad,) = torch.autograd.grad(model(spoiled).sum(), spoiled)
    assert grad.isfinite().all() and not grad[..., 5].any()


@pytest.mark.parametrize("norm", [1, math.inf, fh.Sobolev(1, 3), fh.Holder(0, 0.5)], ids=str)
def test_loading_restores_the_norm_and_what_the_experts_share(norm):
    def model_with(make):
        trunk = plain_expert()
        return make(lambda: nn.Sequential(trunk, plain_expert()))

    u = bumps(20, GRID)
    saved = model_with(lambda expert: fh.nn.Mixture.from_data(expert, u, GRID, norm=norm))
    loaded = model_with(fh.nn.Mixture).double()
    loaded.load_state_dict(saved.state_dict())
    assert len(list(loaded.parameters())) == 5
    assert torch.equal(pickle.loads(pickle.dumps(loaded))(u), saved(u))


def test_loading_other_sizes_while_an_earlier_output_lives():
    u = bumps(20, GRID)
    model = build("gavurin", u)
    earlier = model(u)
    model.load_state_dict(build("gavurin", u, count=2).state_dict())
    model(u).sum().backward()
    assert earlier.requires_grad and len(model.patches.grad) == 2
