"""An initial value problem in flat vectors, and the transition that each step makes.

Everything here is differentiable. The loop makes the decisions (how far to step, whether
an event fires) and a derivative replays them through the same functions.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._compile.trees import stop_gradient
from .._core.failure import OnFailure
from .._core.results import Code, first_failure
from .._core.vectors import Flag, Scalar, Vector, all_finite
from .constraints import Constraints
from .controller import Controller
from .equation import Equation
from .events import EventLog, Firing, FlatEvent, fire
from .segment import Segment
from .steppers.base import AbstractStepper, Step


class Node(eqx.Module):
    """All that passes from one step to the next."""

    t: Scalar
    y: Vector
    state: PyTree
    log: EventLog | None
    constraint_code: Int[Array, ""] | None

    @property
    def code(self) -> Int[Array, ""]:
        return jnp.int32(0) if self.constraint_code is None else self.constraint_code


class Decision(eqx.Module):
    """What the loop chose for one step."""

    t1: Scalar
    firing: Firing | None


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
    dense: bool = eqx.field(static=True, default=False)
    steady: bool = eqx.field(static=True, default=False)
    progress: bool = eqx.field(static=True, default=False)
    # If no time has a derivative, the field is not differentiated in time either.
    timed: bool = eqx.field(static=True, default=True)

    def start(self) -> Node:
        log = EventLog.empty(self.events, self.t0, self.y0) if self.events else None
        return self._restart(Node(self.t0, self.y0, None, log, None))

    def before(self, a: Array, b: Array) -> Array:
        return self.direction * a < self.direction * b

    def next_stop(self, t: Scalar) -> Scalar:
        """The next time that a step must not cross: a jump, or the end."""
        end = self.ts[-1]
        if self.jumps is None:
            return end
        jump = self._jumps_around(t)[1]
        # The algebraic variables at the end are those after a jump there.
        tie = (jump == end) & (self.constraints is not None)
        return jnp.where(self.before(jump, end) | tie, jump, end)

    def equation_after(self, t: Scalar) -> Equation:
        """The equation from `t` up to the next jump."""
        if self.jumps is None:
            return self.equation
        ends = stop_gradient(jnp.stack(self._jumps_around(t)))
        low, high, info = ends.min(), ends.max(), jnp.finfo(t.dtype)
        margin = lambda x: jnp.where(jnp.isinf(x), 0, 2 * info.eps * abs(x) + info.tiny)
        window = low + margin(low), high - margin(high)
        return dataclasses.replace(self.equation, window=window)

    def _jumps_around(self, t: Scalar) -> tuple[Scalar, Scalar]:
        assert self.jumps is not None
        far = stop_gradient(self.direction * jnp.inf)[None]
        padded = jnp.concatenate([-far, self.jumps, far])
        passed = jnp.sum(~self.before(t, self.jumps))
        return padded[passed], padded[passed + 1]

    def attempt(self, node: Node, t1: Scalar) -> tuple[Step, Segment]:
        """Step from `node` to `t1`. The length has no derivative, unless the step ends
        at a stop, which it then follows."""
        t = node.t if self.timed else stop_gradient(node.t)
        if self.timed:
            stop = self.next_stop(t)
            t1 = jnp.where(t1 == stop, stop, t1 + (t - stop_gradient(t)))
        dt = (t1 - t).astype(node.y.dtype)
        step = take_step(self.stepper, self.equation_after(t), t, node.y, dt, node.state)
        return step, Segment(t, t1, step.interpolant)

    def conclude(
        self, node: Node, step: Step, segment: Segment, firing: Firing | None
    ) -> Node:
        """The node after a step, after any event in it and any jump at its end."""
        node = Node(segment.t1, step.y, step.state, node.log, node.constraint_code)
        if firing is not None:

            def handle(node: Node) -> Node:
                assert node.log is not None
                t, y, log = fire(self.events, segment, firing, node.log)
                return Node(t, y, node.state, log, node.constraint_code)

            node = _only_if(firing.index >= 0, handle, node)
        if firing is None and self.jumps is None:
            return node
        return _only_if(self.restarts(node.t, firing), self._restart, node)

    def restarts(self, t: Scalar, firing: Firing | None) -> Flag:
        """Whether the state may have changed abruptly on arriving at `t`."""
        restart = jnp.array(False)
        if self.jumps is not None:
            matters = (t != self.ts[-1]) | (self.constraints is not None)
            restart = (self.jumps == t).any() & matters
        if firing is not None:
            resets = jnp.array([e.reset is not None for e in self.events])
            restart = jnp.where(firing.index >= 0, resets[firing.index], restart)
        return restart

    def _restart(self, node: Node) -> Node:
        t = node.t if self.timed else stop_gradient(node.t)
        equation, y, code = self.equation_after(t), node.y, None
        if self.constraints is not None:
            y, code = self.constraints.satisfy(equation, t, y)
        # Loops need exact types, and a user's state may hold Python numbers.
        strong = lambda x: jnp.asarray(x, jnp.result_type(x))
        state = jax.tree.map(strong, self.stepper.init(equation, t, y))
        return Node(node.t, y, state, node.log, code)

    def check_start(self, node: Node) -> Int[Array, ""]:
        slope = self.equation_after(node.t).field(node.t, node.y)
        finite = all_finite(self.y0) & all_finite(slope)
        return first_failure(
            (self.code != Code.success, self.code),
            (~finite, Code.ode_nonfinite_start),
            (node.code != Code.success, node.code),
        )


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


def _only_if(condition: Flag, fn: Callable[[Node], Node], node: Node) -> Node:
    return jax.lax.cond(condition, lambda: fn(node), lambda: node)
