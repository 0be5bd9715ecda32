"""The bytes that the disk cache and the remote keep under a key."""

import struct
import zlib

from ..cubin import Cubin, Origin
from . import Found

_SECONDS = struct.Struct("<f")
_CRC_BYTES = 4

CUBIN_OFFSET = _CRC_BYTES + _SECONDS.size


def seal(key: str, payload: bytes) -> bytes:
    """Put a CRC in front that covers the key too: a damaged index may lead to another row."""
    return _crc(key, payload) + payload


def _crc(key: str, payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(_CRC_BYTES, "little")


def unseal(key: str, record: bytes) -> memoryview:
    payload = memoryview(record)[_CRC_BYTES:]  # a cubin can have megabytes, and is not copied
    if _crc(key, payload) != record[:_CRC_BYTES]:
        raise ValueError("an entry fails its checksum")
    return payload


def pack(key: str, cubin: Cubin, seconds: float) -> bytes:
    return seal(key, _SECONDS.pack(seconds) + cubin.to_bytes())


def unpack(key: str, record: bytes | None, origin: Origin) -> Found | None:
    """Read what `pack` wrote for this key, and raise ValueError for any other bytes."""
    if record is None:
        return None
    payload = unseal(key, record)
    cubin = Cubin.from_bytes(payload[_SECONDS.size :], origin)
    return Found(cubin, key, *_SECONDS.unpack_from(payload))
