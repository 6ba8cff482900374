"""Torch functions in a compiled solve: recorded if they can be, or else called back."""

import contextlib
import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from ._call import Export, call
from ._callback import Callback
from ._closure import Closure, Incomplete
from ._recorder import Recording, Unrecordable, is_users, record, refuse_nesting
from ._swap import swapped
from ._trees import plain_containers, split

T = TypeVar("T")
Function = Recording | Closure

_warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def compile_or(
    recorded: Callable[[], T], called: Callable[[], T], compiled: bool | None, fn: Any
) -> T:
    """`recorded()` or `called()`, as `compiled` allows, for the user's `fn`."""
    if compiled not in (None, True, False):
        raise TypeError(f"`compiled` must be True, False or None, but is {compiled!r}.")
    refuse_nesting()
    if compiled is False:
        return called()
    try:
        return recorded()
    except Unrecordable as error:
        reason, place = str(error), error.place()
    except Exception as error:
        reason, place = f"raises {type(error).__name__} when recorded ({error})", ""
    result = called()  # which raises if the function is itself at fault
    problem = f"The Torch function cannot be compiled, because it {reason}{place}."
    if compiled:
        raise RuntimeError(f"{problem} With `compiled=False` it is called back instead.")
    owner = getattr(fn, "__self__", fn)
    if id(owner) not in _warned:
        with contextlib.suppress(TypeError):  # not all can be weakly referred to
            _warned[id(owner)] = owner
        frames = traceback.walk_stack(inspect.currentframe())
        warnings.warn(
            f"{problem} Each evaluation will call Python, which is many times slower. "
            "Pass `compiled=False` to choose that without this warning.",
            stacklevel=next((i for i, f in enumerate(frames, 1) if is_users(f[0])), 1),
        )
    return result


def prepare(
    fn: Callable[..., Any],
    inputs: tuple[Any, ...],
    finish: Callable[..., Any],
    compiled: bool | None,
    args: tuple[Any, ...] = (),
) -> Function:
    """`fn(*inputs, *args)` as a function of `inputs`, for one solve.

    `finish(result, *inputs)` checks and converts what it returns.
    """
    tensors, outline = split(args)
    bound = lambda *inputs: fn(*inputs, *outline.unflatten(swapped(tensors)))
    whole = lambda *inputs: finish(plain_containers(bound(*inputs)), *inputs)
    recorded: Callable[[], Function] = lambda: record(whole, inputs)
    return compile_or(recorded, lambda: Closure(bound, inputs, finish), compiled, fn)


def solve(exported: Export, /, *args: Any, **kwargs: Any) -> Any:
    """Call `exported`, with a JAX function for each `Function` among the arguments."""
    leaves, treedef = jax.tree.flatten((args, kwargs))
    closures = [leaf for leaf in leaves if type(leaf) is Closure]
    hooks = tuple(closure.refresh for closure in closures)
    while True:
        before = [len(c.captured) + len(c.pinned) for c in closures]
        try:
            args, kwargs = jax.tree.unflatten(treedef, map(_crossing, leaves))
            result = call(exported, args, kwargs, hooks)
        except Incomplete:
            if before == [len(c.captured) + len(c.pinned) for c in closures]:
                raise
        else:
            for closure in closures:
                closure.settled, closure.last_linearisation = True, None
            return result


def _crossing(leaf: Any) -> Any:
    if type(leaf) is Recording:
        return leaf.replayed()
    return Callback.of(leaf) if type(leaf) is Closure else leaf
