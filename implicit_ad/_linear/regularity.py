"""The test of a derivative, which solves with the Jacobian `J` at a computed root.

The root is known only to within its error, and `J` to within rounding. If that changes it
by `E`, the solution changes by `J^-1 E` of itself, so the spectral radius of that must be
small (Kantorovich, 1948). At a multiple root it is a half or more. The solution is then
refined against the true `J`, until its own error is known to be small.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .._analysis.rounding import has_own_tolerance
from .._compile.tracing import Traced
from .._compile.trees import select, when
from .._compile.unstable import unvmap_any
from .._core.results import Code, first_failure
from .._core.vectors import Count, Flag, Scalar, Vector, maxima, noise, nonzero_or_one
from .backend import ROUGH, SLACK, Backend, Factors, Matvec, Operator
from .conditioning import (
    MAX_NOISE,
    TWO_DIGITS,
    Conditioning,
    Factorised,
    inverts,
    is_negligible,
    sample_rounding,
    spread,
)
from .probes import SAMPLES

# The most that `J` may change over the error that a solver leaves. It is well below the
# half of a double root. Rounding is magnified so that `MAX_NOISE` of it counts as much.
MAX_CHANGE = 0.1
NOISE_WEIGHT = MAX_CHANGE / MAX_NOISE


class Evidence(eqx.Module):
    """What is known of a root when its derivative is asked for.

    Attributes:
        error: The step to it that the solver has left out, in `units`.
        noise: A sample of the error to which rounding leads, in the same.
        units: The scale on which each unknown was solved for.
        sizes: Those beside which an error counts. One that does not count is infinite.
        conditioning: That of the Jacobian, in those units, if it is known.
        factors: The backend's, if they are known, of the Jacobian or of one nearby.
        linear: The Jacobian is the same everywhere.
    """

    error: Vector
    noise: Vector
    units: Vector
    sizes: Vector
    conditioning: Conditioning | None = None
    factors: Factors | None = None
    linear: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(
        cls, error: Vector, noise: Vector, units: Vector, *rest: Any, **more: Any
    ) -> "Evidence":
        """The two steps need few digits, so they are kept in half the memory."""
        error, noise = ((x / units).astype(jnp.float32) for x in (error, noise))
        return cls(error, noise, units, *rest, **more)

    @classmethod
    def gather(cls, fn: Matvec, y: Vector, value: Vector, at: Factorised) -> "Evidence":
        """For a root that comes with none. `fn(y)` is `value`."""
        largest = nonzero_or_one(maxima(y)[0])
        units = jnp.where(jnp.abs(y) > jnp.finfo(y.dtype).eps * largest, abs(y), largest)
        residuals = jnp.stack([-value, sample_rounding(fn, y, units, 0)])
        error, noise = jnp.unstack(jax.lax.map(lambda b: at.solve(b, 0)[0], residuals))
        return cls.of(error, noise, units, jnp.broadcast_to(largest, y.shape))

    def only_if(self, ok: Flag) -> "Evidence":
        """A solve that has failed may have left NaN."""
        error, noise = select(ok, (self.error, self.noise), (0, 0))
        return dataclasses.replace(self, error=error, noise=noise)

    def step(self, turn: Count) -> Vector:
        """One within the root's error. Its parts take each pair of signs in turn, since
        they may cancel, and a multiple root's Jacobian is nearly level on one side."""
        sign = lambda bit: jnp.where(turn & bit, -1, 1).astype(self.error.dtype)
        relative = sign(2) * self.error + sign(1) * NOISE_WEIGHT * self.noise
        return relative.astype(self.units.dtype) * self.units

    def with_factors(self, backend: Backend, factors: Factors) -> "Evidence":
        """Those of a large dense matrix are not kept: a batch that is never
        differentiated would hold them for every member."""
        large = backend.dense and not backend.tiny
        return self if large else dataclasses.replace(self, factors=factors)


class AtRoot(eqx.Module):
    """A Jacobian that has been factorised and tested.

    Attributes:
        rows: The norms of its rows, in `units`.
        gain: How many units an error of those norms in the equations leads to.
        regular: It is so for every point within the root's error.
        solvable: The backend could solve with it.
        product: One for a symmetric matrix that needs no call of the function.
        fit: It is a fit's Hessian, whose `gain` is the square of the problem's.
    """

    factors: Factors
    units: Vector
    rows: Vector
    gain: Scalar
    regular: Flag
    solvable: Flag
    product: Callable | None
    fit: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        backend: Backend,
        fn: Traced,
        y: Vector,
        known: Evidence | None,
        own: Any,
        fit: bool = False,
    ) -> "AtRoot":
        """`own(y)` is the Jacobian of `fn` as an `Operator`, unless it is `None`.
        That of a `fit` has products that are more exact than its entries."""
        value, operator = Operator.jacobian(fn, y) if own is None else (None, own(y))
        if fit and not has_own_tolerance(fn.program.jaxpr):
            operator = dataclasses.replace(operator, factored=True)
        if known is not None and known.factors is not None:
            at = Factorised(backend, operator, known.factors)
        else:
            at = Factorised.of(backend, operator.formed() if backend.dense else operator)
        if known is None:
            known = Evidence.gather(fn, y, fn(y) if value is None else value, at)
        conditioning = known.conditioning or Conditioning.of(at, known.units, fit)
        units = jnp.where(known.sizes < jnp.inf, known.sizes, known.units)
        (gain,) = maxima(conditioning.response / units)
        solvable = conditioning.regular
        regular = _is_regular(fn, y, at, known, conditioning) & ~at.factors.singular
        # A direct solver, or one on the host, gives no finite answer if it is singular.
        regular &= gain < jnp.inf
        if operator.factored and not backend.dense:
            solvable = inverts(at, conditioning.response, units, solvable)
        product = None if own is None else operator.matvec
        rows = conditioning.rows
        return cls(at.factors, units, rows, gain, regular, solvable, product, fit)

    def solve(self, backend: Backend, matvec: Matvec, b: Vector, transpose: bool) -> Any:
        """The solution with `matvec`, which is `J` or its `transpose`, and a code."""
        matvec, aim = self.product or matvec, backend.accuracy(b.dtype)
        unknowns, equations = 1 / self.units, 1 / self.rows
        if transpose:
            unknowns, equations = self.rows, self.units
        usable = self.regular & self.solvable

        def improve(last: _Refinement) -> _Refinement:
            rtol = jnp.where(last.first, 0, jnp.fmin(aim / last.error, ROUGH))
            dx, ok = backend.solve(self.factors, matvec, last.residual, transpose, rtol)
            x = jnp.where(last.going, last.x + dx, last.x)
            # An iteration is judged by what it leaves of its own right-hand side, since
            # its correction may be small only because it has missed a direction.
            residual = b - matvec(x) if backend.direct else last.residual - matvec(dx)
            size, change, before, after = maxima(
                unknowns * x,
                unknowns * dx,
                equations * last.residual,
                equations * residual,
            )
            # Each solve is one more sample of the gain, and leans to the weak directions.
            size, gain = nonzero_or_one(size), jnp.fmax(last.gain, change / before)
            error, gaining = gain * after / size, last.first | (after < before / 2)
            if backend.direct:
                gaining = last.first | (change < last.change / 2)
                error = jnp.where(last.first, error, jnp.minimum(error, change / size))
                error = jnp.where(gaining, error, change / size)
            error = jnp.where((ok | ~last.first) & (size < jnp.inf), error, jnp.inf)
            going = last.going & usable & gaining & (error > aim) & (error < jnp.inf)
            error, gain = select(last.going, (error, gain), (last.error, last.gain))
            ok = jnp.where(last.going, ok, last.ok)
            return _Refinement(x, residual, error, change, gain, ok, ~yes, going)

        one, yes = jnp.ones((), b.dtype), jnp.array(True)
        start = _Refinement(jnp.zeros_like(b), b, one, one, self.gain, yes, yes, yes)
        end = jax.lax.while_loop(lambda state: unvmap_any(state.going), improve, start)
        # An error above the aim must be that of rounding, and not of a failed iteration.
        eps = jnp.finfo(b.dtype).eps
        rounding = SLACK * eps * (jnp.sqrt(end.gain) if self.fit else end.gain)
        excused = backend.direct | (end.ok & (end.error <= rounding))
        most = jnp.maximum(aim, jnp.where(excused, TWO_DIGITS, 0))
        accurate = self.solvable & (end.error <= most)
        # A direction that the test has missed, and this solve has met, must leave digits.
        met = end.gain / spread(b)
        missed = (ROUGH * met > self.gain) & (eps * met > MAX_NOISE)
        code = first_failure(
            (~self.regular | missed, Code.singular_derivative),
            (~accurate, Code.unconverged_derivative),
        )
        return end.x, code


class _Refinement(NamedTuple):
    """`error` is that of `x`, relative to it. `change` is the size of the last step,
    whose solve was `ok`."""

    x: Vector
    residual: Vector
    error: Scalar
    change: Scalar
    gain: Scalar
    ok: Flag
    first: Flag
    going: Flag


class _Power(NamedTuple):
    """`squares` sums those of the growth in each round of power iteration."""

    v: Vector
    squares: Scalar
    rounds: Count
    going: Flag


def _is_regular(
    fn: Matvec, y: Vector, at: Factorised, known: Evidence, conditioning: Conditioning
) -> Flag:
    """Whether the spectral radius of `J^-1 E` is small, by power iteration."""
    units = jnp.where(known.sizes < jnp.inf, known.units, jnp.inf)
    (gain,) = maxima(conditioning.response / units)
    # That an iteration converged vouches for nothing with a fit, or near singularity.
    wary = (at.direct or at.operator.factored) | (gain > jnp.finfo(y.dtype).eps ** -0.5)

    def apply(last: _Power) -> _Power:
        rounding = at.operator.rounding(last.v, last.rounds)
        change = NOISE_WEIGHT * rounding
        change += 0 if known.linear else _change(fn, y, known.step(last.rounds), last.v)
        most = gain * conditioning.level(change)
        going = last.going & ~is_negligible(most, MAX_CHANGE, wary)
        # What an iteration leaves out must not be able to matter.
        rtol = ROUGH * jnp.fmin(MAX_CHANGE / most, 1)
        v = when(going, lambda: at.solve(change, rtol)[0], jnp.zeros_like(y))
        (growth,) = maxima(v / units)
        # The first round's growth depends on the units, and the later ones' do not.
        counted = going & (last.rounds > 0)
        squares = last.squares + jnp.where(counted, growth**2, 0)
        slight = is_negligible(growth, MAX_CHANGE, wary) & (counted | ~wary)
        going &= ~slight & (last.rounds < SAMPLES)
        v = jnp.where(units < jnp.inf, v / nonzero_or_one(growth), 0)
        return _Power(v, squares, last.rounds + 1, going)

    zero = jnp.zeros((), y.dtype)
    start = _Power(known.units * noise(y, 5), zero, jnp.int32(0), conditioning.regular)
    end = jax.lax.while_loop(lambda state: unvmap_any(state.going), apply, start)
    return end.squares <= SAMPLES * MAX_CHANGE**2


def _change(fn: Matvec, y: Vector, step: Vector, v: Vector) -> Vector:
    """The smooth part of the change in `J v` over `step`.

    A kink does not make a root singular, since the derivative on either side will do. It
    shows in only one of two neighbouring intervals, so the lesser change is taken.
    """
    multiples = jnp.arange(1, 4, dtype=y.dtype)
    product = lambda k: jax.jvp(fn, (y + k * step,), (v,))[1]
    near, middle, far = jnp.unstack(jax.lax.map(product, multiples))
    first, second = middle - near, far - middle
    lesser = jnp.where(jnp.abs(first) < jnp.abs(second), first, second)
    # Beyond the edge of its domain a function says nothing.
    return jnp.where(jnp.isfinite(lesser), lesser, 0)
