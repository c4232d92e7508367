"""A transformer's whole block as one op, against the formulas on every instruction set."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fredholm as fh
from fredholm.ops.dispatch import backend
from fredholm.ops.partition.block import slice_block
from oracles import assert_close, assert_matches
from slice_oracles import block as oracle


def ours(weights, u, *parameters):
    return slice_block(u, weights.to(u), *parameters)[0]


def inputs(batch, heads, slices, width, points):
    channels = heads * width
    return [
        torch.randn(batch, channels, points),
        torch.randn(heads, slices, width + 1) / width**0.5,
        torch.randn(5, channels, channels) / channels**0.5,
        torch.randn(4, channels),
        torch.randn(3 * width, width) / width**0.5,
    ]


def compare(sizes, meshes, dtype):
    weights = torch.rand(meshes, sizes[-1])
    functions = [lambda *args, f=f: f(weights, *args) for f in (ours, oracle)]
    tolerance = 1e-4 if dtype == torch.float32 else 1e-11
    assert assert_matches(*functions, inputs(*sizes), dtype, "cpu", tolerance) == {"native"}


@pytest.mark.parametrize("device", backend.module.instruction_sets(), indirect=True)
@settings(max_examples=12)
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([2, 7, 16, 33]),
    st.sampled_from([3, 8, 17]),
    st.sampled_from([3, 63, 64, 131]),
    st.booleans(),
)
def test_values_and_gradients(device, dtype, batch, heads, slices, width, points, is_shared):
    torch.manual_seed(0)
    compare((batch, heads, slices, width, points), 1 if is_shared else batch, dtype)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("batch", [1, 3])
def test_threads_share_a_sample_and_repeat(batch, count, threads, dtype):
    threads(count)
    compare((batch, 2, 5, 8, 4500), batch, dtype)
    given = [torch.rand(1, 4500), *inputs(batch, 2, 5, 8, 4500)]
    assert torch.equal(ours(*given), ours(*given))


def test_the_weights_and_the_sums_have_gradients_too():
    given = [t.double() for t in (torch.rand(1, 9), *inputs(2, 2, 3, 2, 9))]
    assert_matches(ours, oracle, given, torch.float64, "cpu")
    weights, u, *parameters = given
    assert torch.autograd.gradcheck(
        lambda v: slice_block(v, weights, *parameters), u.requires_grad_(), fast_mode=True
    )


def test_nan_stays_in_its_sample():
    u, *parameters = inputs(3, 2, 5, 4, 70)
    weights, clean = torch.rand(1, 70), u.clone().requires_grad_()
    u[1, 0, -1] = math.nan
    outs = [ours(weights, v, *parameters) for v in (u.requires_grad_(), clean)]
    for out in outs:
        out.sum().backward()
    assert torch.equal(outs[0][::2], outs[1][::2]) and torch.equal(u.grad[::2], clean.grad[::2])


def test_a_path_that_is_forced_before_backward_is_taken():
    u, *parameters = inputs(1, 2, 5, 4, 20)
    out = ours(torch.rand(1, 20), u.requires_grad_(), *parameters).sin().sum()
    expected = torch.autograd.grad(out, u, retain_graph=True)[0]
    with fh.force_path("reference"), fh.record_paths() as taken:
        assert_close(torch.autograd.grad(out, u)[0], expected)
    assert {path for _, path in taken} == {"reference"}
