"""Settings, from arguments or else the environment. docs/settings.md lists them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from .errors import UsageError

StrPath = str | os.PathLike[str]

_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+) *([a-z]*)", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_HUGE = 2.0**62  # as good as no limit, and within what the system's calls take
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def environment(name: str) -> str:
    return os.environ.get(name, "").strip()


def expand_home(path: StrPath) -> str:
    """Where there is no home folder, `~` must not become a folder of that name."""
    expanded = os.path.expanduser(path)
    if expanded.partition("/")[0] == "~":
        raise UsageError(f"{expanded} starts with ~, and this user has no home folder")
    return expanded


def cache_dir(given: StrPath | None) -> Path:
    default = os.path.join(environment("XDG_CACHE_HOME") or "~/.cache", "jitcache")
    path = given or environment("JITCACHE_DIR") or default
    try:
        return Path(os.path.expandvars(expand_home(path))).absolute()  # as diskcache will
    except UsageError:  # a folder that cannot be made, so that kernels run from memory
        return Path(os.devnull, "no home folder: set JITCACHE_DIR")


def bundle_paths(given: StrPath | Iterable[StrPath] | None) -> list[str]:
    if given is None:
        given = environment("JITCACHE_BUNDLE").split(os.pathsep)
    elif isinstance(given, str | os.PathLike):
        given = [given]
    return [expand_home(path) for path in given if path]


def remote_location(given: StrPath | None) -> str | None:
    """Return an `s3://` URL or an absolute path. No error quotes a value: it may hold a secret."""
    text = environment("JITCACHE_REMOTE") if given is None else os.fspath(given)
    if not text:
        return None
    if re.fullmatch(r"s3://[\w.\-]+(/[\w.\-=+]+)*/?", text, re.ASCII):
        return text.removesuffix("/")
    if text.startswith("file:///"):
        from urllib.parse import unquote

        text = unquote(text.removeprefix("file://"))
    if re.match(r"[^/]*:", text) or "\0" in text:
        raise UsageError(
            "JITCACHE_REMOTE is neither a folder nor like s3://bucket/prefix; a server's address "
            "goes in AWS_ENDPOINT_URL, and its keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return os.path.abspath(expand_home(text))


def host_name() -> str | None:
    name = environment("JITCACHE_HOST")
    if name and not re.fullmatch(r"\w[\w.\-]*", name):
        raise UsageError(f"JITCACHE_HOST={name!r} may hold only letters, digits, '_', '.' and '-'")
    return name or None


def flag(name: str, given: bool | None) -> bool:
    if given is not None:
        return given
    text = environment(name).lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise UsageError(f"{name}={text!r} is neither 1 nor 0")
    return text in ("1", "true", "yes", "on")


def positive_number(name: str, given: float | None) -> float | None:
    value = environment(name) if given is None else given
    if value == "":
        return None
    try:
        if 0 < float(value) < float("inf"):
            return float(value)
    except ValueError:
        pass
    raise UsageError(f"{name}={value!r} is not a positive number")


def size_limit(name: str, given: int | str | None, default: str) -> int:
    size = parse_size(name, (environment(name) or default) if given is None else given)
    if not size:
        raise UsageError(f"{name} must be more than 0 bytes")
    return size


def parse_size(name: str, value: int | str) -> int:
    """Return the bytes in `4096`, `500MB`, `2GiB` or `2G`."""
    return int(_quantity(name, value, _BYTES, "a size such as 500MB or 2GiB"))


def parse_age(name: str, value: str) -> float:
    """Return the seconds in `90s`, `15m`, `12h`, `30d` or `2w`."""
    return _quantity(name, value, _SECONDS, "an age such as 12h or 30d")


def _quantity(name: str, value: object, units: dict[str, int], wanted: str) -> float:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in units:
        raise UsageError(f"{name}={value!r} is not {wanted}")
    return min(float(match[1]) * units[match[2]], _HUGE)
