"""Draws the speed-ups from `run.py --json` files: chart.py OUTPUT.svg FIGURES.json..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def draw(output, paths):
    runs = {}
    for run in (json.loads(Path(path).read_text()) for path in paths):
        runs.setdefault(run["machine"], []).extend(row for row in run["figures"] if row["unit"] == "x")
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none"})
    heights = [len(rows) + 1 for rows in runs.values()]
    figure, axes = plt.subplots(
        len(runs), figsize=(9, 0.24 * sum(heights) + 1), height_ratios=heights, sharex=True, squeeze=False
    )
    for (axis,), (machine, rows) in zip(axes, runs.items(), strict=True):
        bars = axis.barh([row["name"] for row in rows], [row["value"] - 1 for row in rows], left=1, color="#2a78d6")
        axis.bar_label(bars, [f"{row['value']:.2f}x" for row in rows], padding=3)
        axis.axvline(1, color="#444", linewidth=0.8)
        axis.set_xscale("log")
        axis.set_xlim(0.7, 30)
        axis.set_xticks([1, 2, 4, 8, 16], ["1x", "2x", "4x", "8x", "16x"])
        axis.minorticks_off()
        axis.invert_yaxis()
        axis.set_title(machine, loc="right", fontsize=9)
        axis.spines[["top", "right"]].set_visible(False)
    axes[-1][0].set_xlabel("times as fast as the peer named after the slash")
    figure.tight_layout()
    figure.savefig(output, metadata={"Date": None, "Creator": None} if output.endswith(".svg") else None)


if __name__ == "__main__":
    draw(sys.argv[1], sys.argv[2:])
