"""Tells the user which edited headers a call uses, and which it does not."""

import logging
from pathlib import Path

from falchion.codegen import headers
from falchion.codegen.edits import Survey, survey
from falchion.codegen.program import Program

NO_CPP = 'the cpu device cannot run C++; device="emulator" runs it without a GPU'
EMULATOR = Path(__file__).parent / "emulator"
_log = logging.getLogger("falchion")
_surveys: dict[tuple[Path, ...], Survey] = {}  # As the folders were when kernels were first loaded.
_logged: set[object] = set()


def usage(found: Survey, device: str, program: Program | None) -> dict[Path, str]:
    """For each edit, why this program does not use it. The reason is empty if it does."""
    if program is None or not found.edits:
        return dict.fromkeys(found.edits, NO_CPP)
    first = [EMULATOR] if device.startswith("emulator") else []
    included = headers.read_headers("\n".join({x.source for x in program.launches}), first)
    kernels = ", ".join(dict.fromkeys(x.name for x in program.launches)) or "none"

    def reason(path: Path, name: str) -> str:
        if headers.find_header(name, first):
            return "the emulator has its own hw/ headers, so only a GPU runs this one"
        if (winner := headers.find_header(name, headers.user_folders())) not in (path, None):
            return f"{winner} comes first in FALCHION_KERNEL_PATH"
        return "" if name in included else f"none of the call's kernels ({kernels}) includes it"

    return {path: reason(path, name) for path, (name, _) in found.edits.items()}


def needs_reload(found: Survey) -> bool:
    """Whether some kernels were loaded before the edits last changed."""
    return any(earlier.edits != found.edits for earlier in list(_surveys.values()))


def report(device: str, program: Program | None) -> None:
    """Logs each finding once. Every device calls this for every program that it loads."""
    folders = headers.user_folders()
    if folders not in _surveys:
        for warning in _surveys.setdefault(folders, survey()).warnings:
            _log.warning("%s", warning)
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
    headers.parse_folders.cache_clear()
