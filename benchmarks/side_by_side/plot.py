"""Overhead against step length: `python -m side_by_side.plot RESULTS IMAGE`, in the peers' environment."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from side_by_side.plan import PROGRAMS, ROWS, cell
from side_by_side.results import load, median, step_ms

FLOOR = 0.1  # Percent. The axis is logarithmic, and the method resolves no less.
GAP = 1.36  # The least ratio between the heights of two labels.
OURS = {"folder": "-", "collector": "--", "interval": ":"}
BLUE, COLOURS = "#0b57d0", ("#6b6b6b", "#8c564b", "#2a8a4a", "#e07b00", "#a88a00", "#c2338b", "#c62828")


def draw(results):
    figure = Figure(figsize=(8.5, 5.2), layout="constrained")
    axes = figure.subplots()
    steps = {name: step for name in PROGRAMS if (step := step_ms(results, name))}
    peers = [name for name, row in ROWS.items() if row.kind == "peer"]
    styles = {name: {"color": BLUE, "linestyle": line, "linewidth": 2.4} for name, line in OURS.items()}
    styles |= {name: {"color": colour, "linewidth": 1.3} for name, colour in zip(peers, COLOURS, strict=True)}

    ends = []
    for row, style in styles.items():
        measured = [name for name in steps if name in results.get(row, {})]
        if points := [(steps[name], max(FLOOR, median(results, row, name))) for name in measured]:
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, **style)
            ends.append((points[-1], ROWS[row].title.replace("`", ""), style["color"]))
    height = 0
    for end, title, colour in sorted(ends, key=lambda each: each[0][1]):
        height = max(end[1], height * GAP)
        leader = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "relpos": (0, 0.5), "shrinkB": 4}
        place = {"xytext": (1.03, height), "textcoords": ("axes fraction", "data"), "va": "center"}
        axes.annotate(title, end, color=colour, arrowprops=leader, **place)

    targets = [cell("folder", name).target for name in steps]
    axes.scatter(steps.values(), targets, s=260, c="black", marker="_", label="otel-ml's targets", zorder=3)
    axes.legend(frameon=False)
    axes.set(xscale="log", yscale="log", xlabel="Length of a bare step", ylabel="CPU added, in all processes")
    axes.set_xticks(
        list(steps.values()), [f"{ms:.3g} ms\n{PROGRAMS[name].title}" for name, ms in steps.items()]
    )
    axes.yaxis.set_major_formatter("{x:,g}%")
    axes.minorticks_off()
    axes.grid(axis="y", color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    draw(load(Path(sys.argv[1]))).savefig(sys.argv[2], dpi=130)
