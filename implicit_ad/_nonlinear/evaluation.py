"""The one place that calls `fn`: what may be asked of it, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._compile.trees import blank, select, when
from .._core.vectors import (
    Count,
    Flag,
    Scalar,
    Vector,
    all_finite,
    dot,
    length,
    matmul,
    maxima,
)
from .._linear.backend import ROUGH, Factors, Matvec, Operator
from .accuracy import Error, Scale
from .bounds import Held
from .problem import Fit, restrict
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
    code: Count

    @classmethod
    def at(cls, y: Vector, below: Any = -jnp.inf, code: Any = 0, **flags: Any) -> Any:
        """A claim is always linearised, and a solver that gives up makes one."""
        code = jnp.asarray(code, jnp.int32)
        claim = flags.pop("claim", False) | (code != 0)
        flags = {"correct": jnp.array(False), "gradient": jnp.array(False)} | flags
        below = jnp.where(claim, jnp.inf, below).astype(y.dtype)
        return cls(y, below, claim=claim, code=code, **jax.tree.map(jnp.asarray, flags))


class Evaluation(NamedTuple):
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
        misfit: A dense fit's residuals.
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


class Turn(NamedTuple):
    """Where a solver stands. After a check it starts afresh, whatever it made of that.

    Attributes:
        start: This is the first point of an attempt, or the first after a check.
        attempt: How many attempts have failed.
        active: Its next request will be served.
    """

    start: Flag
    attempt: Count
    active: Flag


class Move(NamedTuple):
    """A solver's answer to an evaluation. If it `stepped`, that point is an iterate. It
    `trusts` a correction that is sound although the Jacobian is an old one."""

    request: Request
    state: PyTree
    stepped: Flag
    trusts: Any = False


class Linearised(NamedTuple):
    """A root's model: the factors of its Jacobian and, if that is dense, the matrix."""

    factors: Factors
    matrix: Any


@dataclass(frozen=True)
class Evaluator:
    """Serves requests.

    Attributes:
        gauss_newton: A fit is to need only first derivatives.
        lands: The solver steps exactly onto bounds. Another's may stop just short.
        forcing: `forcing(merit)` is the residual that an iterative solve may leave.
    """

    problem: Any
    gauss_newton: bool
    lands: bool
    forcing: Callable = lambda merit: ROUGH**2

    @property
    def is_fit(self) -> bool:
        return self.gauss_newton and isinstance(self.problem, Fit)

    @property
    def is_quadratic(self) -> bool:
        dense = self.problem.minimises and self.problem.backend.dense
        return self.problem.holds_jacobian if self.is_fit else dense

    def empty_model(self, y: Vector) -> PyTree:
        problem, backend = self.problem, self.problem.backend
        square: Any = jnp.outer(y, y) if backend.dense else None
        if self.is_quadratic:
            if self.is_fit:
                misfit = jnp.zeros(problem.fn.program.shape[0].shape, y.dtype)
                square = Secant(y, misfit, jnp.outer(y, misfit), square, jnp.array(False))
            return blank(lambda: Quadratic.of(y, y, square, y > 0, y, False))
        if problem.minimises:
            return None
        return blank(lambda: self._factorise(Operator(lambda v: v, y, (y,), square)))

    def __call__(self, request: Request, model: PyTree, entrywise: Flag) -> Evaluation:
        serve = self._minimum if self.problem.minimises else self._root
        return serve(request, model, entrywise)

    def condition(self, y: Vector) -> tuple[Scalar, Vector]:
        """The merit, which is infinite in place of NaN, and the residual or gradient."""
        problem = self.problem
        if not problem.minimises:
            merit = length(residual := problem.residual(y))
        elif self.is_fit and self.is_quadratic:
            misfit, linear = jax.linearize(problem.misfit, y)
            merit, residual = dot(misfit, misfit) / 2, matmul(_columns(linear, y), misfit)
        else:
            merit, residual = problem.merit_and_gradient(y)
        sound = jnp.isfinite(merit) & all_finite(residual)
        return jnp.where(sound, merit, jnp.inf), residual

    def product(self, y: Vector) -> Matvec:
        """That with the Jacobian at `y`, or with the Hessian of the model."""
        if not self.is_fit:
            return jax.linearize(lambda y: self.condition(y)[1], y)[1]
        _, linear = jax.linearize(self.problem.misfit, y)
        return lambda v: jax.linear_transpose(linear, y)(linear(v))[0]

    def _factorise(self, jacobian: Operator) -> Linearised:
        jacobian = jacobian.formed() if self.problem.backend.dense else jacobian
        return Linearised(self.problem.backend.factorise(jacobian), jacobian.dense)

    def _newton(self, factors: Any, matvec: Matvec, b: Vector, merit: Scalar) -> tuple:
        backend = self.problem.backend
        x, ok = backend.solve(factors, matvec, b, False, self.forcing(merit))
        x = x if backend.pins else jnp.where(factors.singular, 0, x)
        return x, ok & ~factors.singular

    def _root(self, request: Request, model: PyTree, entrywise: Flag) -> Evaluation:
        problem, backend, y = self.problem, self.problem.backend, request.y
        residual, jacobian = Operator.jacobian(problem.residual, y)
        norm, largest = maxima(residual, y)
        finite = (norm < jnp.inf) & (largest < jnp.inf)
        merit = jnp.where(finite, length(residual, norm), jnp.inf)
        wanted = fresh = (merit <= request.linearise_below) & (merit < jnp.inf)
        model = when(fresh, lambda: self._factorise(jacobian), model)
        if backend.direct:
            wanted |= request.correct
        matvec = (lambda v: matmul(model.matrix, v)) if backend.dense else jacobian.matvec
        scale = problem.accuracy.at(y, entrywise)

        def solve() -> tuple[Vector, Flag, Error]:
            correction, solved = self._newton(model.factors, matvec, -residual, merit)
            # Measured here, so that a step with no correction spends nothing on it.
            error = problem.accuracy.at(y, entrywise).judge(correction, solved)
            return correction, solved, error

        unknown = Error(*[jnp.array(jnp.inf, y.dtype)] * 4)
        unsolved = jnp.zeros_like(y), jnp.array(False), unknown
        correction, solved, error = when(wanted, solve, unsolved)
        newton = fresh, correction, solved & (error.relative < jnp.inf), error
        return Evaluation(y, merit, residual, norm, scale, *newton, model, matvec)

    def _minimum(self, request: Request, model: PyTree, entrywise: Flag) -> Evaluation:
        problem, backend, box = self.problem, self.problem.backend, self.problem.box
        y, (largest,) = request.y, maxima(request.y)
        scale = problem.accuracy.at(y, entrywise)
        merit, gradient, hessian, curvature, misfit = self._expand(request, model)
        merit = jnp.where(jnp.isfinite(merit) & (largest < jnp.inf), merit, jnp.inf)
        margin = scale.stop_tol if self.lands else scale.accept_tol
        held = None if box is None else box.holds(y, gradient, margin)
        free: Any = True if held is None else held.free
        residual, hessian = jnp.where(free, gradient, 0), restrict(hessian, free)
        (norm,) = maxima(residual)
        fresh = (merit <= request.linearise_below) & (merit < jnp.inf) & (norm < jnp.inf)

        def solve() -> tuple:
            if not self.is_quadratic:
                factors = backend.factorise(Operator(hessian, y, (y,)))
                return None, *self._newton(factors, hessian, -residual, merit)
            matrix, mask = curvature(), jnp.broadcast_to(free, y.shape)
            new = Quadratic.of(y, gradient, matrix, mask, scale.size, backend.tiny)
            finite = self.is_fit or jnp.isfinite(matrix).all(where=jnp.outer(mask, mask))
            return new, jnp.where(finite, new.newton(), jnp.nan), new.regular

        unchanged = model, jnp.zeros_like(y), jnp.array(False)
        new, step, solved = when(fresh, solve, unchanged)
        if self.is_quadratic:
            # At the edge of a square root's domain there is no model.
            fresh &= jnp.isfinite(step).all()
            new, solved = select(fresh, new, model), solved & fresh
        step = jnp.where(jnp.isfinite(step) & free, step, 0)
        correction = step if held is None else step + (box.snap(y, held) - y)
        rest = correction, solved, scale.judge(step, solved), new, hessian, held, misfit
        return Evaluation(y, merit, gradient, norm, scale, fresh, *rest)

    def _expand(self, request: Request, model: PyTree) -> tuple:
        """The objective, its gradient, its Hessian's product and maker, and a misfit."""
        problem, y = self.problem, request.y
        if not self.is_fit:
            (merit, gradient), linear = jax.linearize(problem.merit_and_gradient, y)
            hessian = Operator(lambda v: linear(v)[1], y, (y,))
            return merit, gradient, hessian.matvec, hessian.matrix, None
        misfit, linear = jax.linearize(problem.misfit, y)
        merit, noise = dot(misfit, misfit) / 2, problem.accuracy.objective_noise
        wanted = request.gradient | (merit <= request.linearise_below)
        if not self.is_quadratic:
            transpose = lambda r: jax.linear_transpose(linear, y)(r)[0]
            gradient = when(wanted, lambda: transpose(misfit), jnp.zeros_like(y))
            return merit, gradient, lambda v: transpose(linear(v)), None, None
        columns = when(wanted, lambda: _columns(linear, y), model.secant.columns)
        curvature = lambda: model.secant.moved(y, misfit, columns, noise)
        return merit, matmul(columns, misfit), lambda v: v, curvature, misfit


def _columns(linear: Matvec, y: Vector) -> Array:
    return jax.vmap(linear)(jnp.eye(y.size, dtype=y.dtype))
