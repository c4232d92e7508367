"""A grid's local cubics at scattered points."""

import pytest
import torch

import fredholm as fh
from fredholm.ops.dispatch.registration import REVISION
from oracles import assert_close, assert_matches

SHAPES = [(9,), (1,), (7, 30), (2, 3), (5, 3, 6), (4, 5, 4, 6), (4, 2, 4, 2, 5)]


def polynomial(x, shape):
    """Of the highest degree that each axis resolves."""
    return (x + 0.3).pow(x.new_tensor(shape).clamp(max=4) - 1).prod(-1)


@pytest.mark.parametrize("meshes", [(), (2,)])
@pytest.mark.parametrize("shape", SHAPES)
def test_they_are_exact_for_cubics_and_equal_their_twin(shape, meshes, dtype, device):
    grid, x = fh.Grid(shape, rule="midpoint"), torch.rand(*meshes, 600, len(shape)).to(dtype)
    query = fh.Points(x, torch.ones_like(x[..., 0]))
    u = polynomial(grid.points, shape).view(shape).expand(2, 3, *shape)
    found = fh.resample(u.to(device, dtype), grid, query.to(device))
    assert_close(found, polynomial(x.double(), shape)[..., None, :].expand(2, 3, -1))
    taken = assert_matches(
        lambda v: fh.resample(v, grid, query.to(device)),
        fh.force_path("reference")(lambda v: fh.resample(v, grid, query)),
        [torch.randn_like(u)],
        dtype,
        device,
    )
    assert taken == {"native" if len(shape) <= 4 else "reference"}


def test_opcheck():
    x, places = torch.rand(1, 2, 5, 6, requires_grad=True), torch.rand(1, 2, 3, requires_grad=True)
    call = (x, torch.randint(2, (1, 2, 3)), places, [5, 6], False, REVISION)
    torch.library.opcheck(torch.ops.fredholm.cubics.default, call)
