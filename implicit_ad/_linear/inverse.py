"""An explicit inverse, for the small matrices that a stepper solves with many times."""

from typing import Any

import jax.numpy as jnp

from .._core.vectors import Flag, Vector
from .backend import Backend, Factors, Matvec, Operator


class Inverse(Backend):
    """A product with the inverse costs a fraction of two triangular solves."""

    name = "dense"
    dense = True

    def factorise(self, operator: Operator) -> Factors:
        return Factors(jnp.linalg.inv(operator.matrix()), jnp.array(False))

    def solve(
        self,
        factors: Factors,
        matvec: Matvec,
        b: Vector,
        *,
        transpose: bool = False,
        rtol: Any = None,
    ) -> tuple[Vector, Flag]:
        inverse = factors.data.T if transpose else factors.data
        return jnp.matmul(inverse, b, precision="highest"), jnp.array(True)
