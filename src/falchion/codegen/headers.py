"""Finds the headers that a generated source includes."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from falchion.core.errors import CompileError

PACKAGED = Path(__file__).parent.parent / "kernels"
_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def _overrides() -> list[Path]:
    return [Path(name) for name in os.environ.get("FALCHION_KERNEL_PATH", "").split(os.pathsep) if name]


def packaged_headers() -> list[Path]:
    """By the names that they are included under."""
    return sorted(path.relative_to(PACKAGED) for path in PACKAGED.rglob("*.cuh"))


def edited_headers() -> list[Path]:
    """The files under FALCHION_KERNEL_PATH that differ from the packaged ones of their names."""
    return [
        folder / name
        for folder in _overrides()
        for name in packaged_headers()
        if (folder / name).is_file() and (folder / name).read_bytes() != (PACKAGED / name).read_bytes()
    ]


def read_headers(source: str, first: Sequence[Path] = ()) -> dict[str, str]:
    """The text of every header that `source` reaches, by the name it is included under.

    Each is looked for under `first`, then FALCHION_KERNEL_PATH, then the package. The compiler and the
    cache key are both given this one reading, so an edit cannot fall between them.
    """
    overrides = _overrides()
    folders = [*first, *overrides, PACKAGED]
    headers: dict[str, str] = {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in headers:
            path = next((folder / name for folder in folders if (folder / name).is_file()), None)
            if path is None:
                raise CompileError(f'the header "{name}" is in none of {[str(f) for f in folders]}')
            headers[name] = path.read_text(encoding="utf-8-sig", errors="replace")
            if any(path == folder / name for folder in overrides):  # So that errors name the user's file.
                quoted = json.dumps(str(path.resolve()), ensure_ascii=False)
                headers[name] = f"#line 1 {quoted}\n{headers[name]}"
            pending += _INCLUDE.findall(headers[name])
    return headers
