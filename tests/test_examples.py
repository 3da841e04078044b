"""Each example checks its own result, so running it is the test."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(path, device, monkeypatch, capsys):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["epilogues.md", "convolution.md", "grouped.md", "customising.md", "pytorch.md", "compile.md"]
)
def test_the_manual_runs(name, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
