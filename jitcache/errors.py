"""The exceptions that jitcache raises."""


class Error(Exception):
    """Base class of every jitcache error."""


class UsageError(Error, ValueError):
    """A parameter, argument, setting or manifest breaks a rule. Nothing was run."""


class CompileError(Error):
    """A variant could not be compiled. `log` holds the compiler's whole output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class ToolchainError(CompileError):
    """No usable NVRTC is installed."""


class CacheMiss(Error):
    """No store holds the variant, and it may not or cannot be compiled."""


class BundleError(Error):
    """A bundle is missing, damaged or of an unknown format, or could not be written."""


class DriverError(Error):
    """The CUDA driver is missing or refused a call."""
