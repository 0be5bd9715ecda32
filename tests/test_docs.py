"""The examples in the manual and in examples/ run."""

import re
import shlex
import shutil
from importlib.util import find_spec

import pytest

import jitcache
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEDULER = "tcp://head:8786"

SCALE_TOML = """
archs = ["sm_80", "sm_90a"]
[[kernel]]
source = "scale.cu"
entry = "scale<{T}, {BLOCK}>"
matrix = { T = "float16", BLOCK = 256 }
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def pages_with(language, start=""):
    for page in PAGES:
        text = "\n".join(blocks(page, language))
        if text and re.search(f"^{start}", text, re.M):
            marks = [pytest.mark.gpu] if re.search(r'"cuda"|preload\(', text) else []
            yield pytest.param(text, id=page.stem, marks=marks)


@pytest.fixture
def project(tmp_path, write, scale_cu, command):
    """The files that the manual takes the reader to have."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples/llama.json", tmp_path / "config.json")
    write("kernels.toml", SCALE_TOML)
    command("prebuild", "kernels.toml", "--arch", "sm_80", "--bundle", "ampere.bundle")
    command("prebuild", "kernels.toml", "--arch", "sm_90a", "--bundle", "hopper.bundle")
    with jitcache.record(tmp_path / "run.jsonl"):
        jitcache.Kernel(scale_cu, "scale<{T}, {BLOCK}>").compile(arch="sm_80", T="half", BLOCK=256)


@pytest.fixture
def local_text(text, project):
    """The text, with a scheduler on this machine in place of the manual's."""
    if SCHEDULER not in text:
        yield text
        return
    cluster_type = pytest.importorskip("distributed").LocalCluster
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with cluster_type(n_workers=1, processes=False, **loopback) as cluster:
        yield text.replace(SCHEDULER, cluster.scheduler_address)


@pytest.mark.parametrize("text", list(pages_with("python")))
def test_a_pages_python_runs(local_text, write, python):
    python(write("page.py", local_text))


@pytest.mark.parametrize("text", list(pages_with("sh", "jitcache ")))
def test_a_pages_commands_run(local_text, command):
    for line in re.findall(r"^jitcache (.*)", local_text, re.M):
        command(*shlex.split(line, comments=True))


@pytest.mark.parametrize("text", list(pages_with("toml")))
def test_a_pages_manifests_are_understood(text, write, scale_cu, command):
    manifest = write("page.toml", text)
    report = command("prebuild", manifest, "--arch", "sm_90a", "--check", "--json", expect=1)
    assert {failure["status"] for failure in report["failures"]} == {"missing"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert not anchor or anchor in [it.lower().replace(" ", "-") for it in headings]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy_kernel", "torch_kernel", "tensor_map"])
def test_the_examples_of_your_own_kernel(name, python):
    if name == "cupy_kernel" and not find_spec("cupy"):
        pytest.skip("needs CuPy")
    assert python(ROOT / f"examples/{name}.py").stdout == "ok\n"


def test_the_tensor_map_example_compiles(nvrtc, new_registry):
    source, registry = ROOT / "examples/transpose.cu", new_registry(nvrtc=nvrtc)
    kernel = jitcache.Kernel(source, "transpose<float, 32>", registry=registry)
    assert "warning" not in kernel.compile(arch="sm_90a").log
