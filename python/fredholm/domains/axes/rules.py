"""The quadrature rules on [0, 1]. Each one's nodes and weights are symmetric about their centre."""

import numpy as np
import torch

from ..._common.constants import cached_constants

# Per rule: the fewest nodes, and the step between node counts that it can take.
NODE_COUNTS = {
    "left": (1, 1),
    "midpoint": (1, 1),
    "trapezoid": (2, 1),
    "corrected_trapezoid": (3, 1),
    "simpson": (3, 2),
    "boole": (5, 4),
    "gauss": (1, 1),
    "clenshaw_curtis": (2, 1),
}
POLYNOMIAL_RULES = ("gauss", "clenshaw_curtis")  # the other rules are equispaced
MAX_GAUSS_NODES = 1 << 14  # finding them takes quadratic time

_PANELS = {"trapezoid": (1, 1), "simpson": (1, 4, 1), "boole": (7, 32, 12, 32, 7)}


def check_rule(rule: str) -> None:
    if not isinstance(rule, str) or rule not in NODE_COUNTS:
        raise ValueError(f"rule is {rule!r}, but it must be one of {', '.join(NODE_COUNTS)}.")


def check_nodes(rule: str, nodes: int) -> None:
    least, step = NODE_COUNTS[rule]
    if nodes < least or (nodes - least) % step != 0:
        above = least + max(0, -((least - nodes) // step)) * step
        raise ValueError(
            f"shape has {nodes} nodes on an axis, but rule {rule!r} takes {least}, {least + step}, "
            f"{least + 2 * step}, ... nodes. Use {above}, or another rule."
        )
    if rule == "gauss" and nodes > MAX_GAUSS_NODES:
        raise ValueError(
            f"shape has {nodes} nodes on an axis, but rule 'gauss' takes at most "
            f"{MAX_GAUSS_NODES}. Use 'clenshaw_curtis' for more."
        )


def coarser_count(rule: str, nodes: int) -> int:
    """A count near `nodes` that the rule takes, with a power of 2 as its number of cells."""
    cells = 1 << max(2, nodes.bit_length() - 1)
    return cells + (cells - cell_count(rule, cells))


def cell_count(rule: str, nodes: int) -> int:
    """One over the spacing of an equispaced rule."""
    return nodes if rule in ("left", "midpoint") else nodes - 1


def nodes_and_weights(rule: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Increasing nodes and their weights, in float64. Callers must not change them."""
    return _nodes_and_weights(rule, count, torch.device("cpu"))


@cached_constants
def _nodes_and_weights(rule: str, count: int, _: torch.device) -> tuple[np.ndarray, np.ndarray]:
    if rule == "gauss":
        return _gauss(count)
    if rule == "clenshaw_curtis":
        return _clenshaw_curtis(count)
    cells = cell_count(rule, count)
    nodes = (np.arange(count) + (0.5 if rule == "midpoint" else 0.0)) / cells
    if cells == count:
        return nodes, np.full(count, 1 / cells)
    panel = _PANELS[rule.removeprefix("corrected_")]
    width = len(panel) - 1
    weights = np.zeros(count)
    for offset, share in enumerate(panel):
        weights[offset : offset + cells : width] += share * width / sum(panel)
    if rule == "corrected_trapezoid":  # Gregory's end corrections, which make it exact for cubics
        correction = np.array([-1 / 8, 1 / 6, -1 / 24])
        weights[:3] += correction
        weights[-3:] += correction[::-1]
    return nodes, weights / cells


def _gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    # Newton's method from Tricomi's estimate; the eigenvalue method would take cubic time.
    half = np.arange((count + 1) // 2)
    t = -np.cos(np.pi * (half + 0.75) / (count + 0.5)) * (1 - (count - 1) / (8 * count**3))
    for _ in range(4):
        previous, value = np.ones_like(t), t
        for k in range(1, count):
            previous, value = value, ((2 * k + 1) * t * value - k * previous) / (k + 1)
        slope = count * (previous - t * value) / ((1 - t) * (1 + t))
        weights = 1 / ((1 - t) * (1 + t) * slope**2)
        t = t - value / slope
    rest = count // 2
    return (1 + np.r_[t, -t[:rest][::-1]]) / 2, np.r_[weights, weights[:rest][::-1]]


def _clenshaw_curtis(count: int) -> tuple[np.ndarray, np.ndarray]:
    cells = count - 1
    moments = np.zeros(count)  # the means of the Chebyshev polynomials
    moments[::2] = 1 / (1 - np.arange(0, count, 2.0) ** 2)
    weights = 2 * np.fft.irfft(moments, 2 * cells)[:count]
    weights[[0, -1]] /= 2
    return (1 + np.sin(np.pi * (np.arange(count) / cells - 0.5))) / 2, weights
