"""The user's headers under FALCHION_KERNEL_PATH: which are edited, misplaced, or from an earlier release."""

import difflib
import json
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from falchion.codegen import headers
from falchion.codegen.headers import INCLUDE, find_header, header_text, packaged_headers

RECORD = "copied.json"  # Written by `falchion kernels copy`.
# The first release wrote no record, so this is the one that it would have written.
_FIRST_RECORD = Path(__file__).with_name("first_release.json")
_SUFFIXES = (".cuh", ".h", ".hpp", ".inl", ".cu", ".cuh.txt")  # The last two are editors' doing.
_MAX_DEPTH, _MAX_STRAYS = 4, 10  # The variable may name a home directory.


class Survey(NamedTuple):
    edits: dict[Path, tuple[str, str]]  # The name that each is included under, and its text.
    warnings: list[str]


def _line_hashes(path: Path) -> list[str]:
    return [f"{zlib.crc32(line.encode()) >> 8:06x}" for line in header_text(path).splitlines()]


def record_text() -> str:
    """A hash of each line of each packaged header, which tells later what version a copy is closest to."""
    hashes = {name: " ".join(_line_hashes(headers.PACKAGED / name)) for name in packaged_headers()}
    return json.dumps({"version": 1, "headers": hashes}, indent=1) + "\n"


def _read_record(path: Path) -> dict[str, list[str]]:
    record = json.loads(header_text(path))
    if record["version"] != 1:
        raise ValueError(f"its version is {record['version']!r}, which needs a newer Falchion")
    return {name: hashes.split() for name, hashes in record["headers"].items()}


def survey() -> Survey:
    """Reads the folders afresh."""
    found, folders = Survey({}, []), headers.user_folders()
    names = packaged_headers() if folders else []
    for name in names:  # The list grows by the user's own headers, as they are found to be included.
        if path := find_header(name, folders):
            names += sorted({*INCLUDE.findall(header_text(path))} - {*names})
    for folder in folders:
        own = [name for name in names if find_header(name, [folder])]
        strays = (x for x in _header_files(folder) if not _is_among(x, [folder / name for name in own]))
        misplaced = [_misplaced(path, folder) for path in islice(strays, _MAX_STRAYS)]
        found.warnings.extend(misplaced)
        if own:
            _compare_with_originals(folder, own, found)
        elif not misplaced:
            fault = "holds no header" if os.path.exists(folder) else "does not exist"
            found.warnings.append(
                f"FALCHION_KERNEL_PATH names {folder}, which {fault}; "
                "expected a folder that holds headers such as mainloop/simt.cuh"
            )
    return found


def _compare_with_originals(folder: Path, names: list[str], found: Survey) -> None:
    first, recorded, unedited = _read_record(_FIRST_RECORD), {}, []
    try:
        if os.path.isfile(folder / RECORD):
            recorded = _read_record(folder / RECORD)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        found.warnings.append(f"{folder / RECORD} is not a usable record of `falchion kernels copy`: {error}")
    for name in names:
        path, packaged = folder / name, headers.PACKAGED / name
        if packaged.is_file():
            if header_text(path) == header_text(packaged):
                continue
            own, current = _line_hashes(path), _line_hashes(packaged)
            # The version that differs in the fewest lines. The record wins a tie, then the current header.
            versions = filter(None, [recorded.get(name), current, first.get(name)])
            original = min(versions, key=lambda lines: len({*own} ^ {*lines}))
            if own == original != current:
                unedited.append(name)
                continue
            if original != current:
                found.warnings.append(
                    f"{path} is a copy from an earlier release, and its original has changed since. "
                    f"It is still used; redo the edit on a copy of {packaged}"
                )
        found.edits[path] = name, header_text(path)
    if unedited:
        found.warnings.append(
            f"{folder} holds unedited copies from an earlier release, whose originals have changed since. "
            f"Delete them to use the current headers: {', '.join(unedited)}"
        )


def _header_files(folder: Path) -> Iterator[Path]:
    others = headers.user_folders()
    for parent, children, files in os.walk(folder, followlinks=True):
        is_deep = len(Path(parent).relative_to(folder).parts) >= _MAX_DEPTH
        children[:] = sorted(x for x in children if not (is_deep or x[0] == "." or Path(parent, x) in others))
        yield from (Path(parent, x) for x in sorted(files) if x.lower().endswith(_SUFFIXES) and x[0] != ".")


def _is_among(path: Path, files: list[Path]) -> bool:
    return os.path.exists(path) and any(map(path.samefile, files))


def _misplaced(path: Path, folder: Path) -> str:
    if not os.path.exists(path):
        return f"{path} has no effect: it is a link to a file that does not exist"
    names, stem = packaged_headers(), path.name.partition(".")[0].lower()
    stems = difflib.get_close_matches(stem, [Path(name).stem for name in names], 1, 0.75)
    places = " or ".join(str(folder / name) for name in names if Path(name).stem in stems)
    advice = f". Its place is {places}" if places else ""
    if path.relative_to(folder.parent).as_posix() in names:
        advice = f". FALCHION_KERNEL_PATH should name {folder.parent}"
    return f"{path} has no effect: it replaces no header, and no header includes it{advice}"
