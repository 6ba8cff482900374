"""Choosing how a Torch function runs: recorded, in plain Torch, or called back."""

import contextlib
import functools
import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import torch

from ..._bridge import Cache
from ._call import Export, call
from ._callback import Callback
from ._closure import Closure, Incomplete
from ._effects import Reach
from ._recorder import Recording, Unrecordable, is_users, record, refuse_nesting
from ._swap import swapped
from ._trees import plain_containers, split
from ._unstable import batching, recording

T = TypeVar("T")
Function = Recording | Closure

CALLED_BACK = "Each evaluation will call Python, which is many times slower."
IN_PLAIN_TORCH = "It steps in plain Torch instead."
# Enough for whole and last batches, in training, validation and testing.
_MOST_PROGRAMS = 6
# Recording a field and crossing into JAX and back, which each solve does, take as long as
# about so many evaluations with their gradients in plain Torch.
_FEWEST_EVALUATIONS = 16

_warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# For each model, the shapes for which it has been compiled.
_programs: Cache[set[Any]] = Cache(256)


class _Restless(Unrecordable):
    """The fault of a model, and not of the object that stands for it in one solve."""

    def __init__(self, model: set[Any]) -> None:
        super().__init__(
            f"keeps changing its shapes, and has been compiled for {len(model)} already"
        )
        self.model = model


def compile_or(
    recorded: Callable[[], T],
    otherwise: Callable[[], T],
    compiled: bool | None,
    fn: Any,
    instead: str = CALLED_BACK,
) -> T:
    """`recorded()` or `otherwise()`, as `compiled` allows, for the user's `fn`."""
    if compiled not in (None, True, False):
        raise TypeError(f"`compiled` must be True, False or None, but is {compiled!r}.")
    refuse_nesting()
    if compiled is False:
        return otherwise()
    owner, at_fault = getattr(fn, "__self__", fn), False
    try:
        return recorded()
    except Unrecordable as error:
        reason = f"{error}{error.place()}"
        owner = error.model if isinstance(error, _Restless) else owner
    except Exception as error:
        reason, at_fault = f"raises {type(error).__name__} when recorded ({error})", True
    problem = f"The Torch function cannot be compiled, because it {reason}."
    if compiled:
        if at_fault:
            otherwise()  # which raises the function's own exception
        raise RuntimeError(f"{problem} With `compiled=False` it runs all the same.")
    result = otherwise()
    if id(owner) not in _warned:
        with contextlib.suppress(TypeError):  # not all can be weakly referred to
            _warned[id(owner)] = owner
        frames = traceback.walk_stack(inspect.currentframe())
        warnings.warn(
            f"{problem} {instead} Pass `compiled=False` to choose that without this "
            "warning.",
            stacklevel=next((i for i, f in enumerate(frames, 1) if is_users(f[0])), 1),
        )
    return result


def unless_short(compiled: bool | None, evaluations: float) -> bool | None:
    """`compiled`, for a fixed grid with so many evaluations."""
    short = evaluations < _FEWEST_EVALUATIONS and not (batching() or recording())
    return False if short and compiled is None else compiled


def record_field(
    whole: Callable[..., Any],
    inputs: tuple[Any, ...],
    fn: Any,
    reach: Reach,
    compiled: bool | None,
    one_draw: bool = True,
    assumes: bool = False,
) -> Recording:
    """Record `whole`, which wraps the user's `fn`, for a solve that plain Torch could
    step too. Unless `compiled` insists, it is refused where compiling would not pay."""
    start = split(inputs)[0]
    followed = torch.is_grad_enabled() and any(x.requires_grad for x in start)
    # In plain Torch the first evaluation, and no other, gets the caller's own `y0`.
    if any(map(reach.can_recognise, start)):
        raise Unrecordable("may tell `y0` from the later states, as `y is y0` does")

    def accept(recording: Recording) -> None:
        if recording.changes_inputs:
            raise Unrecordable(
                "changes its arguments in place, and with them the solution"
            )
        if recording.reads_requires_grad and not followed:
            raise Unrecordable(
                "asks whether the state requires a gradient, and it does not"
            )
        if recording.applies and not compiled:
            # One that clips or rounds gradients would get their sum, and not each.
            raise Unrecordable(
                f"applies {recording.applies} to its weights, whose backward would run "
                "once for the whole solve. If that is linear, `compiled=True` may insist"
            )
        if recording.draw.has_moved() and not one_draw:
            raise Unrecordable("draws random numbers, as a fixed grid does at each stage")
        if not compiled:
            _count_program(fn, recording)

    return record(
        whole, inputs, reach, only_light=not compiled, assumes=assumes, accept=accept
    )


def _count_program(fn: Any, recording: Recording) -> None:
    """A model is known by its code and the shapes of its weights, since a lambda or a
    module that holds a batch's data is often made anew for each solve."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn)
    weights = [x for x in recording.foreign if isinstance(x, torch.nn.Parameter)]
    code: Any = getattr(fn, "__code__", type(fn))
    key = code, tuple((x.shape, x.dtype) for x in weights)
    seen, made = _programs.get(key, set), recording.extract.record
    shapes = made.sources, *(step.specs for step in made.steps)
    if shapes not in seen and len(seen) >= _MOST_PROGRAMS:
        raise _Restless(seen)
    seen.add(shapes)


def prepare(
    fn: Callable[..., Any],
    inputs: tuple[Any, ...],
    finish: Callable[..., Any],
    compiled: bool | None,
    args: tuple[Any, ...] = (),
    counted: bool = False,
) -> Function:
    """`fn(*inputs, *args)` as a function of `inputs`, for one solve.

    `finish(result, *inputs)` checks and converts what it returns. If the solve's
    evaluations are `counted`, a function that counts its own calls can be compiled.
    """
    tensors, outline = split(args)
    bound = lambda *inputs: fn(*inputs, *outline.unflatten(swapped(tensors)))
    whole = lambda *inputs: finish(plain_containers(bound(*inputs)), *inputs)
    roots = fn, outline.static, tensors
    accept = (lambda _: None) if counted else uncounted(compiled)
    recorded: Callable[[], Function]
    recorded = lambda: record(whole, inputs, Reach(*roots), accept=accept)
    called: Callable[[], Function] = lambda: Closure(bound, inputs, finish, roots)
    return compile_or(recorded, called, compiled, fn)


def uncounted(compiled: bool | None) -> Callable[[Recording], None]:
    """For a function of whose calls no count is kept. If it has a counter, it is compiled
    only if `compiled` insists, and that then counts the recording."""

    def accept(recording: Recording) -> None:
        if recording.counters and not compiled:
            raise Unrecordable("counts its calls, of which compiled code keeps no count")
        recording.count(1)

    return accept


def count(function: Function, evaluations: Any) -> None:
    """After a solve, bring the counters of a recorded function up to date."""
    if isinstance(function, Recording):
        function.count(evaluations)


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
                closure.settle()
            return result


def _crossing(leaf: Any) -> Any:
    if type(leaf) is Recording:
        return leaf.replayed()
    return Callback.of(leaf) if type(leaf) is Closure else leaf
