"""The README's chart: each main use against its strongest baseline, and then further ratios."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .report import Row, picked


class _Headline(NamedTuple):
    label: str
    group: str
    case: str = ""
    baseline: str | None = None


_HEADLINES = (
    _Headline("spectral layer", "finite_rank", "128x128"),
    _Headline("training step of a NeuralOperator", "training"),
    _Headline("FNO after accelerate", "accelerated", "FNO"),
    _Headline("GINO after accelerate", "accelerated", "GINO"),
    _Headline("spherical harmonics", "sphere"),
    _Headline("Gaussian kernel", "gaussian", "backward"),
    _Headline("your own kernel", "formulas"),
    _Headline("network kernel", "mlp"),
    _Headline("a million charges in float64, forward", "multipole", "float64"),
    _Headline("Gaussian process, fit and prediction", "processes"),
    _Headline("mesh transformer", "slices"),
    _Headline("spectral layer", "finite_rank", "128x128", "SpectralConv"),
    _Headline("training step of a NeuralOperator", "training", "", "FNO"),
    _Headline("spherical harmonics", "sphere", "", "ducc0"),
    _Headline("spherical harmonics", "sphere", "", "torch-harmonics"),
    _Headline("Gaussian kernel", "gaussian", "backward", "KeOps"),
    _Headline("your own kernel", "formulas", "", "KeOps"),
    _Headline("a million charges, ours in float32, forward", "multipole", "cube", "fmm3dpy"),
)


def bars(rows: Sequence[Row]) -> dict[str, tuple[float, bool]]:
    """Each label's ratio, and whether it is against the strongest baseline at equal precision."""
    found: dict[str, tuple[float, bool]] = {}
    for label, group, case, baseline in _HEADLINES:
        if row := picked(rows, group, case, baseline):
            found.setdefault(f"{label} | {row.baseline}", (row.ratio, baseline is None))
    return found


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    found = bars(rows)
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(found)), layout="constrained")
    axes = figure.subplots()
    for is_strongest, name in ((True, "the strongest baseline"), (False, "another package")):
        ratios = {label: ratio for label, (ratio, kind) in found.items() if kind == is_strongest}
        color = "C0" if is_strongest else "silver"
        drawn = axes.barh(list(ratios), list(ratios.values()), color=color, label=name)
        axes.bar_label(drawn, fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False)
    axes.set_xlabel("times faster, forward and backward unless the label says otherwise")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
