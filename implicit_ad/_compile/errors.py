"""Getting the cause of a failure out of a compiled program.

XLA reports an exception in a host callback as pages of text, and JAX logs it besides.
"""

import itertools
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_HELD = 8
_CHECK = re.compile(r"EquinoxRuntimeError: (.*?)\s*(?:\n-{19,}\n|\Z)", re.DOTALL)
_TICKET = re.compile(r"\[callback failure (\d+)\]")
_LAST_FRAME = re.compile(r'.*\n  File "[^\n]*\n(?: [^\n]*\n)*(.*)', re.DOTALL)

_tickets = itertools.count()
_held: dict[int, BaseException] = {}
# One entry for each guarded call in flight. A callback may run on any thread, so this
# cannot be thread-local.
_running: list[None] = []

logging.getLogger("jax._src.callback").addFilter(lambda record: not _running)


def hold(error: BaseException) -> RuntimeError:
    """What a callback raises in place of `error`, so that `guarded` can restore it."""
    ticket = next(_tickets)
    _held[ticket] = error
    _held.pop(ticket - _MAX_HELD, None)
    return RuntimeError(f"{type(error).__name__}: {error} [callback failure {ticket}]")


def _cause(text: str) -> BaseException | None:
    if (ticket := _TICKET.search(text)) and int(ticket[1]) in _held:
        return _held.pop(int(ticket[1]))
    if check := _CHECK.search(text):
        return RuntimeError(check[1])
    if "error calling callback" in text and (last := _LAST_FRAME.match(text)):
        return RuntimeError(last[1].strip())
    return None


def guarded(run: Callable[..., T], *args: Any) -> T:
    """Call `run(*args)`, which must wait for its results, and shorten its errors.

    A failed solve raises a `RuntimeError` with the solver's message alone. What an
    imported function raised is raised again as itself.
    """
    _running.append(None)
    try:
        return run(*args)
    except (RuntimeError, ValueError) as error:  # jit's fast path raises the second
        cause = _cause(str(error))
        if cause is None:
            raise
    finally:
        _running.pop()
    raise cause
