"""The README and the pages under docs/ are true."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "name", ["epilogues.md", "convolution.md", "grouped.md", "customising.md", "pytorch.md", "compile.md"]
)
def test_the_manual_runs(name, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
