import math

import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import oracles
from fredholm.bases import Cosine, Fourier, Legendre, Sine, Wavelet
from oracles import RULES, assert_close, assert_matches, valid_count

FAMILIES = [Fourier, Cosine, Sine, Legendre]


def check_both(basis, grid, dtype, device, leading=(2, 3)):
    u, c = torch.randn(*leading, *grid.shape), torch.randn(*leading, *basis.shape)
    paths = assert_matches(
        lambda u: fh.analyze(u, basis, grid),
        lambda u: oracles.analyze(u, basis, grid),
        [u],
        dtype,
        device,
    )
    return paths | assert_matches(
        lambda c: fh.synthesize(c, basis, grid),
        lambda c: oracles.synthesize(c, basis, grid),
        [c],
        dtype,
        device,
    )


@st.composite
def problems(draw, families=FAMILIES, rules=RULES):
    rank = draw(st.integers(1, 4))
    nodes, modes = [(300, 40), (40, 9), (11, 5), (5, 3)][rank - 1]
    rule = draw(st.sampled_from(rules))
    shape = [valid_count(rule, draw(st.integers(1, nodes))) for _ in range(rank)]
    basis = draw(st.sampled_from(families))([draw(st.integers(1, modes)) for _ in range(rank)])
    bounds = [draw(st.sampled_from([(0, 1), (-2.0, 0.5), (100.0, 104.0)])) for _ in range(rank)]
    return (
        basis,
        fh.Grid(shape, rule=rule, bounds=bounds),
        (draw(st.integers(1, 3)), draw(st.integers(1, 7))),
    )


@given(problems())
def test_native_matches_the_formula(device, dtype, problem):
    basis, grid, leading = problem
    with fh.force_path("native"):
        assert check_both(basis, grid, dtype, device, leading) == {"native"}


@pytest.mark.parametrize("path", ["fft", "reference"])
@given(problems(FAMILIES[:3], RULES[:6]))
def test_other_paths_match_the_formula(path, dtype, problem):
    basis, grid, leading = problem
    with fh.force_path(path):
        assert check_both(basis, grid, dtype, "cpu", leading) == {path}


@pytest.mark.parametrize(
    ("shape", "modes"), [((16, 9), (16, 9)), ((7, 6, 8), (9, 4, 12)), ((64,), (20,))]
)
def test_fft_path_on_every_back_end(device, dtype, shape, modes):
    with fh.force_path("fft"):
        assert check_both(Fourier(modes), fh.Grid(shape, rule="left"), dtype, device) == {"fft"}


@pytest.mark.parametrize("rule", ["left", "trapezoid"])
@pytest.mark.parametrize("shape", [(127,), (128,), (129,), (2051,), (131, 3), (3, 259), (130, 133)])
def test_tile_edges(device, rule, shape):
    grid = fh.Grid(shape, rule=rule)
    for basis in (Fourier([5] * len(shape)), Legendre([4] * len(shape))):
        with fh.force_path("native"):
            check_both(
                basis, grid, torch.float32, device, leading=(1, 35 if len(shape) == 1 else 3)
            )


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_any_thread_count_repeats_bit_for_bit(threads, count):
    threads(count)
    basis, grid = Cosine((9, 8)), fh.Grid((90, 150), rule="midpoint")
    check_both(basis, grid, torch.float32, "cpu", leading=(1, 7))
    u = torch.randn(1, 7, 90, 150)
    assert torch.equal(fh.analyze(u, basis), fh.analyze(u, basis))


@pytest.mark.parametrize(
    ("basis", "rule"),
    [
        (Fourier((8, 5)), "left"),
        (Cosine((9, 16)), "midpoint"),
        (Sine((8, 15)), "midpoint"),
        (Legendre((9, 16)), "gauss"),
        (Wavelet((16, 5), "sym4"), "left"),
    ],
    ids=str,
)
def test_orthonormal_on_its_grid(basis, rule):
    grid = fh.Grid((16, 16), rule=rule, bounds=[(0, 3), (-1, 1)])
    identity = torch.eye(math.prod(basis.shape), dtype=torch.float64).view(1, -1, *basis.shape)
    assert_close(fh.analyze(fh.synthesize(identity, basis, grid), basis, grid), identity, 1e-10)


def test_nyquist_modes_give_zero_on_uniform_grids_only():
    alternating = torch.tensor([1.0, -1.0]).repeat(4).double()[None, None]
    assert fh.analyze(alternating, Fourier(12)).abs().max() < 1e-14
    assert fh.analyze(alternating, Fourier(12), fh.Grid(8, rule="gauss"))[..., 7:].abs().max() > 0.1


def test_dispatch_follows_the_number_of_modes():
    u = torch.randn(1, 1, 4096)
    with fh.record_paths() as taken:
        for basis in (Fourier(32), Fourier(4096), Wavelet(32), Wavelet(4096), Cosine(4096)):
            fh.analyze(u, basis)
    assert [path for _, path in taken] == ["native", "fft", "native", "filter_bank", "fft"]


def test_long_sums_keep_float32_accuracy(device):
    u = 1 + torch.rand(1, 2, 1 << 18)
    assert_close(
        fh.analyze(u.to(device), Cosine(2)),
        oracles.analyze(u.double(), Cosine(2), fh.Grid(1 << 18, rule="midpoint")),
        1e-6,
    )


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("path", ["native", "filter_bank", "reference"])
@pytest.mark.parametrize("name", ["haar", "db2", "db7", "sym5", "coif2"])
@pytest.mark.parametrize(("nodes", "modes"), [(64, 64), (32, 11), (4, 7), (1, 1)])
def test_wavelets_match_pywavelets(path, name, nodes, modes):
    levels = [
        pywt.wavedec(row, name, "periodization", nodes.bit_length() - 1) for row in np.eye(nodes)
    ]
    matrix = torch.from_numpy(np.stack([np.concatenate(level) for level in levels]))
    matrix = torch.nn.functional.pad(matrix, (0, modes - nodes))
    basis, grid = Wavelet((modes, modes), name), fh.Grid((nodes, nodes), rule="left")
    u, c = torch.randn(2, 1, nodes, nodes), torch.randn(2, 1, modes, modes)
    with fh.force_path(path):
        taken = assert_matches(
            lambda u: fh.analyze(u, basis),
            lambda u: matrix.T @ u @ matrix / nodes,
            [u],
            torch.float64,
            "cpu",
        )
        assert_matches(
            lambda c: fh.synthesize(c, basis, grid),
            lambda c: matrix @ c @ matrix.T * nodes,
            [c],
            torch.float64,
            "cpu",
        )
    assert taken == {path}


@pytest.mark.parametrize("name", ["haar", "db2", "sym4"])
def test_continuous_wavelets_are_the_limit_of_the_discrete_ones(name):
    basis, identity = Wavelet(8, name), torch.eye(8, dtype=torch.float64)[None]
    dyadic, other = fh.Grid(4096, rule="left"), fh.Grid(4096, rule="midpoint")
    values = fh.synthesize(identity, basis, other)
    assert fh.norm(values - fh.synthesize(identity, basis, dyadic), other) < 0.05
    assert_close(fh.analyze(values, basis, other), identity, 2e-3)


def test_non_contiguous_and_empty_inputs(device):
    basis, grid = Cosine((4, 3)), fh.Grid((9, 6), rule="midpoint")
    u = torch.randn(6, 18, 3, 2, device=device).permute(3, 2, 1, 0)[:, :, ::2]
    assert_close(fh.analyze(u, basis), oracles.analyze(u.cpu().double(), basis, grid))
    assert_close(fh.analyze(u._neg_view(), basis), -oracles.analyze(u.cpu().double(), basis, grid))
    for leading in ((0, 3), (2, 0)):
        empty = torch.zeros(*leading, 9, 6, device=device, requires_grad=True)
        out = fh.synthesize(fh.analyze(empty, basis), basis, grid)
        assert out.shape == torch.autograd.grad(out.sum(), empty)[0].shape == empty.shape


def test_nan_stays_in_its_sample(device):
    u = torch.randn(3, 2, 19, 21, device=device)
    u[1, 0, 4, 4] = math.nan
    bad = fh.analyze(u, Fourier((6, 6))).isnan().flatten(2).any(2)
    assert bad.nonzero().tolist() == [[1, 0]]
