"""Normals, numpy input, and batches of unequal meshes."""

import collections
import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import fredholm as fh


def cloud(count, bounds=(0, 1)):
    normals = torch.nn.functional.normalize(torch.randn(count, 2), dim=1)
    return fh.Points(torch.rand(count, 2), torch.rand(count) / count, bounds, normals=normals)


def polyline(count):
    segments = torch.arange(count).unfold(0, 2, 1)
    return fh.Points.from_mesh(torch.rand(count, 2), segments, (0, 1))


def assert_same(mesh, other):
    assert mesh.bounds == other.bounds
    assert_close(pytree.tree_leaves(mesh), pytree.tree_leaves(other), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", "<f2", np.longdouble, ">i4", "u1"])
def test_points_copy_any_real_array(dtype):
    array = np.array([[0, 1], [1, 0], [2, 3]], dtype=dtype)
    view = array[::-1]
    view.flags.writeable = False
    mesh = fh.Points(view, view[:, 1], normals=np.array([[0, 1]] * 3, dtype=dtype))
    array[:] = 7
    assert mesh.points.tolist() == [[2, 3], [1, 0], [0, 1]] and mesh.weights.tolist() == [3, 0, 1]
    assert mesh.points.dtype == (torch.float32 if str(dtype)[1:] in "f4f2" else torch.float64)
    assert mesh.normals.dtype == mesh.points.dtype


def test_masked_coordinates_are_missing():
    points = np.ma.masked_greater(np.array([[0.0], [9e36]]), 1)
    with pytest.raises(ValueError, match=r"points contains \[nan\]"):
        fh.Points(points, np.ones(2))


def test_only_points_with_normals_have_a_third_leaf():
    mesh = cloud(5)
    bare = fh.Points(mesh.points, mesh.weights)
    assert bare.normals is None and len(pytree.tree_leaves(bare)) == 2
    assert pytree.tree_map(torch.clone, bare).normals is None
    assert_same(pytree.tree_map(torch.clone, mesh), mesh)
    assert mesh.to(torch.float64).normals.dtype == torch.float64


class Flux(torch.nn.Module):
    def forward(self, mesh):
        return (mesh.weights[..., None] * mesh.normals).sum(-2)


def test_normals_travel_through_transforms():
    meshes = fh.Points.stack([cloud(5), cloud(7)])
    expected = Flux()(meshes)
    assert_close(torch.vmap(Flux())(meshes), expected)
    assert_close(torch.compile(Flux(), backend="eager", fullgraph=True)(meshes), expected)
    assert_close(torch.export.export(Flux(), (meshes,)).module()(meshes), expected)


def test_normals_come_with_a_checkpoint():
    mesh = cloud(9)
    saved = fh.bases.Custom.from_values(torch.randn(2, 9), mesh).state_dict()
    loaded = fh.bases.Custom(2)
    loaded.load_state_dict(saved)
    assert_same(loaded.samples.domain, mesh)


def test_a_stack_gives_what_its_meshes_give_alone():
    meshes = [cloud(count) for count in (30, 50, 41)]
    inputs = [torch.randn(2, *mesh.shape) for mesh in meshes]
    u, batch = fh.collate(list(zip(inputs, meshes, strict=True)))
    model = fh.nn.NeuralOperator(2, 1, 4, fh.bases.Cosine((3, 3)), 2)
    out = model(u, batch)
    for index, (own, mesh) in enumerate(zip(inputs, meshes, strict=True)):
        assert_close(out[index, :, : own.shape[1]], model(own[None], mesh)[0])
        assert_close(batch[index].normals[: own.shape[1]], mesh.normals)


def test_a_stack_is_differentiable():
    points = torch.rand(3, 2, requires_grad=True)
    batch = fh.Points.stack(
        [fh.Points(points, torch.ones(3)), fh.Points(points[:1], points[:1, 0])]
    )
    (batch.points.sum() + batch.weights.sum()).backward()
    assert points.grad.tolist() == [[3, 2], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        np.int64(2),
        torch.tensor(1),
        slice(1, None),
        slice(0, 0),
        [2, 0, 2],
        np.array([2, 1]),
        torch.tensor([True, False, True]),
    ],
    ids=str,
)
def test_a_batch_is_indexed_like_a_tensor(index):
    batch = fh.Points.stack([cloud(count) for count in (4, 6, 5)])
    assert_same(batch[index], pytree.tree_map(lambda t: t[index], batch))


@pytest.mark.parametrize("shape", [(4, 2), (1, 4, 2)])
def test_indexing_keeps_shared_points_shared(shape):
    batch = fh.Points(torch.rand(shape), torch.rand(3, 4))
    assert batch[1:].points is batch.points and batch[1:].weights.shape == (2, 4)
    assert_same(batch[2], fh.Points(batch.points.view(4, 2), batch.weights[2]))
    assert len(list(batch)) == 3


def test_cells_stay_with_their_meshes():
    def sizes(domain):
        return [len(domain[k].cells) for k in range(len(domain.points))]

    batch = fh.collate([{"mesh": polyline(count)} for count in (4, 6, 5)])["mesh"]
    copies = (batch.to(torch.float64), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)))
    assert all(sizes(same) == [3, 5, 4] for same in copies)
    assert len(batch[1].cells) == 5 and sizes(batch[[2, 0]]) == [4, 3]
    assert sizes(batch._of_samples(torch.tensor([1, 1]))) == [5, 5]
    assert sizes(fh.Points.stack([batch[2], batch[:1]])) == [4, 3]


def test_a_move_that_changes_nothing_keeps_the_tensors():
    mesh = cloud(4)
    for moved in (mesh.to("cpu"), mesh.to(torch.float32), mesh.to(torch.float16)):
        assert moved.points is mesh.points and moved.weights is mesh.weights


Sample = collections.namedtuple("Sample", "source target")


def test_collate_pads_each_function_to_its_own_mesh():
    grid = fh.Grid(3, rule="left")
    samples = [
        {
            "pair": Sample((np.ones((2, n), ">f4"), cloud(n)), [torch.ones(m).bool(), cloud(m)]),
            "rest": (torch.ones(3), grid, n, "name"),
        }
        for n, m in ((3, 6), (5, 2))
    ]
    batch = fh.collate(samples)
    for values, mesh in (batch["pair"].source, batch["pair"].target):
        assert (values.view(2, -1, *mesh.shape) == (mesh.weights > 0)[:, None]).all()
    parameters, same, counts, names = batch["rest"]
    assert parameters.shape == (2, 3) and same == grid
    assert counts.tolist() == [3, 5] and list(names) == ["name"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_collate_runs_in_workers(start):
    data = [(torch.randn(1, count), polyline(count)) for count in (4, 6, 5, 9)]
    loader = DataLoader(
        data, batch_size=2, collate_fn=fh.collate, num_workers=1, multiprocessing_context=start
    )
    for (u, mesh), samples in zip(loader, (data[:2], data[2:]), strict=True):
        expected_u, expected = fh.collate(samples)
        assert_close(u, expected_u)
        assert_same(mesh, expected)
        assert len(mesh._cells) == 2


def test_a_loader_pins_every_tensor_of_a_mesh(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.neg)
    batch = fh.Points.stack([polyline(3), polyline(4)])
    (pinned,) = torch.utils.data._utils.pin_memory.pin_memory([batch])
    assert_close(pinned._leaves(), [-t for t in batch._leaves()])
    assert torch.equal(pinned._cells, batch._cells)


@pytest.mark.hardware
def test_pinned_meshes_reach_the_gpu():
    data = [cloud(3), cloud(4)]
    (batch,) = DataLoader(data, batch_size=2, collate_fn=fh.collate, pin_memory=True)
    assert all(t.is_pinned() for t in pytree.tree_leaves(batch))
    assert_same(batch.to("cuda", non_blocking=True).to("cpu"), fh.Points.stack(data))


X, W = torch.rand(3, 2), torch.ones(3)
ERRORS = {
    r"normals has shape \(2, 2\)": lambda: fh.Points(X, W, normals=X[:2]),
    "normals contains a vector of length 2": lambda: fh.Points(
        X, W, normals=torch.eye(2)[[0, 1, 1]] * 2
    ),
    "points is a numpy array of complex": lambda: fh.Points(X.cfloat().numpy(), W),
    "weights must be a torch.Tensor or a numpy array, not list": lambda: fh.Points(X, [1, 1, 1]),
    "domains is empty": lambda: fh.Points.stack([]),
    "domains is a Points": lambda: fh.Points.stack(cloud(3)),
    r"domains\[1\] is a Grid": lambda: fh.Points.stack([cloud(3), fh.Grid(3, rule="left")]),
    r"domains\[1\] has bounds=None": lambda: fh.Points.stack([cloud(3), cloud(3, None)]),
    r"domains\[1\] has normals=None": lambda: fh.Points.stack([cloud(3), fh.Points(X, W, (0, 1))]),
    r"domains\[1\] has dimension=1": lambda: fh.Points.stack([cloud(3), fh.Points(X[:, :1], W)]),
    "a batch of 2 meshes": lambda: fh.Points.stack([fh.Points(X, W.expand(2, 3))]),
    "only a batch of meshes can be indexed": lambda: cloud(3)[0],
    "has one axis": lambda: fh.Points(X, W.expand(2, 3))[:, :2],
    "samples is empty": lambda: fh.collate([]),
    "channels-last": lambda: fh.collate([(torch.ones(n, 2), cloud(n)) for n in (3, 4)]),
    r"meshes have \[3, 4\]": lambda: fh.collate([(torch.ones(n + 1), cloud(n)) for n in (3, 4)]),
    "no mesh to mark": lambda: fh.collate([torch.ones(1, n) for n in (3, 4)]),
    r"samples\[1\] holds 1 entries": lambda: fh.collate([(X, W), (X,)]),
    "A batch has one grid": lambda: fh.collate([fh.Grid(n, rule="left") for n in (3, 4)]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        ERRORS[message]()
