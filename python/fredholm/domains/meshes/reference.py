"""The shape of each reference cell, for finding places in it and reading values there."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .elements import ELEMENTS


class Outline(NamedTuple):
    """As csrc/mesh/args.h describes them, with three coordinates."""

    exponents: Tensor
    faces: Tensor
    walls: Tensor


@functools.cache
def outline(kind: str) -> Outline:
    element = ELEMENTS[kind]
    m, corners = element.dimension, element.places[: element.corners].numpy()
    lifted, walls = np.c_[corners, np.ones(len(corners))], {}
    for some in itertools.combinations(lifted, m):
        wall = np.linalg.svd(np.array(some))[2][-1]
        wall = -wall if wall @ lifted.mean(0) > 0 else wall
        if (lifted @ wall < 1e-9).all():
            walls[frozenset(np.flatnonzero(lifted @ wall > -1e-9))] = wall
    groups = (some for count in range(m + 1) for some in itertools.combinations(walls, count))
    everything = frozenset(range(len(corners)))
    parts = [own for own in dict.fromkeys(everything.intersection(*g) for g in groups) if own]
    faces = np.zeros((len(parts), 4, 3))
    for face, own in zip(faces, parts, strict=True):
        face[0, :m] = corners[sorted(own)].mean(0)
        _, sizes, ways = np.linalg.svd(corners[sorted(own)] - face[0, :m], full_matrices=False)
        face[1 : 1 + (sizes > 1e-9).sum(), :m] = ways[sizes > 1e-9]
    return Outline(
        torch.nn.functional.pad(element.exponents, (0, 3 - m)),
        torch.from_numpy(faces),
        torch.from_numpy(np.insert(np.array([*walls.values()]), [m] * (3 - m), 0, 1)),
    )


def shape_functions(kind: str, places: Tensor) -> Tensor:
    """From (..., dimension) to (..., nodes)."""
    element = ELEMENTS[kind]
    return _monomials(places, element.exponents) @ element.coefficients.to(places)


def shape_slopes(kind: str, places: Tensor) -> Tensor:
    """From (..., dimension) to (..., dimension, nodes)."""
    element = ELEMENTS[kind]
    exponents, steps = element.exponents, torch.eye(element.dimension, dtype=torch.int64)
    rows = [_monomials(places, exponents - s) * (exponents @ s).to(places) for s in steps]
    return torch.stack(rows, -2) @ element.coefficients.to(places)


def linear_weights(kind: str, places: Tensor) -> Tensor:
    """`shape_functions` that are never negative: on a higher order, linear between near nodes."""
    if ELEMENTS[kind].order == 1:
        weights = shape_functions(kind, places)
    else:
        nodes, inverses = (t.to(places.device) for t in _small_simplices(kind))
        lifted = torch.nn.functional.pad(places, (0, 1), value=1)
        own = torch.einsum("qa,sab->qsb", lifted.detach(), inverses).amin(2).argmax(1)
        shares = (lifted[:, None] @ inverses[own])[:, 0]
        weights = places.new_zeros(len(places), ELEMENTS[kind].nodes).scatter(1, nodes[own], shares)
    # What rounding leaves of a 0 goes, but its derivative stays.
    return weights - weights.detach() * (weights < 1e-12)


@functools.cache
def _small_simplices(kind: str) -> tuple[Tensor, Tensor]:
    from scipy.spatial import Delaunay  # which takes a while to import

    places = ELEMENTS[kind].places.numpy()
    if places.shape[1] == 1:
        nodes = np.lib.stride_tricks.sliding_window_view(places[:, 0].argsort(), 2)
    else:
        nodes = Delaunay(places).simplices
    lifted = np.c_[places, np.ones(len(places))][nodes]
    is_solid = np.abs(np.linalg.det(lifted)) > 1e-9
    return torch.tensor(nodes[is_solid]).long(), torch.from_numpy(np.linalg.inv(lifted[is_solid]))


def _monomials(places: Tensor, exponents: Tensor) -> Tensor:
    """By products, which have every derivative at 0. At a pyramid's apex, 0 / 0 has the limit 0."""
    result: Tensor | float = 1.0
    for x, own in zip(places.unbind(-1), exponents.T, strict=True):
        powers, lowest = [torch.ones_like(x)], min(0, int(own.min()))
        for _ in range(int(own.max())):
            powers.append(powers[-1] * x)
        for _ in range(-lowest):
            powers.insert(0, powers[0] / x.where(x.abs() > 1e-30, 1))
        result = result * torch.stack(powers, -1)[..., own - lowest]
    assert isinstance(result, Tensor)
    return result
