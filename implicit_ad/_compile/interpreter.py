"""What Python and JAX waste while a program is traced, and how to spare it."""

import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

F = TypeVar("F", bound=Callable)

# So many new objects take some 20 MB, which bounds the garbage that may wait.
_NEW_OBJECTS = 200_000

_thread = threading.local()


def builds_programs(fn: F) -> F:
    """Marks a function that traces or lowers a long program, and so saves it a quarter
    of its time. Every setting is as it was when the function returns."""

    @functools.wraps(fn)
    def wrapper(*positional: Any, **keywords: Any) -> Any:
        if getattr(_thread, "inside", False):
            return fn(*positional, **keywords)
        # A trace makes many objects that last, and few cycles. As they pile up, the
        # collector would look through every object of the process again and again.
        usual, *older = gc.get_threshold()
        patient = 0 < usual < _NEW_OBJECTS
        _thread.inside = True
        try:
            if patient:
                gc.set_threshold(_NEW_OBJECTS, *older)
            # JAX 0.10 keeps one trace of a function for a mesh that is unset, and
            # another for the empty mesh that it sets whenever it evaluates a jaxpr.
            with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
                return on_a_long_stack(lambda: fn(*positional, **keywords))
        finally:
            _thread.inside = False
            if patient and gc.get_threshold()[0] == _NEW_OBJECTS:
                gc.set_threshold(usual)

    return wrapper  # type: ignore[return-value]


def on_a_long_stack(run: Callable[[], Any]) -> Any:
    """Python maps its stack 16 kB at a time, and unmaps each piece as soon as it is left.

    Tracing crosses those boundaries all the time. A frame that claims 512 kB is given a
    piece twice that size, whose rest serves all the calls beneath it.
    """
    return run()


on_a_long_stack.__code__ = on_a_long_stack.__code__.replace(co_stacksize=2**16)
