"""A real S3 server, SeaweedFS, on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from support import ROOT
from support.deployment import wait_for

BUCKET = "kernels"
WRITER = {"AWS_ACCESS_KEY_ID": "writer-key-id", "AWS_SECRET_ACCESS_KEY": "writer-s3cret"}
READER = {"AWS_ACCESS_KEY_ID": "reader-key-id", "AWS_SECRET_ACCESS_KEY": "reader-s3cret"}

_INSTALLED = ROOT / ".venv-s3/bin"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


@contextmanager
def seaweedfs(folder):
    """Yield the endpoint of a server that has BUCKET."""
    weed = shutil.which("weed") or shutil.which("weed", path=_INSTALLED)
    if not weed:
        pytest.skip("SeaweedFS's weed is not on PATH; a plain `make test` installs it")
    identities = [_identity(WRITER, "Admin"), _identity(READER, "Read", "List")]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    for _ in range(3):  # another process may take a port first
        ports = _free_ports()
        with _started(weed, folder, ports) as server:
            wait_for(lambda: server.poll() is not None or _is_ready(ports))  # noqa: B023
            if server.poll() is None:
                yield f"http://127.0.0.1:{ports['s3.port']}"
                return
    pytest.fail((folder / "log").read_text())


def _identity(keys, *actions):
    key, secret = keys.values()
    credentials = [{"accessKey": key, "secretKey": secret}]
    return {"name": key, "credentials": credentials, "actions": actions}


def _free_ports():
    with ExitStack() as held:
        sockets = {name: held.enter_context(socket.socket()) for name in _PORTS}
        for each in sockets.values():
            each.bind(("127.0.0.1", 0))
        return {name: each.getsockname()[1] for name, each in sockets.items()}


@contextmanager
def _started(weed, folder, ports):
    data = folder / str(ports["s3.port"])
    data.mkdir()
    options = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 16,
        "volume.max": 32,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
        "dir": data,
    }
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    environment = {"HOME": str(data), "PATH": os.defpath}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=data, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            yield server
        finally:
            server.kill()
            for name, port in ports.items():  # no option moves these
                part = name.partition(".")[0]
                Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _is_ready(ports):
    """A first file makes the bucket and its volume, and S3 then refuses a stranger."""
    with suppress(OSError, http.client.HTTPException):
        return (
            _status(ports["s3.port"], "GET", f"/{BUCKET}") == 403
            and _status(ports["filer.port"], "PUT", f"/buckets/{BUCKET}/ready", b"." * 4096) == 201
        )


def _status(port, method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body)
        return connection.getresponse().status
    finally:
        connection.close()
