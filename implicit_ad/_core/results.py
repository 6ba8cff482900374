"""Why a solve stopped, and what to try."""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import wadler_lindig
from jaxtyping import Array, Int

_KRYLOV_ADVICE = (
    "With `Krylov`, give it a `preconditioner` or more `max_steps`; if the Jacobian is "
    "sparse, pass `SparseLU`, and check that any `sparsity` pattern misses no entry. "
    "`Multigrid` needs a matrix that is definite, or nearly so."
)
_WITHOUT_RAISING = (
    " With `throw=False` this does not raise: `sol.ok` or a NaN derivative shows it."
)


class Code(enum.IntEnum):
    """Each is written as its `message`, and numbered in turn. `success` is zero."""

    message: str

    def __new__(cls, message: Any) -> "Code":
        code = int.__new__(cls, len(cls.__members__))
        code._value_, code.message = int(code), message
        return code

    success = "The solve succeeded."
    nonfinite_start = (
        "The initial guess `y0`, or `fn` or its slope there, is not finite (NaN or "
        "infinite). Check `y0`, `args` and any solve inside `fn`, and start inside the "
        "domain of `fn`."
    )
    max_steps = (
        "The solver did not converge within `max_steps` steps. Try a better `y0`, more "
        "`max_steps` or looser tolerances, and check that a solution exists."
    )
    stalled = (
        "The solver did not converge: it stalled at a point that is not a solution. "
        "There may be no root or minimum near `y0`. Try another `y0` or another solver."
    )
    diverged = (
        "The solver did not converge: its iterates diverged or became non-finite. Check "
        "that a solution exists, and try another `y0` or another solver."
    )
    not_a_solution = (
        "The solver did not converge: it stopped at a point that fails the problem's "
        "own condition. Try tighter tolerances, another `y0` or another solver."
    )
    linear_solve_failed = (
        "A linear solve with the Jacobian failed: it is singular, or an iterative "
        f"solver stalled. Try another `y0` or `linear_solver`. {_KRYLOV_ADVICE}"
    )
    imprecise = (
        "Rounding leaves the answer with fewer than two correct digits: the problem is "
        "too ill-conditioned for this precision, or `fn` has cancelled, underflowed or "
        "saturated to zero. Try float64, unknowns that are less correlated, or another "
        "form of `fn`."
    )
    primal_failed = (
        "The solve failed: `success(residual)` is false after `fn_primal`. Try more "
        "steps or a better start there, or `throw=False` to get a NaN derivative."
    )
    singular_derivative = (
        "The derivative does not exist: the Jacobian is singular or not finite at the "
        "solution, so the solution is not locally unique and smooth. Remove redundant "
        "unknowns or equations, or regularise. If the level is free, as with Neumann "
        "conditions or a floating network, pin one unknown in place of its equation: "
        "`residual.at[0].set(y[0])`. For dynamics with conserved quantities, use "
        "`steady_state`."
    )
    unconverged_derivative = (
        "The linear solve for the derivative did not converge, and the Jacobian may be "
        "singular. For a minimum or a fit, try float64, or unknowns that are less "
        "correlated. Active constraints that depend on each other must move together. "
        f"Otherwise try another `linear_solver`. {_KRYLOV_ADVICE}"
    )
    bad_settings = (
        "A setting is out of range. Use tolerances that are not negative, and a `dt`, "
        "`dt0` and `dtmax` that are positive."
    )
    bad_bounds = (
        "The `bounds` leave no room: a lower bound is above its upper bound, or one is "
        "NaN. Pass them as `(lower, upper)`."
    )
    no_sign_change = (
        "The `bounds` do not bracket a root: they must be finite, and `fn` must change "
        "sign between them. Try other `bounds`, or a solver that needs no bracket."
    )
    external_raised = (
        "The `External` solver raised an exception, or returned something that is not "
        "like `y0`. Try calling it directly; with `throw=False` its error is logged."
    )
    bad_times = (
        "`ts` must be finite (no NaN) and sorted, increasing or decreasing, with `t0` "
        "at or before its first entry. With noise or delays they must increase, and "
        "`jumps` must not be NaN. Check and sort them."
    )
    ode_nonfinite_start = (
        "`y0`, or the field there, is not finite (NaN or infinite). Check `y0`, `args` "
        "and any solve inside the field."
    )
    ode_max_steps = (
        "The solve did not reach the last time within `max_steps` steps. Raise "
        "`max_steps` or loosen the tolerances. An explicit stepper is slow on a stiff "
        "ODE: use the default. Check too that the solution does not blow up. An SDE "
        "whose path reaches a root's zero in its diffusion needs fixed steps, such as "
        "`EulerMaruyama(dt=...)`."
    )
    step_underflow = (
        "The step size fell below the precision of the time: the solution blows up, or "
        "the field is not finite or not smooth there, or a linear solve keeps failing. "
        "Check the field and `args`; try looser tolerances, float64, or declaring "
        f"`jumps`. {_KRYLOV_ADVICE}"
    )
    fixed_step_failed = (
        "A step of fixed size gave a non-finite state, or its implicit stage did not "
        "converge. Try a smaller `dt`, or leave `dt` out for adaptive steps. An SDE's "
        "step may leave the diffusion's domain: clip its argument there. "
        "`ReversibleHeun` is unstable where a solution decays for long: use another."
    )
    nonfinite_derivative = (
        "The derivative of the solve is not finite: the field is not differentiable "
        "somewhere on the trajectory, or the sensitivity overflows, or a linear solve "
        "failed. Check for square roots, powers or norms at zero, or try a shorter span."
    )
    bad_mass = (
        "The mass matrix is singular or not finite, and this stepper or adjoint needs a "
        "regular one. For a DAE, use `Rodas5P` or `Radau5`, with `DiscreteAdjoint`."
    )
    high_index = (
        "The DAE is not of index 1: its constraints do not determine its algebraic "
        "variables. Differentiate the constraints to reduce the index, or try another "
        "guess for those variables in `y0`."
    )
    inconsistent_start = (
        "No consistent start was found for the DAE. Try a better guess for the algebraic "
        "variables in `y0`, and check that the constraints have a solution."
    )
    events_pile_up = (
        "Events pile up without end (Zeno behaviour or chattering). Add an event that "
        "ends the solve, or try a `reset` that moves the state away from the condition."
    )
    no_steady_state = (
        "The dynamics did not settle to a steady state within `max_steps` steps. Check "
        "that they do not oscillate, drift or rest on an unstable state, or raise "
        "`max_steps`."
    )
    sensitivity_unsettled = (
        "The derivative of the steady state did not settle within `max_steps` steps. "
        "Check that nearby trajectories settle too, or raise `max_steps`."
    )
    backsolve_lost = (
        "The backward solve lost the forward trajectory, as it does when the dynamics "
        "are stiff or dissipative. Use `DiscreteAdjoint` or `InterpolatingAdjoint`."
    )
    backward_solve_failed = (
        "The adjoint's backward solve failed; a backsolve may have lost the forward "
        "trajectory. Raise its `max_steps`, try another `solver` for it, or use "
        "`DiscreteAdjoint`."
    )
    derivative_max_steps = (
        "The solve succeeded, but its derivative did not meet the tolerance within "
        "`max_steps` steps of its own. Raise `max_steps` or loosen the tolerances. If "
        "the field has many kinks (as with ReLU), use a smooth one, or "
        "`DiscreteAdjoint(error_control=False)`."
    )
    switch_chatters = (
        "The solve succeeded, but it slides along a switch in the field (a `where`, "
        "`sign` or comparison that flips back and forth), where the derivative cannot be "
        "followed. Try smoothing the switch, as with `tanh`, or an `Event` whose `reset` "
        "chooses the sliding motion."
    )
    derivative_off_course = (
        "The solve succeeded, but the finer steps that its derivative needs meet other "
        "events, or fail. The solution may graze an event or end on one, or the field "
        "may not be finite just past a switch. Try tighter tolerances."
    )
    nonfinite_jump = (
        "`on_jump` gave a state that is not finite (NaN or infinite). Check the doses. "
        "To pad a table, give the unused entries a time of `inf`."
    )
    infeasible = (
        "The constraints are infeasible: they contradict each other or the bounds, or "
        "are not convex and have no solution near `y0`. Check their signs, which are "
        "`equalities = 0` and `inequalities <= 0`, or try another `y0`."
    )
    unbounded = (
        "The problem is unbounded: the objective keeps falling as the unknowns grow, and "
        "no constraint stops them. Add a bound, or check the signs of "
        "`inequalities <= 0`."
    )
    nonfinite_constraint = (
        "A constraint is not finite (NaN or infinite) at the initial guess `y0`. Check "
        "`args`, and start inside its domain. Only `bounds` keep the solver there."
    )
    bad_multipliers = (
        "The `multipliers` must be finite (no NaN), and those of the inequalities must "
        "not be negative. Use `sol.multipliers` of a solve that succeeded, or leave them "
        "out."
    )
    no_centre = (
        "The problem has a solution, but no point was found at which each slack times "
        "its multiplier is `smoothing`. There is none if no point lies strictly inside "
        "the constraints, or if nothing stops it from leaving them ever further behind. "
        "Write a pair of opposite inequalities as an equality, add bounds, or try a "
        "smaller `smoothing`."
    )
    too_many_switches = (
        "The solve did not reach the last time within `max_steps` steps, since each flip "
        "of a switch in the field, and each knot of a table, ends a step. A solution "
        "that slides along a switch flips it without end. Raise `max_steps`, or replace "
        "the switch by its average or by a smooth function."
    )
    switch_not_served = (
        "The solve succeeded, but the field jumps at a time that moves with the state or "
        "the parameters, and a fixed `dt` or a continuous adjoint would leave that out "
        "of the derivative. Use adaptive steps with `DiscreteAdjoint`, the default, or "
        "declare the time in `jumps`. For the derivative of fixed steps as they are, "
        "without the jump, pass `DiscreteAdjoint(error_control=False)`. An SDE has no "
        "derivative on its path at such a jump: smooth the switch. A kink, as of "
        "`maximum`, is such a jump for a second derivative. Under a fixed `dt`, so is a "
        "jump of an event's condition across zero, which needs adaptive steps."
    )
    hidden_jump = (
        "The solve succeeded, but its steps show a jump in a part of the field, or of an "
        "event's condition, that cannot be read, such as a host function, an iteration "
        "or a sigmoid too steep for the precision, so the derivative would miss it. "
        "Write the switch as a comparison in JAX outside that part, or declare `jumps` "
        "or an `Event` with a continuous condition for it."
    )
    state_underflow = (
        "An entry of the state falls below the smallest number of its precision, and "
        "then would grow again. Solve for its logarithm, or use float64. If it is meant "
        "to stay at zero, give an `atol`."
    )
    reversal_lost = (
        "The solve succeeded, but undoing its steps lost the trajectory between two "
        "checkpoints, as it does when the dynamics are dissipative or chaotic. Give "
        "`ReversibleAdjoint` more `checkpoints`, or use `DiscreteAdjoint`."
    )
    bad_delay = (
        "A delay is negative, or is not finite (NaN or infinite). The field can read "
        "only the past and the present. Check `delays`, and clip one that a fit or the "
        "state may take below zero."
    )
    past_too_long = (
        "The longest delay spans more steps than there is room for, with a state of "
        "this size. Loosen the tolerances or, to keep every one of `max_steps`, pass "
        "`delays` as a function."
    )
    empty_span = (
        "The span has no length: `ts[0]` and `ts[-1]` must differ, and a guess of a "
        "`period` must be positive and finite. Check them."
    )
    nonfinite_guess = (
        "The guess, or the field or the conditions there, is not finite (NaN or "
        "infinite). Check the guess and `args`, and start inside the field's domain."
    )
    collocation_failed = (
        "Newton's method did not converge on the boundary value problem, even by "
        "continuation from a weaker field. It may have no solution, as past a fold, or "
        "conditions that do not determine one. Check them, or try a better `guess`, such "
        "as `sol.evaluate` of a nearby problem."
    )
    too_many_nodes = (
        "The solution did not meet the tolerance on any mesh within `max_nodes` nodes. "
        "Raise `max_nodes` or loosen the tolerances, and check that the solution is not "
        "singular."
    )
    derivative_too_many_nodes = (
        "The solve succeeded, but its derivative did not meet the tolerance within "
        "`max_nodes` nodes of its own. Raise `max_nodes` or loosen the tolerances."
    )
    singular_collocation = (
        "The solve succeeded, but its derivative does not exist, or rounding leaves it "
        "no digits: the solution is at a fold or is not isolated, or the field has no "
        "finite derivative on it. Near a fold, try making the parameter an unknown "
        "constant and prescribing something else. A repeated Floquet multiplier has no "
        "derivative either: leave it out in reverse mode."
    )
    moving_jump = (
        "The solve succeeded, but the field jumps at a place that moves with the state "
        "or with an input, and the derivative would leave that out. From the second "
        "order on, a kink does the same. Smooth the switch, or try solving for the parts "
        "on its two sides together, each on a span of fixed length."
    )
    no_orbit = (
        "No isolated periodic orbit was found near `y0`: the search failed, or it ended "
        "on an equilibrium. Try a better `y0` or `period`. The orbits of a conservative "
        "system form a family: use `boundary_value` with a condition that picks one."
    )
    orbit_misses_plane = (
        "A periodic orbit was found, but it does not cross the plane through `y0` that "
        "is normal to the field there. Try a `y0` nearer to the orbit, such as the end "
        "of a long `odeint`."
    )


@dataclasses.dataclass(frozen=True)
class Messages:
    """Indexed by a code, plus the number of codes for each of the `constraints`' names up
    to the one that is to blame."""

    # The name, the shape and the number of rows of each array of constraints.
    constraints: tuple[tuple[str, tuple[int, ...], int], ...] = ()

    def __getitem__(self, key: int) -> str:
        blamed, code = divmod(key, len(Code))
        worst = f" The worst constraint is {self._name(blamed - 1)}." if blamed else ""
        return Code(code).message + worst + _WITHOUT_RAISING * (code != Code.success)

    def _name(self, row: int) -> str:
        """As the user would index it."""
        for name, shape, size in self.constraints:
            if row < size:
                index = np.unravel_index(row % int(np.prod(shape)), shape)
                return f"`{name}{list(map(int, index)) if shape else ''}`"
            row -= size
        raise IndexError(row)


class Result(eqx.Module):
    """Why a solve stopped. Print it, or read `.name` and `.message`.

    Under `vmap` it holds a batch, and those two are lists.
    """

    code: Int[Array, "..."]

    @property
    def name(self) -> Any:
        """A short identifier, such as `"success"` or `"max_steps"`."""
        return _look_up(lambda code: Code(code).name, self.code)

    @property
    def message(self) -> Any:
        """The cause, and what to try."""
        return _look_up(Messages().__getitem__, self.code)

    def __repr__(self) -> str:
        try:
            return f"Result({self.name}: {self.message})"
        except (NotImplementedError, TypeError, ValueError):  # It has no value yet.
            return f"Result({self.code})"

    def __pdoc__(self, **_: Any) -> wadler_lindig.AbstractDoc:
        return wadler_lindig.TextDoc(repr(self))


class ConstrainedResult(Result):
    """Its message also names the worst constraint, if one is violated."""

    _key: Int[Array, "..."]
    _messages: Messages = eqx.field(static=True)

    @classmethod
    def of(cls, code: Array, worst: Array, names: Any) -> "ConstrainedResult":
        """`worst` indexes the `names`, or is -1."""
        key = jnp.where(code == Code.success, 0, code + len(Code) * (worst + 1))
        return cls(code, key, Messages(names))

    @property
    def message(self) -> Any:
        return _look_up(self._messages.__getitem__, self._key)


def _look_up(text: Any, keys: Any) -> Any:
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    return np.vectorize(lambda key: text(int(key)), [object])(keys).tolist()


def first_failure(*checks: tuple[Any, Any]) -> Int[Array, ""]:
    """The code of the first `(failed, code)` pair that failed, or else success."""
    cast = lambda code: np.int32(code) if isinstance(code, int) else jnp.int32(code)
    result = cast(Code.success)
    for failed, code in reversed(checks):
        result = jnp.where(failed, cast(code), result)
    return jnp.asarray(result)
