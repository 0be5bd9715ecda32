"""An S3-compatible bucket, through obstore. Every failure is an OSError with no secret in it.

obstore hangs in a forked child of a process that used it. There each request runs this file in a
new process, by path, so it imports nothing from the package.
"""

import os
import re
import subprocess
import sys
from datetime import timedelta
from functools import cached_property
from typing import Any

_ABSENT, _FAILED = 3, 4  # exit codes
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")

# obstore's messages quote the endpoint and the server's answer, and either may hold a credential.
_CAUSES = {
    r"<Code>((?:[A-Z][a-z]+){1,6})</Code>": r"the server answered \1",
    r"status code: (\d{3})": r"the server answered \1",
    r"latest/api/token": "no credentials were found",
    r"without LOCATION": "the bucket is not in AWS_REGION",
    r"ConnectionRefused": "the connection was refused",
    r"dns error": "the host's name is not known",
    r"InvalidCertificate": "the server's certificate is not trusted",
    r"TimedOut|Timeout": "no answer within JITCACHE_REMOTE_TIMEOUT",
}

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


class Bucket:
    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout

    def read(self, name: str) -> bytes | None:
        return self._request(name, b"")

    def write(self, name: str, data: bytes, *, unless_there: bool = False) -> None:
        self._request(name, data, "create" if unless_there else "overwrite")

    def _request(self, name: str, data: bytes, mode: str = "") -> bytes | None:
        """Write the data, or read if there is none."""
        if _forked:
            return self._in_new_process(name, data, mode)
        _check_environment()
        try:
            if data:
                self._store.put(name, data, mode=mode, use_multipart=False)
                return b""
            return bytes(self._store.get(name).bytes())
        except ImportError:
            raise OSError("obstore, which the s3 extra brings, is not installed") from None
        except BaseException as error:  # a panic in Rust is no Exception
            if isinstance(error, FileNotFoundError) and not (data or "NoSuchBucket" in str(error)):
                return None
            raise OSError(_cause(error)) from None

    @cached_property
    def _store(self) -> Any:
        from obstore.store import S3Store

        bucket, _, prefix = self._url.removeprefix("s3://").partition("/")
        limit = timedelta(seconds=0.9 * self._timeout)  # so that it ends before it is left behind
        plain = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS)
        return S3Store(
            bucket,
            prefix=prefix or None,
            client_options={"timeout": limit, "connect_timeout": limit, "allow_http": plain},
            retry_config={"max_retries": 2, "retry_timeout": limit / 2},
        )

    def _in_new_process(self, name: str, data: bytes, mode: str) -> bytes | None:
        command = [sys.executable, "-P", __file__, self._url, str(self._timeout), name, mode]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, input=data, capture_output=True, env=environment)
        if done.returncode == _FAILED:
            raise OSError(done.stdout.decode())
        if done.returncode not in (0, _ABSENT):
            raise OSError(f"the request's process exited with {done.returncode}")
        return None if done.returncode else done.stdout


def _check_environment() -> None:
    """Name what obstore would panic over."""
    for name in (*_ENDPOINTS, *_HEADERS):
        if not re.fullmatch(r"[!-~]*", os.environ.get(name, "")):
            raise OSError(f"{name} holds a space, a line break or a character outside ASCII")
    for name in _ENDPOINTS:
        if name in os.environ and not re.match(r"https?://.", os.environ[name]):
            raise OSError(f"{name} does not start with http:// or https://")


def _cause(error: BaseException) -> str:
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, str(error)):
            return match.expand(cause)
    return f"the request failed with obstore's {type(error).__name__}"


def _main(url: str, timeout: str, name: str, mode: str) -> int:
    try:
        answer = Bucket(url, float(timeout))._request(name, sys.stdin.buffer.read(), mode)
    except OSError as error:
        sys.stdout.write(str(error))
        return _FAILED
    sys.stdout.buffer.write(answer or b"")
    return _ABSENT if answer is None else 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
