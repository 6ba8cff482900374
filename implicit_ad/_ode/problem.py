"""An initial value problem in flat vectors, and the transition that each step makes.

Everything here is differentiable. The loop makes the decisions (how far to step, whether
an event fires) and a derivative replays them through the same functions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._compile.trees import blank, rows_like, stop_gradient, take
from .._core.failure import OnFailure
from .._core.layout import Layout
from .._core.results import Code, first_failure
from .._core.vectors import Count, Flag, Scalar, Vector, all_finite, noise
from .constraints import Constraints
from .controller import Controller, smallest_step
from .delays.excerpt import Excerpt
from .delays.lags import Lags, Pieces
from .delays.past import Reading, Stencil
from .discontinuities.conditions import Conditions
from .discontinuities.events import EventLog, FlatEvent
from .discontinuities.frozen import Keep, Modes, Switches
from .discontinuities.jumps import OnJump
from .equation import Equation
from .inputs import Limits
from .norms import JITTER
from .segment import Segment
from .steppers.base import AbstractStepper, Step
from .steppers.switching import AutoSwitch
from .stochastic.watched import Watched


class Node(eqx.Module):
    """All that passes from one step to the next. It has `passed` so many jumps, and its
    `origin` is the time of the last discontinuity."""

    t: Scalar
    y: Vector
    state: PyTree
    log: EventLog | None
    constraint_code: Int[Array, ""] | None
    modes: Modes | None = None
    passed: Count | None = None
    origin: Scalar | None = None

    @property
    def code(self) -> Int[Array, ""]:
        return jnp.int32(0) if self.constraint_code is None else self.constraint_code


class Decision(eqx.Module):
    """What the loop chose for one step to `t1`.

    It is `cut` short where an `event` fires, a `switch` flips or a delayed time passes
    the `bound` of its piece; each is -1 if none does. Any other cut is at a jump that was
    due as it started. An event, a flip or a passage that is not `rooted` happens as the
    step starts too. An event's condition or a switch's argument is `rising` or falling
    there. `modes` hold after the step, and `pieces` during it. It is `stiff` if the
    stepper has a choice, and is to be implicit.
    """

    t1: Scalar
    cut: Scalar | None = None
    event: Count | None = None
    switch: Count | None = None
    rooted: Flag | None = None
    rising: Flag | None = None
    modes: Modes | None = None
    stiff: Flag | None = None
    bound: Count | None = None
    pieces: Pieces | None = None

    @property
    def _causes(self) -> dict[str, Count]:
        causes = {"event": self.event, "switch": self.switch, "bound": self.bound}
        return {name: index for name, index in causes.items() if index is not None}

    @property
    def end(self) -> Scalar:
        return self.t1 if self.cut is None else self.cut

    @property
    def uneventful(self) -> Any:
        """Whether no event, switch or breaking point cuts it."""
        return jnp.array([index < 0 for index in self._causes.values()], bool).all()

    def passing(self, t1: Scalar) -> "Decision":
        """One of the same shape, for a step to `t1` in which nothing happens."""
        none: dict = dict.fromkeys(self._causes, jnp.int32(-1))
        return dataclasses.replace(
            self, t1=t1, cut=None if self.cut is None else t1, **none
        )


class Save(eqx.Module):
    """The user's `save`, from and to flat vectors, and the `layout` of its results."""

    fn: Callable[[Scalar, Vector], Vector]
    layout: Layout = eqx.field(static=True)


def output(save: Save | None, t: Scalar, y: Vector) -> Vector:
    return y if save is None else save.fn(t, y)


class Problem(eqx.Module):
    """A solve of `odeint`, with the state as a flat real vector.

    Attributes:
        equation: `equation.field(t, y)` and `equation.mass_product(v)`.
        stepper: The solver.
        y0: The state at `t0`.
        t0: The start.
        ts: The output times.
    """

    equation: Equation
    stepper: AbstractStepper
    y0: Vector
    t0: Scalar
    ts: Float[Array, " times"]
    direction: Scalar
    controller: Controller
    code: Int[Array, ""]
    max_steps: int = eqx.field(static=True)
    on_failure: OnFailure = eqx.field(static=True)
    jumps: Float[Array, " jumps"] | None = None
    events: tuple[FlatEvent, ...] = ()
    constraints: Constraints | None = None
    on_jump: OnJump | None = None
    save: Save | None = None
    limits: Limits | None = None
    lags: Lags | None = None
    dense: bool = eqx.field(static=True, default=False)
    steady: bool = eqx.field(static=True, default=False)
    progress: bool = eqx.field(static=True, default=False)
    # Every switch in the field. Steps are cut at just those of `equation.switches`.
    switches: Switches | None = eqx.field(static=True, default=None)
    # They are those of this function, if an equation of several terms has any.
    watched: Watched | None = None
    # The solve notes the jumps at these switches, which its derivative has no term for,
    # and looks for others in any part of the field that is `unread`.
    unserved: Switches | None = eqx.field(static=True, default=None)
    unread: bool = eqx.field(static=True, default=False)
    # Whether a kink counts as such a jump, as it does from the second order on.
    curved: bool = eqx.field(static=True, default=False)
    # The order of the derivative that is being taken, and which of `floats(self)` move.
    order: int = eqx.field(static=True, default=0)
    moving: tuple[int, ...] = eqx.field(static=True, default=())
    # If no time has a derivative, the field is not differentiated in time either.
    timed: bool = eqx.field(static=True, default=True)
    # Whether a restart holds the time fixed, and has a first derivative only.
    saltates: bool = eqx.field(static=True, default=False)

    def start(self) -> Node:
        log = EventLog.empty(self.events, self.t0, self.y0) if self.events else None
        node = self.restarted(Node(self.t0, self.y0, None, log, None))
        if self.on_jump is not None and self.jumps is not None:
            passed = self.before(self.jumps, self.t0).sum(dtype=jnp.int32)
            node = dataclasses.replace(node, passed=passed)
        if self.equation.switches is not None:
            node = dataclasses.replace(node, modes=self.modes_at(node))
        return dataclasses.replace(node, origin=node.t) if self._finds_cuts else node

    @property
    def _finds_cuts(self) -> bool:
        """Whether its field has discontinuities whose times the solve must find."""
        return self.equation.switches is not None or self.lags is not None

    def reading(self, stencil: Stencil, reading: Reading, t: Scalar) -> "Problem":
        """Itself for one step from `t`, with what that reads of the past."""
        assert self.lags is not None
        bounds = jnp.where(stencil.fresh, t, reading.bounds)
        problem = self.with_excerpt(stencil.excerpt(reading, self.lags, self.t0))
        return dataclasses.replace(
            problem, lags=dataclasses.replace(self.lags, bounds=bounds)
        )

    def with_excerpt(self, excerpt: Excerpt) -> "Problem":
        return dataclasses.replace(self, equation=excerpt.given_to(self.equation))

    def modes_at(self, node: Node) -> Modes:
        switches = self.equation.switches
        assert switches is not None
        zeros = jnp.zeros(switches.size, node.t.dtype)
        equation = self.equation_after(node.t, zeros.astype(switches.dtype))
        equation, t, y = stop_gradient((equation, node.t, node.y))
        return equation.read(t, y, Keep(zeros, zeros - 1)).used

    @property
    def chooses_stepper(self) -> bool:
        plain = self.equation.adaptive and self.equation.mass is None
        return plain and isinstance(self.stepper, AutoSwitch)

    @property
    def cuts_steps(self) -> bool:
        """Whether they end on the field's switches."""
        return self.equation.adaptive and self.equation.diffusion is None

    def as_watched(self) -> "Problem":
        """Itself, with the function that has its `switches` for a field."""
        if self.watched is None:
            return self
        equation = self.watched.within(self.equation)
        return dataclasses.replace(self, equation=equation, watched=None)

    def with_equation(self, **changes: Any) -> "Problem":
        equation = dataclasses.replace(self.equation, **changes)
        return dataclasses.replace(self, equation=equation)

    def undecided(self, node: Node) -> Decision:
        """A decision of the right shape."""
        none, modes = jnp.int32(-1), node.modes
        cut = node.t if self.events or self._finds_cuts or self.on_jump else None
        return Decision(
            t1=node.t,
            cut=cut,
            event=none if self.events else None,
            switch=None if modes is None else none,
            rooted=jnp.array(False) if self._finds_cuts else None,
            rising=jnp.array(False) if self.events or modes is not None else None,
            modes=modes,
            stiff=jnp.array(False) if self.chooses_stepper else None,
            bound=None if self.lags is None else none,
            pieces=Pieces.at_start(self.lags.count) if self.lags else None,
        )

    @property
    def error_rows(self) -> int:
        """How many `errors` a step has."""
        return 2 + (self.lags.count if self.lags else 0)

    def blank_outputs(self, count: int) -> Array:
        return rows_like(blank(lambda: output(self.save, self.t0, self.y0)), count)

    @property
    def jumps_move_state(self) -> bool:
        """If so, the last output sees a jump at its time, as any other does."""
        return self.constraints is not None or self.on_jump is not None

    def next_jump(self, node: Node) -> Scalar:
        """The first that `on_jump` has not been called for, or infinity."""
        assert self.jumps is not None
        far = stop_gradient(self.direction * jnp.inf)
        return take(jnp.append(self.jumps, far), node.passed)

    def since_disturbed(self, t: Scalar) -> Scalar:
        """The time since the start, or since the last call of `on_jump`."""
        last = self.t0 if self.on_jump is None else self._jumps_around(t)[0]
        return jnp.minimum(abs(t - self.t0), abs(t - last))

    def resolves(self, t: Scalar, size: Scalar) -> Flag:
        """Whether a step of this `size` near `t` is well above the precision of times."""
        end = t if self.steady else self.ts[-1]
        return size > 16 * smallest_step(abs(self.t0) + abs(end))

    def before(self, a: Array, b: Array) -> Array:
        return self.direction * a < self.direction * b

    def next_stop(self, t: Scalar) -> Scalar:
        """The next time that a step must not cross: a jump, or the end."""
        end = self.ts[-1]
        if self.jumps is None:
            return end
        jump = self._jumps_around(t)[1]
        tie = (jump == end) & self.jumps_move_state
        return jnp.where(self.before(jump, end) | tie, jump, end)

    def equation_after(self, t: Scalar, modes: Modes | None = None) -> Equation:
        """The equation from `t` up to the next jump."""
        if self.jumps is None:
            return dataclasses.replace(self.equation, modes=modes)
        ends = stop_gradient(jnp.stack(self._jumps_around(t)))
        low, high, info = ends.min(), ends.max(), jnp.finfo(t.dtype)
        # Close to a jump at zero, a power of the time since then would underflow.
        least = info.eps**1.5 * stop_gradient(abs(self.ts[-1] - self.t0)) + info.tiny
        margin = lambda x: jnp.where(jnp.isinf(x), 0, 2 * info.eps * abs(x) + least)
        window = low + margin(low), high - margin(high)
        return dataclasses.replace(self.equation, window=window, modes=modes)

    def conditions(self, node: Node) -> Conditions:
        """The events', for a step from `node`."""
        return Conditions(self.events, self.equation_after(node.t, node.modes))

    def _jumps_around(self, t: Scalar) -> tuple[Scalar, Scalar]:
        assert self.jumps is not None
        far = stop_gradient(self.direction * jnp.inf)[None]
        padded = jnp.concatenate([-far, self.jumps, far])
        passed = jnp.sum(~self.before(t, self.jumps))
        return take(padded, passed), take(padded, passed + 1)

    def attempt(self, node: Node, t1: Scalar, stiff: Flag | None) -> tuple[Step, Segment]:
        """Step from `node` to `t1`, which has no derivative unless it is a stop. Fixed
        steps keep their length, and so move with the time from which they count."""
        t = node.t if self.timed else stop_gradient(node.t)
        if self.timed:
            stop, shift = self.next_stop(t), t - stop_gradient(t)
            anchors = self.saltates or self.lags is not None
            follows = (t1 == stop) & ~(self.is_jump(stop) & anchors)
            t1 = jnp.where(follows, stop, t1 if self.equation.adaptive else t1 + shift)
        dt = (t1 - t).astype(node.y.dtype)
        equation = dataclasses.replace(self.equation_after(t, node.modes), stiff=stiff)
        # What a stepper remembers is of the last step's field, which read another
        # excerpt.
        state = node.state if self.lags is None else self.initialised(node).state
        step = take_step(self.stepper, equation, t, node.y, dt, state)
        segment = Segment(t, t1, step.interpolant)
        if self.lags is not None:
            within = self.lags.stay_within(equation, segment, node.y.dtype)
            step = dataclasses.replace(step, ok=step.ok & within)
        return step, segment

    def errors(
        self, node: Node, step: Step, segment: Segment, decision: Decision
    ) -> Float[Array, "rows n"]:
        """A step's error at its end; inside it, if anything reads it there; and in each
        delayed state that it has read."""
        own = self._own_errors(step, segment, decision)
        if self.lags is None or decision.pieces is None:
            return own
        equation = self.equation_after(segment.t0, node.modes)
        read = self.lags.errors(equation, segment, decision.end, decision.pieces)
        return jnp.concatenate([own, read])

    def _own_errors(self, step: Step, segment: Segment, decision: Decision) -> Array:
        assert step.error is not None
        if step.interpolation_error is None:
            return jnp.stack([step.error, jnp.zeros_like(step.error)])
        read: Any = True
        if not (self.dense or self.events or self.lags):
            inside = self.before(segment.t0, self.ts) & self.before(self.ts, segment.t1)
            read = inside.any() | ~decision.uneventful
        if self.on_jump is not None:  # Its slope is the derivative in a dose's time.
            read |= jnp.any((self.jumps == segment.t0) | (self.jumps == segment.t1))
        return jnp.stack([step.error, jnp.where(read, step.interpolation_error, 0)])

    def jittered(self, node: Node, t1: Scalar, sign: Array) -> Node:
        """`node`, moved by a few rounding errors unless `sign` is zero."""
        t, y = stop_gradient(node.t), node.y
        shift = JITTER * float(jnp.finfo(t.dtype).eps) * (abs(t) + abs(t1))
        shift = self.direction * jnp.minimum(shift, abs(t1 - t) / JITTER)
        factor = 1 + JITTER * self.equation.eps * sign.astype(y.dtype) * noise(y, 0)
        moved = node.t + stop_gradient(jnp.where(sign == 0, 0, shift))
        return dataclasses.replace(node, t=moved, y=y * factor)

    def covers(self, decision: Decision, t: Scalar) -> Flag:
        """Whether a step reaches the output time `t`. One at a jump or a reset is left to
        the next step, and so sees the state after it."""
        end = decision.end
        return self.before(t, end) | ((t == end) & ~self.restarts(end, decision))

    def restarts(self, t: Scalar, decision: Decision) -> Flag:
        """Whether the state or its field may have changed abruptly on arriving at `t`."""
        restart = self.is_jump(t)
        if decision.event is not None:
            resets = jnp.array([e.reset is not None for e in self.events])
            restart = jnp.where(decision.event >= 0, resets[decision.event], restart)
        for index in decision.switch, decision.bound:
            restart = restart if index is None else restart | (index >= 0)
        return restart

    def level(self, t: Scalar, decision: Decision) -> Count:
        """Which derivative of the state may jump on arriving at `t`, for any cause but a
        breaking point. If none does, it is a large number."""
        smooth = jnp.iinfo(jnp.int32).max
        level = jnp.where(self.restarts(t, decision), 1, jnp.int32(smooth))
        resets: Any = self.on_jump is not None and self.is_jump(t) & decision.uneventful
        if decision.event is not None:
            resets |= decision.event >= 0
        return jnp.where(resets, 0, level)

    def is_jump(self, t: Scalar) -> Flag:
        if self.jumps is None:
            return jnp.array(False)
        return (self.jumps == t).any() & ((t != self.ts[-1]) | self.jumps_move_state)

    def restarted(self, node: Node) -> Node:
        if self.constraints is not None:
            y, code = self.constraints.satisfy(*self._at(node))
            node = dataclasses.replace(node, y=y, constraint_code=code)
        return self.initialised(node)

    def initialised(self, node: Node) -> Node:
        """`node`, where the stepper has no memory of earlier steps."""
        # Loops need exact types, and a user's state may hold Python numbers.
        strong = lambda x: jnp.asarray(x, jnp.result_type(x))
        state = jax.tree.map(strong, self.stepper.init(*self._at(node)))
        return dataclasses.replace(node, state=state)

    def _at(self, node: Node) -> tuple[Equation, Scalar, Vector]:
        t = node.t if self.timed else stop_gradient(node.t)
        return self.equation_after(t, node.modes), t, node.y

    def check_start(self, node: Node) -> Int[Array, ""]:
        slope = self.equation_after(node.t).field(node.t, node.y)
        finite = all_finite(self.y0) & all_finite(slope)
        return first_failure(
            (self.code != Code.success, self.code),
            *self.check_delays(node, jnp.int32(0)),
            (~finite, Code.ode_nonfinite_start),
            (node.code != Code.success, node.code),
        )

    def check_delays(self, node: Node, steps: Count) -> list[tuple[Flag, Code]]:
        if self.lags is None:
            return []
        equation, span = self.equation_after(node.t, node.modes), self.ts[-1] - self.t0
        valid = self.lags.are_valid(equation, node.t, node.y, span, steps)
        return [(~valid & all_finite(node.y), Code.bad_delay)]


@eqx.filter_jit
def take_step(
    stepper: AbstractStepper,
    equation: Equation,
    t: Scalar,
    y: Vector,
    dt: Scalar,
    state: PyTree,
) -> Step:
    """Under jit, so that the solve and all its derivatives share one trace."""
    step = stepper.step(equation, t, y, dt, state)
    if not isinstance(step, Step):
        raise TypeError(f"`{type(stepper).__name__}.step` must return a `Step`.")
    if step.error is None and equation.adaptive:
        raise ValueError(
            f"`{type(stepper).__name__}` gives no error estimate, so it needs a fixed "
            "step: pass `dt`."
        )
    return jax.tree.map(jnp.asarray, step)
