"""Draws the headline ratios."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The same figures give the same file, and its text stays text.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 10}


def draw(speeds: Mapping[str, float], title: str, path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8.5, 1.1 + 0.34 * len(speeds)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(speeds), [it - 1 for it in speeds.values()], 0.6, left=1)
        axes.bar_label(bars, [f"{it:.{1 if it > 2 else 2}f}x" for it in speeds.values()], padding=4)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_xticks(ticks := [1, 2, 4, 8, 16], [f"{it}x" for it in ticks])
        axes.set_xlim(min(0.95, 0.7 * min(speeds.values())), 1.5 * max(speeds.values()))
        axes.set(title=title, xlabel="the peer's time over jitcache's")
        axes.invert_yaxis()
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
