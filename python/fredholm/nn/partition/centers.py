"""The choice of centres and their radius from data."""

from torch import Tensor

from ..._common.checks import check_count, check_positive, checked_finite, widened
from ...domains import Domain
from ...domains.domain import check_one_mesh
from ...ops.norms import Norm
from ...ops.partition import distances, epsilon_net
from ...ops.partition.metric import check_vectors


def default_count(count: int | None, radius: float | None, default: int) -> int | None:
    if count is None:
        return default if radius is None else None
    return check_count("count", count)


def choose_centers(
    samples: Tensor,
    domain: Domain | None,
    norm: Norm,
    count: int | None,
    radius: float | None,
    overlap: float,
) -> tuple[Tensor, float]:
    """Farthest points from the most central sample on, and the radius of their balls."""
    if check_positive("overlap", overlap) <= 1:
        raise ValueError(f"overlap is {overlap}, but the balls cover the samples only above 1.")
    check_samples("samples", samples, domain)
    samples = widened(samples.detach())
    samples = samples if domain is None else domain._masked(samples)
    start = int(distances(samples, samples.mean(0, keepdim=True), domain, norm=norm).argmin())
    radius = None if radius is None else check_positive("radius", radius)
    finest = radius / overlap if radius is not None and count is None else None
    chosen, radii = epsilon_net(
        samples, domain, finest, norm=norm, count=count, start=start, return_radii=True
    )
    if radius is None and not radii.any():
        raise ValueError("radius is None, but all samples are equal and suggest none. Pass one.")
    # Once most samples are centres, the few others say little about how far new inputs will be.
    telling = radii[radii > 0][: len(samples) // 2]
    return samples[chosen], radius or overlap * float(telling[-1])


def check_samples(name: str, samples: Tensor, domain: Domain | None) -> None:
    check_vectors(name, samples, domain)
    check_one_mesh(name, domain)
    if samples.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(samples.shape)}, so it is empty. Give some.")
    checked_finite(name, samples if domain is None else domain._masked(samples))


def check_examples(inputs: Tensor, targets: Tensor, domain: Domain, query: Domain | None) -> None:
    if domain is None:
        raise ValueError("domain is None, but this model maps functions. Pass that of the inputs.")
    check_samples("inputs", inputs, domain)
    check_samples("targets", targets, domain if query is None else query)
    if (len(inputs), inputs.device) != (len(targets), targets.device):
        raise ValueError(
            f"inputs has {len(inputs)} samples on {inputs.device} but targets has {len(targets)} "
            f"on {targets.device}. Give one target for each input, on its device."
        )
