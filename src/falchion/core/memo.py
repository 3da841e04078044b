"""Caches for the path that a new size takes."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(dict[object, T]):
    """For values that `lru_cache` could not compute from the key. When it is full, the oldest goes."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()

    def keep(self, key: object, value: T) -> T:
        with self._lock:
            self[key] = value
            if len(self) > self._capacity:
                del self[next(iter(self))]
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()


class cached_property(Generic[T]):
    """As in Python 3.12. Earlier versions take a lock, which costs more than most of what is cached."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value
