"""`jitcache doctor`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

from rich.filesize import decimal

from .. import settings
from ..cache.registry import Registry
from ..compiler import nvrtc
from ..compiler.job import Project
from ..compiler.sources import Sources
from ..errors import DriverError, Error
from ..kernel import Kernel
from ..locks import lock_byte
from ..mounts import file_system
from ..runtime.frameworks import current_archs
from ..runtime.versions import driver_version
from ..store.bundle import Bundle
from ..store.remote import Remote
from .options import Bundles
from .output import JsonFlag, finish
from .upkeep import verify_bundle, verify_cache

Status = Literal["ok", "note", "problem"]

_HEADERS = ("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h", "cuda/std/type_traits", "mma.h")
_REINSTALL = "run pip install '.[cu12]' in a checkout of jitcache"
_LITTLE_SPACE = 100 * 10**6


class Finding(NamedTuple):
    check: str
    status: Status
    detail: str
    fix: str = ""


class Gpu(NamedTuple):
    archs: tuple[str, ...]
    cuda: tuple[int, int]


def doctor(bundle: Bundles = None, as_json: JsonFlag = False) -> None:
    """Check the compiler, headers, driver and stores, and say how to mend what is wrong."""
    findings = list(_examine(settings.bundle_paths(bundle)))
    lines = []
    for check, status, detail, fix in findings:
        lines.append(f"{status:8}{check:9} {detail}")
        lines += [f"{'':18}to mend it: {fix}"] if fix else []
    failed = any(finding.status == "problem" for finding in findings)
    facts = {"ok": not failed, "checks": [finding._asdict() for finding in findings]}
    finish(facts, "\n".join(lines), as_json, failed=failed)


def _examine(bundles: list[str]) -> Iterator[Finding]:
    try:
        registry = Registry(bundles=(), record="")
    except Error as error:
        yield Finding("settings", "problem", str(error), "correct or unset it")
        return
    given = [f"{name}={os.environ[name]}" for name in os.environ if name.startswith("JITCACHE_")]
    yield Finding("settings", "ok", " ".join(sorted(given)) or "the defaults")
    yield from _compiler(registry)
    try:
        gpu = Gpu(current_archs(), driver_version())
    except (DriverError, ImportError) as error:
        gpu = None
        detail = f"{str(error).partition(';')[0]}; only launching needs one"
        fix = "install NVIDIA's driver, or start the container with --gpus"
        yield Finding("driver", "note", detail, fix)
    if gpu:
        yield _driver(gpu, registry)
    yield _cache(registry)
    if registry._tiers.remote:
        yield _remote(registry._tiers.remote, registry)
    yield from (_bundle(path, gpu) for path in bundles)


def _compiler(registry: Registry) -> Iterator[Finding]:
    """Compile for real, past every store."""

    def attempt(text: str) -> None:
        template = Kernel.from_source(f"{text}__global__ void k() {{}}", "k")._template
        variant, toolchain = template.variant("sm_80", {}), registry._tiers.toolchain
        nvrtc.compile_variant(
            variant, Project.on_disk(Sources(template)), toolchain, registry._limits
        )

    bad: Status = "note" if registry.frozen else "problem"  # a frozen process never compiles
    check = "compiler"
    try:
        attempt("")
        yield Finding(check, "ok", registry._tiers.toolchain.description)
        check = "headers"
        attempt("".join(f"#include <{header}>\n" for header in _HEADERS))
        yield Finding(check, "ok", f"{', '.join(_HEADERS)} compile")
    except Error as error:
        detail, _, fix = " ".join(str(error).splitlines()[:2]).partition("; ")
        yield Finding(check, bad, detail, fix or _REINSTALL)


def _driver(gpu: Gpu, registry: Registry) -> Finding:
    bindings = metadata.version("cuda-bindings")
    detail = "CUDA {}.{}, ".format(*gpu.cuda) + f"an {gpu.archs[0]} GPU, cuda-bindings {bindings}"
    toolchain = registry._tiers.installed_toolchain
    compiler = toolchain.version[0] if toolchain and not registry.frozen else 0
    if max(int(bindings.partition(".")[0]), compiler) > gpu.cuda[0]:
        fix = f"upgrade the driver, or {_REINSTALL} and unset JITCACHE_NVRTC"
        return Finding("driver", "problem", f"{detail}: NVRTC or the bindings are too new", fix)
    return Finding("driver", "ok", detail)


def _cache(registry: Registry) -> Finding:
    disk = registry._tiers.disk
    detail = f"{disk.folder} on {file_system(disk.folder)}"
    try:
        report = verify_cache(disk, repair=False)
        detail += f", {report['entries']} entries, {decimal(disk.size())}"
        if report["faults"]:
            detail += f": {report['faults'][0]}"
            return Finding("cache", "problem", detail, "run jitcache verify --repair")
        if registry.frozen:
            return Finding("cache", "ok", f"{detail}, only read")
        free = _try_writing(registry)
    except (Error, OSError) as error:
        fix = "set JITCACHE_DIR to a folder that this user can write and lock"
        return Finding("cache", "note" if registry.frozen else "problem", f"{detail}: {error}", fix)
    if free < _LITTLE_SPACE:
        fix = "free some space, run jitcache prune, or move JITCACHE_DIR"
        return Finding("cache", "problem", f"{detail}: only {decimal(free)} are free", fix)
    return Finding("cache", "ok", f"{detail}, {decimal(free)} free")


def _try_writing(registry: Registry) -> int:
    """Write and lock in the cache's folder, or where it will be made. Return the bytes free."""
    folder = registry._tiers.folder
    for name in ("cache.db", "compile.lock"):
        if (path := folder / name).exists() and not os.access(path, os.W_OK):
            raise PermissionError(f"{name} is not writable")
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
        file.write(b"\0")
        lock_byte(file.fileno(), 0, 1)
    return shutil.disk_usage(existing).free


def _remote(remote: Remote, registry: Registry) -> Finding:
    detail = f"{remote.location}, {'only read' if remote.read_only else 'read and written'}"
    if not registry._tiers.installed_toolchain:
        return Finding("remote", "note", f"{detail}: with no NVRTC, no entry matches", _REINSTALL)
    try:
        remote.probe()
    except OSError as error:
        fix = (
            "install the s3 extra, and check AWS_ENDPOINT_URL, AWS_REGION and the keys"
            if remote.location.startswith("s3://")
            else "check that the folder is mounted, and open to this user"
        )
        fix += "" if remote.read_only else "; or set JITCACHE_REMOTE_READ_ONLY=1 on a reader"
        return Finding("remote", "problem", f"{detail}: {error}", fix)
    return Finding("remote", "ok", detail)


def _bundle(path: str, gpu: Gpu | None) -> Finding:
    if faults := verify_bundle(path)["faults"]:
        return Finding("bundle", "problem", faults[0], "copy it again, or run jitcache prebuild")
    builds = [(cubin.arch, cubin.compiler_version) for cubin in Bundle(path)]
    detail = f"{path}, {len(builds)} entries for {', '.join(sorted(dict(builds))) or 'nothing'}"
    if gpu is None:
        return Finding("bundle", "ok", detail)
    usable = [version for arch, version in builds if arch in gpu.archs]
    if not usable:
        fix = f"run jitcache prebuild with --arch {gpu.archs[0]}"
        return Finding("bundle", "problem", f"{detail}: none runs on this GPU", fix)
    if max(usable)[0] > gpu.cuda[0]:
        detail += ": NVRTC {}.{} built it, and the driver is for CUDA {}.{}".format(
            *max(usable), *gpu.cuda
        )
        return Finding("bundle", "problem", detail, "upgrade the driver, or build with NVRTC 12")
    return Finding("bundle", "ok", detail)
