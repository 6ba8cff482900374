"""How a nonlinear solve is differentiated."""

import abc
import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._compile.custom_jvp import fixed_custom_jvp
from .._compile.tracing import trace
from .._compile.trees import (
    floats,
    partial_jvp,
    stop_gradient,
    with_floats,
    without_zeros,
)
from .._core.failure import OnFailure
from .._core.masking import differentiate_if
from .._core.vectors import Flag, Vector, all_finite, length
from .._implicit import Rule, root_of
from .._linear.backend import Backend, Factors, Matvec, Operator
from .._linear.regularity import Evidence
from .problem import Problem

# A series whose terms have grown by this factor is diverging.
_MAX_GROWTH = 100


class Run(eqx.Module):
    """The solve whose answer is to be differentiated.

    Attributes:
        throw: Whether a derivative that fails should raise, or else be NaN.
        replay: `replay(problem)` repeats the solver's steps, differentiably. It is
            `None` unless the adjoint `unrolls`.
    """

    throw: bool = eqx.field(static=True)
    replay: Any
    _evidence: Evidence


class AbstractNonlinearAdjoint(eqx.Module):
    """The base class of nonlinear adjoints. A subclass defines `attach`.

    Failed solves, aux outputs and active bounds are dealt with around it.

    Example:
        ```python
        class OneStep(iad.AbstractNonlinearAdjoint):
            def attach(self, problem, y, run):
                residual = problem.residual(y)
                return y - (residual - jax.lax.stop_gradient(residual))

        iad.fixed_point(lambda y, p: p * jnp.cos(y), 1.0, 0.5, adjoint=OneStep())
        ```
    """

    # Whether it calls `run.replay`, which makes the solver take differentiable steps.
    unrolls: ClassVar[bool] = False

    @abc.abstractmethod
    def attach(self, problem: Problem, y: Vector, run: Run) -> Vector:
        """`y`, with a derivative.

        Args:
            problem: A pytree that holds every array that `fn` depends on.
                `problem.residual(y)` is zero at the solution: it is `fn(y)` for a root,
                `y - fn(y)` for a fixed point, and the gradient for a minimum or a fit.
            y: The solution, as a flat real vector that has no derivative yet.
            run: `run.throw` says whether a derivative that fails should raise.
        """


class ImplicitAdjoint(AbstractNonlinearAdjoint):
    """The implicit function theorem: exact, in every mode and to any order.

    It costs one linear solve with the Jacobian at the solution, which is the full
    Hessian for a minimum or a fit. Its memory does not grow with the iterations.

    Args:
        linear_solver: `Krylov`, `SparseLU` or a Lineax solver. `None` takes the solver's.

    Example:
        ```python
        adjoint = iad.ImplicitAdjoint(linear_solver=iad.Krylov())
        iad.root_find(lambda y, p: y**3 - p, 1.0, 8.0, adjoint=adjoint)
        ```
    """

    linear_solver: Any = None

    def attach(self, problem: Problem, y: Vector, run: Run) -> Vector:
        return _implicit(problem, y, problem.backend, run)


class UnrolledAdjoint(AbstractNonlinearAdjoint):
    """Differentiates the solver's steps, in every mode.

    This is approximate: it is the derivative of the iterate, which also depends on `y0`,
    and no tolerance covers it. After a warm start there may be too few steps for it to
    converge. Step lengths count as constants. Reverse mode stores the solver's state
    `max_steps` times. It refuses solvers whose steps say nothing of the derivative:
    `External`, `Brent`, and Optimistix's that use only function values.

    Example:
        ```python
        fn, adjoint = lambda y, p: p * jnp.cos(y), iad.UnrolledAdjoint()
        jax.grad(lambda p: iad.fixed_point(fn, 1.0, p, adjoint=adjoint).value)(0.5)
        ```
    """

    unrolls = True

    def attach(self, problem: Problem, y: Vector, run: Run) -> Vector:
        return with_derivative_of(operator.call, y, (run.replay, problem))


class NeumannAdjoint(AbstractNonlinearAdjoint):
    """Cuts short the series `(I - G)^-1 = I + G + G^2 + ...` (Liao et al., 2018).

    `G` is the Jacobian of the map: `fn` for a fixed point, and otherwise `y` less the
    residual. This is approximate, in every mode: the error is about the map's rate of
    contraction to the power `terms`. A series whose terms grow a hundredfold is a
    failure.

    Args:
        terms: How many terms to keep. One gives Jacobian-free backpropagation.

    Example:
        ```python
        adjoint = iad.NeumannAdjoint(terms=8)
        iad.fixed_point(lambda y, p: p * jnp.cos(y), 1.0, 0.5, adjoint=adjoint)
        ```
    """

    terms: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        _require_count(self.terms, "terms")

    def attach(self, problem: Problem, y: Vector, run: Run) -> Vector:
        return _implicit(problem, y, _Series(1.0, self.terms), run)


class PhantomAdjoint(AbstractNonlinearAdjoint):
    """The phantom gradient (Geng et al., 2021), for training equilibrium models.

    It is the derivative of `steps` damped iterations from the solution,
    `y <- (1 - damping) * y + damping * fn(y)`, with none of them stored. This is
    approximate, in every mode, and tends to the exact derivative as `steps` grows if
    those iterations converge. If their steps grow a hundredfold, that is a failure.

    Args:
        steps: How many iterations.
        damping: Their weight, above zero and at most one. It may be traced.

    Example:
        ```python
        adjoint = iad.PhantomAdjoint(steps=5, damping=0.8)
        iad.fixed_point(lambda y, p: p * jnp.cos(y), 1.0, 0.5, adjoint=adjoint)
        ```
    """

    steps: int = eqx.field(static=True)
    damping: Any

    def __check_init__(self) -> None:
        _require_count(self.steps, "steps")
        if isinstance(self.damping, int | float) and not 0 < self.damping <= 1:
            raise ValueError(f"`damping` must lie in (0, 1], but is {self.damping}.")

    def attach(self, problem: Problem, y: Vector, run: Run) -> Vector:
        return _implicit(problem, y, _Series(self.damping, self.steps), run)


class _Series(Backend):
    """A fixed number of Richardson iterations, in the place of a linear solve."""

    name = "series"
    direct = checked = False
    damping: Any
    terms: int = eqx.field(static=True)

    def factorise(self, _: Operator) -> Factors:
        return Factors(None, jnp.array(False))

    def solve(self, _: Any, matvec: Matvec, b: Vector, __: Any, rtol: Any) -> tuple:
        damping = jnp.asarray(self.damping, b.dtype)

        def add_term(_: int, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            total, term = carry
            term = term - damping * matvec(term)
            return total + term, term

        total, term = jax.lax.fori_loop(1, self.terms, add_term, (b, b))
        converging = all_finite(total) & (length(term) <= _MAX_GROWTH * length(b))
        return damping * total, converging


def _implicit(problem: Problem, y: Vector, backend: Backend, run: Run) -> Vector:
    linearise = problem.linearise_for_rule if backend.dense else None
    on_failure = OnFailure.RAISE if run.throw else OnFailure.FLAG
    residual = trace(lambda problem, y: problem.residual(y), problem, y)
    traits = {"hessian": problem.is_gradient, "fit": problem.is_fit}
    rule = Rule(backend, on_failure, run._evidence, linearise, **traits)
    return root_of(rule, y, residual)


@eqx.filter_jit
def differentiable(inputs: tuple, usable: Flag, has_aux: bool) -> tuple[Vector, PyTree]:
    """The answer and the aux there, with their derivatives."""

    def attach(inputs: tuple) -> tuple[Vector, PyTree]:
        adjoint, problem, y, run = inputs
        y = problem.on_bounds(adjoint.attach(problem, y, run))
        return y, problem.aux(y) if has_aux else None

    _, problem, y, run = stop_gradient(inputs)
    if run.throw:
        return attach(inputs)
    fallback = y, problem.aux(y) if has_aux else None
    return differentiate_if(usable, attach, inputs, fallback)


def with_derivative_of(fn: Callable, y: Vector, inputs: tuple) -> Vector:
    """`y`, which equals `fn(*inputs)`, without the cost of that call."""
    return _with_derivative_of((fn, inputs), y, floats(inputs))


@functools.partial(fixed_custom_jvp, nondiff_argnums=(0,))
def _with_derivative_of(call: tuple, y: Vector, point: list) -> Vector:
    return y


@functools.partial(_with_derivative_of.defjvp, symbolic_zeros=True)
def _with_derivative_of_jvp(call: tuple, primals: tuple, tangents: tuple) -> tuple:
    (fn, inputs), moving = call, without_zeros(tangents[1])
    y = _with_derivative_of(call, *primals)
    if all(t is None for t in moving):
        return y, jnp.zeros_like(y)
    return y, partial_jvp(lambda x: fn(*with_floats(inputs, x)), primals[1], moving)[1]


def _require_count(count: Any, name: str) -> None:
    if not (isinstance(count, numbers.Integral) and int(count) >= 1):
        raise ValueError(f"`{name}` must be a positive integer, but is {count!r}.")
