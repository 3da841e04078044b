"""Finds the headers that a generated source includes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from falchion.core.errors import CompileError

PACKAGED = Path(__file__).parent.parent / "kernels"
_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def read_headers(source: str, first: Sequence[Path] = ()) -> dict[str, str]:
    """The text of every header that `source` reaches, by the name it is included under.

    Each is looked for under `first`, then FALCHION_KERNEL_PATH, then the package. The compiler and the
    cache key are both given this one reading, so an edit cannot fall between them.
    """
    overrides = filter(None, os.environ.get("FALCHION_KERNEL_PATH", "").split(os.pathsep))
    folders = [*first, *map(Path, overrides), PACKAGED]
    headers: dict[str, str] = {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in headers:
            path = next((folder / name for folder in folders if (folder / name).is_file()), None)
            if path is None:
                raise CompileError(f'the header "{name}" is in none of {[str(f) for f in folders]}')
            headers[name] = path.read_text(encoding="utf-8")
            pending += _INCLUDE.findall(headers[name])
    return headers
