"""The benchmark's table and plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from .timing import Row

HEADER = (
    f"{'case':<46}{'baseline':<24}{'ours ms':>9}{'its ms':>9}{'ratio (quartiles)':>21}"
    f"{'target':>12}{'ours MB':>9}{'its MB':>8}{'matmul':>8}{'copy':>6}"
)


def line(row: Row) -> str:
    def cell(value: float | None, width: int, form: str) -> str:
        return ("" if value is None else format(value, form)).rjust(width)

    ratio = f"{row.ratio:.2f} ({row.spread[0]:.2f}-{row.spread[1]:.2f})"
    target = (
        ""
        if row.target is None
        else f"{row.target:g} {'met' if row.ratio >= row.target else 'MISSED'}"
    )
    return (
        f"{row.case:<46}{row.baseline:<24}{row.ours_ms:9.1f}{row.baseline_ms:9.1f}{ratio:>21}{target:>12}"
        + cell(row.ours_mb, 9, ".0f")
        + cell(row.baseline_mb, 8, ".0f")
        + cell(row.matmul_share, 8, ".0%")
        + cell(row.copy_share, 6, ".0%")
        + "".join(f"\n  {name}: {value:.4f}" for name, value in row.details.items())
    )


def geometric_means(rows: Sequence[Row]) -> list[str]:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        ratios.setdefault(row.baseline, []).append(row.ratio)
    return [
        f"  geometric mean against {name}: {statistics.geometric_mean(values):.2f}"
        for name, values in ratios.items()
        if len(values) > 1
    ]


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    groups = list(dict.fromkeys(row.group for row in rows))
    for y, row in enumerate(rows):
        spread = [[row.ratio - row.spread[0]], [row.spread[1] - row.ratio]]
        axes.barh(y, row.ratio, xerr=spread, color=f"C{groups.index(row.group)}")
        if row.target is not None:
            axes.plot(row.target, y, "k|", markersize=12)
    axes.set_yticks(
        range(len(rows)), [f"{row.group}: {row.case} vs {row.baseline}" for row in rows], fontsize=8
    )
    axes.set(xlabel="times faster than the baseline (| marks the target)", ylim=(len(rows), -1))
    axes.axvline(1, color="grey", linewidth=0.5)
    figure.savefig(path, dpi=120)
