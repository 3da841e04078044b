"""Writing a file so that a full disk or a killed process cannot leave half of it."""

import os
import shutil
from pathlib import Path

# A pattern for the suffix of the temporary file, which a killed process leaves behind.
LEFTOVER = r"\.[0-9a-f]{16}\.tmp"


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces `path` whole, or raises OSError and leaves it as it was. Its folder must exist.

    Like `path.write_bytes`, it follows links, keeps permissions and refuses a read-only file.
    """
    if path.exists() and not path.is_file():  # A pipe or /dev/stdout cannot be replaced.
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f"{target.name[:200]}.{os.urandom(8).hex()}.tmp")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
                os.close(os.open(target, os.O_WRONLY))  # Raises if it is read-only.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:  # Name the user's file, not the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
