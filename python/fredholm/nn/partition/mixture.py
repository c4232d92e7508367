"""Any modules, blended by a partition of unity."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ..._common.checks import check_count, working_dtype
from ..._common.module import State
from ...domains import Domain
from ...ops.norms import Norm
from ...ops.partition.unity import Radius
from .base import PartitionModel
from .centers import check_samples, choose_centers, default_count
from .cover import Cover
from .experts import Experts, Factory

Source = Sequence[nn.Module] | nn.ModuleList | Callable[[], nn.Module]


def _is_factory(experts: Any) -> bool:
    return callable(experts) and not isinstance(experts, nn.Module)


class ExpertModel(PartitionModel):
    """sum_j eta_j(u) experts[j](u). If one function made all experts, loading sets their number."""

    def __init__(
        self, experts: Any, count: int | None, center_kind: str, norm: Norm, outside: str
    ) -> None:
        super().__init__()
        self._factory = Factory(experts) if _is_factory(experts) else None
        if self._factory:
            experts = [
                experts() for _ in range(1 if count is None else check_count("count", count))
            ]
        if not isinstance(experts, list | tuple | nn.ModuleList) or not all(
            isinstance(expert, nn.Module) for expert in experts
        ):
            raise TypeError(
                f"experts is a {type(experts).__name__} that does not give modules. Pass a list of "
                "them, or a function that makes one."
            )
        if len(experts) == 0 or count not in (None, len(experts)):
            raise ValueError(
                f"experts has {len(experts)} modules and count is {count}. Give one per centre, "
                "and at least one."
            )
        self.cover = Cover(center_kind, norm, outside, 0 if self._factory else len(experts))
        self.experts = Experts(experts)

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        return self.experts(self.cover, u, domain, query)

    def _prepare_for(self, state: State, prefix: str) -> None:
        radii = state.get(f"{prefix}cover.first_radii")
        if self._factory and radii is not None and len(radii) > 0:
            self.experts.resize(len(radii), self._factory)
        super()._prepare_for(state, prefix)


class Mixture(ExpertModel):
    """`sum_j eta_j(u) experts[j](u)`, where an expert runs only on the samples inside its ball.

    An expert that takes a `domain` is called as (u, domain), or (u, domain, query), on the caller's
    points. Any other, such as an `nn.Sequential`, gets u on the centres' domain, and its output is
    resampled. An idle expert gets no gradient. In a process group of several ranks, it is called on
    an empty batch instead and gets zeros, as DDP and FSDP need.

    Args:
        experts: one module per centre, or a function that makes one.
        count: how many that function makes. Loading a checkpoint changes the number, but
            refuses to add experts that an optimiser would miss.
        center_kind: fixed; trainable; or network, for a trainable function of the coordinates. The
            last two also train the radii.
        norm, outside: as in `fh.partition_of_unity`.

    >>> u, grid = torch.randn(50, 1, 16), fh.Grid(16, rule="left")
    >>> model = fh.nn.Mixture.from_data(lambda: torch.nn.Linear(16, 16), u, grid, count=4)
    >>> model(torch.randn(3, 1, 40), fh.Grid(40, rule="left")).shape
    torch.Size([3, 1, 40])
    """

    def __init__(
        self,
        experts: Source,
        count: int | None = None,
        *,
        center_kind: str = "fixed",
        norm: Norm = 2,
        outside: str = "widen",
    ) -> None:
        super().__init__(experts, count, center_kind, norm, outside)

    @classmethod
    def from_data(
        cls,
        experts: Source,
        samples: Tensor,
        domain: Domain | None,
        *,
        count: int | None = None,
        radius: float | None = None,
        overlap: float = 1.25,
        **options: Any,
    ) -> "Mixture":
        """Takes the centres from `samples` by `fh.epsilon_net`. `options` go to the constructor.

        Args:
            count, radius: give either, and the other follows. By default there are 4 centres, or
                one for each of a list of experts.
            overlap: the radius over the least that covers the samples.
        """
        if count is None and isinstance(experts, list | tuple | nn.ModuleList):
            count = len(experts) or None
        count = default_count(count, radius, 4)
        centers, radius = choose_centers(
            samples, domain, options.get("norm", 2), count, radius, overlap
        )
        if count is not None and len(centers) < count and not _is_factory(experts):
            raise ValueError(
                f"samples has {len(centers)} distinct functions, too few for {count} experts."
            )
        return cls.from_centers(experts, centers, domain, radius, **options)

    @classmethod
    def from_centers(
        cls, experts: Source, centers: Tensor, domain: Domain | None, radius: Radius, **options: Any
    ) -> "Mixture":
        """Gives experts[j] the ball around centers[j]. `radius` is one, or one per centre."""
        check_samples("centers", centers, domain)
        model = cls(experts, len(centers), **options)
        made = model if _is_factory(experts) else model.cover
        made.to(centers.device, working_dtype(centers.dtype))
        model.cover.fill(centers, domain, radius)
        return model
