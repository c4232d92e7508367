"""The README's chart: one ratio for each main use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class _Headline(NamedTuple):
    label: str
    group: str
    case: str  # a part of its name; the first row that has it is drawn
    baseline: str


_HEADLINES = (
    _Headline("spectral layer, against neuraloperator", "finite_rank", "128x128", "SpectralConv"),
    _Headline("NeuralOperator, against an FNO", "training", "", "FNO"),
    _Headline("FNO, after accelerate", "accelerated", "FNO", "before"),
    _Headline("GINO, after accelerate", "accelerated", "GINO", "before"),
    _Headline("sphere, against torch-harmonics", "sphere", "", "torch-harmonics"),
    _Headline("Gaussian kernel, against KeOps", "gaussian", "backward", "KeOps"),
    _Headline("your own kernel, against KeOps", "formulas", "", "KeOps"),
    _Headline("network kernel, against compiled torch", "mlp", "", "dense torch, compiled"),
    _Headline("a million charges, forward, against fmm3dpy", "multipole", "", "fmm3dpy"),
    _Headline("mesh transformer, against plain torch", "slices", "", "best plain torch"),
)


def draw(rows: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios: dict[str, float] = {}
    for headline in _HEADLINES:
        for row in rows:
            is_it = (row["group"], row["baseline"]) == (headline.group, headline.baseline)
            if is_it and headline.case in row["case"]:
                ratios.setdefault(headline.label, row["ratio"])
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("times faster, forward and backward")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
