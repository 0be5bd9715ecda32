"""Has an earlier release write a bundle, a cache, a remote and a record of its `project` folder.

    git archive COMMIT | tar -x -C /opt/jitcache
    cp -r tests/released/COMMIT/project /srv/project
    PYTHONPATH=/opt/jitcache python tests/released/write.py /srv/project tests/released/COMMIT

The record names the folders that it was made in.
"""

import os
import sys
from pathlib import Path

import jitcache

project, out = (Path(it).resolve() for it in sys.argv[1:])
os.chdir(project)
registry = jitcache.Registry(out / "cache", remote=out / "remote", record=project / "record.jsonl")
jitcache.prebuild("kernels.toml", bundle=out / "bundle", registry=registry)
(out / "project/record.jsonl").write_bytes((project / "record.jsonl").read_bytes())
for name in ("compile.lock", "usage.log"):
    (out / "cache" / name).unlink()
