"""Any Optimistix solver, driven by our loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, Int, PyTree

from ..._compile.jaxprs import ByIdentity
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Scalar, Vector, all_finite, dot
from ..._linear.lineax_solver import DEFINITE, claimed_tags
from ..bounds import Box
from ..problem import Problem
from .base import AbstractNonlinearSolver
from .brent import Sample, brackets

BRACKETING = (optx.Bisection, optx.GoldenSearch)
DERIVATIVE_FREE = (*BRACKETING, optx.NelderMead)

# How far inside its bound, as an angle, a guess that lies on it is moved.
_INSET = 0.05


class _State(eqx.Module):
    """`u` is the solver's own unknown; `sign` makes a monotone residual increase."""

    u: Array
    arrays: PyTree
    sign: Scalar
    chart: "_Chart | None"
    code: Int[Array, ""]
    fixed: ByIdentity = eqx.field(static=True)


class _Chart(eqx.Module):
    """A smooth map of all space onto the box, for solvers that know no bounds.

    It folds back at each bound, so a minimum on one is an ordinary minimum there.
    """

    box: Box
    scale: Vector

    def __call__(self, u: Vector) -> Vector:
        lower, upper, both, either = self._sides()
        distance = self.scale * u**2 / (1 + jnp.sqrt(1 + u**2))
        below = jnp.isfinite(self.box.lower)
        single = jnp.where(below, lower + distance, upper - distance)
        double = lower + (upper - lower) * jnp.sin(u) ** 2
        return jnp.where(both, double, jnp.where(either, single, u))

    def inverse(self, y: Vector) -> Vector:
        """A point that maps to `y`, or near it: on a fold no solver would move."""
        lower, upper, both, either = self._sides()
        fraction = (y - lower) / jnp.where(upper > lower, upper - lower, 1)
        inset = jnp.clip(fraction, _INSET**2, 1 - _INSET**2)
        fraction = jnp.where((fraction > 0) & (fraction < 1), fraction, inset)
        distance = jnp.where(jnp.isfinite(self.box.lower), y - lower, upper - y)
        distance = jnp.where(distance > 0, distance / self.scale, _INSET**2)
        single = jnp.where(either, jnp.sqrt(distance * (distance + 2)), y)
        return jnp.where(both, jnp.arcsin(jnp.sqrt(fraction)), single)

    def _sides(self) -> tuple[Vector, Vector, Array, Array]:
        lower, upper = self.box.lower, self.box.upper
        below, above = jnp.isfinite(lower), jnp.isfinite(upper)
        lower, upper = jnp.where(below, lower, 0), jnp.where(above, upper, 0)
        return lower, upper, below & above, below | above


class Optimistix(AbstractNonlinearSolver):
    """Poses the problem in the form that `solver` takes."""

    solver: Any = eqx.field(kw_only=True)
    # Its tolerances bound its last step, and not its error.
    _slack = 10.0

    @classmethod
    def of(cls, solver: Any) -> "Optimistix":
        linear_solver = getattr(innermost(solver), "linear_solver", None)
        if isinstance(linear_solver, lx.AutoLinearSolver):
            linear_solver = None
        if isinstance(innermost(solver), optx.AbstractLeastSquaresSolver):
            _refuse_square_solvers(innermost(solver))

        # Left to itself, a bisection checks its bracket with a host callback.
        bisects = lambda part: isinstance(part, optx.Bisection)
        plain = lambda part: replace(part, flip=False, expand_if_necessary=False)
        change = lambda part: plain(part) if bisects(part) else part
        solver = jax.tree.map(change, solver, is_leaf=bisects)
        return cls(solver.rtol, solver.atol, linear_solver, solver=solver)

    def init(self, problem: Problem, y: Vector) -> _State:
        sign, code, chart = jnp.ones((), y.dtype), jnp.int32(0), None
        if isinstance(innermost(self.solver), optx.Bisection):
            assert problem.box is not None
            ends = jnp.stack([problem.box.lower, problem.box.upper])
            values = jax.lax.map(problem.residual, ends)
            lower, upper = map(Sample, ends[:, 0], values[:, 0])
            code = first_failure((~brackets(lower, upper), Code.no_sign_change))
            sign = jnp.where(lower.f > upper.f, -sign, sign)
        if isinstance(self._inner_solver, DEFINITE):
            ones = jnp.ones_like(y)
            _, slope = jax.jvp(problem.residual, (y,), (ones,))
            sign = jnp.where(dot(ones, slope) < 0, -sign, sign)
        if self._is_scalar:
            y = y[0]
        elif problem.minimises and problem.box is not None and not self._finds_roots:
            chart = _Chart(problem.box, problem.accuracy.at(y).size)
            y = chart.inverse(y)
        # Its scalars have JAX's default precision, which its vectors must then share.
        y = y.astype(float)
        fn, options = self._function(problem, sign, chart), self._options(problem)
        shape, _ = jax.eval_shape(fn, y, None)
        tags = claimed_tags(self._inner_solver)
        state = self.solver.init(fn, y, None, options, shape, None, tags)
        arrays, rest = eqx.partition(state, eqx.is_array)
        return _State(y, arrays, sign, chart, code, ByIdentity(rest))

    def step(self, problem: Problem, y: Vector, state: Any) -> tuple[Vector, Any, Flag]:
        fn = self._function(problem, state.sign, state.chart)
        options, tags = self._options(problem), claimed_tags(self._inner_solver)
        inner = eqx.combine(state.arrays, state.fixed.value)
        u, inner, _ = self.solver.step(fn, state.u, None, options, inner, tags)
        done, result = self.solver.terminate(fn, u, None, options, inner, tags)
        end = self.solver.postprocess(fn, u, None, None, options, inner, tags, result)
        answer = _position(problem, end[0], state.chart)
        code = first_failure(
            (~all_finite(u), Code.diverged),
            (result == optx.RESULTS.nonlinear_divergence, Code.diverged),
            (result != optx.RESULTS.successful, Code.stalled),
        )
        state = replace(state, u=u, arrays=eqx.filter(inner, eqx.is_array), code=code)
        return jnp.where(all_finite(answer), answer, y), state, done

    def _failure(self, state: _State) -> Array:
        return state.code

    @property
    def _inner_solver(self) -> Any:
        return getattr(innermost(self.solver), "linear_solver", None)

    @property
    def _is_scalar(self) -> bool:
        return isinstance(innermost(self.solver), BRACKETING)

    @property
    def _finds_roots(self) -> bool:
        return isinstance(self.solver, optx.AbstractRootFinder)

    def _options(self, problem: Problem) -> dict[str, Any]:
        if problem.box is None:
            return {}
        lower, upper = problem.box.lower.astype(float), problem.box.upper.astype(float)
        pick = (lambda x: x[0]) if self._is_scalar else (lambda x: x)
        return {"lower": pick(lower), "upper": pick(upper)}

    def _function(self, problem: Problem, sign: Scalar, chart: _Chart | None) -> Callable:
        def output(u: Array) -> Array:
            y = _position(problem, u, chart)
            if self._finds_roots:
                return sign * problem.residual(y).reshape(u.shape)
            if isinstance(self.solver, optx.AbstractFixedPointSolver):
                return y - problem.residual(y)
            if isinstance(self.solver, optx.AbstractLeastSquaresSolver):
                return getattr(problem, "misfit", problem.residual)(y)
            if problem.minimises:
                return problem.merit(y)
            residual = problem.residual(y)
            return dot(residual, residual) / 2

        return lambda u, _: (output(u).astype(u.dtype), None)


def innermost(solver: Any) -> Any:
    """`solver`, without wrappers such as `BestSoFarMinimiser`."""
    inner = getattr(solver, "solver", None)
    return innermost(inner) if isinstance(inner, optx.AbstractIterativeSolver) else solver


def _refuse_square_solvers(solver: Any) -> None:
    linear_solver = getattr(getattr(solver, "descent", None), "linear_solver", None)
    if claimed_tags(linear_solver):
        raise ValueError(
            f"`{type(solver).__name__}` gives its `linear_solver` a least-squares "
            f"problem, but `{type(linear_solver).__name__}` needs a square matrix of a "
            "special structure. Use `lx.QR()`, or `lx.Normal(lx.Cholesky())` for the "
            "normal equations."
        )


def _position(problem: Problem, u: Array, chart: _Chart | None) -> Vector:
    u = u.astype(problem.layout.dtype)
    return jnp.atleast_1d(u) if chart is None else chart(u)
