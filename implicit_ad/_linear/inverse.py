"""An explicit inverse, for the small matrices that a stepper solves with many times."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.vectors import Flag, Vector, matmul
from .backend import Backend, Factors, Matvec, Operator

MAX_INVERSE = 32


class Inverse(Backend):
    """A product with the inverse costs a fraction of two triangular solves. It is found
    in plain JAX, so that the whole loop around it can be one kernel."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    dense = True

    def factorise(self, operator: Operator) -> Factors:
        return Factors(invert_in_place(operator.matrix()), jnp.array(False))

    def solve(
        self,
        factors: Factors,
        matvec: Matvec,
        b: Vector,
        *,
        transpose: bool = False,
        rtol: Any = None,
    ) -> tuple[Vector, Flag]:
        return matmul(b, factors.data if transpose else factors.data.T), jnp.array(True)


def invert_in_place(matrix: Array) -> Array:
    """Gauss-Jordan elimination with partial pivoting, moving no row until the end."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)
    row_of = lambda a, i, axis=0: jax.lax.dynamic_index_in_dim(
        a, i, axis, False, allow_negative_indices=False
    )

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, turns = state
        column = row_of(a, k, 1)
        p = jax.lax.argmax(jnp.where(turns < 0, jnp.abs(column), -1), 0, jnp.int32)
        row = jnp.where(index == k, 1, row_of(a, p)) / row_of(column, p)
        rest = jnp.where((index == k)[None], 0, a) - column[:, None] * row[None]
        return jnp.where((index == p)[:, None], row[None], rest), jnp.where(
            index == p, k, turns
        )

    start = matrix, jnp.full_like(index, -1)
    a, turns = jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(matrix)), eliminate, start)
    pivots = jnp.sum(jnp.where(turns[None] == index[:, None], index[None], 0), axis=1)
    return a[pivots][:, turns]
