"""A Rosenbrock method: stiffly accurate, with no Newton iteration.

With `J` and `f_t` taken at the start of the step, its stages `k` satisfy

    M (k_i - gamma sum_j C_ij k_j)
        = gamma dt (f(t + c_i dt, y + sum_j a_ij k_j) + J k_i + d_i dt f_t).

Its derivative comes from these equations, all at once. That takes one batched derivative
of the field and one substitution, and never differentiates a factorisation.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._compile.jaxprs import equations
from ..._compile.trees import stop_gradient
from ..._core.vectors import Flag, Scalar, Vector, all_finite
from ..equation import Equation, IterationMatrix, finite_part, later, transposed
from .base import AbstractStepper, DenseWeights, Polynomial, Step, combine, defect_error
from .stages import Direct, as_root
from .tableaus import RODAS5P

Stages = Float[Array, "stages n"]

_GAMMA = RODAS5P.gamma
_COUNT = len(RODAS5P.c)
_DENSE = DenseWeights(RODAS5P.a[-1] + np.eye(_COUNT)[-1], RODAS5P.dense)
# These can be finite where their slope is not, and so can a host function.
_SINGULAR = "sqrt", "cbrt", "pow", "asin", "acos", "atan2", "implicit_ad"


class Rodas5P(AbstractStepper):
    """Steinebach's Rosenbrock method of order 5(4), for stiff ODEs and index-1 DAEs.

    The default stepper. Each step takes one Jacobian, one factorisation and eight
    linear solves. The options are `AbstractStepper`'s.
    Source: Steinebach, BIT 63, 27 (2023).
    """

    order = 5
    implicit = True

    def step(
        self, equation: Equation, t: Scalar, y: Vector, dt: Scalar, state: None
    ) -> Step:
        start, y = y, _off_singularity(equation, t, y, dt)
        matrix = equation.factorise(t, y, _GAMMA * dt)
        stages, ok = _solve_stages(matrix, stop_gradient(dt))
        jacobian = _StageJacobian(matrix, stop_gradient(dt), stages)
        residual = lambda stages: _residual(equation, t, y, dt, stages)
        stages = as_root(stages, residual, Direct(jacobian))
        interpolant = Polynomial(start, stages, _DENSE)
        return Step(
            y=start + combine(_DENSE.b, stages),
            error=stages[-1],
            interpolant=interpolant,
            ok=ok,
            interpolation_error=defect_error(equation, t, dt, interpolant, matrix),
            evaluations=_COUNT,
            factorisations=1,
        )


def _off_singularity(equation: Equation, t: Scalar, y: Vector, dt: Scalar) -> Vector:
    """`y` or, if the field has no Jacobian there (as a norm has none at zero), a point
    that lies the tolerance's share of the step further on."""
    names = (e.primitive.name for e in equations(jax.make_jaxpr(equation.fn)(t, y)))
    if not (equation.adaptive and any(name.startswith(_SINGULAR) for name in names)):
        return y
    frozen, end, at, dt = stop_gradient((equation, later(t, dt), y, dt))
    slope, test = jax.jvp(lambda y: frozen.field(end, y), (at,), (jnp.zeros_like(at),))
    return y + jnp.where(all_finite(test), 0, frozen.tolerance.rtol * dt * slope)


def _residual(equation: Equation, t: Scalar, y: Vector, dt: Scalar, k: Stages) -> Stages:
    def stage(c: Scalar, d: Scalar, k: Vector, offset: Vector, coupled: Vector) -> Vector:
        _, linear = jax.jvp(equation.field, (t, y), ((d * dt).astype(t.dtype), k))
        slope = equation.field(later(t, c * dt), y + offset) + linear
        return equation.mass_product(k - _GAMMA * coupled) - _GAMMA * dt * slope

    c, d = jnp.asarray(RODAS5P.c, y.dtype), jnp.asarray(RODAS5P.d, y.dtype)
    return jax.vmap(stage)(c, d, k, combine(RODAS5P.a, k), combine(RODAS5P.coupling, k))


def _solve_stages(matrix: IterationMatrix, dt: Scalar) -> tuple[Stages, Flag]:
    equation, t, y = matrix.equation, matrix.t, matrix.y
    _, f_t = jax.jvp(lambda t: equation.field(t, y), (t,), (jnp.ones_like(t),))
    drift = dt * finite_part(f_t)
    c, d = jnp.asarray(RODAS5P.c, y.dtype), jnp.asarray(RODAS5P.d, y.dtype)

    def rhs(i: Array, offset: Vector) -> Vector:
        return matrix.shift * (
            equation.field(later(t, c[i] * dt), y + offset) + d[i] * drift
        )

    return _sweep(matrix, rhs)


def _sweep(matrix: IterationMatrix, rhs: Any) -> tuple[Stages, Flag]:
    """Solve `W k_i = rhs(i, sum_j a_ij k_j) + gamma M sum_j C_ij k_j`, stage by stage."""
    y = matrix.y
    a = jnp.asarray(RODAS5P.a, y.dtype)
    coupling = jnp.asarray(_GAMMA * RODAS5P.coupling, y.dtype)

    def stage(i: Array, carry: tuple[Stages, Flag]) -> tuple[Stages, Flag]:
        k, ok = carry
        coupled = matrix.equation.mass_product(combine(coupling[i], k))
        k_i, solved = matrix.substitute(rhs(i, combine(a[i], k)) + coupled)
        return jax.lax.dynamic_update_index_in_dim(k, k_i, i, 0), ok & solved

    start = jnp.zeros_like(y, shape=(_COUNT, y.size)), jnp.array(True)
    return jax.lax.fori_loop(0, _COUNT, stage, start)


class _StageJacobian(eqx.Module):
    """The Jacobian of `_residual` in the stages. It is block lower triangular, with the
    step's own matrix on its diagonal."""

    matrix: IterationMatrix
    dt: Scalar
    stages: Stages

    def substitute(self, b: Vector, transpose: bool) -> tuple[Vector, Flag]:
        matrix, b = self.matrix, b.reshape(self.stages.shape)
        times = later(matrix.t, RODAS5P.c.astype(self.dt.dtype) * self.dt)
        points = matrix.y[None] + combine(RODAS5P.a, self.stages)

        def shifted_jacobian(i: Array, v: Vector) -> Vector:
            field = lambda y: matrix.equation.field(times[i], y)
            return matrix.shift * jax.jvp(field, (points[i],), (v,))[1]

        if transpose:
            x, ok = _sweep_back(matrix, shifted_jacobian, b)
        else:
            x, ok = _sweep(matrix, lambda i, offset: b[i] + shifted_jacobian(i, offset))
        return x.ravel(), ok


def _sweep_back(matrix: IterationMatrix, jacobian: Any, b: Stages) -> tuple[Stages, Flag]:
    """The transpose of `_sweep`: each stage, last first, passes its share to the rest."""
    a = jnp.asarray(RODAS5P.a, b.dtype)
    coupling = jnp.asarray(_GAMMA * RODAS5P.coupling, b.dtype)

    def stage(done: Array, carry: tuple[Stages, Flag]) -> tuple[Stages, Flag]:
        x, ok = carry
        i = _COUNT - 1 - done
        x_i, solved = matrix.substitute(x[i], transpose=True)
        through_field = transposed(lambda v: jacobian(i, v), x_i)(x_i)
        through_mass = transposed(matrix.equation.mass_product, x_i)(x_i)
        x += jnp.outer(a[i], through_field) + jnp.outer(coupling[i], through_mass)
        return jax.lax.dynamic_update_index_in_dim(x, x_i, i, 0), ok & solved

    return jax.lax.fori_loop(0, _COUNT, stage, (b, jnp.array(True)))
