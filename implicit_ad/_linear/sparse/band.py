"""An LU with partial pivoting of a narrow band, which stays in the program.

The stages of a control problem give such a band (Wright, *Interior point methods for
optimal control of discrete time systems*, 1993). It takes less time to factorise than a
call of the host does, and lets the loop around it be one kernel.

Only a few rows reach the column that is being eliminated, and they are held in a *front*.
The pivot's row leaves it and the next row takes that slot. Column `j` is stored at `j`
modulo the front's width, so no row or column ever moves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._compile.calls import one_kernel
from ..._compile.trees import put, take
from ..._core.vectors import Flag, Vector, all_finite, nonzero_or_one
from ..backend import Backend, Factors, Matvec, Operator
from .packed import Packed, gathered
from .pattern import Band, Pattern

# A front's rows are whole vectors of the widest registers.
_VECTOR = 8


class _Steps(NamedTuple):
    """The factors, with a row for each step of the elimination.

    Attributes:
        slots: Where in the front the pivot's row was.
        lower: The multiple of it that was taken from each slot.
        upper: That row over its pivot, without the pivot.
        reciprocals: Those of the pivots.
    """

    slots: Array
    lower: Array
    upper: Array
    reciprocals: Array


def _width(band: Band) -> int:
    return -(-(band.lower + band.upper + 1) // _VECTOR) * _VECTOR


def _as_rows(matrix: Packed, band: Band) -> Array:
    """Those of a `matrix` within the `band`, in its order and as a front stores them."""
    n, width, place = len(band.order), _width(band), np.argsort(band.order)
    places = (place * width + place[matrix.columns] % width).astype(np.int32)
    zeros = jnp.zeros(n * width, matrix.entries.dtype)
    return _added(zeros, places, matrix.entries).reshape(n, width)


class BandLU(Backend):
    """It factorises a symmetric `Operator` that is `packed`, and pins no unknown if that
    is singular."""

    name = "sparse"
    pattern: Pattern = eqx.field(static=True)

    def factorise(self, operator: Operator) -> Factors:
        assert operator.packed is not None
        height = self.pattern.band.lower + 1
        rows = _as_rows(operator.packed, self.pattern.band)
        scales = 1 / nonzero_or_one(jnp.abs(rows).sum(axis=1))
        steps = _eliminate(scales[:, None] * rows, height)
        return Factors((steps, scales), ~all_finite(steps.reciprocals))

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        (steps, scales), order = factors.data, self.pattern.band.order
        x = _backward(steps, _forward(steps, scales * gathered(b, order)))
        return gathered(x, np.argsort(order)), all_finite(x)


class Condensed(NamedTuple):
    """The symmetric band `H + J' W J`, for a diagonal `W`, as the `rows` of a front."""

    band: Band
    rows: Array

    @classmethod
    def of(cls, hessian: Packed, jacobian: Packed, weights: Vector) -> "Condensed":
        n = hessian.entries.shape[1]
        h, j = hessian.pattern(n), jacobian.pattern(n)
        band = Pattern.of(h + h.T + j.T @ j, given=False).band
        place, width = np.argsort(band.order).astype(np.int32), _width(band)
        starts, offsets = place * width, place % width

        def add(total: Vector, given: tuple[Array, Array]) -> tuple[Vector, None]:
            """The products of one entry of each row of `J` with that whole row."""
            first, entry = given
            where = first[None] + offsets[jacobian.columns]
            return _added(total, where, (weights * entry)[None] * jacobian.entries), None

        total = _as_rows(hessian, band).ravel()
        total, _ = jax.lax.scan(add, total, (starts[jacobian.columns], jacobian.entries))
        return cls(band, total.reshape(n, width))

    @property
    def diagonal(self) -> Vector:
        place, width = np.argsort(self.band.order), self.rows.shape[1]
        return gathered(self.rows.ravel(), place * width + place % width)

    def is_positive(self, more: Vector) -> Flag:
        """Whether it is definite with `more` on its diagonal, which may be infinite."""
        n, width = self.rows.shape
        own = _places(n, width)[:, None] == jnp.arange(width, dtype=jnp.int32)[None]
        rows = self.rows + jnp.where(own, gathered(more, self.band.order)[:, None], 0)
        reciprocals = _eliminate(rows, self.band.lower + 1, pivoting=False).reciprocals
        return ((reciprocals >= 0) & (reciprocals < jnp.inf)).all()


def _sweep(step: Callable, front: Array, given: tuple, reverse: bool = False) -> Any:
    """The outputs of a scan. It is a kernel even where its arrays are too large for the
    rest to be one, since XLA takes longer to dispatch a step than to make it."""
    return one_kernel(lambda: jax.lax.scan(step, front, given, reverse=reverse)[1])


def _added(total: Vector, places: Any, terms: Array) -> Vector:
    return total.at[places].add(
        terms, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _entering(rows: Array, height: int) -> tuple[Array, Array]:
    """The first front, and what enters it at each step."""
    return rows[:height], jnp.concatenate([rows[height:], jnp.zeros_like(rows[:height])])


def _places(n: int, width: int) -> Array:
    """Each of `n` numbers modulo `width`."""
    return jax.lax.rem(jnp.arange(n, dtype=jnp.int32), jnp.int32(width))


def _eliminate(rows: Array, height: int, pivoting: bool = True) -> _Steps:
    n, width = rows.shape

    def step(front: Array, given: tuple[Array, Array, Array]) -> tuple[Array, _Steps]:
        place, oldest, entering = given
        column = take(front.T, place)
        slot = jax.lax.argmax(jnp.abs(column), 0, jnp.int32) if pivoting else oldest
        reciprocal, row = 1 / take(column, slot), take(front, slot)
        lower = column * reciprocal
        others = jnp.arange(width, dtype=jnp.int32) != place
        front = jnp.where(others[None], front - lower[:, None] * row[None], 0)
        upper = jnp.where(others, row * reciprocal, 0)
        return put(front, slot, entering), _Steps(slot, lower, upper, reciprocal)

    front, entering = _entering(rows, height)
    given = _places(n, width), _places(n, height), entering
    return _sweep(step, front, given)


def _forward(steps: _Steps, b: Vector) -> Vector:
    height = steps.lower.shape[1]

    def step(front: Vector, given: tuple[Array, Array, Array]) -> tuple[Vector, Array]:
        slot, lower, entering = given
        leaving = take(front, slot)
        vacant = jnp.arange(height, dtype=jnp.int32) == slot
        return jnp.where(vacant, entering, front - lower * leaving), leaving

    front, entering = _entering(b, height)
    return _sweep(step, front, (steps.slots, steps.lower, entering)) * steps.reciprocals


def _backward(steps: _Steps, b: Vector) -> Vector:
    n, width = steps.upper.shape

    def step(known: Vector, given: tuple[Array, Array, Array]) -> tuple[Vector, Array]:
        place, upper, right = given
        # The next step waits for this sum, so it is made of short ones.
        x = right - (upper * known).reshape(-1, _VECTOR).sum(axis=0).sum()
        return jnp.where(jnp.arange(width, dtype=jnp.int32) == place, x, known), x

    given = _places(n, width), steps.upper, b
    return _sweep(step, jnp.zeros(width, b.dtype), given, reverse=True)
