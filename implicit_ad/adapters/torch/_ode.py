"""Differential equations written in Torch, called as in torchdiffeq."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import implicit_ad as iad

from ._callback import Callback, solve
from ._closure import Closure
from ._fixed_grid import on_grid
from ._formulas import FORMULAS
from ._methods import backsolve, given, keywords, method_name, refuse_others
from ._outward import eager, export
from ._state import as_state, like_state
from ._swap import swapped, trains_only
from ._tensors import common_device, widen
from ._trees import split
from ._unstable import any_autocast

Field = Callable[[Tensor, Any], Any]

# An event may be any time away, but a solve needs a finite end.
_HORIZON = 1e20
_FIRST_STEP = 1e-6


@eager
def odeint(
    func: Field,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Field | None = None,
    **ours: Any,
) -> Any:
    """Solve `y' = func(t, y)` with `y(t[0]) = y0`, for a function written in Torch.

    The call is torchdiffeq's. Gradients, of any order, reach `y0`, `t`, the parameters
    of any `nn.Module` that `func` calls, and the tensors that it closes over.

    Args:
        func: Returns the rate of change, shaped like `y0`.
        y0: A tensor, or a tuple or other pytree of tensors.
        t: The output times, sorted in either direction.
        rtol: The relative tolerance of an adaptive method.
        atol: Its absolute tolerance: one number, or one for each part of `y0`.
        method: `"tsit5"` (the default, which torchdiffeq's adaptive names also select),
            `"rodas5p"`, `"radau5"`, `"kvaerno5"`, `"implicit_euler"` or
            `"implicit_midpoint"`. Or, on a fixed grid and with torchdiffeq's numbers,
            `"euler"`, `"midpoint"`, `"heun2"`, `"heun3"` or `"rk4"`.
        options: `first_step`, `max_step`, `max_num_steps`, `jump_t`, `step_t` and
            `step_size`. On a fixed grid, `step_size`, `grid_constructor` and `interp`.
            Any other is refused.
        event_fn: If given, the call is `odeint_event` from `t[0]`, towards `t[1]`.
        **ours: Keywords of `implicit_ad.odeint`, such as `mass`, `adjoint` or `events`.
            An event's functions and `save` are written in Torch, and take `(t, y, args)`;
            `on_jump` takes `(i, t, y, args)`.

    Returns:
        The states, like `y0` with a leading axis over `t`.

    Example:
        ```python
        t = torch.tensor([0.0, 1.0])
        odeint(lambda t, y: -y, torch.tensor(1.0), t)  # 1, 0.3679
        ```
    """
    name, options = method_name(method), given(options)
    y0, t = _prepare(func, y0, t)
    if name in FORMULAS and event_fn is None:
        refuse_others(ours, (), f"The fixed-grid method {name!r}")
        return on_grid(func, y0, t, name, options, recompute=False)
    settings = keywords(name, rtol, atol, options)
    if ours.get("solver") is None:
        ours.pop("solver", None)
    elif method is None:
        refuse_others(options, ["jump_t", "step_t", "max_num_steps"], "A given `solver`")
        del settings["solver"]
    if twice := settings.keys() & ours.keys():
        raise ValueError(
            f"`{twice.pop()}` is given twice: as a keyword, and by `method` or `options`."
        )
    refuse_others(ours.keys() & {"dense"}, (), "`odeint`, which returns only the states,")
    return _in_jax(func, y0, t, event_fn, **settings, **ours)


@eager
def odeint_adjoint(
    func: Field,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Field | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: dict[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
    **ours: Any,
) -> Any:
    """`odeint` with `BacksolveAdjoint`, whose memory does not grow with the steps.

    The gradient is approximate, and only first-order reverse mode works. A backward
    solve that loses the trajectory raises. A fixed-grid method, or a solve with events,
    is differentiated exactly instead, from one stored state for each step.

    Args:
        func: As for `odeint`, as are the other arguments not listed here.
        adjoint_rtol: For the backward solve. By default `rtol`.
        adjoint_atol: For the backward solve. By default the smallest `atol`.
        adjoint_method: For the backward solve. By default `method`.
        adjoint_options: `norm="seminorm"`, `first_step`, `max_step`, `max_num_steps`
            or `step_size`.
        adjoint_params: The tensors in `func` that get gradients. By default all do.
    """
    if adjoint_params is not None:
        func = trains_only(func, list(adjoint_params))
    name, backward = method_name(method), given(adjoint_options)
    forward = {"rtol": rtol, "atol": atol, "method": method, "options": options}
    if name in FORMULAS or event_fn is not None or ours.get("events"):
        # Tolerances and norms for a backward solve are met by an exact gradient.
        changed = [k for k, v in backward.items() if given(options).get(k) != v]
        changed = [key for key in changed if key != "norm"]
        if adjoint_method is not None and method_name(adjoint_method) != name:
            changed.append("adjoint_method")
        refuse_others(changed, (), "A gradient that needs no backward solve")
        if name not in FORMULAS or event_fn is not None:
            return odeint(func, y0, t, event_fn=event_fn, **forward, **ours)
        refuse_others(ours, (), f"The fixed-grid method {name!r}")
        y0, t = _prepare(func, y0, t)
        return on_grid(func, y0, t, name, given(options), recompute=True)
    refuse_others(ours.keys() & {"adjoint"}, (), "`odeint_adjoint`, unlike `odeint`,")
    adjoint = backsolve(
        method_name(adjoint_method or method),
        rtol if adjoint_rtol is None else adjoint_rtol,
        atol if adjoint_atol is None else adjoint_atol,
        backward,
        inherit=all(x is None for x in (adjoint_rtol, adjoint_atol, adjoint_method)),
    )
    return odeint(func, y0, t, adjoint=adjoint, **forward, **ours)


@eager
def odeint_event(
    func: Field,
    y0: Any,
    t0: Any,
    *,
    event_fn: Field,
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """Solve from `t0` until an entry of `event_fn(t, y)` crosses zero.

    The time and the state of the event both carry derivatives. An entry that is zero at
    the start does not count. If nothing crosses zero, the call raises.

    Args:
        func: As for `odeint`.
        y0: As for `odeint`.
        t0: The starting time.
        event_fn: Returns a real tensor, whose first entry to cross zero ends the solve.
        reverse_time: Whether to go backwards from `t0`.
        odeint_interface: `odeint` or `odeint_adjoint`, to which `kwargs` go.

    Returns:
        The time of the event, and the states at the start and at the event, stacked.
    """
    start = _as_times(t0, as_state(y0, [])).reshape(1)
    onward = (1 + start.detach().abs()) * (-1 if reverse_time else 1)
    t = torch.cat([start, start.detach() + onward])
    return odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)


def _real_dtype(y: Any) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in split(y)[0]]).to_real()


def _as_times(t: Any, y0: Any) -> Tensor:
    if not (isinstance(t, Tensor) and t.is_floating_point()):
        t = torch.as_tensor(t, dtype=_real_dtype(y0))
    return t.to(common_device(split(y0)[0]))


def _prepare(func: Any, y0: Any, t: Any) -> tuple[Any, Tensor]:
    """Check the arguments, and return `y0` and `t` as tensors on one device."""
    if not callable(func):
        raise TypeError(f"`func` must be a function, but is a {type(func).__name__}.")
    hooks = [f"callback_{name}" for name in ("step", "accept_step", "reject_step")]
    hooks += [f"{name}_adjoint" for name in hooks]
    refuse_others([name for name in hooks if hasattr(func, name)], (), "`func`")
    y0 = as_state(y0, [t] if isinstance(t, Tensor) else [])
    if any_autocast():
        y0 = jax.tree.map(widen, y0)
    t = _as_times(t, y0)
    if t.ndim != 1 or len(t) == 0:
        raise ValueError(
            f"`t` must be one-dimensional times, but has shape {tuple(t.shape)}."
        )
    return y0, t


def _in_jax(
    func: Field,
    y0: Any,
    t: Tensor,
    event_fn: Field | None,
    events: Any = (),
    args: Any = None,
    **options: Any,
) -> Any:
    if event_fn is not None and len(t) != 2:
        raise ValueError(f"With `event_fn`, `t` must hold two times, but holds {len(t)}.")
    start = torch.as_tensor(options.get("t0", t[0])).to(t.device, _real_dtype(y0))
    closures = [Closure(func, (start, y0), like_state)]
    tensors, outline = split(args)

    def number(fn: Any, finish: Any = lambda result, t, y: result, *index: Tensor) -> int:
        def bound(*inputs: Any) -> Any:
            return fn(*inputs, outline.unflatten(swapped(tensors)))

        checked = lambda result, *inputs: finish(result, *inputs[-2:])
        closures.append(Closure(bound, (*index, start, y0), checked))
        return len(closures) - 1

    if options.get("on_jump") is not None:
        like_jump = functools.partial(like_state, source="`on_jump`")
        first = torch.zeros((), dtype=torch.int32, device=t.device)
        options["on_jump"] = number(options["on_jump"], like_jump, first)
    if options.get("save") is not None:
        refuse_others(["save"] * (event_fn is not None), (), "A solve with `event_fn`")
        options["save"] = number(options["save"])
    like_reset = functools.partial(like_state, source="An event's `reset`")
    numbered = [
        dataclasses.replace(
            event,
            condition=number(event.condition),
            reset=event.reset and number(event.reset, like_reset),
        )
        for event in ([events] if isinstance(events, iad.Event) else events)
    ]
    if event_fn is None:
        return solve(_STATES, closures, y0, t, numbered, **options)
    number(lambda t, y, _: event_fn(t, y).reshape(-1))
    found, event_t, states = solve(_UNTIL_EVENT, closures, y0, t, numbered, **options)
    if options.get("throw", True) and not found:
        raise RuntimeError("`event_fn` never crossed zero, so there was no event.")
    return event_t, states


def _solution(
    callbacks: list[Callback], y0: Any, t: Any, events: list[Any], **options: Any
) -> iad.Solution:
    """The solve, where a function may be named by its place in `callbacks`."""

    def function(fn: Any) -> Any:
        return (lambda *xs: xs[-1][fn](*xs[:-1])) if isinstance(fn, int) else fn

    events = [
        dataclasses.replace(e, condition=function(e.condition), reset=function(e.reset))
        for e in events
    ]
    options |= {k: function(options.get(k)) for k in ("on_jump", "save")}
    return iad.odeint(function(0), y0, t, callbacks, events=events, **options)


def _until_event(
    callbacks: list[Callback], y0: Any, t: Any, events: list[Any], **options: Any
) -> tuple[Any, Any, Any]:
    crossings = [
        iad.Event(lambda t, y, fns, i=i: fns[-1](t, y)[i])
        for i in range(callbacks[-1].result.size)
    ]
    solver = options["solver"]
    if solver.dt is None and solver.dt0 is None:  # it must not be a share of the horizon
        options["solver"] = dataclasses.replace(solver, dt0=_FIRST_STEP)
    end = jnp.where(t[1] < t[0], -_HORIZON, _HORIZON).astype(t.dtype)
    span = jnp.stack([t[0], end])
    solution = _solution(callbacks, y0, span, events + crossings, **options)
    event = solution.event
    assert event is not None
    states = jax.tree.map(lambda ys, y: jnp.stack([ys[0], y]), solution.value, event.y)
    return event.index >= 0, event.t.astype(t.dtype), states


_STATES = export(lambda *args, **options: _solution(*args, **options).value)
_UNTIL_EVENT = export(_until_event)
