"""Calling a function so that it leaves no trace, and telling its counters from its state.

A number that a call raises may be a counter. To make sure, the function is called with a
stand-in for it, which can be added to and nothing else.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from .holders import Holder, Snapshot
from .reach import Reach

T = TypeVar("T")
# Adds to a counter what so many calls of the function would.
Counter = Callable[[int], None]

# No other thread's snapshot may take a stand-in for the counter's value.
_lock = threading.RLock()
# The keys and names of the counters found so far. Expecting them saves a call.
_known: dict[str, set[Any]] = {}
_MOST_KNOWN = 1024
# A call during which another thread changes the state is made again, so many times.
_RETRIES = 2


class Stateful(Exception):
    """A function is not pure. The message goes on from "it"."""


class _Place(NamedTuple):
    holder: Holder
    key: Any


class _Count:
    """A counter, raised by `step` since the call began."""

    def __init__(self, place: _Place, reads: list[_Place], step: int = 0) -> None:
        self.place, self.step, self._reads = place, step, reads

    def __add__(self, step: Any) -> "_Count":
        if type(step) not in (int, float) or step != int(step):
            self._read()
        return _Count(self.place, self._reads, self.step + int(step))

    def _read(self, *args: Any) -> NoReturn:
        self._reads.append(self.place)  # in case the function catches the error
        raise TypeError("A counter was read.")

    __radd__ = __add__
    __bool__ = __eq__ = __hash__ = __repr__ = __format__ = _read  # type: ignore[assignment]


def without_effects(call: Callable[[], T], reach: Reach) -> tuple[T, list[Counter]]:
    """The result of `call()`, whose state is `reach`, and its counters.

    The call may be made more than once. Whatever it changes is put back.

    Raises:
        Stateful: If it changes anything but counters that it does not read.
    """
    if reach.hidden is not None:
        raise Stateful(f"uses `{reach.hidden}`, whose state cannot be put back")
    with _lock:
        snapshot = Snapshot(reach.holders)
        expected = [
            _Place(holder, key)
            for holder, values in snapshot.entries()
            for key in _known.get(holder.name, ())
            if type(values.get(key)) in (int, float) and holder.may_set(key)
        ]
        if expected and (found := _counting(call, snapshot, expected)):
            return found
    result, changes = snapshot.after(call)
    for _ in range(_RETRIES):
        if any(change.is_foreign for change in changes):
            result, changes = Snapshot(reach.holders).after(call)
    if not changes:
        return result, []
    for change in changes:
        if change.is_foreign:
            raise Stateful(f"{change.described()}, or another thread keeps doing so")
        numbers = {type(change.before), type(change.after)} <= {int, float}
        if not numbers or change.before == change.after:
            raise Stateful(change.described())
    places = [_Place(change.holder, change.key) for change in changes]
    with _lock:
        if not (found := _counting(call, Snapshot(reach.holders), places)):
            raise Stateful(f"changes {changes[0].name}, and not just to count its calls")
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        for holder, key in places:
            _known.setdefault(holder.name, set()).add(key)
    return found


def _counting(
    call: Callable[[], T], snapshot: Snapshot, places: list[_Place]
) -> tuple[T, list[Counter]] | None:
    """As `without_effects`, if the call changes only `places`, and only by adding."""
    reads: list[_Place] = []
    with snapshot.undone():
        for place in places:
            place.holder.update({place.key: _Count(place, reads)})
        try:
            result = call()
        except Exception:  # a fault of the function's own recurs without the stand-ins
            return None
        changes = snapshot.changes()
    for holder, key, _, after in changes:
        if type(after) is not _Count or after.place != (holder, key):
            return None
    return None if reads else (result, [_counter(change.after) for change in changes])


def _counter(count: _Count) -> Counter:
    holder, key = count.place

    def advance(calls: int) -> None:
        with _lock:
            holder.update({key: holder.read()[key] + calls * count.step})

    return advance
