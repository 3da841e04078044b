"""The wheel, built from a copy of the checkout and installed in a folder of its own."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def files_under(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder) for path in paths}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    checkout, site = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("site")
    shutil.copytree(
        ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    pytest.importorskip("build")
    # This makes the source distribution, and the wheel from that.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=checkout, check=True)
    (wheel,) = checkout.glob("dist/*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(checkout)
    return site


def test_the_wheel_excludes_broken_bindings(site):
    """cuda-bindings 12.9.1 does not work beside cuda-pathfinder 1.10."""
    (wheel,) = distributions(path=[str(site)])
    requirements = [x for x in map(Requirement, wheel.requires) if x.name == "cuda-bindings"]
    assert not all("12.9.1" in x.specifier for x in requirements)


def test_the_installed_wheel_is_whole_and_runs_the_demo_without_nvcc(site, tmp_path):
    assert files_under(site / "falchion") == files_under(ROOT / "src" / "falchion")
    (licence,) = site.glob("*.dist-info/licenses/LICENSE")
    assert "The Falchion authors" in licence.read_text()

    working = tmp_path / "working"
    working.mkdir()
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": "", "FALCHION_CACHE_DIR": str(tmp_path)}
    environment.pop("FALCHION_DEVICE", None)

    def output(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=working, env=environment, stdout=subprocess.PIPE, text=True).stdout

    assert output("-c", "import falchion; print(falchion.__file__)").startswith(str(site))
    assert "ok   compile" in output(site / "bin" / "falchion", "doctor")
    assert "every element is 1024" in output(site / "bin" / "falchion", "demo")
    assert not list(working.iterdir())
