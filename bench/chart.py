"""Draws docs/performance.svg from the lowest ratio in each row of docs/performance.md.

python bench/chart.py      (needs matplotlib)
"""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \|(.*×\*\*)", re.MULTILINE)
RATIO = re.compile(r"\*\*([\d.]+) ×")


def lowest(model: str, test: str, cells: str) -> tuple[str, str, float]:
    """A row's ratios are of several hosts, or if it has a budget in place of a test, of both."""
    ratios = list(map(float, RATIO.findall(cells)))
    if test.endswith("GiB"):
        model, test = f"{model} in {test}", ("decode", "prefill")[ratios.index(min(ratios))]
    return model, test, min(ratios)


def main() -> None:
    rows = [lowest(*row) for row in ROW.findall((DOCS / "performance.md").read_text())[::-1]]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 10}):
        figure = Figure(figsize=(8.5, 0.8 + 0.27 * len(rows)), layout="constrained")
        axes = figure.subplots()
        colours = ["#e09f3e" if "prefill" in test else "#33658a" for _, test, _ in rows]
        labels = [f"{model}, {test}" for model, test, _ in rows]
        ratios = [ratio for *_, ratio in rows]
        bars = axes.barh(labels, ratios, color=colours)
        axes.bar_label(bars, fmt="%.2f ×", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel("Speed as a multiple of llama.cpp's")
        axes.margins(x=0.1, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
