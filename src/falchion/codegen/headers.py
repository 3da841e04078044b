"""Finds the headers that a generated source includes."""

import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from falchion.core.environment import variable
from falchion.core.errors import CompileError

PACKAGED = Path(__file__).parent.parent / "kernels"
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def user_folders() -> tuple[Path, ...]:
    """The folders of FALCHION_KERNEL_PATH, in order."""
    return parse_folders(variable("FALCHION_KERNEL_PATH") or "")


@functools.cache  # So that a relative path keeps its meaning when the working directory changes.
def parse_folders(text: str) -> tuple[Path, ...]:
    names = filter(None, text.split(os.pathsep))
    return tuple(dict.fromkeys(Path(os.path.realpath(os.path.expanduser(name))) for name in names))


def packaged_headers() -> list[str]:
    """The names that they are included under."""
    return sorted(path.relative_to(PACKAGED).as_posix() for path in PACKAGED.rglob("*.cuh"))


def find_header(name: str, folders: Sequence[Path]) -> Path | None:
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)


def header_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise CompileError(f"cannot read the header {path}: {error.strerror}") from error


def read_headers(source: str, first: Sequence[Path] = ()) -> dict[str, str]:
    """The text of every header that `source` reaches, by the name it is included under.

    Each is looked for under `first`, then FALCHION_KERNEL_PATH, then the package. The compiler and the
    cache key both use this one reading, so they cannot see different versions of a file.
    """
    overrides = user_folders()
    folders = [*first, *overrides, PACKAGED]
    headers: dict[str, str] = {}
    pending = INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in headers:
            if not (path := find_header(name, folders)):
                raise CompileError(f'the header "{name}" is in none of {[str(f) for f in folders]}')
            headers[name] = header_text(path)
            if any(path == folder / name for folder in overrides):  # So that errors name the user's file.
                quoted = json.dumps(str(path.resolve()), ensure_ascii=False)
                headers[name] = f"#line 1 {quoted}\n{headers[name]}"
            pending += INCLUDE.findall(headers[name])
    return headers
