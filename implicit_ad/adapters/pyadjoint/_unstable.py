"""The one thing that rests on pyadjoint's internals, beyond its `_ad_*` protocol."""

import inspect
from typing import Any


def original_operands(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands of the calling `__array_ufunc__`, as the user wrote them.

    NumPy asks the leftmost operand first. An `AdjFloat` there turns itself into a float
    and calls the ufunc again, which would silently drop its derivative.
    """
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "pyadjoint.adjfloat":
        return operands
    return frame.f_locals.get("inputs") or frame.f_locals.get("args", operands)
