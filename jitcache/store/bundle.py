"""The bundle: one immutable file of cubins, read with no lock and no write.

docs/bundle-format.md gives the layout.
"""

import os
import secrets
import struct
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..cubin import Cubin, name_key
from ..errors import BundleError
from ..variant import describe

MAGIC = b"JITCACHE"
VERSION = 1

_HEADER = struct.Struct("<8sIIQQ")  # magic, version, slots, entries, file size
_SLOT = struct.Struct("<16sQI")  # start of a key, the entry's offset and size; all zero if empty
_CRC = struct.Struct("<I")
_HEADER_SIZE = _HEADER.size + _CRC.size
_SLOT_SIZE = _SLOT.size + _CRC.size


def _seal(fields: bytes, offset: int) -> bytes:
    """Append a CRC that starts from the file offset, so that it also vouches for the place."""
    return fields + _CRC.pack(zlib.crc32(fields, offset & 0xFFFFFFFF))


def _probe_order(tag: bytes, slots: int) -> Iterator[int]:
    first = int.from_bytes(tag[:8], "little")
    return ((first + step) % slots for step in range(slots))


class Bundle:
    """An open bundle. Opening reads the header alone; a lookup, a slot or two and one entry."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        try:
            self._file = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise BundleError(f"cannot open bundle {self.path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._file)

        start = self._read(0, len(MAGIC) + 4)
        if not start.startswith(MAGIC):
            raise BundleError(f"{self.path} is not a jitcache bundle")
        version = int.from_bytes(start[len(MAGIC) :], "little")
        if version > VERSION:
            raise BundleError(
                f"bundle {self.path} has format {version}, and this jitcache reads up to "
                f"{VERSION}: upgrade jitcache or build the bundle again"
            )
        *_, self._slots, self._entries, size = _HEADER.unpack(self._read_sealed(0, _HEADER_SIZE))
        actual = os.fstat(self._file).st_size
        if size != actual:
            raise self._damaged(f"it has {actual} bytes of {size}")

    def __len__(self) -> int:
        return int(self._entries)

    def __iter__(self) -> Iterator[Cubin]:
        places = {self._slot(index)[1:] for index in range(self._slots)}
        return (self._entry(offset, size) for offset, size in sorted(places) if size)

    def get(self, key: str) -> Cubin | None:
        """Return the cubin with this request key or name key."""
        wanted = bytes.fromhex(key[:32])
        for index in _probe_order(wanted, self._slots):
            tag, offset, size = self._slot(index)
            if not size:
                break
            if tag == wanted:
                return self._entry(offset, size)
        return None

    def _slot(self, index: int) -> tuple[bytes, int, int]:
        return _SLOT.unpack(self._read_sealed(_HEADER_SIZE + index * _SLOT_SIZE, _SLOT_SIZE))

    def _entry(self, offset: int, size: int) -> Cubin:
        try:
            return Cubin.from_bytes(self._read(offset, size), "bundle")
        except ValueError as error:
            raise self._damaged(str(error)) from None

    def _read_sealed(self, offset: int, size: int) -> bytes:
        sealed = self._read(offset, size)
        fields = sealed[: -_CRC.size]
        if len(sealed) != size or _seal(fields, offset) != sealed:
            raise self._damaged("its index fails its checksum")
        return fields

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._file, size, offset)
        except OSError as error:
            raise BundleError(f"cannot read bundle {self.path}: {error.strerror}") from None

    def _damaged(self, how: str) -> BundleError:
        return BundleError(f"bundle {self.path} is damaged: {how}; copy or build it again")


def write_bundle(path: str | os.PathLike[str], cubins: Iterable[Cubin]) -> None:
    """Replace `path` in one step. The same cubins, in any order, give the same bytes."""
    by_name: dict[str, Cubin] = {}
    for cubin in cubins:
        twin = by_name.setdefault(name_key(cubin.name, cubin.params, cubin.arch), cubin)
        if twin.request != cubin.request:
            raise BundleError(
                f"two different kernels are both {describe(cubin.name, cubin.params, cubin.arch)}"
                ": give one of them another name"
            )

    slots = [(bytes(16), 0, 0)] * (4 * len(by_name) + 1)  # two keys each, at most half full
    offset = _HEADER_SIZE + len(slots) * _SLOT_SIZE
    records = []
    for name, cubin in sorted(by_name.items()):
        records.append(cubin.to_bytes())
        for tag in (bytes.fromhex(key[:32]) for key in (cubin.request, name)):
            free = next(index for index in _probe_order(tag, len(slots)) if not slots[index][2])
            slots[free] = (tag, offset, len(records[-1]))
        offset += len(records[-1])

    header = _seal(_HEADER.pack(MAGIC, VERSION, len(slots), len(records), offset), 0)
    table = (_seal(_SLOT.pack(*s), _HEADER_SIZE + i * _SLOT_SIZE) for i, s in enumerate(slots))
    _replace(Path(path), [header, *table, *records])


def _replace(path: Path, pieces: Iterable[bytes]) -> None:
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BundleError(f"cannot write bundle {path}: {error.strerror}") from None
