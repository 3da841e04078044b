"""Environment variables that every call reads. `os.environ.get` takes as long as a launch."""

import functools
import os

# The dictionary beneath `os.environ`. Its keys and values are encoded.
ENCODED = os.environ._data  # type: ignore[attr-defined]
_key = functools.cache(os.environ.encodekey)
_decoded = functools.lru_cache(maxsize=64)(os.environ.decodevalue)


def variable(name: str) -> str | None:
    value = ENCODED.get(_key(name))
    return None if value is None else _decoded(value)
