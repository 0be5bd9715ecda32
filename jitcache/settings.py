"""A registry's settings, from its arguments or else the environment."""

import os
from collections.abc import Iterable
from pathlib import Path

from .errors import UsageError

StrPath = str | os.PathLike[str]


def _environment(name: str) -> str:
    return os.environ.get(name, "").strip()


def cache_dir(given: StrPath | None) -> Path:
    default = os.path.join(_environment("XDG_CACHE_HOME") or "~/.cache", "jitcache")
    return Path(os.path.expanduser(given or _environment("JITCACHE_DIR") or default)).absolute()


def bundle_paths(given: StrPath | Iterable[StrPath] | None) -> list[str]:
    if given is None:
        given = _environment("JITCACHE_BUNDLE").split(os.pathsep)
    elif isinstance(given, str | os.PathLike):
        given = [given]
    return [os.path.expanduser(path) for path in given if path]


def flag(name: str, given: bool | None) -> bool:
    if given is not None:
        return given
    text = _environment(name).lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise UsageError(f"{name}={text!r} is neither 1 nor 0")
    return text in ("1", "true", "yes", "on")


def positive_number(name: str, given: float | None) -> float | None:
    value = _environment(name) if given is None else given
    if value == "":
        return None
    try:
        if 0 < float(value) < float("inf"):
            return float(value)
    except ValueError:
        pass
    raise UsageError(f"{name}={value!r} is not a positive number")
