"""The protocol of a nonlinear solver."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._core.trees import stop_gradient, when
from ..._core.vectors import Flag, Scalar, Vector, dot, length, nonzero_or_one
from ..problem import Problem

# The relative residual of an iterative solve whose result estimates an error.
ESTIMATE_RTOL = 1e-3
_ESTIMATE_RTOL_IN_FLOAT32 = 0.05


class Status(eqx.Module):
    """What the loop needs to know after a step.

    Attributes:
        merit: As `problem.merit`, or infinite if not known yet.
        code: Why the solver has given up; zero until then.
    """

    merit: Scalar
    code: Int[Array, ""]

    @classmethod
    def start(cls, y: Vector) -> "Status":
        return cls(jnp.array(jnp.inf, y.dtype), jnp.int32(0))


class AbstractNonlinearSolver(eqx.Module):
    """The base class of nonlinear solvers. A subclass defines `init` and `step`.

    A solver sees the unknowns as one flat real vector, and never has to provide a
    derivative. Its answer is checked; if it stops too early, it is asked for more steps.
    The `problem` that it is given offers:

    - `problem.residual(y)`, which is zero at a solution: `fn(y)` for a root,
      `y - fn(y)` for a fixed point, and the gradient for a minimum or a fit;
    - `problem.merit(y)`: the objective, or else the norm of the residual;
    - `problem.tolerance(y)`: the error that each entry may have;
    - `problem.clip(y)`: the nearest point within `bounds`.

    Args:
        rtol: The relative error allowed in each unknown. `None` is 1e-9 in float64 and
            1e-5 in float32. It may be traced.
        atol: The absolute error allowed: a scalar or a pytree like `y0`. `None`
            follows the sizes of `y0` and of the solution, so that units do not matter.
        linear_solver: For the Jacobian: `Krylov`, `SparseLU` or a Lineax solver.
            `None` chooses by size and structure.

    Example:
        ```python
        class Relaxation(iad.AbstractNonlinearSolver):
            def init(self, problem, y):
                return None

            def step(self, problem, y, state):
                change = -0.5 * problem.residual(y)
                return y + change, state, jnp.all(jnp.abs(change) <= problem.tolerance(y))

        iad.fixed_point(lambda y, _: jnp.cos(y), 1.0, solver=Relaxation())
        ```
    """

    rtol: Any = None
    atol: PyTree = None
    linear_solver: Any = None

    # Whether a claim of success rests on the error, and not only on a short step.
    _estimates_error: ClassVar[bool] = False
    # Whether an accepted answer gains the correction that the check has found for it.
    _takes_correction: ClassVar[bool] = False
    # How many times its tolerance the error of an accepted answer may be.
    _slack: ClassVar[float] = 1.0
    # The fraction of its guess below which the check takes an entry for zero.
    _zero: ClassVar[float] = 1e-3

    @abc.abstractmethod
    def init(self, problem: Problem, y: Vector) -> PyTree:
        """The state before the first step: any pytree of arrays."""

    @abc.abstractmethod
    def step(
        self, problem: Problem, y: Vector, state: PyTree
    ) -> tuple[Vector, PyTree, Flag]:
        """The next iterate, the next state, and whether that iterate seems a solution."""

    def _default_rtol(self, minimises: bool, size: int) -> dict[str, float]:
        """`rtol` for each precision, if it is `None`."""
        return {"float64": 1e-9, "float32": 1e-5}

    def _equip(self, y: Vector, state: PyTree) -> PyTree:
        """`state` with its workspace, which `_resume` may drop to save memory."""
        return state

    def _status(self, problem: Problem, y: Vector, state: PyTree) -> Status:
        """How good `y` is. A solver that knows already can save this evaluation."""
        return Status(problem.merit(y), jnp.int32(0))

    def _correction(self, problem: Problem, y: Vector, state: PyTree) -> Vector:
        """The Newton correction at `y`, for the check; NaN if there is none."""
        return newton_correction(problem, y)

    def _resume(
        self, problem: Problem, y: Vector, state: PyTree, error: Scalar
    ) -> PyTree:
        """The state to go on from, if the check finds `error` times the allowed error."""
        return state

    def _work(
        self, problem: Problem, state: PyTree, steps: Array, checks: Array
    ) -> tuple[Array, Array]:
        """The evaluations of `fn` and the factorisations so far."""
        return 1 + 2 * steps + checks, checks


class Tracked(AbstractNonlinearSolver):
    """A solver that estimates its error, and whose state has `status` and `work`."""

    _estimates_error = True

    def _status(self, problem: Problem, y: Vector, state: Any) -> Status:
        return state.status

    def _work(
        self, problem: Problem, state: Any, steps: Array, checks: Array
    ) -> tuple[Array, Array]:
        return state.work.evaluations, state.work.factorisations


class Work(eqx.Module):
    """Counts for `sol.stats`."""

    evaluations: Int[Array, ""]
    factorisations: Int[Array, ""]

    @classmethod
    def none(cls) -> "Work":
        return cls(jnp.int32(0), jnp.int32(0))

    def plus(self, evaluations: Any = 0, factorisations: Any = 0) -> "Work":
        counts = self.evaluations + evaluations, self.factorisations + factorisations
        return Work(*(jnp.asarray(count, jnp.int32) for count in counts))


def newton_correction(problem: Problem, y: Vector, wanted: Any = True) -> Vector:
    """`-J^-1 F` at `y`, or NaN if that is not `wanted` or cannot be found."""
    # In float32 the rest of a residual this small is rounding.
    single = problem.layout.precision == "float32"
    rtol = _ESTIMATE_RTOL_IN_FLOAT32 if single else ESTIMATE_RTOL

    def solve() -> Vector:
        value, jacobian = problem.linearise(y)
        b = jnp.where(wanted, -value, 0)
        correction, found = problem.solve(problem.factorise(jacobian), jacobian, b, rtol)
        return jnp.where(found, correction, jnp.nan)

    return solve() if wanted is True else when(wanted, solve, jnp.nan * y)


def inverse_slope(problem: Problem, y: Vector) -> Scalar:
    """The multiple of the identity that best stands in for the inverse Jacobian."""
    value, jacobian = stop_gradient(problem).linearise(stop_gradient(y))
    unit = value / nonzero_or_one(length(value))
    image = jacobian.matvec(unit)
    slope = jnp.where(dot(unit, image) < 0, -1, 1) / length(image)
    return jnp.where(jnp.isfinite(slope) & (slope != 0), slope, 1)
