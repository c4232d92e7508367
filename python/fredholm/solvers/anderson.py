"""Anderson acceleration: the mix of the last Picard steps that has the least residual."""

from ..ops.anderson import AndersonSteps
from .progress import Progress

_LEAST_SQUARED = 1e-14  # a smaller norm may have lost terms to underflow in float32


def anderson(progress: Progress, damping: float, patience: int = 30) -> None:
    u, residual = progress.begin(steps=300, patience=patience)
    if not progress.active.any():
        return
    step = AndersonSteps.on_best_path(progress.f, progress.roots, damping)
    following, _ = step(u, residual - (progress.f - u))
    while progress.active.any():
        u = progress.held(following)
        image = progress.operator(u)
        following, norms = step(u, image)
        error, size = norms.cpu().numpy().T
        if (progress.active & (error < _LEAST_SQUARED)).any():
            progress.record(u, progress.f - u + image)
        else:
            progress.record_norms(u, error, size)
