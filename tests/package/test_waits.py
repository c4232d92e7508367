"""How often the host waits for a CUDA device, and how many kernels it launches.

A wait stops the host from running ahead of the card, and cannot be captured in a CUDA graph.
"""

import pytest
import torch
from torch import nn

import fredholm as fh
import standin
from integral_oracles import INTEGRALS
from waits import waits_in

pytestmark = pytest.mark.gpu

CHANNELS = 3


def cloud(*meshes, dimension=2):
    """Its last points are absent."""
    weights = torch.rand(*meshes, 30) * (torch.arange(30) < 27)
    return fh.Points(torch.rand(*meshes, 30, dimension), weights, (0, 1)).to("cuda")


DOMAINS = {
    "grid": lambda: fh.Grid((8, 8), rule="left"),
    "points": cloud,
    "meshes": lambda: cloud(2),
}


def finite_rank(basis, coupling=None):
    return lambda: fh.nn.FiniteRank(CHANNELS, CHANNELS, basis(), *filter(None, [coupling]))


SPECTRAL = {
    **{
        coupling: finite_rank(lambda: fh.bases.Fourier((4, 4)), coupling)
        for coupling in ("convolution", "diagonal", "dense", "low_rank")
    },
    "legendre": finite_rank(lambda: fh.bases.Legendre((3, 4))),
    "wavelet": finite_rank(lambda: fh.bases.Wavelet((4, 4))),
    "product": finite_rank(lambda: fh.bases.Product(fh.bases.Fourier(4), fh.bases.Sine(3))),
    "custom": finite_rank(lambda: fh.bases.Custom(4, nn.Linear(2, 4))),
    "layer": lambda: fh.nn.OperatorLayer(finite_rank(lambda: fh.bases.Cosine((4, 4)))()),
    "model": lambda: fh.nn.NeuralOperator(CHANNELS, 1, 8, fh.bases.Fourier((4, 4)), n_layers=2),
}
KERNELS = {
    **INTEGRALS,
    "per_axis": lambda: fh.kernels.Matern((0.3, 0.4), 1.5),
    "wendland": lambda: fh.kernels.Wendland(torch.tensor([0.5, 0.6])),
    "hammerstein": lambda: fh.kernels.Hammerstein(fh.kernels.Cauchy(0.3), torch.tanh),
    "softmax": lambda: fh.kernels.Softmax(fh.kernels.Gaussian(0.3)),
    "messages": lambda: fh.kernels.MLP(
        nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.SiLU(), nn.Linear(4, 3)), ("x-y", "u_y")
    ),
    "linear": lambda: fh.kernels.Linear(lambda x, y: (x * y).sum(-1).cos()),
    "nonlinear": lambda: fh.kernels.Nonlinear(lambda x, y, u_x, u_y: (u_x - u_y).tanh()),
    "unfused": lambda: fh.kernels.MLP(
        nn.Sequential(nn.Linear(4, 1), nn.ELU()), ("x", "y"), "diagonal"
    ),
}


def training_step(model, domain, *arguments, **options):
    """Forward and backward, which have run once already."""
    model = model.cuda()
    u = torch.randn(2, CHANNELS, *domain.shape, device="cuda", requires_grad=True)

    def step():
        model(u, domain, *arguments, **options).square().sum().backward()

    step()
    return step


@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", SPECTRAL)
def test_a_spectral_layer_does_not_wait(name, domain):
    assert waits_in(training_step(SPECTRAL[name](), DOMAINS[domain]())) == []


@pytest.mark.parametrize("domain", DOMAINS)
def test_many_modes_on_points_do_not_wait(domain):
    with fh.force_path("fft"):
        assert waits_in(training_step(SPECTRAL["diagonal"](), DOMAINS[domain]())) == []


def test_a_model_on_the_sphere_does_not_wait():
    model = fh.nn.NeuralOperator(CHANNELS, 1, 8, fh.bases.Harmonics(4), n_layers=2)
    directions = nn.functional.normalize(torch.randn(30, 3))
    for domain in (
        fh.Sphere((6, 12), rule="gauss"),
        fh.Points(directions, torch.ones(30)).to("cuda"),
    ):
        assert waits_in(training_step(model, domain)) == []


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_mesh_transformer_does_not_wait(domain):
    model = fh.nn.MeshTransformer(CHANNELS, 1, 8, dimension=2, n_layers=2, slices=4, heads=2)
    assert waits_in(training_step(model, DOMAINS[domain]())) == []


@pytest.mark.parametrize("query", DOMAINS)
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", ["model", "integral"])
def test_a_separate_query_adds_no_wait(name, domain, query):
    integral = fh.nn.OperatorLayer(fh.nn.KernelIntegral(KERNELS["diagonal"](), CHANNELS))
    model = SPECTRAL["model"]() if name == "model" else integral
    target = fh.Grid((5, 6), rule="gauss") if query == "grid" else DOMAINS[query]()
    assert waits_in(training_step(model, DOMAINS[domain](), target)) == []


@pytest.mark.parametrize("pairs", ["all", "neighbors"])
@pytest.mark.parametrize("causal", [False, True, "strict"])
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_integral_does_not_wait(name, domain, causal, pairs):
    layer, domain = fh.nn.KernelIntegral(KERNELS[name](), causal=causal), DOMAINS[domain]()
    neighbors = fh.find_neighbors(domain, 0.3).to("cuda") if pairs == "neighbors" else None
    assert waits_in(training_step(layer, domain, neighbors=neighbors)) == []


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "logsumexp", "max"])
@pytest.mark.parametrize("domain", DOMAINS)
def test_a_reduction_does_not_wait(domain, reduce, periodic):
    layer = fh.nn.KernelIntegral(KERNELS["linear"](), reduce=reduce, periodic=periodic)
    assert waits_in(training_step(layer, DOMAINS[domain]())) == []


@pytest.mark.parametrize("alpha", [0.5, nn.Parameter(torch.tensor(0.5))], ids=["number", "trained"])
@pytest.mark.parametrize("domain", ["grid", "points"])
def test_an_abel_integral_does_not_wait(alpha, domain):
    layer = fh.nn.KernelIntegral(fh.kernels.Abel(fh.kernels.Gaussian(0.5), alpha), causal=True)
    line = fh.Grid(9, rule="trapezoid") if domain == "grid" else cloud(dimension=1)
    assert waits_in(training_step(layer, line)) == []


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_layer_with_a_radius_waits_once_to_see_whether_points_have_moved(domain):
    layer = fh.nn.KernelIntegral(fh.kernels.Gaussian(0.2), radius=0.3)
    assert len(waits_in(training_step(layer, DOMAINS[domain]()))) == (domain != "grid")


def test_a_search_that_could_find_too_many_pairs_waits_once():
    points = torch.arange(70_000.0, device="cuda")[:, None]
    domain = fh.Points(points, points.new_ones(len(points)))
    assert len(waits_in(lambda: fh.find_neighbors(domain, 0.5))) == 1


@pytest.mark.parametrize("radius", [None, 0.3])
@pytest.mark.parametrize("count", [5, 60])
def test_a_search_for_the_nearest_waits_once(count, radius):
    points = torch.rand(2, 100, 3, device="cuda")
    domain = fh.Points(points, points.new_ones(2, 100))
    fh.find_neighbors(domain, count=1)  # the first search is compared with plain torch
    with fh.record_paths() as taken:
        assert len(waits_in(lambda: fh.find_neighbors(domain, radius, count=count))) == 1
    assert taken == [("nearest", "native")]


@pytest.mark.parametrize("kernel", [fh.kernels.Laplace(), fh.kernels.Matern(0.1, 1.5)], ids=str)
def test_a_repeated_fast_sum_waits_twice(kernel):
    points, u = torch.rand(1500, 2, device="cuda"), torch.randn(1, 1, 1500, device="cuda")
    operator = fh.IntegralOperator(kernel, fh.Points(points, points.new_ones(1500)), tol=1e-3)
    with fh.force_path("multipole"), fh.record_paths() as taken:
        operator(u)
        assert len(waits_in(lambda: operator(u))) == 2
    assert taken[-1] == ("summation", "multipole")


def test_a_compact_kernel_orders_its_points_without_waiting():
    points, u = torch.rand(300, 2, device="cuda"), torch.randn(1, 1, 300, device="cuda")
    domain, kernel = fh.Points(points, points.new_ones(300)), fh.kernels.Wendland(0.1)
    with fh.force_path("native"):
        fh.kernel_integral(kernel, u, domain)
        assert waits_in(lambda: fh.kernel_integral(kernel, u, domain)) == []


def accelerated_step(model, *inputs):
    model = fh.interop.accelerate(model).cuda()

    def step():
        model(*inputs).square().sum().backward()

    step()
    return step


def test_an_accelerated_fno_does_not_wait():
    from neuralop.models import FNO

    model = FNO((4, 4), 1, 1, hidden_channels=4, n_layers=2)
    assert waits_in(accelerated_step(model, torch.randn(2, 1, 8, 8, device="cuda"))) == []


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_an_accelerated_integral_transform_does_not_wait(reduction):
    from neuralop.layers.integral_transform import IntegralTransform
    from neuralop.layers.neighbor_search import native_neighbor_search

    y, f = torch.rand(30, 2, device="cuda"), torch.randn(2, 30, 3, device="cuda")
    layer = IntegralTransform(channel_mlp_layers=[4, 8, 3], reduction=reduction)
    neighbors = native_neighbor_search(y, y, 0.3)
    assert waits_in(accelerated_step(layer, y, neighbors, None, f)) == []


def test_an_accelerated_gino_waits_twice_for_each_of_its_searches():
    from neuralop.models import GINO

    model = GINO(
        3,
        2,
        in_gno_radius=1 / 3,
        out_gno_radius=1 / 3,
        fno_n_modes=(4, 4, 4),
        fno_hidden_channels=4,
        fno_n_layers=1,
        in_gno_channel_mlp_hidden_layers=[8],
        out_gno_channel_mlp_hidden_layers=[8],
        gno_use_open3d=False,
        gno_use_torch_scatter=False,
    )
    # Many of these lie exactly a radius apart, which is the case that needs the second wait.
    nodes = fh.Grid((4, 4, 4), rule="trapezoid").points.float().cuda()[None]
    f = torch.randn(2, 64, 3, device="cuda")
    assert len(waits_in(accelerated_step(model, nodes, nodes.view(1, 4, 4, 4, 3), nodes, f))) == 4


# In forward and backward, with the loss.
MOST_LAUNCHES = {
    "convolution": {"grid": 25, "points": 85},
    "model": {"grid": 70, "points": 215},
    "gaussian": {"grid": 85, "points": 105},
    "diagonal": {"grid": 25, "points": 60},
    "attention": {"grid": 60, "points": 95},
    "linear": {"grid": 40, "points": 70},
}


@pytest.mark.standin
@pytest.mark.parametrize("domain", ["grid", "points"])
@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_launches_of_a_training_step(name, domain):
    model = SPECTRAL[name]() if name in SPECTRAL else fh.nn.KernelIntegral(KERNELS[name]())
    with fh.force_path("native"):
        step = training_step(model, DOMAINS[domain]())
        with standin.watch() as seen:
            step()
    assert len(seen.launches) <= MOST_LAUNCHES[name][domain]
