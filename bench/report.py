"""The benchmark's rows, table and plot."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

BEST = "best plain torch"

HEADER = (
    f"{'case':<48}{'precision':<10}{'baseline':<34}{'ours ms':>9}{'native':>9}{'its ms':>9}"
    f"{'ratio (quartiles)':>21}{'ours MB':>9}{'its MB':>8}{'matmul':>8}{'copy':>6}"
)


@dataclass
class Row:
    """Times are medians in milliseconds. `spread` holds the quartiles of the ratio."""

    group: str
    case: str
    baseline: str
    ours_ms: float
    baseline_ms: float
    ratio: float
    spread: tuple[float, float]
    source: str  # of the baseline: "torch", "peer" or "fredholm"
    ours_mb: float | None
    baseline_mb: float | None
    matmul_share: float | None
    copy_share: float | None
    details: dict[str, float]
    precision: str
    difference: float | None  # the largest relative one between the values, if they are compared
    paths: list[str] = field(default_factory=list)  # that our ops took, as "op: path"
    best: str | None = None  # in the row against the best plain torch, which baseline that is
    native_ms: float | None = None  # on a card, ours if no kernel had lost its trial


def _milliseconds(value: float | None) -> str:
    return " " * 9 if value is None else format(value, "9.3f" if value < 10 else "9.1f")


def _line(row: Row) -> str:
    def cell(value: float | None, width: int, form: str) -> str:
        return ("" if value is None else format(value, form)).rjust(width)

    ratio = f"{row.ratio:.2f} ({row.spread[0]:.2f}-{row.spread[1]:.2f})"
    return (
        f"{row.case:<48}{row.precision:<10}{row.baseline:<34}{_milliseconds(row.ours_ms)}"
        f"{_milliseconds(row.native_ms)}{_milliseconds(row.baseline_ms)}{ratio:>21}"
        + cell(row.ours_mb, 9, ".0f")
        + cell(row.baseline_mb, 8, ".0f")
        + cell(row.matmul_share, 8, ".0%")
        + cell(row.copy_share, 6, ".0%")
    ).rstrip() + "".join(f"\n  {name}: {value:.4g}" for name, value in row.details.items())


def lines(rows: Sequence[Row]) -> Iterator[str]:
    """The rows of one case at one precision, and the paths that it took."""
    yield from map(_line, rows)
    if rows and rows[0].paths:
        yield f"  paths: {', '.join(rows[0].paths)}"


def failure(entry: dict[str, str]) -> str:
    where = "; ".join(value for key, value in entry.items() if key != "error")
    return f"FAILED {where}: {entry['error']}"


def geometric_means(rows: Sequence[Row]) -> list[str]:
    """For each baseline. The sweep has another in each row, and a mean for each size."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        name = f"against {row.baseline}"
        if row.group == "sweep":
            name = "on large inputs" if "; large, " in row.case else "on small inputs"
        ratios.setdefault(f"{name} in {row.precision}", []).append(row.ratio)
    return [
        f"  geometric mean {name}: {statistics.geometric_mean(values):.2f}"
        for name, values in ratios.items()
        if len(values) > 1
    ]


def overview(rows: Sequence[Row]) -> Iterator[str]:
    """One line for each case, with its ratio against the best plain torch at each precision."""
    cases: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.baseline == BEST:
            cases.setdefault(f"{row.group}: {row.case}", {})[row.precision] = row.ratio
    columns = list(dict.fromkeys(name for ratios in cases.values() for name in ratios))
    yield f"{'Times faster than the ' + BEST:<64}" + "".join(f"{name:>10}" for name in columns)
    for case, ratios in cases.items():
        cells = (f"{ratios[name]:10.2f}" if name in ratios else " " * 10 for name in columns)
        yield f"{case:<64}{''.join(cells)}".rstrip()


def strongest(rows: Sequence[Row]) -> list[Row]:
    """For each case and precision, the row of the fastest baseline that is not ours."""
    cases: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        if row.source != "fredholm" and row.baseline != BEST:
            cases.setdefault((row.group, row.case, row.precision), []).append(row)
    return [min(rivals, key=lambda row: row.ratio) for rivals in cases.values()]


def picked(
    rows: Sequence[Row], group: str, case: str = "", baseline: str | None = None
) -> Row | None:
    """Of the first case with that text in its name. The baseline is by default the strongest."""
    own = [row for row in rows if row.group == group and case in row.case]
    own = [row for row in own if row.baseline.startswith(baseline)] if baseline else strongest(own)
    return next(iter(own), None)


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = strongest(rows)
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    groups = list(dict.fromkeys(row.group for row in rows))
    for y, row in enumerate(rows):
        spread = [[row.ratio - row.spread[0]], [row.spread[1] - row.ratio]]
        axes.barh(y, row.ratio, xerr=spread, color=f"C{groups.index(row.group)}")
    labels = [f"{row.group}: {row.case} vs {row.baseline}, {row.precision}" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xlabel="times faster than the strongest baseline", ylim=(len(rows), -1))
    axes.axvline(1, color="grey", linewidth=0.5)
    figure.savefig(path, dpi=120)
