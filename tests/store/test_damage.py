"""The disk cache under kills and damage: never wrong bytes, and it mends itself."""

import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from jitcache import Kernel
from jitcache.cubin import name_key
from jitcache.store.disk import DiskStore
from support.deployment import PARAMS, SCALE, sample

KILLS = """
import itertools, os, random, sys, time
from pathlib import Path
import jitcache.store.raw_cache
from jitcache.cubin import Cubin
from jitcache.store.disk import DiskStore

base = Cubin.from_bytes(Path("sample").read_bytes(), "disk")
cubins = [
    base._replace(key=f"{n:02}" * 32, params={"N": n}, data=bytes([n]) * 40_000 * n)
    for n in range(1, 9)
]
open_store = lambda: DiskStore(Path("cache").absolute(), 800_000)  # too small for all eight
rng, torn = random.Random(0), 0
for round in range(200):
    if round % 10 == 0:
        Path("cache/cache.db").unlink(missing_ok=True)  # so that kills meet its creation too
    ready, signal = os.pipe()
    if not (writer := os.fork()):
        store = open_store()
        os.write(signal, b".")
        for cubin in itertools.cycle(rng.sample(cubins, 8)):
            store.put(cubin.key, cubin, 1.0)
    os.read(ready, 1)
    time.sleep(rng.uniform(0, 0.03))
    os.kill(writer, 9)
    assert os.waitpid(writer, 0)[1] == 9
    os.close(ready), os.close(signal)
    torn += os.path.exists("cache/cache.db-journal")
    store = open_store()
    for cubin in cubins:
        found = store.get(cubin.key)
        assert found is None or found.cubin == cubin
    assert store.faults() == {}
store.put(cubins[0].key, cubins[0], 1.0)
assert store.get(cubins[0].key).cubin == cubins[0] and store.size() <= 800_000
print(torn)
"""


def test_200_kills_during_writes(python, write, tmp_path):
    write("sample", sample(0).to_bytes())
    result = python("-c", KILLS)
    assert int(result.stdout) >= 5, "too few kills fell inside a transaction"
    assert result.stderr == ""
    assert set(os.listdir(tmp_path / "cache")) <= {"cache.db", "usage.log"}


def flip(content, rng):
    # Most of the file is cubins, so most flips aim at the header, the schema and the indexes.
    for _ in range(rng.choice([1, 1, 5])):
        at = rng.randrange(rng.choice([100, 4096, 40_000, len(content)]))
        content[at] ^= 1 << rng.randrange(8)
    return content


def truncate(content, rng):
    return content[: rng.choice([0, 50, 4096, rng.randrange(len(content))])]


def zero_a_page(content, rng):
    at = rng.randrange(0, len(content), 4096)
    content[at : at + 4096] = bytes(4096)
    return content


@pytest.mark.parametrize(("damage", "rounds"), [(flip, 200), (truncate, 20), (zero_a_page, 30)])
def test_a_damaged_database_mends(damage, rounds, tmp_path):
    cubins = [sample(n) for n in range(6)]
    cubins[3] = cubins[3]._replace(data=bytes(300_000))  # a large entry is read in another way

    def serve(folder):
        store, hits = DiskStore(folder, 2**30), 0
        for cubin in cubins:
            by_name = store.get_by_name(name_key(cubin.name, cubin.params, cubin.arch))
            found = store.get(cubin.key)
            assert {it.cubin.to_bytes() for it in (found, by_name) if it} <= {cubin.to_bytes()}
            hits += found is not None
            if not found:
                store.put(cubin.key, cubin, 1.0)
        assert all(cubin in cubins for cubin in store.scan(lambda _: True))
        return hits

    assert (serve(tmp_path), serve(tmp_path)) == (0, 6)
    good = (tmp_path / "cache.db").read_bytes()
    for seed in range(rounds):
        folder = tmp_path / str(seed)
        folder.mkdir()
        (folder / "cache.db").write_bytes(damage(bytearray(good), random.Random(seed)))
        assert 6 in (serve(folder) for _ in range(4)), f"seed {seed} never mends"
        assert set(os.listdir(folder)) <= {"cache.db"}
        shutil.rmtree(folder)


@pytest.mark.parametrize("damage", ["deleted", "folder deleted", "emptied", "overwritten"])
def test_a_running_process_outlives_its_database(damage, scale_cu, new_registry, tmp_path):
    kernel = Kernel(scale_cu, SCALE, registry=new_registry())
    kernel.compile(**PARAMS)
    database = tmp_path / "cache/cache.db"
    {
        "deleted": database.unlink,
        "folder deleted": lambda: shutil.rmtree(database.parent),
        "emptied": lambda: database.write_bytes(b""),
        "overwritten": lambda: database.write_bytes(b"no database" * 1000),
    }[damage]()
    other = PARAMS | {"BLOCK": 64}
    built = kernel.compile(**other)
    again = Kernel(scale_cu, SCALE, registry=new_registry()).compile(**other)
    assert (built.origin, again.origin, again.data) == ("compiled", "disk", built.data)


def test_rows_that_change_places_are_misses(tmp_path):
    store, cubins = DiskStore(tmp_path, 2**30), [sample(1), sample(2)]
    for cubin in cubins:
        store.put(cubin.key, cubin, 1.0)
    with sqlite3.connect(tmp_path / "cache.db") as database:
        database.execute(
            "UPDATE Cache SET value = (SELECT value FROM Cache WHERE key = ?)", [cubins[0].key]
        )
    assert store.get(cubins[0].key).cubin == cubins[0]
    assert store.get(cubins[1].key) is None
    assert store.get_by_name(name_key("k", {"N": 2}, "sm_80")) is None


def test_a_database_that_another_tool_left_in_wal_mode_still_stores(tmp_path):
    first, second = sample(1), sample(2)
    DiskStore(tmp_path, 2**30).put(first.key, first, 1.0)
    with closing(sqlite3.connect(tmp_path / "cache.db")) as database:
        assert database.execute("PRAGMA journal_mode = wal").fetchall() == [("wal",)]
    store = DiskStore(tmp_path, 2**30)
    store.put(second.key, second, 1.0)
    assert [store.get(cubin.key).cubin for cubin in (first, second)] == [first, second]


def test_a_row_cannot_name_a_file_to_delete(tmp_path, write):
    store, precious = DiskStore(tmp_path / "cache", 2**30), write("precious", "kept")
    store.put(sample(1).key, sample(1), 1.0)
    with sqlite3.connect(tmp_path / "cache/cache.db") as database:
        database.execute("UPDATE Cache SET mode = 2, filename = ?", [str(precious)])
    store.remove([sample(1).key])
    assert store.entries() == [] and precious.read_text() == "kept"
