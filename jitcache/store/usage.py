"""What a cache has served, and when: a text log, so that a hit costs one `write` and no lock."""

import math
import os
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_FOLD_BYTES = 256 * 1024
_MAX_KEYS = 50_000
_KEY = 16  # characters of a key that are kept
_TIERS = ("memory", "bundle", "disk", "remote")


@dataclass
class Stats:
    """How requests were served. A repeated `specialize` or `lookup` is not a request."""

    hits: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_TIERS, 0))
    compiles: int = 0
    failures: int = 0  # compiles that gave no cubin
    misses: int = 0  # requests that ended in CacheMiss
    compile_seconds: float = 0.0
    saved_seconds: float = 0.0  # what the disk and remote hits once took to compile

    def add(self, event: str, seconds: float = 0.0, count: int = 1) -> None:
        if event in self.hits:
            self.hits[event] += count
            self.saved_seconds += seconds
        elif event == "compiled":
            self.compiles += count
            self.compile_seconds += seconds
        elif event == "failed":
            self.failures += count
        elif event == "missed":
            self.misses += count


@dataclass
class Usage:
    """A log, summed up. Each line is `event count milliseconds time key`, in any order."""

    totals: dict[str, tuple[int, int]] = field(default_factory=dict)
    times: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, log: bytes) -> "Usage":
        usage = cls()
        for line in log.decode("ascii", "ignore").splitlines():
            with suppress(ValueError):  # a torn or damaged line
                event, *numbers, key = line.split(" ")
                count, milliseconds, when = (int(number[:20]) for number in numbers)
                so_far = usage.totals.get(event, (0, 0))
                usage.totals[event] = (so_far[0] + count, so_far[1] + milliseconds)
                if len(key) == _KEY:
                    usage.times[key] = max(when, usage.times.get(key, 0))
        return usage

    def to_bytes(self) -> bytes:
        lines = [
            f"{event} {count} {ms} 0 \n" for event, (count, ms) in self.totals.items() if count
        ]
        latest = sorted(self.times, key=self.times.__getitem__)[-_MAX_KEYS:]
        lines += (f"used 0 0 {self.times[key]} {key}\n" for key in latest)
        return "".join(lines).encode()

    def last_use(self, key: str) -> float:
        return self.times.get(key[:_KEY], 0) / 1e9

    def stats(self) -> Stats:
        stats = Stats()
        for event, (count, milliseconds) in self.totals.items():
            stats.add(event, milliseconds / 1000, count)
        return stats


class UsageLog:
    """Appends and reads the log. Nothing depends on it, so its failures are passed over."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "usage.log"
        self._file: int | None = None

    def add(self, event: str, seconds: float = 0.0, key: str = "") -> None:
        line = f"{event} 1 {math.ceil(seconds * 1000)} {time.time_ns()} {key[:_KEY]}\n".encode()
        try:
            file = self._file or self._open()
            os.write(file, line)
            if os.lseek(file, 0, os.SEEK_CUR) % _FOLD_BYTES < len(line):  # true for one writer
                self.fold()
        except OSError:
            pass

    def read(self) -> Usage:
        try:
            return Usage.parse(self._path.read_bytes())
        except OSError:
            return Usage()

    def fold(self, keep: Collection[str] | None = None) -> None:
        """Replace the lines by their sum, and forget every key that is not to be kept."""
        with suppress(OSError), self._path.open("a+b", buffering=0) as file:
            file.seek(0)
            log = file.readall()
            file.truncate(0)  # in place, for the processes that hold it open
            usage = Usage.parse(log)
            if keep is not None:
                kept = usage.times.keys() & {key[:_KEY] for key in keep}
                usage.times = {key: usage.times[key] for key in kept}
            file.write(usage.to_bytes())

    def _open(self) -> int:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, file).atexit = False
        except OSError:
            file = -1  # every write then fails at once
        self._file = file
        return file
