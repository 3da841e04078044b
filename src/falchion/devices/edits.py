"""Tells the user which edited headers a call uses, and which it does not."""

import functools
import logging
from pathlib import Path

from falchion.codegen import edits, headers
from falchion.codegen.program import Program

NO_CPP = 'the cpu device cannot run C++; device="emulator" runs it without a GPU'
EMULATOR = Path(__file__).parent / "emulator"
_MAX_WARNINGS = 10
_log = logging.getLogger("falchion")
_surveys: dict[tuple[Path, ...], edits.Survey] = {}  # As the folders were when kernels were first loaded.
_logged: set[object] = set()


@functools.cache
def loaded_headers(source: str, first: tuple[Path, ...], folders: tuple[Path, ...]) -> dict[str, str]:
    """`read_headers`, kept until `fl.reload()` so that a new size reads no file. `folders` is only a key."""
    return headers.read_headers(source, first)


def usage(found: edits.Survey, device: str, program: Program | None) -> dict[Path, str]:
    """For each edit, why this program does not use it. The reason is empty if it does."""
    first = (EMULATOR,) if device.startswith("emulator") else ()
    launches = program.launches if program and found.edits else ()
    included = {
        name for source in {x.source for x in launches} for name in headers.read_headers(source, first)
    }
    kernels = ", ".join(dict.fromkeys(launch.name for launch in launches)) or "none"

    def reason(edit: edits.Edit) -> str:
        if program is None:
            return NO_CPP
        if headers.find_header(edit.name, first):
            return "the emulator has its own hw/ headers, so only a GPU runs this one"
        if (winner := headers.find_header(edit.name, headers.user_folders())) != edit.path:
            return f"{winner} comes first in FALCHION_KERNEL_PATH"
        return "" if edit.name in included else f"none of the call's kernels ({kernels}) includes it"

    return {edit.path: reason(edit) for edit in found.edits}


def needs_reload(found: edits.Survey) -> bool:
    """Whether some kernels were loaded before the edits became what they are now."""
    return any(earlier.edits != found.edits for earlier in list(_surveys.values()))


def report(device: str, program: Program | None) -> None:
    """Logs each finding once. A device calls this for every program that it loads."""
    folders = headers.user_folders()
    if folders not in _surveys:
        warnings = _surveys.setdefault(folders, edits.survey()).warnings
        for warning in warnings[:_MAX_WARNINGS]:
            _log.warning("%s", warning)
        if warnings[_MAX_WARNINGS:]:
            _log.warning("`falchion kernels` lists %d more such warnings", len(warnings) - _MAX_WARNINGS)
    found = _surveys[folders]
    if found.edits and _is_new(folders, device, program and tuple(x.source for x in program.launches)):
        for path, reason in usage(found, device, program).items():
            if reason and _is_new(path, device, "unused"):
                _log.warning("The edit to %s has no effect on a call on %s: %s", path, device, reason)
            elif not reason and _is_new(path, device, "used"):
                _log.info("A call on %s uses the edit to %s", device, path)


def _is_new(*key: object) -> bool:
    is_new = key not in _logged
    _logged.add(key)
    return is_new


def forget() -> None:
    _surveys.clear()
    _logged.clear()
    loaded_headers.cache_clear()
    headers.parse_folders.cache_clear()
