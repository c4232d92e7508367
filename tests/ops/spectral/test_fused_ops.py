"""The per-mode product, the fused layer and the pointwise network, against autograd in float64."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import oracles
from fredholm.ops.pointwise.mlp import mlp
from fredholm.ops.spectral.block import Block, block
from fredholm.ops.spectral.layer import layer
from fredholm.ops.spectral.mix import mix
from fredholm.ops.spectral.sampling import grid_spec
from oracles import ACTIVATIONS, assert_close, assert_matches, linear


@given(st.tuples(*[st.integers(1, 11)] * 3, st.integers(1, 70)), st.tuples(*[st.booleans()] * 3))
def test_mix(device, dtype, sizes, flags):
    rows, depth, columns, modes = sizes
    parts = (2,) if flags[0] else ()

    def oracle(a, b):
        if not flags[0]:
            return torch.einsum("prk,rqk->pqk", a, b)
        a, b = (
            torch.complex(x[..., 0], -x[..., 1] if conj else x[..., 1])
            for x, conj in zip((a, b), flags[1:], strict=True)
        )
        return torch.view_as_real(torch.einsum("prk,rqk->pqk", a, b))

    inputs = [torch.randn(rows, depth, modes, *parts), torch.randn(depth, columns, modes, *parts)]
    ours = functools.partial(mix, is_complex=flags[0], conj_a=flags[1], conj_b=flags[2])
    assert assert_matches(ours, oracle, inputs, dtype, device) == {"native"}
    with fh.force_path("matmul"):
        assert assert_matches(ours, oracle, inputs, dtype, device) == {"matmul"}


def test_mix_takes_any_strides(device):
    a = torch.randn(1, 4, 6, 10, device=device).expand(3, -1, -1, -1)[..., ::2]
    b = torch.randn(5, 4, 6, 5, device=device).transpose(0, 1)
    assert_close(
        mix(a, b, is_complex=False), torch.einsum("pr...,rq...->pq...", a.double(), b.double())
    )


def check_layer(basis, grid, channels, activation, dtype, device, batch=2):
    spec = grid_spec(basis._key, grid, grid._box, "evaluate") if basis else ""
    width = channels[1]
    term = torch.randn(batch, width, *(basis or grid).shape) / math.sqrt(
        math.prod(basis.shape) if basis else 1
    )
    inputs = [
        torch.randn(batch, channels[0], *grid.shape),
        torch.randn(width, channels[0]) / channels[0] ** 0.5,
        torch.randn(width),
        term,
    ]

    def oracle(u, weight, bias, term):
        return ACTIVATIONS[activation](
            linear(u, weight, bias) + (oracles.synthesize(term, basis, grid) if basis else term)
        )

    return assert_matches(
        lambda *t: layer(*t, spec, activation, 0.2, "float32"), oracle, inputs, dtype, device
    )


@given(st.data())
def test_layer(device, dtype, data):
    rank = data.draw(st.integers(1, 3))
    shape = [data.draw(st.integers(1, [420, 40, 9][rank - 1])) for _ in range(rank)]
    family = data.draw(
        st.sampled_from([fh.bases.Fourier, fh.bases.Cosine, fh.bases.Legendre, None])
    )
    basis = family and family([data.draw(st.integers(1, 8)) for _ in range(rank)])
    grid = fh.Grid(shape, rule=data.draw(st.sampled_from(["left", "midpoint"])))
    channels = data.draw(st.tuples(st.integers(1, 20), st.integers(1, 20)))
    with fh.force_path("native"):
        assert check_layer(basis, grid, channels, "gelu", dtype, device) == {"native"}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("shape", [(191,), (193,), (256,), (257,), (1000,), (3, 385), (33, 64)])
def test_layer_tile_edges_and_rows_shared_by_threads(threads, count, shape):
    threads(count)
    for basis in (fh.bases.Fourier([6] * len(shape)), fh.bases.Legendre([5] * len(shape))):
        check_layer(
            basis, fh.Grid(shape, rule="left"), (33, 17), "silu", torch.float32, "cpu", batch=1
        )


@pytest.mark.parametrize("path", ["fft", "matmul", "reference"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layer_on_other_paths(path, activation):
    with fh.force_path(path):
        grid = fh.Grid((9, 8), rule="left")
        assert check_layer(
            fh.bases.Fourier((4, 6)), grid, (3, 4), activation, torch.float64, "cpu"
        ) == {path}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(device, dtype, activation):
    z = torch.cat(
        [torch.linspace(-12, 12, 2000), torch.tensor([-1e4, -100, -40, 0, 1e-20, 40, 100, 1e4])]
    ).to(dtype)
    exact = z.double().clone().requires_grad_()
    z = z.to(device).requires_grad_()
    ones = torch.ones(1, 1, dtype=dtype, device=device)

    def run(z):
        return layer(
            z[None, None],
            ones,
            0 * ones[0],
            torch.zeros_like(z)[None, None],
            "",
            activation,
            0.2,
            "float32",
        )[0, 0]

    out, expected = run(z), ACTIVATIONS[activation](exact)
    eps = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(out.double().cpu(), expected, rtol=eps, atol=eps)
    slopes = (
        torch.autograd.grad(y.sum(), x)[0].double().cpu() for y, x in ((out, z), (expected, exact))
    )
    torch.testing.assert_close(*slopes, rtol=0, atol=8 * eps)
    assert run(z * math.nan).isnan().all()


def check_mlp(sizes, points, activation, dtype, device):
    inputs, hidden, outputs = sizes
    tensors = [
        torch.randn(2, inputs, points),
        torch.randn(hidden, inputs) / inputs**0.5,
        torch.randn(hidden),
        torch.randn(outputs, hidden),
        torch.randn(outputs),
    ]

    def oracle(u, w1, b1, w2, b2):
        return linear(ACTIVATIONS[activation](linear(u, w1, b1)), w2, b2)

    return assert_matches(
        lambda *t: mlp(*t, activation, 0.2, "float32"), oracle, tensors, dtype, device
    )


@given(
    st.tuples(st.integers(1, 35), st.integers(1, 70), st.integers(1, 35)),
    st.integers(1, 200),
    st.sampled_from(["gelu", "tanh"]),
)
def test_mlp(device, dtype, sizes, points, activation):
    assert check_mlp(sizes, points, activation, dtype, device) == {"native"}


@pytest.mark.parametrize("path", ["matmul", "reference"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp_on_other_paths(path, activation):
    with fh.force_path(path):
        assert check_mlp((3, 5, 2), 11, activation, torch.float64, "cpu") == {path}


def check_block(basis, grid, sizes, activations, dtype, device, *, is_gated):
    channels, hidden, out = (sizes[2], *sizes[1:]) if is_gated else sizes
    spec = grid_spec(basis._key, grid, grid._box, "evaluate")
    shapes = [(2, channels, *grid.shape), (out, channels), (out,), (2, out, *basis.shape)]
    shapes += [(hidden, out), (hidden,), (out, hidden), (out,), (out,) if is_gated else shapes[1]]
    first, middle, last = (ACTIVATIONS[name] for name in activations)

    def oracle(u, weight, bias, term, w1, b1, w2, b2, skip):
        inner = first(linear(u, weight, bias) + oracles.synthesize(term, basis, grid))
        skipped = linear(u, skip.diag() if is_gated else skip, 0)
        return last(skipped + linear(middle(linear(inner, w1, b1)), w2, b2))

    def ours(*tensors):
        return block(Block(*tensors, spec, " ".join(activations), [0.2] * 3), "float32")

    return assert_matches(ours, oracle, [torch.randn(shape) / 3 for shape in shapes], dtype, device)


@given(st.data())
def test_block(device, dtype, data):
    shape = data.draw(st.sampled_from([(1,), (63,), (65,), (191,), (257,), (7, 9), (3, 385)]))
    family = data.draw(st.sampled_from([fh.bases.Fourier, fh.bases.Legendre]))
    sizes = data.draw(st.tuples(*[st.integers(1, 20)] * 3))
    activations = data.draw(st.tuples(*[st.sampled_from(["gelu", "identity", "tanh"])] * 3))
    problem = (family([4] * len(shape)), fh.Grid(shape, rule="left"), sizes, activations)
    assert check_block(*problem, dtype, device, is_gated=data.draw(st.booleans())) == {"native"}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_block_with_each_activation_and_many_modes(activation):
    problem = (fh.bases.Fourier(511), fh.Grid(512, rule="left"), (3, 2, 4), [activation] * 3)
    assert check_block(*problem, torch.float64, "cpu", is_gated=False) == {"fft"}


def test_more_channels_than_shared_memory_holds(device):
    check_mlp((2, 700, 3), 5, "gelu", torch.float32, device)
    check_layer(
        fh.bases.Cosine(3), fh.Grid(5, rule="midpoint"), (2, 700), "gelu", torch.float32, device
    )


def test_weight_gradients_keep_float32_accuracy_and_repeat():
    u = 1 + torch.rand(1, 2, 2_000_000)
    weight, bias = torch.eye(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    first, second = (
        torch.autograd.grad(layer(u, weight, bias, u, "", "relu", 0.0, "float32"), weight, u)[0]
        for _ in range(2)
    )
    assert_close(first, u[0].double() @ u[0].double().T, 1e-6)
    assert torch.equal(first, second)
