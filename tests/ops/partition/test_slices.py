"""Pooling, spreading and normalising, against their formulas on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fredholm as fh
import slice_oracles
from fredholm.ops.dispatch import backend
from fredholm.ops.partition.slices import pool, spread
from fredholm.ops.pointwise import products
from fredholm.ops.pointwise.channels import mapped, normalised
from oracles import assert_close, assert_matches


def both(pooling, spreading):
    def call(keys, matrix, values, weights):
        sums = pooling(keys, matrix, values, weights)
        return spreading(keys, matrix, sums[..., :-1].sin() + sums[..., -1:])

    return call


def ours(precision="float32"):
    return both(lambda *args: pool(*args, precision), lambda *args: spread(*args, precision))


ORACLE = both(slice_oracles.pool, slice_oracles.spread)


def inputs(batch, heads, slices, key_width, value_width, points, meshes):
    return [
        torch.randn(batch, heads, key_width, points),
        torch.randn(heads, slices, key_width + 1) / key_width**0.5,
        torch.randn(batch, heads, value_width, points),
        torch.rand(meshes, points) * 4 / points,
    ]


@settings(max_examples=10)
@given(
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([2, 7, 16, 33]),
    st.sampled_from([1, 7, 8, 17]),
    st.sampled_from([1, 8, 16]),
    st.sampled_from([3, 63, 64, 131]),
    st.booleans(),
)
def test_values_and_gradients(
    device, dtype, batch, heads, slices, key_width, value_width, points, is_shared
):
    torch.manual_seed(0)
    given = inputs(batch, heads, slices, key_width, value_width, points, 1 if is_shared else batch)
    taken = assert_matches(ours(), ORACLE, given, dtype, device)
    is_large = dtype == torch.float64 and slices + key_width + value_width > 24  # for a small card
    assert taken == {"native"} or (is_large and backend.name_for(given[0].to(device)) == "cuda")


def test_one_long_head_is_cut_into_parts_and_repeats(device, dtype):
    given = inputs(1, 1, 5, 3, 2, 2500, 1)
    assert assert_matches(ours(), ORACLE, given, dtype, device) == {"native"}
    given = [t.to(device, dtype) for t in given]
    assert torch.equal(ours()(*given), ours()(*given))


def test_strided_arguments_and_huge_logits(device):
    keys, matrix, values, weights = inputs(2, 2, 9, 4, 4, 70, 2)
    given = [(300 * keys).mT.contiguous().mT, matrix, values[:1].expand(2, -1, -1, -1), weights]
    assert_close(ours()(*[t.to(device) for t in given]), ORACLE(*[t.double() for t in given]), 1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("sizes", [(2, 2, 48, 16, 16, 150, 1), (1, 3, 19, 5, 9, 70, 1)])
def test_tensor_cores_round_a_little(sizes, precision, emulation):
    given = inputs(*sizes)
    assert assert_matches(ours(precision), ORACLE, given, torch.float32, "cpu", 1e-2) == {"native"}
    assert not torch.equal(ours(precision)(*given), ours()(*given))


def test_a_head_beyond_shared_memory_takes_products(emulation):
    taken = assert_matches(ours(), ORACLE, inputs(1, 1, 700, 30, 30, 9, 1), torch.float32, "cpu")
    assert backend.instruction_set == "cuda" and taken == {"matmul"}


@pytest.mark.parametrize("path", ["matmul", "reference"])
@pytest.mark.parametrize("meshes", [1, 3])
def test_the_paths_in_torch(path, meshes, where, dtype, monkeypatch):
    monkeypatch.setitem(products.CHUNK_NUMBERS, where, 900)
    with fh.force_path(path):
        taken = assert_matches(ours(), ORACLE, inputs(3, 2, 5, 3, 4, 130, meshes), dtype, where)
    assert taken == {path}


def test_a_million_points_lose_no_digits():
    keys, matrix, values, weights = inputs(1, 1, 4, 2, 2, 10**6, 1)
    given = (keys, matrix, values.abs(), weights)
    assert_close(pool(*given, "float32"), slice_oracles.pool(*[t.double() for t in given]), 1e-6)


@pytest.mark.parametrize("shape", [(1, 2, 1), (2, 13, 37), (1, 40, 1100)])
def test_normalisation(shape, device, dtype):
    u = 3 * torch.randn(shape) + 10
    assert assert_matches(
        normalised,
        slice_oracles.normalised,
        [u],
        dtype,
        device,
        1e-4 if dtype == torch.float32 else None,
    ) == {"native"}


def test_a_map_over_channels(where, dtype):
    given = [torch.randn(2, 50, 5).mT, torch.randn(3, 5)]
    assert_matches(lambda *args: mapped(*args, "float32"), lambda u, w: w @ u, given, dtype, where)
