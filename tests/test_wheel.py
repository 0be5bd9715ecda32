"""The built wheel: what it holds, what it asks for, and that it works away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution

import pytest
from packaging.requirements import Requirement

from support import ROOT

# Of the packages that jitcache names, those that torch's CUDA builds pin too.
TORCH_PINS = {
    "CUDA 12.6": {
        "cuda-bindings": "12.9.4",
        "nvidia-cuda-nvrtc-cu12": "12.6.77",
        "nvidia-cuda-runtime-cu12": "12.6.77",
    },
    "CUDA 12.8": {
        "cuda-bindings": "12.9.4",
        "nvidia-cuda-nvrtc-cu12": "12.8.93",
        "nvidia-cuda-runtime-cu12": "12.8.90",
    },
    "CUDA 13.0": {"cuda-bindings": "13.0.3", "cuda-toolkit": "13.0.3"},
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, unpacked as an installer would."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


def test_it_holds_the_package_and_the_kernels(installed):
    kernels = {f"kernels_src/{name}" for name in files_in(ROOT / "kernels_src")}
    held = files_in(installed / "jitcache")
    assert held == files_in(ROOT / "jitcache") | kernels and "py.typed" in held
    assert [path.name for path in installed.iterdir() if not path.suffix] == ["jitcache"]


def test_it_prebuilds_an_operator_with_no_checkout_torch_or_toolkit(installed, python, write):
    write("ops.toml", 'archs = "sm_90a"\n[[op]]\nname = "helix_merge"\nmatrix.dtype = "float16"')
    script = f"""
import sys
sys.modules.update(torch=None, obstore=None, distributed=None)
from jitcache.cli import app
from jitcache.compiler import toolchain
from jitcache.ops.catalog import KERNELS_SRC
assert KERNELS_SRC.is_relative_to({str(installed)!r})
toolchain._toolkits = tuple
app()"""
    path = os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")]))
    report = json.loads(
        python("-c", script, "prebuild", "ops.toml", "--json", PYTHONPATH=path).stdout
    )
    assert report["compiled"] > 0 and report["failed"] == 0


@pytest.mark.parametrize("torch", TORCH_PINS)
def test_its_requirements_admit_torchs_pins(torch, installed):
    extra = "cu13" if "CUDA 13" in torch else "cu12"
    declared = map(Requirement, Distribution.at(next(installed.glob("*.dist-info"))).requires)
    wanted = [it for it in declared if not it.marker or it.marker.evaluate({"extra": extra})]
    pins = TORCH_PINS[torch]
    assert pins.keys() <= {it.name for it in wanted} and "torch" not in {it.name for it in wanted}
    assert [it for it in wanted if it.name in pins and pins[it.name] not in it.specifier] == []
