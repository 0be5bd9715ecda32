"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all of them."""

import argparse
from importlib import import_module

NAMES = (
    "decode",
    "step",
    "drafts",
    "merge",
    "tree_mask",
    "gemm",
    "launch",
    "load",
    "build",
    "scale",
    "prefill",  # last, since its peers take minutes to build
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark {min(unknown)}")
for name in names:
    import_module(f"benchmarks.{name}").main()
