"""The band matrix along an axis, on each arrangement that its kernels tell apart."""

import pytest
import torch

import fredholm as fh
from fredholm.ops.dispatch.registration import REVISION
from fredholm.ops.grids.band import along
from oracles import assert_close


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 150, 1), (2, 5, 1), (19, 37, 1), (3, 9, 5), (2, 30, 301)])
def test_it_and_its_transpose_equal_the_matrix(shape, dtype, where):
    indices, weights = torch.randint(shape[1] - 4, (131,)), torch.randn(131, 5, dtype=dtype)
    matrix = weights.new_zeros(131, shape[1]).scatter(
        1, indices[:, None] + torch.arange(5), weights
    )
    u = torch.randn(shape, dtype=dtype).to(where).requires_grad_()
    with fh.record_paths() as taken:
        out = along(u, 1, indices.to(where), weights.to(where))
        (pulled,) = torch.autograd.grad(out, u, out)
    assert {op for op, _ in taken} == {"band"}
    assert_close(out.cpu(), matrix @ u.cpu(), 1e-5)
    assert_close(pulled.cpu(), matrix.T @ out.cpu(), 1e-5)


def test_opcheck():
    x, indices = torch.rand(2, 6, 3, requires_grad=True), torch.tensor([0, 2, 3, 3])
    call = (x, indices, torch.rand(4, 3), 6, False, REVISION)
    torch.library.opcheck(torch.ops.fredholm.band.default, call)
