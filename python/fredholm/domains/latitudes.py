"""A sphere's circles: where its rule puts them, and which rule a file's coordinates have."""

from typing import Any

import numpy as np
from scipy import fft
from torch import Tensor

from .._common.arrays import on_host, real_tensor
from .axes.rules import nodes_and_weights

RULES = ("gauss", "clenshaw_curtis", "midpoint")
_SLACK = 0.02  # how far a file's coordinates may be off, as a share of their spacing
_MOST_CAP = 1.5  # from the last latitude to its pole, in the largest step between the last few


def circles_of(rule: str, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Heights, radii and whole circles' weights, from north to south and exactly symmetric."""
    if rule == "midpoint":  # Fejér's rule, from the means of the Chebyshev polynomials
        shares = fft.dct(chebyshev_means(count), 3) / count
    else:
        nodes, shares = nodes_and_weights(rule, count)
    if rule == "gauss":
        heights, radii = 1 - 2 * nodes, 2 * np.sqrt(nodes * (1 - nodes))
    else:
        places = np.arange(count) + 0.5 * (rule == "midpoint")
        angles = np.pi * places / (count - (rule == "clenshaw_curtis"))
        heights, radii = np.cos(angles), np.sin(angles)
    own = np.minimum(np.arange(count), np.arange(count)[::-1])
    signs = np.sign(count - 1 - 2 * np.arange(count))
    return signs * heights[own], radii[own], 4 * np.pi * shares[own]


def chebyshev_means(count: int) -> np.ndarray:
    means = np.zeros(count)
    means[::2] = 1 / (1 - np.arange(0, count, 2.0) ** 2)
    return means


def checked_degrees(name: str, given: Any, most: int) -> np.ndarray:
    given = given if isinstance(given, Tensor | np.ndarray) else np.asarray(given)
    values = on_host((given if isinstance(given, Tensor) else real_tensor(name, given)).double())
    if values.ndim != 1 or not 1 <= len(values) <= most or not np.isfinite(values).all():
        raise ValueError(
            f"{name} has shape {values.shape}, but it must be one row of 1 to {most} finite "
            "numbers. Of a table of coordinates, pass one column or row."
        )
    return values


def rule_of(latitudes: np.ndarray) -> str:
    """For degrees from north to south. Without a rule, they follow "irregular" and a colon."""
    count, errors = len(latitudes), {}
    for rule in RULES if count > 1 else RULES[:1]:
        heights, radii, _ = circles_of(rule, count)
        errors[rule] = np.abs(np.degrees(np.arctan2(heights, radii)) - latitudes).max()
    if errors[best := min(errors, key=errors.__getitem__)] <= _SLACK * 180 / count:
        return best
    steps, caps = -np.diff(latitudes), 90 - latitudes[[0, -1]] * [1, -1]
    if (steps <= 0).any():
        place = int(np.argmax(steps <= 0))
        raise ValueError(
            f"lat has {latitudes[place]:g} next to {latitudes[place + 1]:g}, but it must rise or "
            "fall strictly. Sort it, and the data with it."
        )
    room = _MOST_CAP * np.array([steps[:3].max(initial=0), steps[-3:].max(initial=0)])
    if (caps > room).any() or (caps < -1e-4).any():
        hint = " If they are radians, convert them." if np.abs(latitudes).max() < 1.6 else ""
        raise ValueError(
            f"lat has {count} values between {latitudes.min():g} and {latitudes.max():g}, which "
            f"are no latitudes of the whole sphere.{hint} For a region, use fh.Points."
        )
    own = np.where(np.abs(latitudes) > 90 - 1e-4, 90 * np.sign(latitudes), latitudes)
    return "irregular:" + ",".join(map(repr, own.tolist()))


def course_of(longitudes: np.ndarray) -> tuple[float, bool, bool]:
    """Their start, whether they run west, and whether the last repeats the first."""
    for is_closed in (False, True)[: len(longitudes)]:
        step = 360 / (len(longitudes) - is_closed)
        for runs_west in (False, True):
            steps = np.arange(len(longitudes)) * (-step if runs_west else step)
            errors = (longitudes - longitudes[0] - steps + 180) % 360 - 180
            if np.abs(errors).max() <= _SLACK * step and (step < 360 or not is_closed):
                start = float(longitudes[0] + errors.mean())
                tidy = round(2 * start / step) * step / 2  # what a rounded start stands for
                is_rounded = abs(tidy - start) <= 2 * np.abs(errors).max() + 1e-5
                return tidy if is_rounded else start, runs_west, is_closed
    raise ValueError(
        f"lon has {len(longitudes)} values from {longitudes[0]:g} to {longitudes[-1]:g}, but they "
        "must go once around the sphere in equal steps, in degrees. For a region, use fh.Points."
    )
