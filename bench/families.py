"""One case of each family of ops, which together are the first answer from a new machine."""

from functools import partial

from . import integral, partition, spectral
from .case import Cases, Options


def families(options: Options) -> Cases:
    """One case of each family of ops, forward and backward"""
    shape = spectral.training_shapes(options)[0]
    yield f"training step, {shape}", partial(spectral.training_case, shape, options)
    count = integral.mlp_sizes(options)[0]
    yield f"MLP kernel, {count} points", partial(integral.mlp_case, count, options)
    yield "leray_schauder", partial(partition.map_case, 0, options)


GROUPS = {"families": families}
