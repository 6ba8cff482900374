"""The one place that calls `fn`: what may be asked of it, and what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from .._compile.trees import blank, select, when
from .._core.vectors import Flag, Scalar, Vector, all_finite, dot, length, matmul, maxima
from .._linear.backend import Matvec, Operator
from .accuracy import Error, Scale
from .bounds import Held
from .problem import Fit, Minimum, Problem, restrict
from .quadratic import Quadratic, Secant


class Request(eqx.Module):
    """A point at which to evaluate `fn`.

    Attributes:
        linearise_below: If the merit there is no higher, a new Jacobian or Hessian is
            wanted, with its Newton correction.
        correct: Otherwise, the correction from the last factorisation is wanted.
        gradient: Otherwise, a fit's gradient is wanted.
        claim: The solver offers this point for the test of success.
        code: Why it can do no better, or zero.
    """

    y: Vector
    linearise_below: Scalar
    correct: Flag
    gradient: Flag
    claim: Flag
    code: Int[Array, ""]

    @classmethod
    def at(
        cls,
        y: Vector,
        linearise_below: Any = -np.inf,
        *,
        correct: Any = False,
        gradient: Any = False,
        claim: Any = False,
        code: Any = 0,
    ) -> "Request":
        """A claim is always linearised, and a solver that gives up makes one."""
        code = jnp.asarray(code, jnp.int32)
        claim = claim | (code != 0)
        below = jnp.where(claim, jnp.inf, linearise_below).astype(y.dtype)
        return cls(y, below, jnp.asarray(correct), jnp.asarray(gradient), claim, code)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The answer to a `Request`.

    Attributes:
        merit: As `problem.merit`, but infinite in place of NaN.
        residual: For a minimum or a fit, the whole gradient.
        residual_norm: Its largest entry that no bound holds.
        fresh: The point was linearised.
        correction: The Newton correction, or the best that there is in its place.
        solved: That came from a regular matrix, by a solve that converged.
        error: Its size, which is infinite if not.
        model: What is kept of the last linearisation.
        jacobian: Products with the Jacobian or Hessian. If `fresh`, it is that at `y`.
        misfit: A fit's residuals.
    """

    y: Vector
    merit: Scalar
    residual: Vector
    residual_norm: Scalar
    scale: Scale
    fresh: Flag
    correction: Vector
    solved: Flag
    error: Error
    model: PyTree
    jacobian: Matvec
    held: Held | None = None
    misfit: Vector | None = None

    @property
    def free(self) -> Any:
        return True if self.held is None else self.held.free


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Serves requests. With `gauss_newton`, a fit needs only first derivatives."""

    problem: Problem
    gauss_newton: bool

    @property
    def _is_fit(self) -> bool:
        return self.gauss_newton and isinstance(self.problem, Fit)

    @property
    def _is_quadratic(self) -> bool:
        problem: Any = self.problem
        return (
            problem.holds_jacobian
            if self._is_fit
            else problem.minimises and problem.backend.dense
        )

    def empty_model(self, y: Vector) -> PyTree:
        backend, square = (
            self.problem.backend,
            jnp.outer(y, y) if self.problem.backend.dense else None,
        )
        if self._is_quadratic:
            curvature: Any = square
            if self._is_fit:
                misfit = jnp.zeros(self.problem.fn.program.shape[0].shape, y.dtype)
                curvature = Secant(
                    y, misfit, jnp.outer(y, misfit), square, jnp.array(False)
                )
            return blank(lambda: Quadratic.of(y, y, curvature, y > 0, y, False))
        if self.problem.minimises or not backend.direct:
            return None
        return blank(
            lambda: (backend.factorise(Operator(lambda v: v, y, (y,), square)), square)
        )

    def __call__(
        self, request: Request, model: PyTree, forcing: Callable, entrywise: Flag
    ) -> Evaluation:
        """`forcing(merit)` is the relative residual that an iterative solve may leave."""
        serve = self._minimum if self.problem.minimises else self._root
        return serve(request, model, forcing, entrywise)

    def _root(
        self, request: Request, model: PyTree, forcing: Callable, entrywise: Flag
    ) -> Evaluation:
        problem, backend, y = self.problem, self.problem.backend, request.y
        residual, jacobian = Operator.jacobian(problem.residual, y)
        norm, largest = maxima(residual, y)
        merit = jnp.where(
            (norm < jnp.inf) & (largest < jnp.inf), length(residual, norm), jnp.inf
        )
        fresh = (merit <= request.linearise_below) & (merit < jnp.inf)
        wanted, matvec = fresh, jacobian.matvec
        if backend.direct:
            model = when(fresh, lambda: self._factorise(jacobian), model)
            wanted |= request.correct
            if backend.dense:
                matvec = lambda v: matmul(model[1], v)

        def solve() -> tuple[Vector, Flag]:
            factors = model[0] if backend.direct else backend.factorise(jacobian)
            x, ok = backend.solve(factors, matvec, -residual, rtol=forcing(merit))
            return jnp.where(factors.singular, 0, x), ok & ~factors.singular

        correction, solved = when(wanted, solve, (jnp.zeros_like(y), jnp.array(False)))
        scale = problem.accuracy.at(y, largest, entrywise)
        error = scale.judge(correction, solved)
        rest = (
            fresh,
            correction,
            solved & (error.relative < jnp.inf),
            error,
            model,
            matvec,
        )
        return Evaluation(y, merit, residual, norm, scale, *rest)

    def _factorise(self, jacobian: Operator) -> tuple:
        jacobian = jacobian.formed() if self.problem.backend.dense else jacobian
        return self.problem.backend.factorise(jacobian), jacobian.dense

    def _minimum(
        self, request: Request, model: PyTree, forcing: Callable, entrywise: Flag
    ) -> Evaluation:
        problem, y = self.problem, request.y
        assert isinstance(problem, Minimum)
        scale = problem.accuracy.at(y, None, entrywise)
        expand = self._expand_fit if self._is_fit else self._expand_objective
        merit, gradient, hessian, curvature, misfit = expand(request, model)
        merit = jnp.where(jnp.isfinite(merit) & all_finite(y), merit, jnp.inf)
        # An interior-point method stops just short of a bound.
        box = problem.box
        held = None if box is None else box.holds(y, gradient, scale.accept_tol)
        free: Any = True if held is None else held.free
        residual, hessian = jnp.where(free, gradient, 0), restrict(hessian, free)
        (norm,) = maxima(residual)
        fresh = (merit <= request.linearise_below) & (merit < jnp.inf) & (norm < jnp.inf)

        def solve() -> tuple[PyTree, Vector, Flag]:
            if self._is_quadratic:
                matrix, mask = curvature(), jnp.broadcast_to(free, y.shape)
                new = Quadratic.of(
                    y, gradient, matrix, mask, scale.size, problem.backend.tiny
                )
                finite = (
                    True
                    if self._is_fit
                    else all_finite(jnp.where(jnp.outer(mask, mask), matrix, 0))
                )
                return new, jnp.where(finite, new.newton(), jnp.nan), new.regular
            factors = problem.backend.factorise(Operator(hessian, y, (y,)))
            x, ok = problem.backend.solve(
                factors, hessian, -residual, rtol=forcing(merit)
            )
            return None, jnp.where(factors.singular, 0, x), ok & ~factors.singular

        new, correction, solved = when(
            fresh, solve, (model, jnp.zeros_like(y), jnp.array(False))
        )
        if self._is_quadratic:
            # At the edge of a square root's domain there is no model.
            fresh &= all_finite(correction)
            new, solved = select(fresh, new, model), solved & fresh
        correction = jnp.where(jnp.isfinite(correction) & free, correction, 0)
        error = scale.judge(correction, solved)
        if box is not None and held is not None:
            correction += box.snap(y, held) - y
        rest = fresh, correction, solved, error, new, hessian
        return Evaluation(y, merit, gradient, norm, scale, *rest, held, misfit)

    def _expand_objective(self, request: Request, model: PyTree) -> tuple:
        """The objective, its gradient and Hessian's product, and how to form the latter."""
        assert isinstance(self.problem, Minimum)
        y = request.y
        (merit, gradient), linear = jax.linearize(self.problem.merit_and_gradient, y)
        hessian = Operator(lambda v: linear(v)[1], y, (y,))
        return merit, gradient, hessian.matvec, hessian.matrix, None

    def _expand_fit(self, request: Request, model: PyTree) -> tuple:
        assert isinstance(self.problem, Fit)
        y = request.y
        misfit, linear = jax.linearize(self.problem.misfit, y)
        merit = dot(misfit, misfit) / 2
        wanted = request.gradient | (merit <= request.linearise_below)
        if not self._is_quadratic:
            transpose = lambda r: jax.linear_transpose(linear, y)(r)[0]
            gradient = when(wanted, lambda: transpose(misfit), jnp.zeros_like(y))
            return merit, gradient, lambda v: transpose(linear(v)), None, None
        form = lambda: jax.vmap(linear)(jnp.eye(y.size, dtype=y.dtype))
        columns = when(wanted, form, model.secant.columns)
        noise = self.problem.accuracy.objective_noise
        curvature = lambda: model.secant.moved(y, misfit, columns, noise)
        return merit, matmul(columns, misfit), lambda v: v, curvature, misfit
