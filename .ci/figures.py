"""Writes the figures of the README and of docs/benchmarks.md, and draws docs/speed.png.

All come from docs/benchmarks.json, which `python -m fredholm bench --json` writes. In a page:

    <!-- a b* -->               starts a table of those groups; a star gives a group one row
    <!-- sweep -->, <!-- run -->    start the sweep's figures, and the machine's description
    <!-- end -->                ends each of those
    [3×](link "group; case; baseline")    is one ratio, as `report.picked` finds it
"""

import json
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fredholm.bench import chart, darcy, report, run
from fredholm.bench.report import Row

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
GROUPS = {**run.GROUPS, "darcy": darcy.training}
# Peers whose memory is torch's, and so is measured.
IN_TORCH = ("before", "FNO", "GINO", "GNOBlock", "SpectralConv", "TransformerConv")
SLOWER = 0.9


def load() -> tuple[dict[str, Any], list[Row]]:
    saved = json.loads((ROOT / "docs/benchmarks.json").read_text("utf-8"))
    if saved["failures"] or saved["quick"]:
        raise SystemExit("docs/benchmarks.json is from a quick run, or one with failures.")
    return saved, [Row(**row) for row in saved["rows"]]


def rounded(value: float) -> str:
    """To two digits."""
    return f"{value:#.2g}" if value < 9.95 else f"{float(f'{value:.2g}'):,.0f}"


def ratios(rows: Sequence[Row]) -> str:
    ends = (f"{rounded(end(row.ratio for row in rows))}×" for end in (min, max))
    return " to ".join(dict.fromkeys(ends))


def cells(*texts: str) -> str:
    return "|" + "".join(f" {text} |" if text else " |" for text in texts)


def leading(rows: Sequence[Row]) -> Row:
    """Of one case: against its strongest baseline, or else against another call of ours."""
    return next(iter(report.strongest(rows)), rows[0])


def case_line(rows: Sequence[Row]) -> str:
    row = leading(rows)
    ms, is_alone = row.ours_ms, row.baseline == "itself"
    peers = [own for own in rows if own.source == "peer" and own is not row]
    details = {name: value for own in peers for name, value in own.details.items()}
    has_memory = row.source == "torch" or row.baseline in IN_TORCH
    memories = [row.ours_mb or 0, *[row.baseline_mb or 0] * has_memory]
    return cells(
        row.case.replace("|", "‖") + "".join(f"; {k}: {v:.3g}" for k, v in details.items()),
        f"{rounded(ms)} ms" if ms < 1000 else f"{rounded(ms / 1000)} s",
        *(("", "") if is_alone else (row.baseline, ratios([row]))),
        "; ".join(f"{own.baseline} {ratios([own])}" for own in peers),
        " / ".join(f"{mb:,.0f}" for mb in memories) if max(memories) >= 1 else "",
    )


def by_name(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row, name in zip(rows, names, strict=True):
        found.setdefault(name, []).append(row)
    return found


def table(groups: Sequence[str], rows: Sequence[Row]) -> Iterator[str]:
    yield cells("Case", "Time", "Strongest baseline", "Ratio", "Other packages", "MB, ours / its")
    yield "|---" * 6 + "|"
    for marked in groups:
        group = marked.rstrip("*")
        own = [row for row in rows if row.group == group]
        cases = list(by_name(own, [row.case for row in own]).values())
        title = f"**`{group}`: {GROUPS[group].__doc__}**"
        if marked == group:
            yield cells(title, *[""] * 5)
            yield from map(case_line, cases)
        else:
            best = [leading(case) for case in cases]
            names = {row.baseline for row in best}
            yield cells(title, "", names.pop() if len(names) == 1 else "", ratios(best), "", "")


def sweep(rows: Sequence[Row]) -> Iterator[str]:
    own = report.strongest([row for row in rows if row.group == "sweep"])
    large, small = (
        [row for row in own if f"; {size}, " in row.case] for size in ("large", "small")
    )
    means = [rounded(statistics.geometric_mean(r.ratio for r in part)) for part in (large, small)]
    longer = statistics.median(row.ours_ms - row.baseline_ms for row in small)
    yield f"On large inputs, the geometric mean of its {len(large)} rows is {means[0]}×."
    yield f"On small ones, that of {len(small)} rows is {means[1]}×, and the median call takes"
    yield f"{rounded(longer)} ms longer. These calls have a large row below {SLOWER}×:"
    yield ""
    yield cells("Call", "Alternative", "Ratios on large inputs")
    yield "|---" * 3 + "|"
    calls = by_name(large, [row.case.partition("; ")[0] for row in large])
    for name, call in sorted(calls.items(), key=lambda item: min(r.ratio for r in item[1])):
        if (worst := min(call, key=lambda row: row.ratio)).ratio < SLOWER:
            yield cells(name, worst.baseline, ratios(call))


def machine(saved: dict[str, Any]) -> Iterator[str]:
    yield f"The run was on {saved['date']}, with {saved['threads']} threads of a shared"
    yield f"{saved['processor']} ({saved['device']}). There `torch.mm` reached"
    yield f"{saved['matmul_gflops']:.0f} GFLOP/s, and a copy {saved['copy_gb_per_s']:.0f} GB/s."
    packages = {"torch": saved["torch"], **saved["peers"]}
    yield "The packages were " + ", ".join(map(" ".join, packages.items())) + "."


def updated(text: str, saved: dict[str, Any], rows: Sequence[Row]) -> str:
    def block(match: re.Match[str]) -> str:
        special = {"run": machine(saved), "sweep": sweep(rows)}
        lines = special.get(match[1]) or table(match[1].split(), rows)
        return "\n".join([f"<!-- {match[1]} -->\n", *lines, "\n<!-- end -->"])

    def ratio(match: re.Match[str]) -> str:
        if (row := report.picked(rows, *match[2].split("; "))) is None:
            raise SystemExit(f"docs/benchmarks.json has no row for {match[2]!r}.")
        return f"[{ratios([row])}]{match[1]}"

    text = re.sub(r"<!-- ([\w* ]+) -->\n.*?<!-- end -->", block, text, flags=re.DOTALL)
    return re.sub(r'\[[\d.,]+×\](\(\S+ "(.*?)"\))', ratio, text)


if __name__ == "__main__":
    results = load()
    for page in PAGES:
        page.write_text(updated(page.read_text("utf-8"), *results), "utf-8")
    chart.draw(results[1], ROOT / "docs/speed.png")
