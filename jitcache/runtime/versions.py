"""The driver's version, and what it says about a cubin that will not load."""

from typing import Any

from ..cubin import Cubin
from ..errors import DriverError
from ..variant import describe
from . import driver


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver supports."""
    number = driver.check(driver.api().cuDriverGetVersion(), "querying the driver's version")
    return number // 1000, number % 1000 // 10


def load_failure(status: Any, cubin: Cubin) -> DriverError:
    error = driver.failure(status, f"loading {describe(cubin.name, cubin.params, cubin.arch)}")
    if "STREAM_CAPTURE" in status.name:
        return DriverError(f"{error}; call jitcache.preload(), or run it once, before the capture")
    major, minor = supported = driver_version()
    message = (
        f"{error}; it was built by {cubin.toolchain}, and the driver is for CUDA {major}.{minor}"
    )
    if cubin.compiler_version > supported:
        message += f": upgrade the driver, or build with NVRTC {major}.{minor} or older"
    return DriverError(message)
