"""The protocol of a nonlinear solver, and the private one that the loop drives."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._core.vectors import Flag, Scalar, Vector, dot, length, nonzero_or_one
from ..._linear.backend import Matvec
from ..evaluation import Evaluation, Move, Turn
from ..problem import Problem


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

    def _failure(self, state: PyTree) -> Any:
        """The code of why it can go no further, or zero."""
        return 0


class Method(AbstractNonlinearSolver):
    """A solver that is given evaluations by the loop, and never calls `fn` itself."""

    # How often it may start, each time that it has got nowhere.
    _attempts: ClassVar[int] = 1
    # Whether it goes on from, and at last returns, the check's corrected point.
    _polished: ClassVar[bool] = True
    # Whether a fit's model is to need only first derivatives.
    _gauss_newton: ClassVar[bool] = False

    @abc.abstractmethod
    def _start(self, problem: Problem, y: Vector) -> PyTree:
        """A state of the right types. The first evaluation is to fill it."""

    @abc.abstractmethod
    def _receive(self, problem: Problem, state: Any, at: Evaluation, turn: Turn) -> Move:
        """What to evaluate after `at`, which answers its last request."""

    def _linearises(self, problem: Problem) -> bool:
        """Whether its first point needs a Jacobian."""
        return True

    def _origin(self, problem: Problem, y0: Vector, reached: Vector, k: Array) -> tuple:
        """Where attempt `k` starts, and how many factorisations it took to find that. If
        `k` is zero the answer is not used."""
        return y0, 0


def inverse_slope(jacobian: Matvec, residual: Vector) -> Scalar:
    """The multiple of the identity that best stands in for the inverse Jacobian."""
    unit = residual / nonzero_or_one(length(residual))
    image = jacobian(unit)
    slope = jnp.where(dot(unit, image) < 0, -1, 1) / length(image)
    return jnp.where(jnp.isfinite(slope) & (slope != 0), slope, 1)
