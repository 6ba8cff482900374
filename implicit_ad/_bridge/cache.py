"""A bounded cache that threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MISSING: Any = object()


class Cache(Generic[T]):
    """Holds the `size` most recently used values."""

    def __init__(self, size: int = 64) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.RLock()
        self._latest: Any = object()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value under `key`, from `build()` if there is none."""
        # Most callers ask for one value again and again, which changes nothing.
        if self._values.get(key, _MISSING) is (latest := self._latest):
            return latest
        with self._lock:
            value = self._values.get(key, _MISSING)
            if value is not _MISSING:
                self._values.move_to_end(key)
                self._latest = value
                return value
        # Building runs the user's code, which may wait on another thread that wants
        # this cache. So it holds no lock, and the first thread to finish wins.
        value = build()
        with self._lock:
            value = self._values.setdefault(key, value)
            self._latest = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code cannot be pickled, so a copy starts empty.
        return Cache, (self._size,)
