"""The vector work of Anderson acceleration, which csrc/solver/args.h defines.

It keeps state and has no derivative, so it is not registered with torch.
"""

import torch
from torch import Tensor

from .dispatch import backend, faults, paths, trial

_DEPTH = 8  # Anderson::kDepth
_LONGEST_FOR_A_WARP = 1 << 12


class AndersonSteps:
    """For u = f + K(u), in the norm whose weights are roots²."""

    def __init__(self, f: Tensor, roots: Tensor, damping: float, *, is_native: bool) -> None:
        self._f, self._roots = f.contiguous(), roots.expand_as(f).contiguous()
        self._damping, self._step = damping, 0
        rows, length = f.flatten(1).shape
        self._history = f.new_empty(rows, 2 * _DEPTH + 2, length)
        self._gram = f.new_empty(rows, _DEPTH, _DEPTH, dtype=torch.float64)
        self._is_native = is_native

    @classmethod
    def on_best_path(cls, f: Tensor, roots: Tensor, damping: float) -> "AndersonSteps":
        fits = backend.name_for(f) != "cuda" or f[:1].numel() <= _LONGEST_FOR_A_WARP
        is_native = fits and trial.verified("anderson", f, lambda: _kernel_agrees(f))
        return cls(f, roots, damping, is_native=is_native)

    def __call__(self, u: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """From u and K(u) to the next u, and the norms of the residual and of u, as (batch, 2)."""
        paths.record("anderson", "native" if self._is_native else "reference")
        result = (self._native if self._is_native else self._reference)(u, image)
        self._step += 1
        return result

    def _native(self, u: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        following, norms = torch.empty_like(self._f), self._gram.new_empty(len(u), 2)
        vectors = (self._f, u.contiguous(), image.contiguous(), self._roots, following)
        sizes = (len(u), self._history.shape[2], self._step, self._damping)
        with faults.Blaming("anderson", u.device):
            backend.call("anderson", u, (*vectors, self._history, self._gram, norms, *sizes))
        return following, norms

    def _reference(self, u: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        difference = self._f - u + image
        target = u.add(difference, alpha=self._damping).flatten(1)
        residual, scaled = ((t * self._roots).flatten(1) for t in (difference, u))
        norms = torch.stack([residual.norm(dim=1), scaled.norm(dim=1)], 1).double()
        moves, changes, latest = self._history.split(_DEPTH, 1)
        count, slot, following = min(self._step, _DEPTH), (self._step - 1) % _DEPTH, target
        if count > 0:
            moves[:, slot], changes[:, slot] = target - latest[:, 0], residual - latest[:, 1]
            dots = (torch.stack([changes[:, slot], residual], 1) @ changes[:, :count].mT).double()
            gram = self._gram[:, :count, :count]
            gram[:, slot] = gram[:, :, slot] = dots[:, 0]
            diagonal = gram.diagonal(0, 1, 2)
            ridge = torch.where(diagonal > 0, 16 * torch.finfo(u.dtype).eps * diagonal, 1)
            mix = torch.linalg.solve_ex(gram + ridge.diag_embed(), dots[:, 1]).result
            following = target - (mix[:, None].to(u.dtype) @ moves[:, :count])[:, 0]
        latest[:, 0], latest[:, 1] = target, residual
        return following.reshape(u.shape), norms


def _kernel_agrees(like: Tensor) -> bool:
    """Both forms take the same three steps, far from convergence."""
    f = torch.arange(140, dtype=like.dtype, device=like.device).cos().view(2, 1, 70)
    results = []
    for is_native in (True, False):
        steps, u = AndersonSteps(f, torch.ones_like(f), 1.0, is_native=is_native), f
        for _ in range(3):
            u, norms = steps(u, (u.roll(1, 2) * f.flip(2)).sin())
        results.append(torch.cat([u.flatten(), norms.flatten()]))
    return bool((results[0] - results[1]).norm() <= 1e-3 * results[1].norm())
