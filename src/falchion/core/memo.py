"""A cache for values that cannot be computed from their key alone, as `lru_cache` would need."""

import threading
from typing import TypeVar

T = TypeVar("T")


class Memo(dict[object, T]):
    """When it is full, the oldest entry goes. A look-up needs no lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()

    def keep(self, key: object, value: T) -> T:
        with self._lock:
            self[key] = value
            if len(self) > self._capacity:
                del self[next(iter(self))]
        return value
