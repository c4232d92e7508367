"""Small meshes, with their nodes in VTK's order."""

import math
import string

import torch
from scipy import spatial

SQUARE = torch.tensor([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]).double()
# Each word is a node, and each of its digits is twice a coordinate.
_NODES = {
    "line": "0 2 1",
    "triangle": "00 20 02 10 11 01",
    "quad": "00 20 22 02 10 21 12 01 11",
    "tetra": "000 200 020 002 100 110 010 001 101 011",
    "hexahedron": "000 200 220 020 002 202 222 022 100 210 120 010 102 212 122 012 "
    "001 201 221 021 011 211 101 121 110 112 111",
    "wedge": "000 200 020 002 202 022 100 110 010 102 112 012 001 201 021 101 111 011",
    "pyramid": "000 200 220 020 002 100 210 120 010 001 101 111 011 110",
}
KINDS = {
    **{"line": 2, "triangle": 3, "quad": 4, "tetra": 4, "hexahedron": 8, "wedge": 6, "pyramid": 5},
    **{"line3": 3, "triangle6": 6, "quad8": 8, "quad9": 9, "tetra10": 10, "wedge15": 15},
    **{"wedge18": 18, "hexahedron20": 20, "hexahedron27": 27, "pyramid13": 13, "pyramid14": 14},
}


def shape_of(kind):
    return kind.rstrip(string.digits)


def one_cell(kind):
    """The vertices and the cells of a mesh of one cell in the unit box."""
    words = _NODES[shape_of(kind)].split()[: KINDS[kind]]
    nodes = torch.tensor([[int(digit) / 2 for digit in word] for word in words]).double()
    if shape_of(kind) == "pyramid":
        nodes[:, :2] += nodes[:, 2:] / 2  # the apex lies above the middle
    return nodes, {kind: torch.arange(len(nodes))[None]}


def polygon(count):
    """In the unit circle, anticlockwise."""
    angles, numbers = torch.arange(count).double() * (2 * math.pi / count), torch.arange(count)
    return torch.stack([angles.cos(), angles.sin()], 1), torch.stack([numbers, numbers.roll(-1)], 1)


def sphere(count):
    """Evenly spread unit vectors, and triangles that face both ways."""
    z = 1 - (2 * torch.arange(count).double() + 1) / count
    angles, radii = torch.arange(count).double() * math.pi * (3 - 5**0.5), (1 - z**2).sqrt()
    vertices = torch.stack([radii * angles.cos(), radii * angles.sin(), z], 1)
    return vertices, torch.from_numpy(spatial.ConvexHull(vertices).simplices).long()
