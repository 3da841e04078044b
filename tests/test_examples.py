"""Each example checks its own result, so running it is the test."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(path, device, monkeypatch, capsys):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
