"""Verdicts on ordinary layers, with the counter-examples to the paper's claims."""

import math

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import DOMAINS, F64, KERNELS, assert_bounds_hold, dense_jacobian, functions

GRID = fh.Grid(8, rule="midpoint")


def spectral(inputs, outputs, basis=None, coupling=None, activation="identity", **options):
    integral = fh.nn.FiniteRank(inputs, outputs, basis or fh.bases.Cosine(3), coupling)
    for parameter in integral.parameters():
        nn.init.normal_(parameter, std=0.5)
    return fh.nn.OperatorLayer(integral, activation=activation, **options).double()


@torch.no_grad()
def pointwise_relu(weight, bias):
    layer = spectral(weight.shape[1], len(weight), activation="relu")
    layer.integral.weight.zero_()
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)
    return layer


def with_kernel(kernel, channels=1, weight=1.0, causal=False, activation="identity"):
    integral = fh.nn.KernelIntegral(kernel, channels, causal=causal)
    layer = fh.nn.OperatorLayer(integral, activation=activation, bias=False).double()
    with torch.no_grad():
        layer.weight.copy_(weight * torch.eye(channels))
    return layer


def assert_refuted(layer, domain, **options):
    found = fh.certify(layer, domain, **options)
    assert found.verdict == "refuted", found
    first, second = found.witness
    gap = fh.norm(first - second, domain)
    miss = fh.norm(layer(first, domain) - layer(second, domain), domain)
    assert gap > 1e-4 * fh.norm(first, domain) and miss < 1e-8 * gap
    return found


@pytest.mark.parametrize("where", DOMAINS)
@pytest.mark.parametrize("coupling", ["convolution", "diagonal", "dense", "low_rank"])
@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_finite_rank_layers_by_their_singular_values(where, coupling, outputs):
    domain, layer = DOMAINS[where](), spectral(2, outputs, fh.bases.Fourier(4), coupling)
    if outputs == 1:
        assert_refuted(layer, domain)
        return
    found = fh.certify(layer, domain)
    values = torch.linalg.svdvals(dense_jacobian(layer, functions(domain)[0], domain))
    assert found.verdict == ("bijective" if outputs == 2 else "injective")
    assert (found.lower, found.upper) == pytest.approx(values[[-1, 0]].tolist(), 1e-7)


@pytest.mark.parametrize("frequency", [(0, 0), (1, 0), (2, 1)])
def test_one_singular_frequency_is_found_on_a_large_grid(frequency):
    layer = spectral(3, 3, fh.bases.Fourier((2, 4)), activation="leaky_relu")
    with torch.no_grad():
        for place in {frequency, (2 - frequency[0], 0)} if frequency[1] == 0 else {frequency}:
            layer.integral.weight[0, :, place[0], place[1]] = torch.stack(
                [-layer.weight[:, 0], torch.zeros(3)], 1
            )
    assert_refuted(layer, fh.Grid((64, 64), rule="left"))


def test_without_w_only_the_span_is_left():
    layer = spectral(2, 3).integral
    assert_refuted(layer, GRID)
    found = fh.certify(layer, GRID, span=layer.basis)
    assert (found.verdict, found.scope) == ("injective", "the span of Cosine[3]")
    assert_refuted(spectral(3, 2).integral, GRID, span=layer.basis)


@pytest.mark.parametrize(
    ("activation", "verdict"),
    [
        *[(name, "bijective") for name in ("leaky_relu", nn.LeakyReLU(3))],
        *[(name, "injective") for name in ("tanh", torch.sigmoid)],
        *[(name, "refuted") for name in ("relu", "gelu", "gelu_tanh", "silu", nn.LeakyReLU(-2))],
    ],
)
@pytest.mark.parametrize("shape", [(8,), (48, 48)])
def test_activations_of_a_square_layer(activation, verdict, shape):
    grid = fh.Grid(shape, rule="left")
    layer = spectral(3, 3, fh.bases.Fourier([4] * len(shape)), activation=activation)
    found = assert_refuted(layer, grid) if verdict == "refuted" else fh.certify(layer, grid)
    assert (found.verdict, found.surjective) == (verdict, verdict == "bijective" or None)
    if len(shape) == 1:
        assert_bounds_hold(layer, grid, found, functions(grid, channels=3))


@pytest.mark.parametrize("rows", range(3, 9))
def test_rows_around_a_circle(rows):
    angles = 2 * math.pi * torch.arange(rows, dtype=F64) / rows
    layer = pointwise_relu(torch.stack([angles.cos(), angles.sin()], 1), torch.zeros(rows))
    if rows == 3:
        assert_refuted(layer, GRID)
    else:
        assert fh.certify(layer, GRID).verdict == "injective"


@pytest.mark.parametrize(("nodes", "verdict"), [(3, "refuted"), (5, "injective"), (7, "injective")])
def test_the_verdict_on_a_span_depends_on_the_grid(nodes, verdict):
    basis = fh.bases.Custom(2, lambda x: torch.sin(2 * math.pi * (x + x.new_tensor([0.25, 0]))))
    layer = fh.nn.OperatorLayer(
        fh.nn.FiniteRank(1, 1, basis), activation="relu", bias=False
    ).double()
    nn.init.zeros_(layer.weight)
    assert fh.certify(layer, fh.Grid(nodes, rule="left"), span=basis).verdict == verdict


def test_a_bias_decides_whether_a_pair_covers():
    weight = torch.cat([torch.eye(3), -2 * torch.eye(3)])
    layer = pointwise_relu(weight, torch.zeros(6))
    found = fh.certify(layer, GRID)
    assert (found.verdict, found.reason) == ("injective", "opposite pairs")
    assert_bounds_hold(layer, GRID, found, functions(GRID, channels=3))
    assert_refuted(pointwise_relu(weight, torch.tensor([0, 0, 0, -0.1, -0.1, -0.1])), GRID)
    tiny = pointwise_relu(weight, torch.tensor([1, 1, 1, -2, -2, -2 - 1e-9], dtype=F64))
    assert fh.certify(tiny, GRID).verdict != "injective"


def test_exact_pairs_certify_a_large_layer_and_approximate_ones_do_not():
    grid, layer = (
        fh.Grid((40, 40), rule="left"),
        spectral(2, 4, fh.bases.Fourier((4, 4)), None, "relu"),
    )
    with torch.no_grad():
        for t in (layer.weight, layer.bias, layer.integral.weight.transpose(0, 1)):
            t[2:] = -t[:2]
        assert fh.certify(layer, grid).verdict == "injective"
        layer.weight[3, 0] += 1e-7
    assert fh.certify(layer, grid).verdict != "injective"


@pytest.mark.parametrize("coupling", ["diagonal", "dense"])
@pytest.mark.parametrize("shape", [(8,), (40, 40)])
def test_fewer_than_twice_the_channels_always_fail(coupling, shape):
    layer = spectral(4, 7, fh.bases.Cosine([3] * len(shape)), coupling, "relu")
    nn.init.constant_(layer.bias, 5)
    assert_refuted(layer, fh.Grid(shape, rule="midpoint"))


def test_a_large_bias_certifies_a_ball():
    layer = spectral(2, 2, activation="relu")
    nn.init.constant_(layer.bias, 20)
    found = fh.certify(layer, GRID, radius=1)
    assert (found.verdict, found.scope) == ("injective", "the ball of radius 1") and found.lower > 0
    assert_refuted(layer, GRID)


def test_small_layers_are_always_decided():
    verdicts = []
    for _ in range(8):
        layer = pointwise_relu(torch.randn(11, 3), torch.randn(11) / 2 + 0.3)
        verdicts.append(fh.certify(layer, GRID).verdict)
        if verdicts[-1] == "refuted":
            assert_refuted(layer, GRID)
        else:
            v = torch.randn(20_000, 3, dtype=F64) * torch.logspace(-1, 3, 20_000)[:, None]
            assert ((v @ layer.weight.T + layer.bias) >= 0).sum(1).min() >= 3
    assert set(verdicts) == {"injective", "refuted"}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("causal", [False, True, "strict"])
@pytest.mark.parametrize("where", ["gauss", "points"])
def test_kernels_by_contraction_or_causality(name, causal, where):
    domain, weight = DOMAINS[where](), {False: 30.0, True: 2.0, "strict": 0.3}[causal]
    layer = with_kernel(KERNELS[name](), 2, weight, causal, "leaky_relu")
    found = fh.certify(layer, domain)
    assert found.verdict == "bijective" and found.lower > 0
    assert_bounds_hold(layer, domain, found, functions(domain))


def test_coercivity_is_not_injectivity():
    layer = with_kernel(fh.kernels.Ridge(0.5, -1.0, 20.0))
    u = torch.tensor([16.9126429447, 20, 24.9087380413], dtype=F64).view(3, 1, 1).expand(3, 1, 8)
    assert (layer(u, GRID) - 25).abs().max() < 1e-9
    assert assert_refuted(layer, GRID).surjective


class MinusTwoTanh(nn.Module):
    def forward(self, u, domain):
        return u - 2 * fh.integrate(u, domain).tanh()[..., None]


def test_both_claims_of_remark_two_are_false():
    kernel = fh.kernels.Nonlinear(lambda x, y, a, b: -2 * b * (-(a**2 + b**2) / 2).exp())
    for layer, root in ((with_kernel(kernel), 0.8325546112), (MinusTwoTanh(), 1.9150080482)):
        assert layer(torch.full((1, 1, 8), root, dtype=F64), GRID).abs().max() < 1e-9
        assert not assert_refuted(layer, GRID, in_channels=1).surjective


def test_causality_proves_nothing_with_u_at_x():
    grid, kernel = fh.Grid(2, rule="left"), lambda x, y, a, b: -a.tanh() * (x - y) * b
    layer = with_kernel(fh.kernels.Nonlinear(kernel), causal="strict")
    u = torch.tensor([[[16, 0]], [[16, 3.99730269]]], dtype=F64)  # the roots of u = 4 tanh u
    assert layer(u, grid).diff(dim=0).abs().max() < 1e-7
    assert fh.certify(layer, grid).verdict in ("refuted", "unknown")


def test_the_trapezoid_rule_can_make_a_causal_layer_singular():
    grid = fh.Grid(5, rule="trapezoid")
    kernel = fh.kernels.Hammerstein(fh.kernels.Linear(lambda x, y: -8.0), nn.Identity())
    assert fh.certify(with_kernel(kernel, causal=True), grid).verdict != "bijective"
    assert fh.certify(with_kernel(kernel, weight=1.01, causal=True), grid).verdict == "bijective"
    assert_refuted(with_kernel(kernel.kernel, causal=True), grid)


@pytest.mark.parametrize("function", [torch.tanh, lambda u: u**3, lambda u: u + u.sin() / 2])
def test_rounding_refutes_no_injective_map(function):
    module = type("Module", (nn.Module,), {"forward": lambda self, u: function(u)})()
    assert fh.certify(module, GRID, in_channels=1).verdict == "unknown"


def test_a_model_with_fewer_outputs_is_refuted_and_has_an_upper_bound():
    model = fh.nn.NeuralOperator(2, 1, 4, fh.bases.Cosine(3), 1).double()
    found = assert_refuted(model, GRID)
    assert found.upper < math.inf
    assert_bounds_hold(model, GRID, found, functions(GRID))


def test_a_hook_voids_the_proof_and_certify_changes_nothing():
    layer = spectral(2, 2, activation="relu").float()
    state, before = torch.get_rng_state(), [p.clone() for p in layer.parameters()]
    assert fh.certify(layer, GRID).witness[0].dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state()) and layer.activation == "relu"
    assert all(map(torch.equal, before, layer.parameters()))
    for layer in (spectral(2, 2), fh.nn.BijectiveFiniteRank(2, fh.bases.Cosine(3))):
        layer.register_forward_hook(lambda module, args, out: out.abs())
        assert fh.certify(layer, GRID).verdict in ("refuted", "unknown")


@pytest.mark.parametrize("activation", [lambda z: z.relu(), nn.ReLU6(), torch.sin, nn.ELU()])
def test_an_activation_that_is_not_known_proves_nothing(activation):
    kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), torch.tanh)
    for layer in (
        spectral(1, 1, activation=activation),
        with_kernel(kernel, activation=activation),
    ):
        found = fh.certify(layer, GRID)
        assert found.verdict in ("refuted", "unknown") and not found.surjective


def test_a_kernel_that_spreads_one_channel_over_several():
    mean = nn.Linear(4, 1, bias=False)
    nn.init.constant_(mean.weight, -0.5)
    kernel = fh.kernels.Hammerstein(
        fh.kernels.Linear(lambda x, y: 0.5 + 0 * x.expand(-1, -1, -1, 4)), mean
    )
    for layer in (fh.nn.Contractive(kernel).double(), fh.nn.Volterra(kernel).double()):
        assert_bounds_hold(layer, GRID, layer.certify(GRID), functions(GRID, channels=4))
    integral = fh.nn.KernelIntegral(fh.kernels.Ridge(-torch.ones(16, 1), 0.0, 0.0), 1, 16)
    layer = fh.nn.OperatorLayer(integral, activation="identity")
    nn.init.constant_(layer.weight, 0.5)  # so that all constants have one image
    assert fh.certify(layer, GRID).verdict != "injective"


def test_a_hook_inside_a_chain_voids_its_proof():
    layer = fh.nn.BijectiveFiniteRank(1, fh.bases.Cosine(3))
    layer.register_forward_hook(lambda module, args, out: out.relu())
    assert fh.certify(fh.nn.Chain(layer), GRID).verdict == "unknown"


def test_causality_outranks_a_tiny_singular_value():
    layer = with_kernel(fh.kernels.Linear(lambda x, y: -40), causal="strict")
    assert fh.certify(layer, fh.Grid(128, rule="left")).verdict == "bijective"


def test_a_float32_layer_whose_copy_differs_or_fails():
    matrix = torch.eye(1)
    jump = fh.kernels.Linear(lambda x, y: ((x - y).abs() <= 0.3).to(x.dtype))
    closure = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), lambda u: u @ matrix)
    for kernel, reason in ((jump, "jump on a node"), (closure, "not float64")):
        found = fh.certify(with_kernel(kernel).float(), fh.Grid(10, rule="left"))
        assert found.verdict == "unknown" and reason in found.reason


def test_batch_statistics_stay_as_they_were():
    module = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1))
    fh.certify(module, GRID, in_channels=1)
    assert module[1].num_batches_tracked == 0 and module[1].running_var == 1


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_square_layers_without_a_matrix_are_refuted(activation):
    assert_refuted(with_kernel(fh.kernels.Ridge(0.1, 1.0, 0.0), activation=activation), GRID)
    layer = with_kernel(fh.kernels.Gaussian(0.1), 3, activation=activation)
    assert_refuted(layer, fh.Grid((40, 40), rule="midpoint"))


def test_a_wide_relu_layer_of_a_models_size():
    integral = fh.nn.FiniteRank(32, 48, fh.bases.Fourier((12, 12)))
    layer = fh.nn.OperatorLayer(integral, activation="relu").double()
    assert_refuted(layer, fh.Grid((64, 64), rule="left"))


def test_a_witness_stays_in_the_ball():
    layer = pointwise_relu(torch.ones(1, 1), -torch.ones(1))
    for judged in (layer, atlas := fh.nn.InverseAtlas(layer), fh.nn.Chain(atlas)):
        found = assert_refuted(judged, GRID, radius=0.01)
        assert fh.norm(torch.cat(found.witness), GRID).max() <= 0.01
