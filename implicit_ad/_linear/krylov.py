"""Matrix-free linear solves."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .._compile.context import spanned, step_limit
from .._compile.devices import place_in_span
from .._compile.tracing import Traced
from .._compile.trees import is_tracer
from .._core.samples import Samples
from .._core.tolerance import tightened
from .._core.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    maxima,
    nonzero_or_one,
)
from . import preconditioner
from .backend import SLACK, Backend, Factors, Matvec, Operator, System
from .dense import MAX_DENSE, Truncated
from .probes import Survey, survey
from .restarts import MIN_BASIS, Scaled, basis_size, iterate

_DEFAULT_RTOL = {"float64": 1e-12, "float32": 1e-5}
_STEPS_PER_UNKNOWN = 10
_MIN_STEPS, _MAX_STEPS = 200, 20_000


class Krylov(eqx.Module):
    """A linear solver that needs only products with the Jacobian.

    It runs conjugate gradients if the matrix is symmetric, and a form of GMRES if it is
    not or if those fail. Equations much smaller than the rest are scaled up first. Each
    answer is checked against the true residual, and a solve that stalls is a failure.
    Only then, and for at most 256 unknowns, is the matrix formed and factorised.

    Args:
        rtol: The residual to reach, relative to the right-hand side: by default 1e-12,
            or 1e-5 in float32. Where rounding prevents that, a small residual that can
            fall no further is accepted.
        max_steps: The most iterations in one solve: by default ten for each unknown,
            but at least 200 and at most 20,000. If you give it, no factorisation follows.
        symmetric: A promise that the matrix and the preconditioner are symmetric.
            Without a preconditioner, symmetry is detected and this is not needed.
        preconditioner: `preconditioner(y, args)` does its set-up and returns a linear
            function that approximates the inverse of the Jacobian, on pytrees like
            `y`. For a stepper it is `preconditioner(t, y, args, shift)`, and the matrix
            is `mass - shift * J`. Reverse mode uses that function's transpose.

    Example:
        ```python
        def jacobi(y, p):
            diagonal = 3 * y**2 + 1
            return lambda v: v / diagonal

        solver = iad.Newton(linear_solver=iad.Krylov(preconditioner=jacobi))
        p = jnp.linspace(1.0, 10.0, 1000)
        iad.root_find(lambda y, p: y**3 + y - p, jnp.ones(1000), p, solver=solver)
        ```
    """

    rtol: Any = None
    max_steps: int | None = None
    symmetric: bool = False
    preconditioner: Callable | None = None

    def __check_init__(self) -> None:
        rtol, steps = self.rtol, self.max_steps
        if rtol is not None and (jnp.ndim(rtol) or not (is_tracer(rtol) or rtol >= 0)):
            raise ValueError(f"`rtol` must be a scalar that is not negative: {rtol!r}.")
        if steps is not None and not (isinstance(steps, numbers.Integral) and steps > 0):
            raise ValueError(f"`max_steps` must be a positive integer: {steps!r}.")
        if not (self.preconditioner is None or callable(self.preconditioner)):
            raise TypeError(
                "`preconditioner` must be a function `(y, args) -> linear function`, or "
                f"`(t, y, args, shift) -> ...` for a stepper: {self.preconditioner!r}."
            )


class _Prepared(NamedTuple):
    survey: Survey
    preconditioner: Traced | None
    units: Vector | None


class Iterative(Backend):
    """`Krylov`, set up for a system.

    Attributes:
        guess: The magnitudes of a few unknowns. A basis has room for them all, so scaling
            each by itself costs no steps, and makes their units irrelevant.
        contracts: As in `System`.
        exact: A row of zeros is a failure. It has no scale, so the residual may miss it.
    """

    name = "krylov"
    direct = False
    rtol: Scalar
    max_steps: int = eqx.field(static=True)
    set_up: Traced | None
    guess: Vector | None
    symmetric: bool = eqx.field(static=True)
    lenient: bool = eqx.field(static=True)
    samples: Samples | None = eqx.field(static=True)
    contracts: bool = eqx.field(static=True)
    exact: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, settings: Krylov, system: System) -> "Iterative":
        rtol, set_up = settings.rtol, None
        if rtol is None:
            rtol = _DEFAULT_RTOL[system.layout.precision]
        if settings.preconditioner is not None:
            set_up = preconditioner.convert(settings.preconditioner, system)
        rtol, _ = tightened(rtol, 0, system.layout)
        rtol = jax.lax.stop_gradient(jnp.asarray(rtol, system.y.dtype))
        steps = step_limit(int(settings.max_steps or _default_steps(system.y.size)))
        flags = bool(settings.symmetric), system.lenient, system.samples, system.contracts
        few = system.y.size <= MAX_DENSE and not (system.stepper or spanned.value)
        guess = (
            jnp.abs(jax.lax.stop_gradient(system.y)) if few and set_up is None else None
        )
        return cls(rtol, steps, set_up, guess, *flags, stepper=system.stepper)

    def factorise(self, operator: Operator) -> Factors:
        linear = units = None
        if self.guess is not None and operator.point:
            units = jnp.fmax(jnp.abs(operator.point[0]), self.guess)
            units = jnp.where(self.guess > 0, units, nonzero_or_one(*maxima(units)))
        found = survey(operator.matvec, operator.like, units)
        if self.set_up is not None:
            linear = preconditioner.prepare(self.set_up, operator.point)
        return Factors(_Prepared(found, linear, units), ~found.finite)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        matrix = self._scaled(factors.data, matvec, transpose, b.dtype)
        x, ok = self._iterate(matrix, b, 0 if rtol is None else rtol, self.max_steps)
        ok &= factors.data.survey.sloping if self.exact else True
        return x, all_finite(x) if self.lenient else ok

    @property
    def checked(self) -> bool:  # type: ignore[override]
        return not self.lenient

    def strict(self, size: int) -> Backend:
        steps = max(self.max_steps, _default_steps(size))
        return dataclasses.replace(self, max_steps=steps, exact=True)

    def truncated(self, size: int) -> Backend:
        return (
            Truncated() if size <= MAX_DENSE and not spanned.value else self.strict(size)
        )

    def known_row_norms(self, factors: Factors) -> Vector | None:
        return factors.data.survey.norms if factors.data.units is None else None

    def accuracy(self, dtype: Any) -> Any:
        return SLACK * self.rtol

    @property
    def _share(self) -> float:
        """The length of one sample's part of a vector, if all are alike."""
        count = 1 if self.samples is None else self.samples.count * place_in_span()[1]
        return count**-0.5

    def _iterate(self, matrix: Scaled, b: Vector, rtol: Any, steps: Any) -> tuple:
        rtol = jnp.maximum(self.rtol, rtol)
        if self.samples is None:
            return iterate(matrix, b, rtol, steps)
        # In these units each sample's right-hand side has a length of one, so a residual
        # within one share of the tolerance is within it for each. They change the matrix
        # only where it couples samples.
        units = self.samples.lengths(matrix.weights * b)
        units = jnp.where(units > 0, units, nonzero_or_one(*maxima(units)))
        similar = matrix._replace(matvec=lambda v: matrix.matvec(units * v) / units)
        x, ok = iterate(similar, b / units, rtol * self._share, steps)
        return units * x, ok

    def _scaled(
        self, prepared: _Prepared, matvec: Matvec, transpose: bool, dtype: Any
    ) -> Scaled:
        weights = rows = prepared.survey.rows.astype(dtype)
        scale, units = lambda v: rows * v, prepared.units
        if transpose and self.stepper:
            # A step's matrix is near its mass, whose columns need no survey of their own.
            weights = jnp.ones_like(rows)
        elif transpose and units is not None:
            weights = units
        elif transpose:
            weights = survey(lambda v: matvec(scale(v)), rows).rows.astype(dtype)
        basis = min(basis_size(rows), self.max_steps)
        if prepared.preconditioner is None:
            columns = 1 if units is None else units
            right = scale if transpose else lambda v: columns * v
            symmetric: Any = self.symmetric | prepared.survey.symmetric
            if basis == self.max_steps:
                symmetric = False  # No other method beats a basis that holds every step.
            precondition = lambda v: columns * scale(v)
            short = self.contracts and basis == MIN_BASIS < min(rows.size, self.max_steps)
            return Scaled(matvec, weights, right, precondition, symmetric, basis, short)
        inverse = preconditioner.product(prepared.preconditioner, transpose)
        right = lambda v: inverse(v / weights)
        return Scaled(matvec, weights, right, inverse, self.symmetric, basis)


def _default_steps(n: int) -> int:
    steps = _STEPS_PER_UNKNOWN * n * place_in_span()[1]
    return max(_MIN_STEPS, min(_MAX_STEPS, steps))
