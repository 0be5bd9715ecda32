"""Seeded properties of keys, the bundle reader and the cubin readers."""

import random
from contextlib import suppress

import pytest

from jitcache import BundleError, Cubin, Kernel
from jitcache.compiler.elf import parameter_layout
from jitcache.compiler.keys import request_key
from jitcache.compiler.sources import Sources
from jitcache.cubin import NAME_BYTES, name_key, peek_name
from jitcache.store import bundle as format
from jitcache.store.bundle import Bundle, write_bundle
from support.deployment import sample

SEEDS = pytest.mark.parametrize("seed", range(10))
SPELLINGS = [(1, "1"), (True, "true"), (11, " 11"), ("fp16", "half"), ("ns::T", "ns::T "), (0,)]


def mutate(content, rng):
    at, size = rng.randrange(len(content)), rng.choice([1, 1, 4, 8, 200])
    flipped = bytes([content[at] ^ 1 << rng.randrange(8)])
    return rng.choice(
        [
            content[:at] + flipped + content[at + 1 :],
            content[:at] + rng.choice([rng.randbytes(size), b"\xff" * size]) + content[at + size :],
            content[:at] + content[at + size :],
            content[:at],
        ]
    )


@SEEDS
def test_keys_are_equal_exactly_when_requests_are(seed, write):
    rng, keys = random.Random(seed), {}
    for number in range(300):
        meaning = (
            rng.choice(["", "// a\n"]),
            rng.choice(["h.cu", "k.cu"]),
            rng.choice([(), ("-G", "-w"), ("-G -w",)]),
            rng.choice(["sm_90", "sm_90a"]),
            *rng.choices(SPELLINGS[seed % 4 :][:3], k=2),
        )
        source, name, options, arch, a, b = meaning
        newline, mark = rng.choice(["\n", "\r\n"]), rng.choice(["", "\ufeff"])
        path = write(f"{number}/{name}", f'{mark}{source}#include "h.h"\n'.replace("\n", newline))
        defines = dict(rng.sample([("X", "{A}{B}"), ("Y", "2")], 2))
        params = dict(rng.sample([("A", rng.choice(a)), ("B", rng.choice(b))], 2))
        template = Kernel(path, "k", defines=defines, options=options)._template
        key = request_key(template.variant(arch, params), Sources(template))
        assert keys.setdefault(repr(meaning), key) == key
    assert 100 < len(keys) == len(set(keys.values())) < 300


@SEEDS
def test_a_bundle_returns_what_was_put_in_and_nothing_else(seed, tmp_path):
    rng = random.Random(seed)
    names = ["k", "é" * 100, "a.b-c"]
    cubins = [sample(n, name=rng.choice(names), origin="bundle") for n in range(seed**2)]
    write_bundle(tmp_path / "a", cubins)
    write_bundle(tmp_path / "b", rng.sample(cubins * 2, 2 * len(cubins)))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    bundle = Bundle(tmp_path / "a")
    for cubin in cubins:
        assert bundle.get(cubin.request) == cubin
        assert bundle.get(name_key(cubin.name, cubin.params, cubin.arch)) == cubin
        assert peek_name(cubin.to_bytes()[:NAME_BYTES]) == cubin.name
    assert not any(bundle.get(rng.randbytes(32).hex()) for _ in range(100))


@SEEDS
def test_a_changed_bundle_gives_the_right_cubin_or_an_error(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "k.bundle"
    cubins = [sample(n, data=b"code", log="", origin="bundle") for n in range(3)]
    write_bundle(path, cubins)
    good = path.read_bytes()
    for changed in {mutate(good, rng) for _ in range(200)} - {good}:
        path.write_bytes(changed)
        for cubin in cubins:
            with suppress(BundleError):
                assert Bundle(path).get(cubin.request) == cubin
        with pytest.raises(BundleError, match=r"k\.bundle"):
            list(Bundle(path))


@SEEDS
def test_nonsense_with_valid_checksums_is_a_bundle_error(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "k.bundle"
    write_bundle(path, [sample(1)])
    good = path.read_bytes()
    for _ in range(50):
        huge = rng.choice([0, 2, 2**31, 2**32 - 1])
        if rng.random() < 0.5:
            at, fields = (
                0,
                format._HEADER.pack(format.MAGIC, 1, *rng.sample([huge, 9], 2), len(good)),
            )
        else:
            at = format._HEADER_SIZE + rng.randrange(5) * format._SLOT_SIZE
            fields = format._SLOT.pack(bytes(16), rng.choice([1, 2**64 - 1]), huge)
        sealed = format._seal(fields, at)
        path.write_bytes(good[:at] + sealed + good[at + len(sealed) :])
        with pytest.raises(BundleError):
            list(Bundle(path))


@SEEDS
def test_a_changed_record_is_refused(seed):
    rng, record = random.Random(seed), sample(seed).to_bytes()
    assert Cubin.from_bytes(record, "disk") == sample(seed)
    for changed in {mutate(record, rng) for _ in range(300)} - {record}:
        with pytest.raises(ValueError, match="an entry"):
            Cubin.from_bytes(changed, "disk")


@pytest.mark.parametrize("seed", range(4))
def test_the_elf_reader_on_random_signatures(seed):
    rng = random.Random(seed)
    types = {"char": (1, 1), "short": (2, 2), "float": (4, 4), "void*": (8, 8), "int3": (12, 4)}
    chosen = rng.choices(list(types), k=rng.randrange(1, 30))
    kernel = Kernel.from_source(f"__global__ void k({', '.join(chosen)}) {{}}", "k")
    cubin = kernel.compile(arch=rng.choice(["sm_80", "sm_90a", "sm_120"]))
    expected, end = [], 0
    for size, alignment in map(types.get, chosen):
        expected.append((end + -end % alignment, size))
        end = sum(expected[-1])
    assert parameter_layout(cubin.data, cubin.symbol) == expected

    refused = 0
    for _ in range(1000):
        try:
            parameter_layout(mutate(cubin.data, rng), cubin.symbol)
        except ValueError:  # and nothing else
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("argument", [["int", "int", 0], ["int", "int", 0, 4, "more"]])
def test_an_argument_of_another_shape_is_refused(argument):
    record = sample(0)._replace(signature=[argument]).to_bytes()
    with pytest.raises(ValueError, match="malformed"):
        Cubin.from_bytes(record, "disk")
