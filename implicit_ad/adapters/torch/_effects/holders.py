"""The things that hold Python state, each read and written as a dictionary."""

import contextlib
import contextvars
import dataclasses
import operator
import random
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._tensors import from_numpy, to_numpy

T = TypeVar("T")
Values = dict[Any, Any]

MISSING: Any = object()
GENERATOR = "a generator of random numbers"


@dataclasses.dataclass(slots=True)
class _State:
    """A generator's `state`, and the same as a `value` that compares quickly."""

    state: Any = dataclasses.field(compare=False)
    value: Any


_BY_VALUE = (bool, int, float, complex, str, bytes, torch.Size, torch.device, _State)


@dataclasses.dataclass(eq=False, slots=True)
class Holder:
    """Something mutable.

    Attributes:
        name: What a message calls one of its entries, with `{}` for the key.
        read: Gives a shallow copy of what it holds.
        write: Makes it hold just that.
        may_set: Whether the function's code shows a way to change the entry of a key.
    """

    name: str
    read: Callable[[], Values]
    write: Callable[[Values], None]
    may_set: Callable[[Any], bool] = lambda _: True

    def update(self, entries: Values) -> None:
        """Set some entries, and remove those that are `MISSING`."""
        values = self.read() | entries
        self.write({k: x for k, x in values.items() if x is not MISSING})


class Change(NamedTuple):
    """An entry that is no longer what it was. Either value may be `MISSING`."""

    holder: Holder
    key: Any
    before: Any
    after: Any

    @property
    def name(self) -> str:
        return self.holder.name.replace("{}", str(self.key))

    @property
    def is_foreign(self) -> bool:
        """Whether another thread is likelier to have made it than the function."""
        return threading.active_count() > 1 and not self.holder.may_set(self.key)

    def described(self) -> str:
        """What the function did, to follow "it"."""
        return f"{'draws on' if self.name == GENERATOR else 'changes'} {self.name}"


class Snapshot:
    """What `holders` hold now."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._held = [(holder, holder.read()) for holder in holders]

    def changes(self) -> list[Change]:
        found = []
        for holder, then, now in self._changed():
            entries = [
                Change(holder, key, then.get(key, MISSING), now.get(key, MISSING))
                for key in then | now
            ]
            # If no entry differs, their order does.
            found += [x for x in entries if not _same(x.before, x.after)] or entries[:1]
        return found

    def restore(self) -> None:
        """Undo every change but those that are foreign."""
        changes = self.changes()
        for holder, then in self._held if changes else ():
            found = [x for x in changes if x.holder is holder]
            if not any(x.is_foreign for x in found):
                if found:
                    holder.write(then)
            elif own := {x.key: x.before for x in found if not x.is_foreign}:
                holder.update(own)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A block after which, however it ends, all is as in the snapshot."""
        try:
            yield
        finally:
            self.restore()

    def after(self, call: Callable[[], T]) -> tuple[T, list[Change]]:
        """The result of `call()`, and its changes, which are undone however it ends."""
        changes = None
        try:
            result = call()
            changes = self.changes()
            return result, changes
        finally:
            if changes != []:
                self.restore()

    def entries(self) -> list[tuple[Holder, Values]]:
        return self._held

    def _changed(self) -> Iterator[tuple[Holder, Values, Values]]:
        for holder, then in self._held:
            now = holder.read()
            if not (then or now):
                continue
            identical = all(map(operator.is_, then.values(), now.values()))
            if list(then) != list(now) or not (identical or _all_same(then, now)):
                yield holder, then, now


def _all_same(then: Values, now: Values) -> bool:
    return all(map(_same, then.values(), now.values()))


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) in _BY_VALUE and a == b


def mapping(name: str, entries: Any) -> Holder:
    """A dictionary, which may be an object's attributes."""

    def write(values: Values) -> None:
        for key in entries.keys() - values.keys():
            del entries[key]
        for key, value in values.items():
            entries[key] = value
        if list(entries) != list(values):
            for key in values:
                entries[key] = entries.pop(key)

    return Holder(name, lambda: dict(entries), write)


def variable(namespace: Values, key: str) -> Holder:
    """One of a module's globals. The rest are no business of the function's."""

    def write(values: Values) -> None:
        if key in values:
            namespace[key] = values[key]
        else:
            namespace.pop(key, None)

    read = lambda: {key: namespace[key]} if key in namespace else {}
    return Holder("`{}`", read, write)


def attributes(name: str, owner: Any, read: Callable[[], Values]) -> Holder:
    """Attributes that have no dictionary to write to: those of a class, or slots."""
    kind = type if isinstance(owner, type) else object

    def write(values: Values) -> None:
        now = read()
        for key in now.keys() - values.keys():
            kind.__delattr__(owner, key)
        for key, value in values.items():
            if now.get(key, MISSING) is not value:
                kind.__setattr__(owner, key, value)

    return Holder(name, read, write)


def cell(key: str, shared: types.CellType) -> Holder:
    """A variable that a function closes over."""

    def read() -> Values:
        try:
            return {key: shared.cell_contents}
        except ValueError:  # not yet assigned
            return {}

    def write(values: Values) -> None:
        if key in values:
            shared.cell_contents = values[key]
        else:
            del shared.cell_contents

    return Holder("`{}`", read, write)


def context_variable(name: str, variable: contextvars.ContextVar[Any]) -> Holder:
    """Its value in the present context. Once set, it cannot be made to have none."""

    def read() -> Values:
        try:
            return {name: variable.get()}
        except LookupError:
            return {}

    def write(values: Values) -> None:
        if name in values:
            variable.set(values[name])

    return Holder("`{}`", read, write)


def collection(name: str, items: Any) -> Holder:
    """A list, a deque or a set."""

    def write(values: Values) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(values.values())

    return Holder(f"`{name}[{{}}]`", lambda: dict(enumerate(items)), write)


def packed(name: str, items: Any) -> Holder:
    """A `bytearray` or an `array.array`, whose length may change."""

    def write(values: Values) -> None:
        del items[:]
        (items.extend if isinstance(items, bytearray) else items.frombytes)(values[name])

    return Holder("`{}`", lambda: {name: bytes(items)}, write)


def contents(name: str, array: np.ndarray | Tensor) -> Holder:
    """The numbers in an array or a tensor."""
    view = lambda: to_numpy(array) if isinstance(array, Tensor) else array

    def write(values: Values) -> None:
        saved = np.frombuffer(values[name], view().dtype).reshape(tuple(array.shape))
        if isinstance(array, Tensor):  # unseen by autograd, which may have saved it
            array.data.copy_(from_numpy(saved.copy()))
        else:
            array[...] = saved

    return Holder("`{}`", lambda: {name: view().tobytes()}, write)


def generator(source: Any) -> Holder:
    """A random generator of Python's or NumPy's, or the module that has the default."""
    get: Callable[[], Any]
    put: Callable[[Any], None]
    if source is random or isinstance(source, random.Random):
        get, put = source.getstate, source.setstate
    elif isinstance(source, np.random.BitGenerator):
        get, put = lambda: source.state, lambda state: setattr(source, "state", state)
    else:
        get, put = lambda: source.get_state(legacy=False), source.set_state
    read = lambda: {"state": _State(state := get(), _comparable(state))}
    return Holder(GENERATOR, read, lambda values: put(values["state"].state))


def _comparable(state: Any) -> Any:
    """NumPy's states are dictionaries that hold arrays."""
    if isinstance(state, dict):
        return [*map(_comparable, state.values())]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def without(holder: Holder, keys: Collection[Any]) -> Holder:
    """`holder`, blind to some of its entries."""

    def write(values: Values) -> None:
        holder.write(values | {k: x for k, x in holder.read().items() if k in keys})

    read = lambda: {k: x for k, x in holder.read().items() if k not in keys}
    return Holder(holder.name, read, write)
