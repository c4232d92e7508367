"""`GaussianProcess.from_data`, between the data's units and those of the fit."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...domains import Domain
from ...kernels.kernel import Kernel
from ...kernels.radial import Matern
from ...kernels.trainable import trainable
from ...ops.dispatch.precision import without_autocast
from ...solvers.gaussian.fitting import Sample, fit
from .meshes import meshes_of

_LEAST_SPREAD = 1e-9  # of a channel's size, which a constant one gets
_LONGER = 8  # the rough term of the default kernel, at the start


class Estimates(NamedTuple):
    kernel: Kernel
    noise: Tensor
    mean: Tensor
    scale: Tensor | float


def estimated(
    u: Tensor, domain: Domain, kernel: Kernel | None, variances: Tensor | None, *, progress: bool
) -> Estimates:
    """u is (batch, channels, points), and the noise's `variances` are (1 or batch, points)."""
    from tqdm.auto import tqdm  # which takes a while to import

    with torch.inference_mode(False), torch.enable_grad(), without_autocast(u.device):
        is_known = variances is not None
        variances = torch.ones_like(u[:1, 0]) if variances is None else variances.detach()
        meshes = [m.sorted() for m in meshes_of(domain, u.device, len(variances)) if len(m.x) > 0]
        values = [mesh.taken(u.detach()) for mesh in meshes]
        if sum(own[:, :1].numel() for own in values) < 2:
            raise ValueError(
                f"u has shape {tuple(u.shape)}, with fewer than 2 present values, which show no "
                "variance. Give the process its parameters instead."
            )
        whole = torch.cat([own.transpose(0, 1).flatten(1) for own in values], 1)
        mean, spread = whole.mean(1), whole.std(1)
        varies = spread > _LEAST_SPREAD * mean.abs()
        spread = spread.where(varies, _LEAST_SPREAD * mean.abs().clamp(min=1e-20))
        # A known noise is in the units of the data, so all channels then share their scale.
        spread = spread.max().expand_as(spread) if is_known else spread
        chosen = varies if varies.any() else ~varies
        samples = [
            Sample(
                mesh.x.detach(),
                ((own - mean[:, None]) / spread[:, None])[:, chosen],
                mesh.taken(variances)[0].clamp(min=1e-30 * spread[0] ** 2 if is_known else 0),
            )
            for mesh, own in zip(meshes, values, strict=True)
        ]
        model = trainable(kernel or _default_kernel(samples[0].x), u.device)
        # Only a factor can carry the data's units.
        unit = spread if model.factors else torch.ones_like(spread)
        samples = [
            own._replace(values=own.values * (spread / unit)[chosen, None]) for own in samples
        ]
        with tqdm(
            desc="fitting", unit=" likelihoods", delay=1, leave=False, disable=not progress
        ) as bar:
            found = fit(model, samples, float(1 / unit[0]) if is_known else None, bar.update)

    with torch.no_grad():
        mean, scale = mean.clone(), unit.clone()
        mean[chosen] += found.mean * scale[chosen]
        scale[chosen] *= found.scale
        common = scale.max()
        for factor in model.factors:
            factor.mul_(common**2)
    for t in (*model.factors, *model.lengthscales):
        t.requires_grad_(isinstance(t, nn.Parameter))
    is_one = len(mean) == 1
    return Estimates(
        model.kernel,
        found.noise * common,
        mean[0] if is_one else mean,
        1.0 if is_one else scale / common,
    )


def _default_kernel(x: Tensor) -> Kernel:
    extents = x.amax(0) - x.amin(0)
    extents = extents.where(extents > 0, float(extents.max()) or 1.0)
    return Matern(extents / 20, 1.5) + Matern(extents * _LONGER / 20, 0.5)
