"""A zip file that moves records and cubins to other machines."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from falchion.core.errors import ArgumentError
from falchion.core.files import write_atomically
from falchion.devices import cache
from falchion.devices.cuda import nvrtc
from falchion.tuner import records

VERSION = 1
MANIFEST = "manifest.json"
_RECORD = re.compile(r"records/[0-9a-f]{16}/[0-9x]+\.json")
_CUBIN = re.compile(rf"binaries/(?P<digest>[0-9a-f]{{64}})\.{nvrtc.PLATFORM}\.cubin")


def export_to(path: Path) -> list[str]:
    """Returns the names of the members. Damaged entries, and the emulator's binaries, are left out."""
    members = {}
    for record in filter(None, map(records.read, records.paths())):
        members[record.path.relative_to(cache.folder()).as_posix()] = record.text().encode()
    for entry in cache.entries():
        named = re.fullmatch(rf"([0-9a-f]{{64}}\.{nvrtc.PLATFORM})-[0-9a-z]+\.falchion", entry.path.name)
        if named and (binary := cache.read(entry.path)):
            members[f"binaries/{named[1]}.cubin"] = binary
    manifest = {"version": VERSION, "sha256": {name: _checksum(data) for name, data in members.items()}}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {MANIFEST: json.dumps(manifest, indent=2).encode(), **members}.items():
            archive.writestr(name, data)
    write_atomically(path, buffer.getvalue())
    return list(members)


def import_from(path: Path) -> list[str]:
    """Returns the members' names, which are never used as paths. Stores nothing unless all are valid."""
    try:
        members = _unpack(path)
        found = [records.parse(data) for name, data in members.items() if _RECORD.fullmatch(name)]
    except (ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(
            f"{path} cannot be imported: {error}; expected a whole file from `falchion cache export`"
        ) from error
    for record in found:
        records.write(record)
    for name, data in members.items():
        if named := _CUBIN.fullmatch(name):
            label = nvrtc.imported_label(named["arch"], int(named["cuda"]))
            cache.write(cache.entry_path(named["digest"], label), data)
    return list(members)


def platforms(names: Iterable[str]) -> set[tuple[str, int]]:
    """The architecture and major CUDA version of the binaries among these members."""
    return {(named["arch"], int(named["cuda"])) for named in map(_CUBIN.fullmatch, names) if named}


def _unpack(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > 2 * cache.MAX_BYTES:
            raise ValueError("it holds more than a cache does")
        try:
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["version"] != VERSION:
                raise ValueError(f"it has version {manifest['version']!r}, and this release reads {VERSION}")
            checksums = dict(manifest["sha256"])
            members = {name: archive.read(name) for name in checksums}
        except (KeyError, TypeError) as error:
            raise ValueError(f"a part is missing or wrong: {error}") from error
    for name, data in members.items():
        if not (_RECORD.fullmatch(name) or _CUBIN.fullmatch(name)):
            raise ValueError(f"{name!r} is neither a record nor a binary")
        if _checksum(data) != checksums[name]:
            raise ValueError(f"{name} does not match its checksum")
    return members


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
