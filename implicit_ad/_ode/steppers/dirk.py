"""Diagonally implicit Runge-Kutta methods.

Their stages are increments `z_i` of `y`, with `M z_i = dt sum_j a_ij f(y + z_j)`, so
that none of them needs the inverse of `M`.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._compile.trees import put, stop_gradient
from ..._core.vectors import Scalar, Vector
from ..equation import Equation, IterationMatrix, later
from .base import AbstractStepper, DenseWeights, Polynomial, Step, combine, defect_error
from .newton import Iterate, Refinement, solve_stage
from .stages import Direct, as_root
from .tableaus import KVAERNO5, KVAERNO5_GAMMA

_LINEAR = DenseWeights(np.ones(1), np.zeros((0, 1)))


class _Stage(eqx.Module):
    """The equation `M z = known + shift * f(t, y + z)`."""

    equation: Equation
    t: Scalar
    y: Vector
    shift: Scalar
    known: Vector

    def residual(self, z: Vector) -> Vector:
        slope = self.equation.field(self.t, self.y + z)
        return self.equation.mass_product(z) - self.known - self.shift * slope

    def factorise(self, z: Vector) -> IterationMatrix:
        return self.equation.factorise(self.t, self.y + z, self.shift)

    def solve(self, guess: Vector, matrix: IterationMatrix) -> tuple[Vector, Iterate]:
        """The differentiable solution, and the last Newton iterate."""
        frozen, guess = stop_gradient((self, guess))
        last = solve_stage(
            frozen.equation, frozen.residual, guess, frozen.y, matrix, frozen.factorise
        )
        if self.equation.adaptive:
            solver: Any = Refinement.of(frozen.equation, matrix)
        else:
            solver = Direct(frozen.factorise(last.z))
        return as_root(last.z, self.residual, solver), last


class ImplicitEuler(AbstractStepper):
    """The backward Euler method, of order 1, for stiff ODEs and index-1 DAEs.

    The options are `AbstractStepper`'s, but `rtol=None` is 1e-5 in float64.
    """

    order = 1
    error_order: ClassVar[int] = 2
    implicit = True
    _default_tolerances: ClassVar = {"float64": (1e-5, 1e-7), "float32": (1e-4, 1e-6)}

    def step(
        self, equation: Equation, t: Scalar, y: Vector, dt: Scalar, state: None
    ) -> Step:
        matrix, zero = equation.factorise(t, y, dt), jnp.zeros_like(y)
        z, last = _Stage(equation, later(t, dt), y, dt, zero).solve(zero, matrix)
        # Half the gap to the forward Euler step, with its stiff components damped.
        error = matrix.solve(equation.mass_product(z) - dt * equation.field(t, y)) / 2
        return _finish(
            equation, t, dt, Polynomial(y, z[None], _LINEAR), error, matrix, last
        )


class ImplicitMidpoint(AbstractStepper):
    """The implicit midpoint rule, of order 2. With a fixed step it is symplectic, and
    conserves quadratic invariants.

    It does not damp stiff components, and takes a DAE only with a fixed step. The
    options are `AbstractStepper`'s, but `rtol=None` is 1e-7 in float64.
    """

    order = 2
    error_order: ClassVar[int] = 3
    implicit = True
    _damps_constraints = False
    _default_tolerances: ClassVar = {"float64": (1e-7, 1e-9), "float32": (1e-4, 1e-6)}

    def step(
        self, equation: Equation, t: Scalar, y: Vector, dt: Scalar, state: None
    ) -> Step:
        matrix, zero = equation.factorise(t, y, dt / 2), jnp.zeros_like(y)
        z, last = _Stage(equation, later(t, dt / 2), y, dt / 2, zero).solve(zero, matrix)
        # The gap to Simpson's rule, whose middle state is Hermite's.
        first, final = equation.field(t, y), equation.field(later(t, dt), y + 2 * z)
        middle = equation.field(
            later(t, dt / 2), y + z + matrix.solve(dt / 8 * (first - final))
        )
        simpson = dt / 6 * (first + 4 * middle + final)
        error = matrix.solve(equation.mass_product(2 * z) - simpson)
        interpolant = Polynomial(y, 2 * z[None], _LINEAR)
        return _finish(equation, t, dt, interpolant, error, matrix, last)


def _kvaerno_dense() -> DenseWeights:
    """The weights of the increments that meet the conditions for order 4 at any theta.

    The embedded solution meets them at theta = 1 as well, so it adds nothing.
    """
    a, c = KVAERNO5, KVAERNO5.sum(axis=1)
    trees = np.array([c, c**2, a @ c**2, a @ c**3, a @ a @ c**2])[:, 1:]
    powers_of_theta = np.diag([1, 1, 1 / 3, 1 / 4])
    exact = np.vstack([powers_of_theta, powers_of_theta[-1] / 3])
    powers = np.insert(
        np.linalg.solve(np.delete(trees, -2, axis=1), exact), -1, 0, axis=0
    )
    return DenseWeights.from_powers(np.eye(len(powers))[-1], powers.T)


def _kvaerno_guesses() -> np.ndarray:
    """The weights that guess each increment from the two earlier ones nearest in time,
    by the parabola through those and the start."""
    c = KVAERNO5.sum(axis=1)[1:]
    weights = np.zeros((len(c), len(c)))
    for i in range(1, len(c)):
        near = np.argsort(np.abs(c[:i] - c[i]))[:2]
        powers = np.arange(1, len(near) + 1)
        weights[i, near] = np.linalg.solve(c[near] ** powers[:, None], c[i] ** powers)
    return weights


_KVAERNO_DENSE = _kvaerno_dense()
_KVAERNO_GUESSES = _kvaerno_guesses()


class Kvaerno5(AbstractStepper):
    """Kvaerno's L-stable ESDIRK method of order 5(4), for stiff ODEs and index-1 DAEs.

    Its six implicit stages share one Jacobian and one factorisation. One of them lies
    a quarter of a step beyond the step's end. The options are `AbstractStepper`'s.
    Source: Kvaerno, BIT 44, 489 (2004).
    """

    order = 5
    implicit = True

    def step(
        self, equation: Equation, t: Scalar, y: Vector, dt: Scalar, state: None
    ) -> Step:
        shift = KVAERNO5_GAMMA * dt
        matrix = equation.factorise(t, y, shift)

        def stage(carry: tuple, row: tuple) -> tuple[tuple, Iterate]:
            changes, increments = carry
            i, a, guess = row
            known = combine(a, changes)
            z, last = _Stage(equation, later(t, a.sum() * dt), y, shift, known).solve(
                combine(guess, increments), matrix
            )
            # This is dt * f, without the error of z that a stiff f would magnify.
            change = (equation.mass_product(z) - known) / KVAERNO5_GAMMA
            carry = put(changes, i + 1, change), put(increments, i, z)
            return carry, eqx.tree_at(lambda s: (s.z, s.jacobian), last, (None, None))

        zeros = jnp.zeros_like(y, shape=(len(KVAERNO5) - 1, y.size))
        changes = jnp.concatenate([dt * equation.field(t, y)[None], zeros])
        cast = lambda x: x.astype(y.dtype)
        rows = np.arange(len(zeros)), cast(KVAERNO5[1:]), cast(_KVAERNO_GUESSES)
        (_, z), lasts = jax.lax.scan(stage, (changes, zeros), rows)
        interpolant = Polynomial(y, z, _KVAERNO_DENSE)
        return _finish(equation, t, dt, interpolant, z[-1] - z[-2], matrix, lasts)


def _finish(
    equation: Equation,
    t: Scalar,
    dt: Scalar,
    interpolant: Polynomial,
    error: Array,
    matrix: IterationMatrix,
    iterates: Iterate,
) -> Step:
    return Step(
        y=interpolant.y + interpolant.stages[-1],
        error=error,
        interpolant=interpolant,
        ok=iterates.converged.all(),
        interpolation_error=defect_error(equation, t, dt, interpolant, matrix),
        evaluations=1 + iterates.iterations.sum(),
        factorisations=1 + iterates.factorisations.sum(),
    )
