"""From the user's functions and pytrees to an `Equation` in flat vectors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._analysis.formulas.reading import with_formulas
from .._analysis.signals import find_signals
from .._analysis.switches.finding import find_switches
from .._analysis.transitions import find_transitions
from .._compile.context import cannot_tighten, quiet
from .._compile.tracing import Traced, trace
from .._compile.trees import weakly
from .._compile.unstable import eval_jaxpr
from .._core.layout import Layout, as_arrays, promote
from .._core.mistakes import calling, wrong_kind
from .._core.modes import with_every_mode
from .._core.results import Code, first_failure
from .._core.tolerance import Tolerance
from .._core.vectors import Scalar, Vector
from .._linear.backend import System
from .._linear.choice import choose
from .constraints import Constraints
from .controller import Controller
from .discontinuities.conditions import marked
from .discontinuities.events import Event, FlatEvent
from .discontinuities.frozen import Switches
from .discontinuities.jumps import OnJump
from .equation import Equation
from .mass import apply, flat_mass, invert
from .problem import Save
from .steppers.base import AbstractStepper
from .steppers.switching import AutoSwitch
from .transitions import reader


class Start(NamedTuple):
    """The first time and state, as wide as the field makes them."""

    t: Scalar
    y: Vector
    layout: Layout

    @classmethod
    def of(cls, field: Callable, name: str, t0: Array, y0: PyTree, args: Any) -> "Start":
        with quiet(True), calling(field, name, "t", "y", "args"):
            slope = lambda y: as_numbers(field(weak_time(t0), y, args))
            y0 = promote(as_arrays(y0, "y0"), slope, to_complex=True)
        layout = Layout.of(y0)
        y = layout.flatten(y0)
        t = t0.astype(max(t0.dtype, y.dtype, key=lambda dtype: dtype.itemsize))
        return cls(t, y, layout)


def checked_stepper(solver: Any) -> AbstractStepper:
    solver = AutoSwitch() if solver is None else solver
    if not isinstance(solver, AbstractStepper):
        wanted = "a stepper of implicit_ad, such as `iad.Tsit5()`"
        raise wrong_kind("solver", wanted, solver)
    return solver


@dataclasses.dataclass(frozen=True)
class Setup:
    """What every solve of a differential equation, and `ODEStep`, starts from."""

    equation: Equation
    stepper: AbstractStepper
    controller: Controller
    layout: Layout
    t0: Scalar
    y0: Vector
    args: PyTree
    code: Int[Array, ""]

    @classmethod
    def of(
        cls,
        field: Callable,
        t0: Array,
        y0: PyTree,
        args: PyTree,
        solver: AbstractStepper | None,
        mass: PyTree,
        stochastic: bool = False,
        **options: Any,
    ) -> "Setup":
        solver, name = checked_stepper(solver), "drift" if stochastic else "field"
        start = Start.of(field, name, t0, y0, args)
        fn = _trace_state(field, name, args, start.layout, start.t)
        return cls.of_traced(
            fn, start, args, solver, mass, stochastic=stochastic, **options
        )

    @classmethod
    def of_traced(
        cls,
        fn: Traced,
        start: Start,
        args: PyTree,
        solver: AbstractStepper,
        mass: PyTree,
        needs_backend: bool = False,
        controlled: bool = True,
        stochastic: bool = False,
        delays: int = 0,
    ) -> "Setup":
        """`fn` gives so many `delays` after its slope."""
        t, y, layout = start
        tolerance = Tolerance.of(solver, layout, solver._default_tolerances)
        controller = Controller.of(solver, t.dtype)
        adaptive = controlled and solver.dt is None
        if not controlled:
            cannot_tighten("No tolerance controls an `ODEStep`. Check with `odeint`.")
        if solver.dt is not None and not stochastic:
            cannot_tighten(
                "A solve has a fixed `dt`, which no tolerance controls. Leave `dt` out, "
                "or compare with a smaller one yourself."
            )
        settings: dict = {"adaptive": adaptive, "layout": layout, "trailing": delays}
        equation = Equation(fn, tolerance, None, flat_mass(mass, layout), **settings)
        regular: Any = True
        if equation.mass is not None and solver.implicit:
            regular = jnp.isfinite(equation.mass).all()
            if equation.adaptive and not solver._damps_constraints:
                regular = invert(equation.mass)[1]
        elif equation.mass is not None:
            inverse, regular = invert(equation.mass)
            equation = dataclasses.replace(equation, mass=None, inverse_mass=inverse)
        if solver.implicit or needs_backend:
            equation = with_backend(equation, solver.linear_solver, t, y, layout, args)
        code = first_failure(
            (~(tolerance.valid & controller.valid), Code.bad_settings),
            (jnp.logical_not(regular), Code.bad_mass),
        )
        stepper = without_linear_solver(solver)
        return cls(equation, stepper, controller, layout, t, y, args, code)

    def constraints(self) -> Constraints | None:
        if self.equation.mass is None:
            return None
        return Constraints.of(self.equation, self.t0, self.y0)

    def switches(self) -> Switches:
        return switches_of(self.equation.fn)

    def for_loop(self, interpolates: bool) -> Equation:
        """The equation, with the switches at which its steps end. Fixed ones never do."""
        switches = self.switches()
        cuts = switches.for_order(1) if self.equation.adaptive else None
        interpolates |= bool(switches.sites) or switches.findings.unread
        interpolates |= reader(self.equation) is not None
        return dataclasses.replace(
            self.equation, switches=cuts, interpolates=interpolates
        )

    def resolving(self, events: tuple[FlatEvent, ...]) -> "Setup":
        """Itself, with a field that also reads each condition that has switches, inputs
        or transitions of its own. So no step passes over those either, and `Conditions`
        can freeze them."""
        if not self.equation.adaptive:
            return self
        rough = {
            i: e.condition for i, e in enumerate(events) if _has_features(e.condition)
        }
        if not rough:
            return self

        def both(params: tuple, *inputs: Array) -> Vector:
            (never, fns), (*consts, t, y) = params, inputs
            conditions = [
                marked(i, functools.partial(as_written, fn, t, y))
                for i, fn in fns.items()
            ]
            slope = as_written(field.with_consts(consts), t, y)
            # Irrational weights, so that no two jumps cancel.
            total = sum(x * math.sqrt(i + math.pi) for i, x in enumerate(conditions))
            unused = jax.lax.stop_gradient(jnp.asarray(total, slope.dtype))
            return slope + jnp.where(never, unused, 0)

        field, params = self.equation.fn, (jnp.array(False), rough)
        fn = trace_with(both, params, field.consts, self.t0, self.y0)
        return dataclasses.replace(
            self, equation=dataclasses.replace(self.equation, fn=fn)
        )

    def on_jump(self, fn: Callable | None, count: int) -> OnJump | None:
        if fn is None:
            return None
        at = self.args, self.layout, self.t0, jnp.int32(0)
        return OnJump.of(_trace_state(fn, "on_jump", *at), count)

    def save(self, fn: Callable | None) -> Save | None:
        if fn is None:
            return None
        layouts = []

        def flat(params: tuple, t: Scalar, y: Vector) -> Vector:
            out = params[0](weak_time(t), self.layout.unflatten(y), params[1])
            out = as_arrays(out, "save(t, y, args)")
            layouts.append(Layout.of(out))
            return layouts[0].flatten(out)

        with quiet(True), calling(fn, "save", "t", "y", "args"):
            traced = trace(flat, (fn, self.args), self.t0, self.y0)
        return Save(with_formulas(with_every_mode(traced.pinned())), layouts[0])

    def events(self, events: Event | Sequence[Event]) -> tuple[FlatEvent, ...]:
        events = (events,) if isinstance(events, Event) else tuple(events or ())
        if not all(isinstance(event, Event) for event in events):
            raise TypeError("`events` must be a sequence of `Event(condition, ...)`.")
        return tuple(map(self._event, events))

    def _event(self, event: Event) -> FlatEvent:
        def condition(params: tuple, t: Scalar, y: Vector) -> Scalar:
            value = jnp.asarray(
                params[0](weak_time(t), self.layout.unflatten(y), params[1])
            )
            if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
                raise ValueError(
                    "An event's `condition` must return one real number that crosses "
                    f"zero, but returns {value.dtype} of shape {value.shape}."
                )
            return value.reshape(()).astype(t.dtype)

        with quiet(True), calling(event.condition, "condition", "t", "y", "args"):
            traced = trace(condition, (event.condition, self.args), self.t0, self.y0)
        reset = event.reset and _trace_state(
            event.reset, "reset", self.args, self.layout, self.t0
        )
        fn = with_every_mode(traced.pinned())
        return FlatEvent(fn, reset, event.direction, event.record, _may_jump(fn))


def _has_features(fn: Any) -> bool:
    program = fn.program
    return bool(
        find_switches(program).sites or find_signals(program) or find_transitions(program)
    )


def _may_jump(fn: Traced) -> bool:
    return find_switches(fn.program).may_jump or bool(find_transitions(fn.program))


def switches_of(fn: Traced) -> Switches:
    findings = find_switches(fn.program)
    return Switches(fn.program, findings.sites, findings)


def with_backend(
    equation: Equation, solver: Any, t: Scalar, y: Vector, layout: Layout, args: PyTree
) -> Equation:
    def pattern(y: Vector) -> Vector:
        slope = equation.field(t, y)
        return slope if equation.mass is None else slope + apply(equation.mass, y)

    shrinks = equation.adaptive and equation.mass is None
    system = System(pattern, y, layout, args, stepper=True, shrinks=shrinks)
    return dataclasses.replace(equation, backend=choose(solver, system))


def without_linear_solver(stepper: AbstractStepper) -> AbstractStepper:
    """Its backend has taken over, and it may hold what jit cannot hash."""
    if stepper.linear_solver is None:
        return stepper
    return eqx.tree_at(lambda s: s.linear_solver, stepper, None)


def _trace_state(
    fn: Callable, name: str, args: PyTree, layout: Layout, t: Scalar, *index: Array
) -> Traced:
    """`fn(*index, t, y, args)`, which returns something like `y`, in flat vectors."""

    def flat(params: tuple, *inputs: Array) -> Vector:
        *index, t, y = inputs
        out = params[0](*index, weak_time(t), layout.unflatten(y), params[1])
        return flat_like_state(out, layout, name)

    # An inner solve that fails at a trial step must only reject that step.
    with quiet(True), calling(fn, name, *"i" * len(index), "t", "y", "args"):
        y = jnp.zeros(layout.size, layout.dtype)
        return trace_with(flat, (fn, args), (), *index, t, y)


def trace_with(fn: Callable, params: PyTree, last: Sequence, *inputs: Array) -> Traced:
    """`fn(params, *last, *inputs)` as a field, whose constants end with `last`."""
    traced = trace(fn, params, *last, *inputs).pinned()
    return with_formulas(with_every_mode(traced.with_consts([*traced.consts, *last])))


def as_written(fn: Traced, t: Scalar, y: Vector) -> Array:
    """`fn(t, y)` with its own operations and rules, for a program that is to be read."""
    return eval_jaxpr(fn.program.written, (), *fn.consts, t, y)[0]


def flat_like_state(out: PyTree, layout: Layout, name: str, like: str = "y0") -> Vector:
    found = jax.tree.structure(out), tuple(map(jnp.shape, jax.tree.leaves(out)))
    if found != (layout.treedef, layout.shapes):
        raise ValueError(
            f"`{name}` must return the structure and shapes of `{like}`, "
            f"{layout.describe()}, but returns {eqx.tree_pformat(out)}."
        )
    return layout.flatten(out)


def as_numbers(out: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array_like(x) else x, out)


def weak_time(t: Scalar) -> Scalar:
    """The time keeps its own precision without widening the state, as a Python float."""
    return weakly(t) if t.dtype == jnp.result_type(float) else t
