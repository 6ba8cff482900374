"""An explicit inverse, for the small matrices that a stepper solves with many times."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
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
        return Factors(gauss_jordan(operator.matrix()), jnp.array(False))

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


def gauss_jordan(matrix: Array) -> Array:
    """The inverse, by elimination with partial pivoting. No row moves until the end."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def line(a: Array, i: Array, axis: int = 0) -> Array:
        return jax.lax.dynamic_index_in_dim(
            a, i, axis, keepdims=False, allow_negative_indices=False
        )

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, turns = state
        column = line(a, k, axis=1)
        p = jax.lax.argmax(jnp.where(turns < 0, jnp.abs(column), -1), 0, jnp.int32)
        row = jnp.where(index == k, 1, line(a, p)) / line(column, p)
        rest = jnp.where((index == k)[None], 0, a) - column[:, None] * row[None]
        chosen = index == p
        return jnp.where(chosen[:, None], row[None], rest), jnp.where(chosen, k, turns)

    start = matrix, jnp.full_like(index, -1)
    a, turns = jax.lax.fori_loop(np.int32(0), np.int32(len(matrix)), eliminate, start)
    pivots = jnp.sum(jnp.where(turns[None] == index[:, None], index[None], 0), axis=1)
    return a[pivots][:, turns]
