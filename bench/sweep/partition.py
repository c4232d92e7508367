"""Distances and partitions of unity. The nodes count functions, of 256 values in each channel."""

from functools import partial

import torch
from torch import Tensor

import fredholm as fh

from ..case import Case
from .rows import Draw, Rows, versus

rows = Rows()
_FUNCTIONS, _GRID = (16, 1500), fh.Grid(256, rule="midpoint")


def _family(d: Draw) -> tuple[Tensor, Tensor, float]:
    """Functions with three degrees of freedom, centres among them, and a radius that covers."""
    u = torch.tensordot(d.rand(d.nodes, 3), d.randn(3, d.channels, 256), 1).sin()
    chosen, radii = fh.epsilon_net(u, _GRID, count=d.nodes // 4, return_radii=True)
    return u, u[chosen], 1.5 * float(radii[-1])


@rows.add("distances of order {}", _FUNCTIONS, channels=(1, 4), each=("1", "2"))
def _distances(p: str, d: Draw) -> Case:
    u, centers, _ = _family(d)
    other = partial(torch.cdist, u.flatten(1), centers.flatten(1), float(p))
    return versus(
        partial(fh.distances, u, centers, _GRID, norm=float(p)), "cdist", other, does_less=True
    )


@rows.add("{}", _FUNCTIONS, channels=(1, 4), each=("partition_of_unity", "leray_schauder"))
def _hats(name: str, d: Draw) -> Case:
    u, centers, radius = _family(d)

    def other() -> Tensor:
        hats = (16 * radius - torch.cdist(u.flatten(1), centers.flatten(1))).relu_()
        hats /= hats.sum(1, keepdim=True)
        return hats @ centers.flatten(1) if name == "leray_schauder" else hats

    return versus(
        partial(getattr(fh, name), u, centers, _GRID, radius), "cdist", other, does_less=True
    )


@rows.add("blend", _FUNCTIONS, channels=(1, 4))
def _blend(d: Draw) -> Case:
    u, centers, radius = _family(d)
    weights = fh.partition_of_unity(u, centers, _GRID, radius)
    return versus(
        partial(fh.blend, weights, centers[None]),
        "matmul",
        partial(torch.tensordot, weights, centers, 1),
    )


@rows.add("epsilon_net of vectors in that dimension", (200, 50_000), channels=(3, 40))
def _net(d: Draw) -> Case:
    x, count = d.rand(d.nodes, d.channels), min(100, d.nodes // 4)

    def other() -> Tensor:
        chosen, nearest = [0], torch.full_like(x[:, 0], torch.inf)
        for _ in range(count - 1):
            nearest = nearest.minimum((x - x[chosen[-1]]).norm(dim=1))
            chosen.append(int(nearest.argmax()))
        return torch.tensor(chosen)

    return versus(partial(fh.epsilon_net, x, None, count=count), "a torch loop", other, same=False)


@rows.add("gavurin_integral", _FUNCTIONS, channels=(1, 4))
def _gavurin(d: Draw) -> Case:
    (start, end), rule = d.randn(2, d.nodes, d.channels, 256), fh.Grid(8, rule="gauss")
    steps = list(zip(rule.points[:, 0].tolist(), rule.weights.tolist(), strict=True))

    def field(u: Tensor, h: Tensor) -> Tensor:
        return u.cos() * h

    def other() -> Tensor:
        h, total = end - start, torch.zeros_like(start)
        for t, weight in steps:
            total.add_(field(start.add(h, alpha=t), h), alpha=weight)
        return total

    return versus(partial(fh.gavurin_integral, field, start, end), "a torch loop", other)
