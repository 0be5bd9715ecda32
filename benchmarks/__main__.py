"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all of them.

Each is a module whose `main` prints its tables, and may return headline ratios for the chart.
"""

import argparse
from importlib import import_module
from pathlib import Path

from .measure import release_gpu_memory, require_gpu

NAMES = (
    *("decode", "step", "drafts", "merge", "tree_mask", "prefill", "paged", "latent", "gemm"),
    *("moe", "model", "engine", "autotune", "launch", "host", "load", "build", "scale"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the headline ratios there")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"there is no benchmark {min(unknown)}")

speeds: dict[str, float] = {}
for name in arguments.names or NAMES:
    speeds |= import_module(f"benchmarks.{name}").main() or {}
    release_gpu_memory()
if arguments.chart:
    if not speeds:
        parser.error("these benchmarks have no headline ratio to draw")
    from .chart import draw

    draw(speeds, require_gpu(), arguments.chart)
