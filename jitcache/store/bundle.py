"""The bundle: one immutable file of cubins, read with no lock and no write.

docs/bundle-format.md gives the layout.
"""

import os
import stat
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from ..cubin import NAME_BYTES, Cubin, peek_name
from ..errors import BundleError, UsageError
from ..settings import StrPath, expand_home
from ..variant import describe
from .atomic import replace_file

MAGIC = b"JITCACHE"
VERSION = 2
"""The latest format. Only a bundle with a module or a winner needs it; any other has format 1."""

_HEADER = struct.Struct("<8sIIQQ")  # magic, version, slots, entries, file size
_SLOT = struct.Struct("<16sQI")  # start of a key, the entry's offset and size; all zero if empty
_CRC = struct.Struct("<I")
_CRC_OF_SEALED = 0x2144DF1C  # the CRC-32 of any bytes that end in their own
_HEADER_SIZE = _HEADER.size + _CRC.size
_SLOT_SIZE = _SLOT.size + _CRC.size


def _seal(fields: bytes, offset: int) -> bytes:
    """Append a CRC that starts from the file offset, so that it also vouches for the place."""
    return fields + _CRC.pack(zlib.crc32(fields, offset & 0xFFFFFFFF))


def _probes(tag: bytes, slots: int) -> range:
    """Return the slots in which a key is looked for, in order and modulo `slots`."""
    first = int.from_bytes(tag[:8], "little") % slots
    return range(first, first + slots)


class Bundle:
    """An open bundle. Opening reads the header alone; a lookup, a slot or two and one entry."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        try:
            self._file = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise BundleError(f"cannot open bundle {self.path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._file).atexit = False

        start = self._read(0, len(MAGIC) + 4)
        if not start.startswith(MAGIC):
            raise BundleError(f"{self.path} is not a jitcache bundle")
        version = int.from_bytes(start[len(MAGIC) :], "little")
        if version > VERSION:
            raise BundleError(
                f"bundle {self.path} has format {version}, and this jitcache reads up to "
                f"{VERSION}: upgrade jitcache or build the bundle again"
            )
        header = _HEADER.unpack(self._read_sealed(0, _HEADER_SIZE))
        self._slots, self._entries = header[2:4]
        self.size = os.fstat(self._file).st_size
        if self.size != header[4]:
            raise self._damaged(f"it has {self.size} bytes of {header[4]}")
        if version < 1 or not 2 * self._entries < self._slots <= self.size // _SLOT_SIZE:
            raise self._damaged("its header is not valid")

    def __len__(self) -> int:
        return int(self._entries)

    def __iter__(self) -> Iterator[Cubin]:
        """Yield every cubin. A pass that ends has checked each byte of the file."""
        return (self._entry(offset, size) for offset, size in self._places())

    def scan(self, wanted: Callable[[str], bool]) -> Iterator[Cubin]:
        """Yield the cubins whose name is wanted, without reading the others."""
        for offset, size in self._places():
            name = peek_name(self._read(offset, min(size, NAME_BYTES)))
            if name is None or wanted(name):
                yield self._entry(offset, size)

    def get(self, key: str, fits: Callable[[Cubin], bool] | None = None) -> Cubin | None:
        """Return the first cubin with this key that `fits`.

        A name key has one cubin. Builds that differ only in headers share a request key.
        """
        wanted = bytes.fromhex(key[:32])
        for probe in _probes(wanted, self._slots):
            tag, offset, size = self._slot(probe % self._slots)
            if not size:
                break
            if tag == wanted:
                cubin = self._entry(offset, size)
                if fits is None or fits(cubin):
                    return cubin
        return None

    @cached_property
    def first(self) -> Cubin | None:
        """The entry that the index names first."""
        places = (self._slot(index)[1:] for index in range(self._slots))
        return next((self._entry(offset, size) for offset, size in places if size), None)

    def _places(self) -> list[tuple[int, int]]:
        places = {self._slot(index)[1:] for index in range(self._slots)} - {(0, 0)}
        if len(places) != self._entries:
            raise self._damaged(f"its index has {len(places)} entries of {self._entries}")
        return sorted(places)

    def _slot(self, index: int) -> tuple[bytes, int, int]:
        place = _HEADER_SIZE + index * _SLOT_SIZE
        tag, offset, size = _SLOT.unpack(self._read_sealed(place, _SLOT_SIZE))
        if offset + size > self.size:
            raise self._damaged("its index points past its end")
        return tag, offset, size

    def _entry(self, offset: int, size: int) -> Cubin:
        try:
            return Cubin.from_bytes(self._read(offset, size), "bundle")
        except ValueError as error:
            raise self._damaged(str(error)) from None

    def _read_sealed(self, offset: int, size: int) -> bytes:
        sealed = self._read(offset, size)
        if len(sealed) != size or zlib.crc32(sealed, offset & 0xFFFFFFFF) != _CRC_OF_SEALED:
            raise self._damaged("its index fails its checksum")
        return sealed[: -_CRC.size]

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._file, size, offset)
        except OSError as error:
            raise BundleError(f"cannot read bundle {self.path}: {error.strerror}") from None

    def _damaged(self, how: str) -> BundleError:
        return BundleError(f"bundle {self.path} is damaged: {how}; copy or build it again")


def check_target(given: StrPath, inputs: Iterable[Path] = ()) -> Path:
    """Return the path to write. Before any work is done, refuse one that must not be replaced."""
    bundle = Path(expand_home(given))
    try:
        status = bundle.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"a bundle is one file, and {bundle} is a folder or a device")
        if os.path.realpath(bundle) in map(os.path.realpath, inputs):
            raise UsageError(f"the bundle would replace the input {bundle}")
        with bundle.open("rb") as file:
            start = file.read(len(MAGIC))
    except FileNotFoundError:
        return bundle
    except OSError as error:
        raise UsageError(f"cannot write a bundle to {bundle}: {error.strerror}") from None
    if start and start != MAGIC:  # an empty file is how mktemp reserves a name
        raise UsageError(f"{bundle} is no bundle, and is left as it is: remove it, or name another")
    return bundle


def write_bundle(path: str | os.PathLike[str], cubins: Iterable[Cubin]) -> int:
    """Replace `path` in one step, and return its number of entries.

    The same cubins, in any order, give the same bytes.
    """
    by_name = _distinct(cubins)
    slots = [(bytes(16), 0, 0)] * (4 * len(by_name) + 1)  # two keys each, at most half full
    offset = _HEADER_SIZE + len(slots) * _SLOT_SIZE
    records = []
    for name, cubin in sorted(by_name.items()):
        records.append(cubin.to_bytes())
        for tag in (bytes.fromhex(key[:32]) for key in (cubin.request, name)):
            order = (probe % len(slots) for probe in _probes(tag, len(slots)))
            free = next(index for index in order if not slots[index][2])
            slots[free] = (tag, offset, len(records[-1]))
        offset += len(records[-1])

    version = 2 if any(it.module or it.tuning for it in by_name.values()) else 1
    header = _seal(_HEADER.pack(MAGIC, version, len(slots), len(records), offset), 0)
    table = (_seal(_SLOT.pack(*s), _HEADER_SIZE + i * _SLOT_SIZE) for i, s in enumerate(slots))
    try:
        replace_file(Path(path), [header, *table, *records])
    except OSError as error:
        raise BundleError(f"cannot write bundle {path}: {error.strerror}") from None
    return len(records)


def _distinct(cubins: Iterable[Cubin]) -> dict[str, Cubin]:
    """Of two builds of one variant, keep the older compiler's, which more drivers can load."""
    by_name: dict[str, Cubin] = {}
    for cubin in sorted(
        cubins, key=lambda it: (it.search is None, it.compiler_version, it.key, repr(it.tuning))
    ):
        twin = by_name.setdefault(cubin.name_key, cubin)
        if twin is not cubin and not _same_kernel(twin, cubin):
            raise BundleError(
                f"two different kernels are both {describe(cubin.name, cubin.params, cubin.arch)}"
                ": build them from the same sources and options, or give one another name"
            )
    return by_name


def _same_kernel(one: Cubin, other: Cubin) -> bool:
    if one.tuning:  # two machines may choose differently, and either choice is good
        shared = one.files.keys() & other.files.keys()
        return one.request == other.request and all(
            one.files[it] == other.files[it] for it in shared
        )
    alike_keys = (one.search is None) == (other.search is None)
    if one.recipe != other.recipe or (alike_keys and one.request != other.request):
        return False
    if one.search is None and alike_keys:
        return one.computed_includes == other.computed_includes
    if one.toolchain == other.toolchain and alike_keys:
        return one.files == other.files
    # Another compiler may take other branches, and a legacy entry lists the headers of all.
    fewer, more = sorted(({*it.files.values()} for it in (one, other)), key=len)
    return fewer <= more
