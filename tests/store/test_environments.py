"""Full, read-only, lockless and shared disks; the size cap; and a frozen process as nobody."""

import ctypes
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from jitcache import Kernel
from jitcache.store import location, usage
from jitcache.store.disk import DiskStore
from jitcache.store.usage import UsageLog
from support.deployment import BUILD, PARAMS, SCALE, files_under, manifest, sample

THREE = f"{BUILD}\nprint(*(build(BLOCK=n).origin for n in (32, 64, 128, 128)))"


def assert_one_warning(result, origins="compiled compiled compiled memory"):
    assert result.stdout.strip() == origins
    assert len(result.stderr.splitlines()) == 1 and "is not usable" in result.stderr


def obey_file_modes():
    """Take from root, in a child, the two capabilities that let it ignore permissions."""
    for capability in (1, 2) if os.getuid() == 0 else ():
        if ctypes.CDLL(None).prctl(24, capability, 0, 0, 0):  # PR_CAPBSET_DROP
            raise PermissionError


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)


@pytest.mark.parametrize("source", ["deleted", "out of reach"])
def test_frozen_as_any_user_with_no_home_source_or_compiler(
    source, python, command, write, scale_cu, tmp_path
):
    if os.getuid():
        pytest.skip("only root can take on another user")
    command("prebuild", write("k.toml", manifest()), "--bundle", "image/k.bundle")
    make_read_only(tmp_path / "image")
    scale_cu.unlink() if source == "deleted" else tmp_path.chmod(0o700)
    script = f"""import jitcache, os
os.setgroups([]), os.setgid(54321), os.setuid(54321)
print(jitcache.Kernel({str(scale_cu)!r}, "{SCALE}").compile(**{PARAMS}).origin)
print(jitcache.lookup("scale", **{PARAMS}).cubin.origin)"""
    settings = {"JITCACHE_BUNDLE": "k.bundle", "JITCACHE_FROZEN": 1, "JITCACHE_DIR": ""}
    # -S hides every installed package, NVRTC among them.
    result = python("-S", "-c", script, popen={"cwd": tmp_path / "image"}, HOME="/", **settings)
    assert (result.stdout, result.stderr) == ("bundle\nbundle\n", "")


def test_frozen_writes_nothing_even_where_it_could(python, command, write, scale_cu, tmp_path):
    command("prebuild", write("k.toml", manifest([32])), "--bundle", "k.bundle")
    command("prebuild", write("k.toml", manifest([64])))
    before = files_under(tmp_path)
    result = python(
        "-u", "-c", THREE, expect=1, JITCACHE_BUNDLE="k.bundle", JITCACHE_FROZEN=1, HOME=tmp_path
    )
    assert "CacheMiss: scale(BLOCK=128" in result.stderr
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("warm", [False, True])
def test_an_unwritable_cache(warm, python, scale_cu, tmp_path):
    (tmp_path / "cache").mkdir()
    if warm:
        python("-c", f"{BUILD}\nbuild()")
    make_read_only(tmp_path / "cache")
    try:
        result = python("-c", THREE, popen={"preexec_fn": obey_file_modes})
    except subprocess.SubprocessError:
        pytest.skip("root cannot give up its capabilities here")
    assert_one_warning(result, f"{'disk' if warm else 'compiled'} compiled compiled memory")


@pytest.mark.parametrize("warm", [False, True])
def test_a_full_disk(warm, python, scale_cu, tmp_path):
    (tmp_path / "cache").mkdir()
    mount = "mount -t tmpfs -o size=256k none cache"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("a small file system cannot be mounted here")
    steps = [
        mount,
        '"$0" -c "$1"' if warm else "true",
        "cat /dev/zero >cache/all 2>&-",
        '"$0" -c "$2"',
    ]
    arguments = [*private, "; ".join(steps), sys.executable, f"{BUILD}\nbuild()", THREE]
    result = python("-c", f"import os; os.execvp('unshare', {arguments})")
    assert_one_warning(result, f"{'disk' if warm else 'compiled'} compiled compiled memory")


def test_a_file_size_limit(python, scale_cu):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
    assert_one_warning(python("-B", "-c", limit + THREE))
    assert python("-c", THREE).stdout.strip() == "compiled compiled compiled memory"


def test_a_missing_dependency_is_not_taken_for_damage(tmp_path, monkeypatch, caplog):
    first, second = sample(1), sample(2)
    DiskStore(tmp_path, 2**30).put(first.key, first, 1.0)
    monkeypatch.delitem(sys.modules, "jitcache.store.raw_cache")
    monkeypatch.setitem(sys.modules, "diskcache", None)
    store = DiskStore(tmp_path, 2**30)
    store.put(second.key, second, 1.0)
    assert store.get(first.key).cubin == first
    assert "not usable" in caplog.text and "diskcache" in caplog.text


def test_failing_locks(python, scale_cu):
    no_locks = """
import errno, fcntl
def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.lockf = fcntl.flock = refuse
"""
    assert_one_warning(python("-c", no_locks + THREE))
    assert python("-c", no_locks + THREE).stdout.strip() == "disk disk disk memory"


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_follow_the_umask(umask, python, cli, write, scale_cu, tmp_path):
    keywords = {"popen": {"umask": umask}, "JITCACHE_DIR": "out/a/cache"}
    python("-c", THREE, JITCACHE_RECORD="out/b/record", **keywords)
    cli("prebuild", "out/b/record", "--bundle", "out/c/k.bundle", **keywords)
    made = list((tmp_path / "out").rglob("*"))
    assert sum(path.is_file() for path in made) == 5
    for path in made:
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path


@pytest.mark.parametrize(
    ("kind", "shared"),
    [("nfs4", True), ("lustre", True), ("fuse.sshfs", True), ("ext4", False), ("overlay", False)],
)
def test_each_host_has_its_own_database_on_a_network(kind, shared, monkeypatch):
    mounts = f"a / xfs rw 0 0\nb /my\\040home {kind} rw 0 0\nc /my\\040home/cache-2 tmpfs rw 0 0\n"
    monkeypatch.setattr(
        "jitcache.mounts.read_system_file", lambda path: mounts if "mounts" in path else ""
    )
    directory = Path("/my home/cache")
    folder = location.host_folder(directory, None)
    assert folder.parent == directory / "hosts" if shared else folder == directory


def test_hosts_share_a_directory_and_no_file(spawn, scale_cu, tmp_path):
    hosts = [spawn("-c", THREE, JITCACHE_HOST=name) for name in ("one", "two")]
    assert {host.communicate() for host in hosts} == {("compiled compiled compiled memory\n", "")}
    assert os.listdir(tmp_path / "cache") == ["hosts"]
    assert {path.parent.name for path in tmp_path.glob("cache/hosts/*/cache.db")} == {"one", "two"}


def test_the_cap_evicts_the_least_recently_used(write, new_registry, tmp_path):
    source = write("k.cu", "__device__ char big[100000] = {N}; __global__ void k() { big[1]++; }")

    def origin(number):
        kernel = Kernel(source, "k", defines={"N": "{N}"}, registry=new_registry(max_size="450kB"))
        return kernel.compile(arch="sm_80", N=number).origin[0]

    assert "".join(map(origin, [1, 2, 3, 1, 4])) == "cccdc"  # three fit
    assert (tmp_path / "cache/cache.db").stat().st_size <= 450_000
    rows = sqlite3.connect(tmp_path / "cache/cache.db").execute("SELECT count(*) FROM Cache")
    assert rows.fetchall() == [(6,)]  # each with its name, and no name without its entry
    assert "".join(map(origin, [1, 3, 4, 2])) == "dddc"


def test_an_entry_larger_than_the_cap_is_kept_alone(tmp_path):
    store = DiskStore(tmp_path, 1)
    for cubin in map(sample, range(3)):
        store.put(cubin.key, cubin, 1.0)
    assert [entry.key for entry in store.entries()] == [sample(2).key]


def test_the_usage_log_stays_small_and_keeps_its_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_FOLD_BYTES", 1000)
    log = UsageLog(tmp_path)
    (tmp_path / "usage.log").write_bytes(b"\xff\0 damaged\ndisk 1 x\n")
    for number in range(500):
        log.add("disk", 0.5, sample(number % 3).key)
    assert (tmp_path / "usage.log").stat().st_size < 1100
    summed = log.read()
    assert (summed.stats().hits["disk"], summed.stats().saved_seconds) == (500, 250)
    assert summed.last_use(sample(1).key) > summed.last_use(sample(2).key) > 0
