"""What the host holds between solves, and when it lets go."""

import atexit
import ctypes
import queue
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

_MAX_BYTES = 2**29
_IDLE_SECONDS = 10.0


class Store:
    """The most recently used values, within a size. Losing one costs only time. The
    newest is kept whatever its size."""

    def __init__(self, nbytes: int) -> None:
        self._limit = nbytes
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0
        self.last_used = time.monotonic()

    def __len__(self) -> int:
        return len(self._items)

    def pop(self, key: Hashable) -> Any:
        with self._lock:
            value, nbytes = self._items.pop(key, (None, 0))
            self.nbytes -= nbytes
            return value

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        with self._lock:
            self.last_used = time.monotonic()
            self.nbytes += nbytes - self._items.pop(key, (None, 0))[1]
            self._items[key] = value, nbytes
            while len(self) > 1 and self.nbytes > self._limit:
                self.nbytes -= self._items.popitem(last=False)[1][1]

    def discard(self, unwanted: Callable[[Any], bool]) -> None:
        with self._lock:
            for key in [key for key in self._items if unwanted(key)]:
                self.nbytes -= self._items.pop(key)[1]


class Keeper:
    """The thread that makes and frees SuperLU's objects, and empties an idle store.

    SciPy tracks their memory by thread, and leaks it if another thread frees them.
    Callbacks run on whichever thread XLA picks.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()

    def submit(self, job: Callable[[], Any]) -> None:
        """Run `job` later. This is safe in a finaliser."""
        self._jobs.put(job)

    def run(self, job: Callable[[], Any]) -> Any:
        """The result of `job`."""
        future: Future = Future()

        def report() -> None:
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

        self.start()
        self.submit(report)
        return future.result()

    def release(self) -> None:
        """Empty the store, and wait until its memory is free."""
        self._store.discard(lambda _: True)
        if self._thread is not None and self._thread.is_alive():
            self.run(lambda: None)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if time.monotonic() - self._store.last_used >= _IDLE_SECONDS:
                    self._store.discard(lambda _: True)


store = Store(_MAX_BYTES)
keeper = Keeper(store)
# SciPy raises if a thread ends with objects still to free.
atexit.register(keeper.release)


def return_free_memory() -> None:
    """glibc keeps what other threads have freed, such as the 300 MB in which XLA compiled
    a large solve, and does not lend it to this one."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Owned:
    """`make(*args, **kwargs)`, made and in the end freed by the keeper."""

    def __init__(self, make: Callable, *args: Any, **kwargs: Any) -> None:
        box: list = []
        self._box, self._submit = box, keeper.submit
        keeper.run(lambda: box.append(make(*args, **kwargs)))

    @property
    def value(self) -> Any:
        return self._box[0]

    def __del__(self) -> None:
        self._submit(self._box.clear)
