"""What rests on pyadjoint's internals, beyond its `_ad_*` protocol."""

import inspect
import math
from typing import Any

from pyadjoint import AdjFloat, annotate_tape


def original_operands(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands of the calling `__array_ufunc__`, as the user wrote them.

    NumPy asks the leftmost operand first. An `AdjFloat` there turns itself into a float
    and calls the ufunc again, which would silently drop its derivative.
    """
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    within = False
    while frame is not None and _is_adjfloats(frame):
        within = True
        for value in frame.f_locals.values():
            if _were(operands, value):
                return tuple(value)
        frame = frame.f_back
    if within and annotate_tape() and any(type(x) is float for x in operands):
        raise TypeError(
            "With this version of pyadjoint, a NumPy function drops the derivative of an "
            "AdjFloat `k` that comes before an array. Pass `array(k)` in its place."
        )
    return operands


def _is_adjfloats(frame: Any) -> bool:
    if frame.f_globals.get("__name__") == AdjFloat.__module__:
        return True
    in_ufunc = frame.f_code.co_name == "__array_ufunc__"
    return in_ufunc and any(isinstance(x, AdjFloat) for x in frame.f_locals.values())


def _were(operands: tuple[Any, ...], value: Any) -> bool:
    """Whether `value` holds `operands`, with `AdjFloat`s for some of their floats."""
    if not isinstance(value, tuple | list) or len(value) != len(operands):
        return False
    changed = [(x, y) for x, y in zip(value, operands, strict=True) if x is not y]
    return bool(changed) and all(
        isinstance(x, AdjFloat) and type(y) is float and x.hex() == y.hex()
        for x, y in changed
    )


def has_schedule(tape: Any) -> bool:
    """Whether `tape` follows a checkpointing schedule."""
    return tape.latest_checkpoint != math.inf


def forgets_replays(tape: Any) -> bool:
    """Whether `tape` was replayed under a schedule that frees values.

    pyadjoint frees a time step's inputs before that step's adjoint, and every block then
    reads in their place the values that were first recorded.
    """
    schedule = getattr(getattr(tape, "_checkpoint_manager", None), "_schedule", None)
    keeps_all = type(schedule).__name__ == "SingleMemoryStorageSchedule"
    return not keeps_all and getattr(tape, "recompute_count", 1) > 0
