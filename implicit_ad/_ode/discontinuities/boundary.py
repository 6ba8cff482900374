"""Finding a crossing again, after a derivative has split the steps that led to it.

Finer steps end a little off the boundary, by the value's own error. If a band is thinner
than that, its gap has another slope there, or even the opposite one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._compile.tracing import trace
from ..._compile.trees import select, stop_gradient
from ..._core.vectors import Count, Flag, Scalar

# Far from a cluster of m roots, a Newton step covers 1/m of the way. These are enough to
# gain eight digits with m = 6.
_MAX_STEPS = 128


class _Point(NamedTuple):
    shift: Scalar
    value: Scalar
    slope: Scalar


class _Newton(NamedTuple):
    """The `best` point so far, from which it tries this `share` of a Newton `step`."""

    best: _Point
    step: Scalar
    share: Scalar
    steps: Count
    converged: Flag


def to_boundary(
    gap: Callable[[Scalar], Scalar], sense: Scalar, precision: Scalar
) -> tuple[Scalar, Flag]:
    """The shift in time to a root of `gap(shift)` near zero, and whether there is one.

    Its slope has the sign of `sense`, unless that is zero. If the nearest root is the
    band's other edge, that is divided out, as in Maehly's method for polynomials.
    """
    traced = trace(lambda _, shift: gap(shift), None, precision)
    constant = traced.with_consts(stop_gradient(traced.consts))

    def search(carry: tuple) -> tuple:
        tries, other, _, _ = carry

        def deflated(shift: Scalar) -> Scalar:
            return constant(shift) / jnp.where(tries > 0, shift - other, 1)

        root, converged = _newton(deflated, precision)
        slope = root.slope * jnp.where(tries > 0, root.shift - other, 1)
        return tries + 1, root.shift, converged, converged & (slope * sense < 0)

    start = jnp.int32(0), jnp.zeros_like(precision), jnp.array(False), jnp.array(True)
    again = lambda carry: carry[3] & (carry[0] < 2)
    _, shift, converged, opposite = jax.lax.while_loop(again, search, start)
    found = converged & ~opposite
    return jnp.where(found, shift, 0), found


def _newton(fn: Callable[[Scalar], Scalar], precision: Scalar) -> tuple[_Point, Flag]:
    """From zero, with steps that are halved until they help."""

    def improve(old: _Newton) -> _Newton:
        shift = old.best.shift - old.share * old.step
        new = _Point(shift, *jax.jvp(fn, (shift,), (jnp.ones_like(shift),)))
        first = old.steps == 0
        better = first | ((abs(new.value) < abs(old.best.value)) & (new.slope != 0))
        step = jnp.where(new.value == 0, 0, new.value / new.slope)
        # A whole step over which the slope holds must help, unless only rounding is left.
        steady = abs(new.slope - old.best.slope) <= abs(old.best.slope) / 2
        return _Newton(
            best=select(better, new, old.best),
            step=jnp.where(better, step, old.step),
            share=jnp.where(better, 1, old.share / 2),
            steps=old.steps + 1,
            converged=jnp.where(
                better, abs(step) <= precision, steady & (old.share == 1)
            ),
        )

    def more(state: _Newton) -> Flag:
        return ~state.converged & jnp.isfinite(state.step) & (state.steps < _MAX_STEPS)

    zero = jnp.zeros_like(precision)
    start = _Newton(_Point(zero, zero, zero), zero, zero, jnp.int32(0), jnp.array(False))
    end = jax.lax.while_loop(more, improve, start)
    return end.best, end.converged
