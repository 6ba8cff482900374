"""Torch's own modes, which a function may switch and not switch back."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .record import Unrecordable


class Modes(NamedTuple):
    """What decides, besides its arguments, what an operation does."""

    grad_mode: bool
    default_dtype: torch.dtype
    cpu_autocast: bool
    cuda_autocast: bool

    @classmethod
    def present(cls) -> "Modes":
        return cls(
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
        )

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad_mode)
        torch.set_default_dtype(self.default_dtype)
        torch.set_autocast_enabled("cpu", self.cpu_autocast)
        torch.set_autocast_enabled("cuda", self.cuda_autocast)


class LeavesMode(Unrecordable):
    """In Torch the switch would reach the solver's own steps, and then its caller."""


@contextlib.contextmanager
def modes_kept() -> Iterator[None]:
    """However this block ends, the modes are as before. It raises if they were not."""
    before = Modes.present()
    try:
        yield
    finally:
        if (after := Modes.present()) != before:
            before.restore()
    for name, old, new in zip(Modes._fields, before, after, strict=True):
        if old != new:
            raise LeavesMode(f"leaves Torch's {name.replace('_', ' ')} changed")
