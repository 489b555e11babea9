"""The figure in docs/performance.md."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure


def draw(results, path):
    """``results`` holds, for each model and case, every round's fraction of the limit."""
    figure = Figure((9, 2.9), layout="constrained")
    for axes, (model, cases) in zip(figure.subplots(1, len(results), sharey=True), results.items(), strict=True):
        middles = [100 * median(each) for each in cases.values()]
        colours = ["#2a6fb0" if name == "hetero" else "#b8bec6" for name in cases]
        axes.barh(list(cases), middles, color=colours)
        for row, (middle, values) in enumerate(zip(middles, cases.values(), strict=True)):
            axes.plot([100 * value for value in values], [row] * len(values), "k.", markersize=3)
            axes.text(2, row, f"{middle:.0f}%", va="center", color="white" if colours[row] == "#2a6fb0" else "black")
        axes.axvline(100, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=model.capitalize(), xlabel="% of the limit: median, and each round", xlim=(0, 110))
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hetero"}):
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
