"""A bounded cache that threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Holds the `size` most recently used values."""

    def __init__(self, size: int = 64) -> None:
        self._size = size
        # Each value is in a list of its own, which tells it from another key's.
        self._values: OrderedDict[Hashable, list[T]] = OrderedDict()
        self._latest: list[T] = []
        self._lock = threading.RLock()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value under `key`, from `build()` if there is none."""
        entry = self._values.get(key)
        if entry is self._latest:  # as it mostly is, and then nothing need change
            return entry[0]
        # Building runs the user's code, which may wait on another thread that wants
        # this cache. So it holds no lock, and the first thread to finish wins.
        entry = entry or [build()]
        with self._lock:
            self._latest = entry = self._values.setdefault(key, entry)
            self._values.move_to_end(key)
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return entry[0]

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code cannot be pickled, so a copy starts empty.
        return Cache, (self._size,)
