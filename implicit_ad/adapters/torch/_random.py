"""Noticing that a Torch function is random, and making it repeat one draw."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ._unstable import draws_random_numbers, recording

_lock = threading.RLock()
_local = threading.local()


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The generators that operations use unless given one."""
    if device.type == "cpu":
        return [torch.default_generator]
    found = getattr(torch.get_device_module(device), "default_generators", ())
    return [torch.default_generator, *found[device.index or 0 :][:1]]


class Draw:
    """The state of some generators, to compare with or to go back to."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = list(generators)
        self._states = self._read()
        # A solve inside a random function may be called back on another thread, while
        # this one holds the lock and waits for it.
        self._nested = getattr(_local, "repeating", False)

    def include(self, generators: Iterable[torch.Generator]) -> None:
        """Add the present state of each of `generators` that is new to it."""
        for generator in generators:
            if generator not in self._generators:
                self._generators.append(generator)
                self._states.append(generator.get_state())

    @contextlib.contextmanager
    def undone_by_failure(self) -> Iterator[None]:
        """After an exception, another attempt draws what this one did."""
        try:
            yield
        except Exception:
            self.rewind()
            raise

    def is_of_any(self) -> bool:
        return bool(self._generators)

    def rewind(self) -> None:
        """Put the generators back."""
        self._write(self._states)

    def _read(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _write(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def was_used(self, again: Callable[[], Any]) -> bool:
        """Whether the call made since was random. `again` repeats that call."""
        if recording():  # on fake tensors, to find a shape
            return False
        moved = not all(map(torch.equal, self._states, self._read()))
        # Another thread may have moved the generator.
        return moved and draws_random_numbers(again)

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generators as they were."""
        with contextlib.nullcontext() if self._nested else _lock:
            states, before = self._read(), getattr(_local, "repeating", False)
            self.rewind()
            _local.repeating = True
            try:
                yield
            finally:
                _local.repeating = before
                self._write(states)
