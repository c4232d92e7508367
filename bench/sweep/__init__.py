"""Every public function and layer, beside the best thing that a user could call instead."""

import random
from functools import partial
from importlib.util import find_spec

from ..case import Cases, Options
from . import calculus, geometry, integrals, layers, partition, solvers, transforms
from .rows import Draw, Row

ROWS: list[Row] = [
    row
    for module in (calculus, geometry, transforms, integrals, partition, solvers, layers)
    for row in module.rows
]


def sweep(options: Options) -> Cases:
    """Each call small and large. Sizes count nodes, and then channels unless the name says so"""
    for row in ROWS:
        if row.peer and not (options.on_cpu and find_spec(row.peer)):
            continue
        draws, (small, large) = random.Random(f"{options.seed} {row.name}"), row.nodes
        sizes = [("small", small, row.channels[0])]
        sizes += [("large", large, own) for own in row.channels if not options.quick]
        for label, nominal, channels in sizes:
            draw = Draw(round(nominal * 1.4 ** draws.uniform(-1, 1)), channels, options.device)
            yield f"{row.name}; {label}, {draw.nodes} x {channels}", partial(row.build, draw)


GROUPS = {"sweep": sweep}
