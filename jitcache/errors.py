"""The exceptions that jitcache raises."""

import re
from collections.abc import Iterable, Sequence

# All control characters but tab and line feed, those that reorder text, and undecodable bytes.
_CONTROLS = r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


class Error(Exception):
    """Base class of every jitcache error."""


class UsageError(Error, ValueError):
    """A parameter, argument, setting or manifest breaks a rule. Nothing was run."""


class CompileError(Error):
    """A variant could not be compiled. `log` holds the compiler's whole output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log

    @classmethod
    def of_several(cls, errors: Sequence[Error], total: int, *notes: str) -> "CompileError":
        """Name every failure among so many variants."""
        heading = f"{len(errors)} of {total} variants failed:"
        logs = (error.log for error in errors if isinstance(error, CompileError))
        return cls("\n".join([heading, *map(str, errors), *notes]), "\n".join(logs))


class ToolchainError(CompileError):
    """No usable NVRTC is installed."""


class CacheMiss(Error):
    """No store holds the variant, and it may not or cannot be compiled.

    `differences` says how the nearest stored variant differs from it, as `jitcache why` does.
    """

    def __init__(self, message: str, differences: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.differences = list(differences)


class BundleError(Error):
    """A bundle is missing, damaged or of an unknown format, or could not be written."""


class DriverError(Error):
    """The CUDA driver is missing or refused a call."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message that names the likely word, or nothing if none is close."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""


def printable(text: str) -> str:
    """Spell out the characters by which text from a file could drive a terminal."""
    return re.sub(_CONTROLS, lambda match: ascii(match[0])[1:-1], text)
