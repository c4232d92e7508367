"""How a row of the sweep is written."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

import fredholm as fh

from ..case import Baseline, Case, Forward, Mode, Source, Use, both_ways, forward_only
from ..precision import FLOAT32

Builder = TypeVar("Builder", bound=Callable[..., Case])


class Draw(NamedTuple):
    """One size of a row, and random data of that size."""

    nodes: int
    channels: int
    device: torch.device

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device)

    def here(self, t: Tensor) -> Tensor:
        return t.to(self.device, torch.float32)

    @property
    def side(self) -> int:
        return math.isqrt(self.nodes)

    def grid(self, rule: str) -> fh.Grid:
        return fh.Grid((self.side, self.side), rule=rule)

    def sphere(self) -> fh.Sphere:
        degree = math.isqrt(self.nodes // 2)
        return fh.Sphere((degree, 2 * degree), rule="gauss")

    def cloud(self, dimension: int = 2) -> fh.Points:
        weights = (0.5 + self.rand(self.nodes)) / self.nodes
        return fh.Points(self.rand(self.nodes, dimension), weights, bounds=(0, 1))

    def stations(self) -> fh.Points:
        """On the sphere."""
        x = functional.normalize(self.randn(self.nodes, 3))
        return fh.Points(x, torch.full_like(x[:, 0], 4 * math.pi / self.nodes))

    def domain(self, kind: str) -> Any:
        """`kind` is "sphere", "points" or a grid's rule."""
        if kind == "sphere":
            return self.sphere()
        return self.cloud() if kind == "points" else self.grid(kind)

    def function(self, domain: fh.Domain, batch: int = 4) -> Tensor:
        return self.randn(batch, self.channels, *domain.shape)


class Row(NamedTuple):
    name: str
    covers: list[str]  # the public names that it times
    nodes: tuple[int, int]  # small and large. Each size is drawn from around these.
    channels: tuple[int, ...]
    peer: str | None  # a package that it needs, which runs on the CPU alone
    build: Callable[[Draw], Case]


class Rows(list[Row]):
    def add(
        self,
        name: str,
        nodes: tuple[int, int],
        *,
        covers: str = "",
        channels: tuple[int, ...] = (1, 16),
        peer: str | None = None,
        each: Sequence[str] = (),
    ) -> Callable[[Builder], Builder]:
        """A decorator. A row covers its name's first word too.

        With `each`, there is a row for each string, which fills the braces in the name and is the
        builder's first argument.
        """

        def register(build: Builder) -> Builder:
            for one in each or [""]:
                own, built = name.format(one), partial(build, one) if each else build
                names = [own.replace(",", " ").split()[0], *covers.split()]
                self.append(Row(own, names, nodes, channels, peer, built))
            return build

        return register


def versus(
    ours: Forward,
    name: str,
    other: Forward,
    *,
    same: bool = True,
    does_less: bool = False,
    trained: Sequence[Tensor] = (),
) -> Case:
    """The values must agree if they are the `same`. The time includes the gradients of `trained`.

    An alternative `does_less` if it is of a lower order, ignores the weights or loses digits.
    """
    use: Use = forward_only
    if trained:
        use = both_ways([t.requires_grad_() for t in trained], torch.rand_like(ours()))
    label = name + ", which does less" * does_less
    own: Any = {"source": Source.PEER, "modes": Mode.EAGER, "compared": same and not does_less}
    return Case(
        ours, use, [Baseline(label, other, **own)], precisions=[FLOAT32], least_seconds=0.01
    )


def versus_torch_ops(ours: Forward, trained: Sequence[Tensor] = ()) -> Case:
    """For a construction that no other package has: the same one without a kernel of ours."""
    case = versus(ours, "the same on torch's ops", ours, trained=trained)
    case.baselines[0].use = lambda forward: fh.force_path("matmul")(case.use(forward))
    return case


def sparse_matrix(neighbors: fh.Neighbors, values: Tensor, sources: int) -> Callable[..., Tensor]:
    """The product of a stored matrix with functions on points."""
    offsets, indices = neighbors.offsets.int(), neighbors.indices.int()
    matrix = torch.sparse_csr_tensor(offsets, indices, values, (len(offsets) - 1, sources))
    return lambda u: (matrix @ u.flatten(0, 1).T.contiguous()).T.unflatten(0, u.shape[:2])
