"""A user's field on one flat tensor, with torchdiffeq's step callbacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._state import like_state
from .._trees import split

_KINDS = ("step", "accept_step", "reject_step")
CALLBACKS = [f"callback_{kind}{end}" for kind in _KINDS for end in ("", "_adjoint")]


class Step(NamedTuple):
    """An accepted step. `within` maps `theta` in [0, 1] to the state."""

    start: Tensor
    end: Tensor
    y: Tensor
    within: Callable[[Tensor], Tensor]


class FlatField:
    """`func` on states like `y0`.

    Args:
        watcher: What may have the callbacks as attributes.
        recompute: Whether the backward pass redoes each step, to save its memory.
    """

    def __init__(self, func: Any, y0: Any, watcher: Any, recompute: bool) -> None:
        self.func, self.y0, self._watcher = func, y0, watcher
        self.recompute = recompute and torch.is_grad_enabled()
        self._parts, self._outline = split(y0)

    def ravel(self, y: Any) -> Tensor:
        if isinstance(y, Tensor):
            return y.reshape(-1)
        return torch.cat([x.reshape(-1) for x in split(y)[0]])

    def unravel(self, flat: Tensor) -> Any:
        """Like `y0`, with any leading axes of `flat`."""
        if isinstance(self.y0, Tensor):
            return flat.reshape(flat.shape[:-1] + self.y0.shape)
        pieces = flat.split([x.numel() for x in self._parts], -1)
        return self._outline.unflatten(map(_restore, pieces, self._parts))

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        state = self.unravel(y)
        return self.ravel(like_state(self.func(t.to(y.dtype.to_real()), state), t, state))

    def between(self, start: Tensor, end: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """The field, at times held strictly inside a step, for a jump at either end."""

        def inside(t: Tensor, y: Tensor) -> Tensor:
            t, a, b = (x.to(y.dtype.to_real()) for x in (t, start.detach(), end.detach()))
            a, b = a.nextafter(b), b.nextafter(a)
            held = t.detach().clamp(a.minimum(b), a.maximum(b))
            return self(held + (t - t.detach()), y)

        return inside

    def run(self, step: Callable[..., Any], *args: Any) -> Any:
        if self.recompute:
            return checkpoint(step, *args, use_reentrant=False)
        return step(*args)

    def is_watched(self) -> bool:
        return any(hasattr(self._watcher, name) for name in CALLBACKS)

    def report(self, kind: str, t: Tensor, y: Tensor, h: Tensor) -> None:
        if callback := getattr(self._watcher, f"callback_{kind}", None):
            callback(t, self.unravel(y), h.abs())

    def report_backward(self, kinds: tuple[str, ...], step: Step) -> None:
        """Call the `_adjoint` callbacks as the backward pass reaches `step`. They get
        the start of torchdiffeq's augmented state: a zero, the state and its adjoint."""
        names = [f"callback_{kind}_adjoint" for kind in kinds]
        callbacks = [
            getattr(self._watcher, x) for x in names if hasattr(self._watcher, x)
        ]
        if not (callbacks and self.recompute and step.y.requires_grad):
            return
        t, y, h = step.end.detach(), step.y.detach(), (step.end - step.start).detach()
        shaped = self.unravel if isinstance(self.y0, Tensor) else lambda flat: flat

        def hook(adjoint: Tensor) -> None:
            for callback in callbacks:
                callback(t, (torch.zeros_like(t), shaped(y), shaped(adjoint)), h.abs())

        step.y.register_hook(hook)


def _restore(flat: Tensor, like: Tensor) -> Tensor:
    """`flat` in the dtype of `like`, with its last axis in that shape."""
    values = flat if like.is_complex() else flat.real
    return values.reshape(flat.shape[:-1] + like.shape).to(like.dtype)
