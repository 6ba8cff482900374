"""Messages for the likeliest mistakes in a call, and for a missing extra."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def wrong_kind(name: str, wanted: str, found: Any) -> TypeError:
    """The error for an argument `name` that is `found`, and not what is `wanted`."""
    kind = found if isinstance(found, type) else type(found)
    package = kind.__module__.partition(".")[0]
    if kind is found:
        shown = f"the class `{kind.__name__}`. Call it: `{kind.__name__}()`"
    elif package in ("builtins", "implicit_ad"):
        shown = repr(found)
    else:
        shown = f"a `{package}.{kind.__name__}`"
    advice = ""
    if package in ("tensorflow", "torch"):
        advice = f" To solve with tensors, use `implicit_ad.adapters.{package}`."
    return TypeError(f"`{name}` must be {wanted}, but is {shown}.{advice}")


@contextlib.contextmanager
def calling(fn: Callable, name: str, *parameters: str) -> Iterator[None]:
    """Around the first call of the user's `fn`, which must take these `parameters`."""
    wanted = f"a function `{name}({', '.join(parameters)})`"
    if not callable(fn):
        raise wrong_kind(name, wanted, fn)
    try:
        yield
    except TypeError as error:
        if _accepts(fn, parameters):
            raise
        raise TypeError(
            f"`{name}` must be {wanted}, even if `args` is unused, but takes "
            f"`{inspect.signature(fn)}`. Several arguments go in one tuple."
        ) from error


def _accepts(fn: Callable, arguments: tuple) -> bool:
    try:
        inspect.signature(fn).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # It has no signature to go by.
        pass
    return True


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is not None and error.name.split(".")[0] != module.split(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This feature needs {module}, which the `{extra}` extra installs: "
            f'implicit_ad[{extra}], or `pip install ".[{extra}]"` in a clone.',
            name=module,
        ) from None
