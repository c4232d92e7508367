"""Meshes that are hard for a fit, and exact derivatives on them."""

import math

import torch

import fredholm as fh


def bare(points):
    return fh.Points(points, points.new_full(points.shape[:-1], 1 / points.shape[-2]))


def quads(rows, columns, *, closed=False):
    """Of a tensor product of nodes. A closed one joins its last row to its first."""
    nodes = torch.arange(rows * columns).view(rows, columns)
    nodes = torch.cat([nodes, nodes[:1]]) if closed else nodes
    corners = (nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:])
    return torch.stack(corners, -1).view(-1, 4)


def triangles(rows, columns, *, closed=False):
    cells = quads(rows, columns, closed=closed)
    return torch.cat([cells[:, :3], cells[:, [0, 2, 3]]])


def angles(count):
    return torch.arange(count).double() * (2 * math.pi / count)


def layers(count):
    """The first is a thousandth of 0.02 high, and each further one a fifth higher."""
    return 1e-4 * (1.2 ** torch.arange(count).double() - 1)


def exact(function, points):
    """The values, the gradient and the Laplacian, shaped as the library's for one function."""
    x = points.double().clone().requires_grad_()
    u = function(*x.unbind(1))
    (slopes,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    rows = [
        torch.autograd.grad(one.sum() + 0 * x.sum(), x, retain_graph=True)[0] for one in slopes.T
    ]
    laplacian = sum(row[:, k] for k, row in enumerate(rows))
    return [t.detach()[None, None] for t in (u, slopes.T, laplacian)]


def error(found, expected):
    return float((found.detach().cpu().flatten() - expected.flatten()).norm() / expected.norm())


def extruded(points, cells, heights):
    """Hexahedra over plane quadrilaterals."""
    count = len(points)
    x = torch.cat([torch.nn.functional.pad(points, (0, 1), value=z) for z in heights.tolist()])
    each = [torch.cat([cells, cells + count], 1) + k * count for k in range(len(heights) - 1)]
    return fh.Points.from_mesh(x, {"hexahedron": torch.cat(each)})
