import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fredholm as fh
from fredholm.ops.dispatch import backend
from integral_oracles import PAIRS, RADIAL, check_radial
from oracles import assert_close

EDGES = st.sampled_from([1, 2, 31, 33, 63, 64, 65, 130])


@pytest.mark.parametrize("name", RADIAL)
def test_every_profile(name, device, dtype):
    for options in ({}, {"radius": 0.41}):
        assert check_radial(name, dtype, device, sizes=(2, 2, None, 70, 3), **options) == {"native"}


@settings(max_examples=20)
@given(
    st.sampled_from(["gaussian", "wendland"]),
    st.tuples(
        st.integers(1, 3),
        st.sampled_from([1, 2, 5, 23]),
        st.none() | EDGES,
        EDGES,
        st.integers(1, 5),
    ),
    st.sets(st.sampled_from("xyw")),
    st.sampled_from(PAIRS),
)
def test_tile_edges_meshes_and_pairs(device, dtype, name, sizes, meshes, options):
    scale = 0.2 + torch.rand(sizes[4])
    assert check_radial(name, dtype, device, scale, sizes=sizes, meshes=meshes, **options) == {
        "native"
    }


@pytest.mark.parametrize("options", PAIRS, ids=str)
@pytest.mark.parametrize("name", RADIAL)
def test_twin(name, options, monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 200)
    with fh.force_path("reference"):
        assert check_radial(name, torch.float64, "cpu", meshes="y", **options) == {"reference"}


@pytest.mark.parametrize("causal", [False, True])
def test_tiles_out_of_reach_are_skipped_and_no_others(device, causal):
    scale = torch.tensor([0.05, 0.2])
    check_radial("wendland", torch.float64, device, scale, sizes=(1, 5, 300, 700, 2), causal=causal)


def test_wendland_lists_no_pairs():
    with fh.record_paths() as taken:
        fh.kernel_integral(fh.kernels.Wendland(0.1), torch.ones(1, 1, 99), fh.Grid(99, rule="left"))
    assert taken == [("radial", "native")]


def test_a_shared_mesh_is_one_sum_for_the_batch(monkeypatch):
    call, seen = backend.call, []
    monkeypatch.setattr(backend, "call", lambda *args: (seen.append(args[-4:-2]), call(*args)))
    domain = fh.Points(torch.rand(9, 2), torch.rand(5, 9))
    fh.kernel_integral(fh.kernels.Gaussian(1), torch.ones(5, 3, 9), domain)
    assert seen == [(1, 15)]


@pytest.mark.parametrize("options", [{}, {"radius": 2.0}], ids=str)
def test_long_sums_keep_float32_accuracy(device, options):
    n = 50_000 if backend.instruction_set == "cuda" else 2_000_000
    query = fh.Points(torch.tensor([[0.25]], device=device), torch.ones(1, device=device))
    u = torch.ones(1, 1, n, device=device)
    out = fh.kernel_integral(
        fh.kernels.Cauchy(1), u, fh.Grid(n, rule="midpoint"), query=query, **options
    )
    assert out.item() == pytest.approx(math.atan(0.25) + math.atan(0.75), rel=2e-6)


def test_far_from_the_origin(device):
    u = torch.randn(1, 1, 64, device=device)
    kernel, y = fh.kernels.Gaussian(0.02), torch.arange(64.0, device=device)[:, None] / 64
    near, far = (
        fh.kernel_integral(kernel, u, fh.Points(y + s, torch.ones_like(y[:, 0]) / 64))
        for s in (0, 1000)
    )
    assert torch.equal(near, far)
    assert_close(
        fh.kernel_integral(kernel, u, fh.Grid(64, rule="left", bounds=(1e6, 1e6 + 1))), near
    )


@pytest.mark.parametrize("name", RADIAL)
def test_infinitely_distant_points_add_nothing(name, device):
    domain = fh.Points(torch.tensor([[0.0], [1e30]], device=device), torch.ones(2, device=device))
    out = fh.kernel_integral(RADIAL[name][0](1.0), torch.ones(1, 1, 2, device=device), domain)
    assert out.tolist() == [[[1, 1]]]


@pytest.mark.parametrize("gap", [0.0, 1e-9, 1e-6])
@pytest.mark.parametrize(
    ("name", "curvature"),
    [("gaussian", -2), ("matern32", -6), ("matern52", -10 / 3), ("cauchy", -4), ("wendland", -40)],
)
def test_derivatives_at_coincident_points(name, curvature, gap, dtype):
    def kernel(x):
        query, domain = (fh.Points(p.view(1, 1), x.new_ones(1)) for p in (x, x.new_zeros(1)))
        return fh.kernel_integral(
            RADIAL[name][0](0.5**0.5), x.new_ones(1, 1, 1), domain, query=query
        ).sum()

    x = torch.tensor(gap, dtype=dtype)
    for derivative in (torch.func.jacrev, torch.func.jacfwd):
        assert derivative(kernel)(x).item() == pytest.approx(curvature * gap, rel=1e-4)
        assert derivative(derivative(kernel))(x).item() == pytest.approx(curvature, rel=1e-4)


def test_the_exponential_kernel_has_gradient_zero_at_its_peak(device):
    x = torch.zeros(1, 2, device=device, requires_grad=True)
    query, domain = (fh.Points(p, x.new_ones(1)) for p in (x, x.detach()))
    fh.kernel_integral(
        fh.kernels.Matern(1, 0.5), x.new_ones(1, 1, 1), domain, query=query
    ).backward()
    assert x.grad.tolist() == [[0, 0]]


def test_a_lengthscale_trains_and_is_saved():
    kernel = fh.kernels.Gaussian(torch.nn.Parameter(torch.tensor([0.1, 0.2])))
    u, grid = torch.randn(1, 1, 4, 5), fh.Grid((4, 5), rule="gauss")
    other = fh.kernels.Gaussian(torch.ones(2))
    other.load_state_dict(kernel.state_dict())
    out = fh.kernel_integral(kernel, u, grid)
    assert torch.equal(fh.kernel_integral(other, u, grid), out)
    assert_close(fh.kernel_integral(fh.kernels.Gaussian((0.1, 0.2)), u, grid), out)
    out.sum().backward()
    assert kernel.lengthscale.grad.ne(0).all()
    kernel.lengthscale.data[0] = -0.5
    with pytest.raises(ValueError, match=r"lengthscale is \[-0.5"):
        fh.kernel_integral(kernel, u, grid)
