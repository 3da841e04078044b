"""The per-user disk cache of compiled binaries. Whatever goes wrong with it costs a compile and no more."""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from falchion.core.environment import variable
from falchion.core.files import LEFTOVER, write_atomically
from falchion.core.stats import COUNTERS

MAX_BYTES = 2**30
# An entry is this line, the SHA-256 of its file name and the binary together, and the binary.
_FORMAT = b"falchion binary 1\n"
_HEADER_BYTES = len(_FORMAT) + hashlib.sha256().digest_size
# Entries, and what a killed writer leaves behind. No other file is ever removed.
_OURS = re.compile(rf"[0-9a-f]{{64}}(\.[-0-9a-z_]+)?\.falchion({LEFTOVER})?")

_log = logging.getLogger("falchion")
_unwritable: set[Path] = set()


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def folder() -> Path:
    return _folder(variable("FALCHION_CACHE_DIR"), variable("XDG_CACHE_HOME"), variable("HOME"))


@functools.lru_cache(maxsize=16)  # Every new size looks for tuning records.
def _folder(chosen: str | None, *other_variables: str | None) -> Path:
    if chosen:
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return Path(platformdirs.user_cache_dir("falchion", appauthor=False))


def entry_path(key_digest: str, label: str = "") -> Path:
    return folder() / ".".join(filter(None, [key_digest, label, "falchion"]))


def cached_binary(
    key: Sequence[str | bytes], build: Callable[[], bytes], label: str = "", must_store: bool = False
) -> bytes:
    """What `build` returns. `key` and `label` must hold everything that the result depends on.

    There is no lock to wait for or to be left behind: processes that miss together each compile.
    """
    path = entry_path(digest(key), label)
    binary = read(path)
    if binary is not None:
        COUNTERS.cache_hits += 1
        return binary
    binary = build()
    COUNTERS.compiles += 1
    try:
        write(path, binary)
    except OSError as error:
        if must_store:
            raise
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            _log.warning("%s", describe_write_failure(error))
    _evict()
    return binary


def describe_write_failure(error: OSError) -> str:
    return (
        f"The cache {folder()} cannot be written ({error.strerror}), so every process compiles its kernels "
        "again. Set FALCHION_CACHE_DIR to a folder that you can write."
    )


def check_writable() -> None:
    """Raises OSError unless an entry can be stored."""
    path = entry_path(digest([os.urandom(16)]))
    write(path, b"")
    path.unlink(missing_ok=True)


def entries() -> list[Entry]:
    """Least recently used first."""
    found = []
    with suppress(OSError):
        for path in folder().iterdir():
            if _OURS.fullmatch(path.name):
                with suppress(OSError):  # Another process may have just removed it.
                    status = path.stat()
                    found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found)


def clear() -> list[Entry]:
    """Removes every entry that it can, and returns those."""
    return [entry for entry in entries() if _remove(entry.path)]


def digest(key: Sequence[str | bytes]) -> str:
    hasher = hashlib.sha256(_FORMAT)
    for part in key:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()


def _header(path: Path, binary: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(path.name.encode() + binary).digest()


def read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    binary = data[_HEADER_BYTES:]
    if data[:_HEADER_BYTES] != _header(path, binary):
        _log.info("replacing the damaged cache entry %s", path)
        return None
    with suppress(OSError):
        os.utime(path)  # Access times are often not kept, so the modification time records use.
    return binary


def write(path: Path, binary: bytes) -> None:
    store(path, _header(path, binary) + binary)


def store(path: Path, data: bytes) -> None:
    """Writes a file inside the cache, which is made private to the user if it is new."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)


def _evict() -> None:
    present = entries()
    excess = sum(entry.size for entry in present) - MAX_BYTES
    for entry in present:
        if excess <= 0:
            break
        _remove(entry.path)
        excess -= entry.size


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
