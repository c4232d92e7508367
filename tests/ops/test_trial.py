"""On a card, each kind of call takes the fastest path that gives the right values."""

import math
import time
import warnings

import pytest
import torch
from torch import nn

import fredholm as fh
import standin
from fredholm.ops.dispatch import backend, faults, probe, trial
from fredholm.ops.dispatch.choice import Choice
from fredholm.ops.spectral.mix import mix
from integral_oracles import sequential
from oracles import assert_close, random_points

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _a_new_process(monkeypatch):
    monkeypatch.setattr(trial, "outcomes", {})
    monkeypatch.setattr(trial, "dropped", set())
    monkeypatch.setattr(trial, "_verified", set())


@pytest.fixture
def fastest(monkeypatch):
    """Call it with the path that the clock shall favour."""

    def favour(winner):
        monkeypatch.setattr(trial._Trial, "_seconds", lambda _, path, __: 1 + (path != winner))

    return favour


def plant(monkeypatch, name, after):
    """Runs after(*arguments) whenever that kernel has run."""
    call = backend.call

    def planted(kernel, like, *args, **options):
        result = call(kernel, like, *args, **options)
        if kernel == name and like.is_cuda:
            after(*args)
        return result

    monkeypatch.setattr(backend, "call", planted)


def mixed(a=None, rows=3):
    """The path that a mixing took, after a check of its values."""
    a = torch.randn(rows, 4, 9, device="cuda") if a is None else a
    b = torch.linspace(-1, 2, 180, device="cuda").view(4, 5, 9)
    with fh.record_paths() as taken:
        out = mix(a, b, is_complex=False)
    expected = torch.einsum("prk,rqk->pqk", a.cpu().double(), b.cpu().double())
    torch.testing.assert_close(out.cpu(), expected.float(), equal_nan=True)
    ((_, path),) = taken
    return path


@pytest.mark.parametrize("slow", ["native", "matmul"])
def test_a_path_that_is_slow_on_the_card_loses(monkeypatch, slow):
    run = Choice.run

    def delayed(self, path, args):
        torch.cuda._sleep(10**9 if path == slow else 0)
        return run(self, path, args)

    monkeypatch.setattr(Choice, "run", delayed)
    assert {mixed(), slow} == {"native", "matmul"}
    (outcome,) = trial.outcomes.values()
    assert outcome.seconds[slow] >= 0.3


def test_the_time_of_python_does_not_count(monkeypatch):
    run = Choice.run
    monkeypatch.setattr(trial, "_MOST_HEAD_START", 1)

    def delayed(self, path, args):
        time.sleep(0.1 if path == "native" else 0)
        torch.cuda._sleep(10**8 if path == "matmul" else 0)  # half as long
        return run(self, path, args)

    monkeypatch.setattr(Choice, "run", delayed)
    assert mixed() == "native"


@pytest.mark.parametrize("fault", [lambda out: out.mul_(1.01), lambda out: out[0, 0, 0].div_(0)])
@pytest.mark.parametrize("data", [1, 0, math.nan])
def test_a_wrong_kernel_is_dropped_with_one_warning(monkeypatch, fastest, fault, data):
    fastest("native")
    plant(monkeypatch, "mix", lambda a, b, out, *_: fault(out))
    with pytest.warns(UserWarning, match="mix gave wrong values.*python -m fredholm check") as seen:
        assert mixed(data * torch.randn(3, 4, 9, device="cuda")) == "matmul"
        assert mixed(rows=70) == "matmul"
        with fh.force_path("fft"):
            assert mixed() == "matmul"
    assert len(seen) == 1


def test_a_kernel_that_does_not_launch_is_dropped(monkeypatch):
    def refuse(*_):
        raise RuntimeError("too much shared memory")

    plant(monkeypatch, "mix", refuse)
    with pytest.warns(UserWarning, match="too much shared memory"):
        assert mixed() == "matmul"


def test_a_wrong_backward_leaves_the_forward_alone(monkeypatch, fastest):
    fastest("native")
    plant(monkeypatch, "layer_backward", lambda fields, of_u, of_weight, *_: of_weight.neg_())
    layer, u = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 3, fh.bases.Cosine(4))), torch.randn(2, 2, 9)
    expected = torch.autograd.grad(layer(u).sum(), layer.weight)[0]
    with pytest.warns(UserWarning, match="layer_backward"), fh.record_paths() as taken:
        found = torch.autograd.grad(layer.cuda()(u.cuda()).sum(), layer.weight)[0]
    assert {("layer", "native"), ("layer_backward", "matmul")} <= set(taken)
    assert_close(found, expected)


def test_the_fft_path_does_without_a_wrong_remap(monkeypatch):
    plant(monkeypatch, "remap", lambda x, out, *_: out.neg_())
    u, basis = torch.randn(2, 3, 16, 9), fh.bases.Fourier((6, 4))
    with pytest.warns(UserWarning, match="remap"), fh.force_path("fft"):
        assert_close(fh.analyze(u.cuda(), basis), fh.analyze(u, basis))


def test_a_solver_does_without_a_wrong_step(monkeypatch):
    plant(monkeypatch, "anderson", lambda fields: fields[7].zero_())  # "it has converged"
    kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.2), torch.tanh)
    f, grid = torch.randn(2, 1, 20), fh.Grid(20, rule="gauss")
    with pytest.warns(UserWarning, match="anderson"):
        found = fh.solve(kernel, f.cuda(), grid, method="anderson").value
    assert_close(found, fh.solve(kernel, f, grid).value, 1e-4)


def test_a_wrong_search_is_dropped(monkeypatch):
    def shift(*args):
        if (indices := args[7]) is not None:
            indices.sub_(1).clamp_(min=0)

    plant(monkeypatch, "search", shift)
    domain = random_points(40, 2)
    with pytest.warns(UserWarning, match="search"):
        found = fh.find_neighbors(domain.to("cuda"), 0.3)
    with fh.force_path("reference"):
        assert torch.equal(found.indices.cpu(), fh.find_neighbors(domain, 0.3).indices)


def test_a_wrong_search_for_the_nearest_is_dropped(monkeypatch):
    def shift(x, y, tree, offsets, indices, *rest):
        if indices is not None:
            indices.sub_(1).clamp_(min=0)

    plant(monkeypatch, "nearest", shift)
    domain = random_points(40, 2)
    with pytest.warns(UserWarning, match="nearest"):
        found = fh.find_neighbors(domain.to("cuda"), count=4)
    assert torch.equal(found.indices.cpu(), fh.find_neighbors(domain, count=4).indices)


def test_a_slice_does_not_make_a_compact_kernel_take_all_pairs(fastest, monkeypatch):
    fastest("matmul")
    monkeypatch.setattr(probe, "MOST_NUMBERS", 1000)
    u, domain = torch.randn(1, 1, 200).cuda(), random_points(200, 2).to("cuda")
    with fh.record_paths() as taken:
        for kernel in (fh.kernels.Gaussian(0.1), fh.kernels.Wendland(0.1)):
            fh.kernel_integral(kernel, u, domain)
    assert taken == [("radial", "matmul"), ("radial", "native")]


def test_nan_in_the_data_is_no_disagreement(fastest):
    fastest("native")
    a = torch.randn(3, 4, 9, device="cuda")
    a[1, 2, 3] = math.nan
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert mixed(a) == "native"


def test_it_leaves_the_random_state_and_the_arguments_alone():
    a = torch.randn(3, 4, 9, device="cuda")
    before = [a.clone(), torch.get_rng_state(), torch.cuda.get_rng_state()]
    mixed(a)
    assert trial.outcomes
    assert all(map(torch.equal, before, [a, torch.get_rng_state(), torch.cuda.get_rng_state()]))


def test_similar_sizes_share_a_trial_and_precisions_do_not(allow_tf32):
    for rows, trials in ((300, 1), (1000, 1), (1100, 2)):
        mixed(rows=rows)
        assert len(trial.outcomes) == trials
    allow_tf32()
    mix(torch.randn(300, 4, 9, device="cuda"), torch.randn(4, 5, 9).cuda(), is_complex=False)
    assert [outcome.precision for outcome in trial.outcomes.values()] == [*["float32"] * 2, "tf32"]


def test_a_fixed_rule_decides_under_deterministic_algorithms_and_force_path(fastest):
    fastest("matmul")
    with fh.force_path("filter_bank"):
        assert mixed() == "native" and not trial.outcomes
    assert mixed() == "matmul"
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert mixed() == "native"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.standin
def test_a_capture_holds_no_trial_and_keeps_an_earlier_choice(fastest):
    fastest("matmul")
    a, b = torch.randn(2, 4, 4, 9, device="cuda")
    for expected in ("native", "matmul"):
        with standin.capturing(), fh.record_paths() as taken:
            mix(a, b, is_complex=False)
        assert taken == [("mix", expected)]
        mix(a, b, is_complex=False)


def test_a_compiled_op_decides_when_it_runs(fastest):
    fastest("matmul")
    layer, u = fh.nn.FiniteRank(2, 2, fh.bases.Cosine(3)).cuda(), torch.randn(2, 2, 8).cuda()
    program = torch.export.export(layer, (u,)).module()
    assert not trial.outcomes
    with fh.record_paths() as taken:
        program(u)
    assert {path for _, path in taken} == {"matmul"}


class Blending(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.centers = norm, nn.Parameter(torch.randn(9, 2, 40))

    def forward(self, u, domain):
        return fh.leray_schauder(u, self.centers, domain, 1.0, norm=self.norm, outside="widen")


def integral(kernel, **options):
    return fh.nn.KernelIntegral(kernel, **options), random_points(40, 2, dtype=torch.float32)


def network(activation, output="diagonal", **options):
    net = sequential([8, 16, 12, 2], activation)
    return integral(fh.kernels.MLP(net, output=output), **options)


def operator(basis, domain):
    return fh.nn.NeuralOperator(2, 1, 6, basis, n_layers=2), domain


def gaussian():
    return fh.kernels.Gaussian(nn.Parameter(torch.tensor(0.3)))


MODELS = {
    "fourier": lambda: operator(fh.bases.Fourier((4, 4)), fh.Grid((24, 10), rule="left")),
    "simpson": lambda: operator(fh.bases.Legendre(5), fh.Grid(101, rule="simpson")),
    "wavelet": lambda: operator(fh.bases.Wavelet(8), fh.Grid(64, rule="left")),
    "points": lambda: operator(fh.bases.Cosine((3, 3)), random_points(3, 90, 2)),
    "relu": lambda: (
        fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 3, fh.bases.Sine(4)), activation="relu"),
        fh.Grid(150, rule="midpoint"),
    ),
    "radial": lambda: integral(gaussian(), causal=True),
    "radial graph": lambda: integral(gaussian(), radius=0.4),
    "network": lambda: network(nn.ReLU, causal=True),
    "network graph": lambda: network(nn.GELU, "integrand", radius=0.4),
    "l2": lambda: (Blending(2), fh.Grid(40, rule="gauss")),
    "sup": lambda: (Blending(math.inf), fh.Grid(40, rule="gauss")),
    "holder": lambda: (Blending(fh.Holder(0, 0.5)), fh.Grid(40, rule="gauss")),
}


@pytest.mark.parametrize("precision", ["float32", "float64", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_every_right_kernel_passes_on_a_slice(name, precision, monkeypatch, fastest, allow_tf32):
    fastest("native")
    monkeypatch.setattr(probe, "MOST_NUMBERS", 200)
    dtype, is_half = torch.float64 if precision == "float64" else torch.float32, "16" in precision
    model, domain = MODELS[name]()
    u = torch.randn(3, 2, *domain.shape, dtype=dtype)
    expected = model.to(dtype)(u, domain)
    if precision == "tf32":
        allow_tf32()
    domain = domain.to("cuda") if isinstance(domain, fh.Points) else domain
    autocast = torch.autocast("cuda", getattr(torch, precision) if is_half else None, is_half)
    with warnings.catch_warnings(), fh.record_paths() as taken:
        warnings.filterwarnings("error", "fredholm")
        with autocast:
            out = model.cuda()(u.cuda().requires_grad_(), domain)
        out.square().sum().backward()
    assert {path for _, path in taken} == {"native"}
    assert {op for op, _ in taken} - {"search"} <= {o.op for o in trial.outcomes.values()}
    assert all(len(outcome.ranking) > 1 for outcome in trial.outcomes.values())
    assert_close(out, expected, None if precision in ("float32", "float64") else 5e-2)


def test_a_trial_runs_on_a_slice(monkeypatch):
    monkeypatch.setattr(probe, "MOST_NUMBERS", 256)
    planes = []
    plant(monkeypatch, "transform", lambda x, out, count, *_: planes.append(count))
    fh.analyze(torch.randn(50, 4, 32, device="cuda"), fh.bases.Cosine(3))
    assert planes[0] == 8 and planes.count(200) <= 1


@pytest.fixture
def poisoning(monkeypatch):
    """Call it with a kernel, which then faults wherever `condition(*its arguments)` holds."""

    def poison(name, condition=lambda *_: True):
        plant(monkeypatch, name, lambda *args: condition(*args) and standin.poison())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fredholm")
        yield poison
    standin.library.state().poisoned = False


@pytest.mark.standin
@pytest.mark.parametrize("at_full_size", [False, True])
def test_a_fatal_fault_names_its_op_and_the_setting(poisoning, monkeypatch, fastest, at_full_size):
    fastest("native")
    monkeypatch.setattr(probe, "MOST_NUMBERS", 256)
    monkeypatch.setattr(faults, "DISABLED", frozenset({"search"}))
    poisoning("mix", lambda a, b, out, *_: (out.numel() == 70 * 5 * 9) == at_full_size)
    message = r"A kernel of .* mix faulted.*illegal memory.*FREDHOLM_DISABLE=mix,search,"
    with pytest.raises(RuntimeError, match=message) as caught:
        mixed(rows=70)
    assert "not affected" not in str(caught.value) and not trial.dropped


@pytest.mark.standin
def test_a_fatal_fault_in_a_search_is_named(poisoning):
    poisoning("search")
    with pytest.raises(RuntimeError, match="FREDHOLM_DISABLE=search,"):
        fh.find_neighbors(random_points(40, 2).to("cuda"), 0.3)


@pytest.mark.standin
@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_later_fault_is_blamed_only_if_launches_block(poisoning, monkeypatch, is_blocking):
    a = torch.randn(4, 4, 9, device="cuda")
    monkeypatch.setattr(faults, "always_waits", is_blocking)
    poisoning("mix")
    message = "mix faulted" if is_blocking else "An earlier kernel.*CUDA_LAUNCH_BLOCKING=1"
    with pytest.raises(RuntimeError, match=message), fh.force_path("native"):
        for _ in range(2):
            mix(a, a, is_complex=False)


def test_a_disabled_op_takes_plain_torch_even_if_forced(monkeypatch):
    monkeypatch.setattr(faults, "DISABLED", frozenset({"mix"}))
    plant(monkeypatch, "mix", lambda *_: pytest.fail("the kernel ran"))
    assert mixed() == "matmul"
    with fh.force_path("native"):
        assert mixed() == "matmul"
