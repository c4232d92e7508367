"""Building domains, and searching in them."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fredholm as fh

from ..case import Case
from .rows import Draw, Rows, versus

rows = Rows()


@rows.add("Grid points", (256, 500_000), channels=(1,))
def _grid(d: Draw) -> Case:
    def other() -> Tensor:
        axis = torch.linspace(0, 1, d.side, dtype=torch.float64)
        return torch.stack(torch.meshgrid(axis, axis, indexing="ij"), 2).view(-1, 2)

    return versus(lambda: d.grid("trapezoid").points, "meshgrid", other)


@rows.add("Sphere weights", (300, 500_000), channels=(1,), peer="scipy")
def _sphere(d: Draw) -> Case:
    from scipy.special import roots_legendre

    rings, count = d.sphere().shape

    def other() -> Tensor:
        return torch.from_numpy(roots_legendre(rings)[1] * 2 * torch.pi / count).repeat_interleave(
            count
        )

    return versus(lambda: d.sphere().weights.flatten(), "SciPy", other)


@rows.add("Points from triangles", (200, 200_000), channels=(1,))
def _from_mesh(d: Draw) -> Case:
    n = d.side
    x = d.here(d.grid("trapezoid").points) + d.rand(n * n, 2) / (4 * n)
    corners = torch.arange(n * n, device=d.device).view(n, n)[:-1, :-1].reshape(-1, 1, 1)
    cells = (corners + corners.new_tensor([[0, n, 1], [1, n, n + 1]])).flatten(0, 1)

    def other() -> Tensor:
        first = x[cells[:, 0]]
        a, b = x[cells[:, 1]] - first, x[cells[:, 2]] - first
        areas = (a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]).abs() / 6
        return x.new_zeros(len(x)).index_add_(0, cells.flatten(), areas.repeat_interleave(3))

    return versus(lambda: fh.Points.from_mesh(x, cells).weights, "index_add", other, does_less=True)


@rows.add("Points from samples", (200, 20_000), channels=(1,), peer="scipy")
def _from_samples(d: Draw) -> Case:
    from scipy.spatial import Voronoi

    x = d.rand(d.nodes, 2)
    return versus(
        lambda: fh.Points.from_samples(x, (0, 1)).weights,
        "SciPy's Voronoi",
        lambda: torch.from_numpy(Voronoi(x.numpy()).vertices),
        does_less=True,
    )


@rows.add("collate 8 meshes", (100, 50_000))
def _collate(d: Draw) -> Case:
    meshes = [d._replace(nodes=d.nodes + i).cloud() for i in range(8)]
    samples = [(d.function(mesh, 1)[0], mesh) for mesh in meshes]
    columns = list(zip(*[(u.T, mesh.points, mesh.weights) for u, mesh in samples], strict=True))
    return versus(
        lambda: fh.collate(samples)[0],
        "pad_sequence",
        lambda: [pad_sequence(list(own), batch_first=True) for own in columns][0].mT,  # noqa: RUF015
    )


@rows.add(
    "find_neighbors, the 10 nearest in that dimension",
    (200, 100_000),
    channels=(2, 3),
    peer="scipy",
)
def _nearest(d: Draw) -> Case:
    from scipy.spatial import cKDTree

    x, workers = (mesh := d.cloud(d.channels)).points.numpy(), torch.get_num_threads()
    return versus(
        lambda: fh.find_neighbors(fh.Points(mesh.points.clone(), mesh.weights), count=10).indices,
        "cKDTree",
        lambda: torch.from_numpy(cKDTree(x).query(x, 10, workers=workers)[1]),
        same=False,
    )


@rows.add("find_neighbors, the 10 nearest in that high dimension", (200, 5000), channels=(24, 784))
def _nearest_wide(d: Draw) -> Case:
    x = (mesh := d.cloud(d.channels)).points

    def other() -> Tensor:
        return torch.cat([torch.cdist(own, x).topk(10, largest=False)[1] for own in x.split(512)])

    return versus(
        lambda: fh.find_neighbors(mesh, count=10).indices, "cdist and topk", other, same=False
    )


@rows.add(
    "find_neighbors within a radius, in that dimension",
    (200, 200_000),
    channels=(2, 3),
    peer="scipy",
)
def _within(d: Draw) -> Case:
    from scipy.spatial import cKDTree

    mesh, radius = d.cloud(d.channels), (6 / d.nodes) ** (1 / d.channels)

    def other() -> Tensor:
        tree = cKDTree(mesh.points.numpy())
        return torch.from_numpy(tree.query_pairs(radius, output_type="ndarray"))

    return versus(lambda: fh.find_neighbors(mesh, radius).indices, "cKDTree", other, same=False)


@rows.add("Neighbors from that many edges a node", (200, 100_000), channels=(16,))
def _from_edges(d: Draw) -> Case:
    mesh, edges = d.cloud(), torch.randint(d.nodes, (2, d.channels * d.nodes), device=d.device)

    def other() -> Tensor:
        edges[1].bincount(minlength=d.nodes).cumsum(0)
        return edges[0, edges[1].argsort(stable=True)]

    return versus(
        lambda: fh.Neighbors.from_edges(edges, mesh).indices, "argsort", other, same=False
    )


@rows.add("Patches, split and blend", (400, 200_000))
def _patches(d: Draw) -> Case:
    u = d.function(mesh := d.cloud(), 1)
    patches = fh.Patches(mesh, 16)
    parts = patches.split(u)[1]
    members = fh.find_neighbors(
        mesh, query=fh.Points(parts.points.flatten(0, 1), parts.weights.flatten()), count=1
    )
    taken, shares = members.indices, d.rand(len(members.indices))

    def other() -> Tensor:
        return torch.zeros_like(u).index_add_(2, taken, u.index_select(2, taken) * shares)

    ours = partial(patches.split, u)
    return versus(lambda: patches.blend(ours()[0]), "index_add", other, same=False)
