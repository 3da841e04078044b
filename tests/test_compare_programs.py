"""tools/compare_programs.py passes a harmless edit, and fails one that changes a launch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Appended to the package: every kernel is launched with twice its threads.
MORE_THREADS = """
import dataclasses
_explain = explain
def explain(*operands, **keywords):
    found = _explain(*operands, **keywords)
    launches = [dataclasses.replace(x, threads=2 * x.threads) for x in found.program.launches]
    return dataclasses.replace(found, program=dataclasses.replace(found.program, launches=launches))
"""


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("edit", "status"), [("# A comment.\n", 0), (MORE_THREADS, 1)], ids=["same", "differs"]
)
def test_the_working_tree_is_compared_with_a_commit(edit, status, tmp_path):
    for folder in ("src", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for command in (["init", "-q"], ["add", "src"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    tree = subprocess.check_output(["git", "write-tree"], cwd=tmp_path, text=True).strip()
    with (tmp_path / "src/falchion/__init__.py").open("a") as file:
        file.write(edit)
    command = [sys.executable, tmp_path / "tools/compare_programs.py", tree, "--calls", "6"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "of 6 calls differ" in done.stdout, done.stderr
    assert ("+launch " in done.stdout) == bool(status)
