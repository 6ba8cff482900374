"""Differentiating a step's stages by the implicit rule."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..._core.vectors import Flag, Vector
from ..._implicit import implicit_jvp
from ..._linear.backend import Backend, Factors, Matvec, Operator


class StageSolver(Backend):
    """Solves with the Jacobian of the stage equations, through the factorisation that
    the step already has."""

    name = "stages"
    stepper: bool = eqx.field(static=True, default=True, kw_only=True)

    def factorise(self, operator: Operator) -> Factors:
        return Factors(None, jnp.array(False))


class Direct(StageSolver):
    """For a Jacobian that has a `substitute(b, transpose)` which is exact."""

    jacobian: Any

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        return self.jacobian.substitute(b, transpose)


def as_root(stages: Array, residual: Callable[[Array], Array], solver: Backend) -> Array:
    """`stages`, as the root of `residual`: a function of all that it closes over."""
    return implicit_jvp(
        lambda _, stages: (stages, None),
        lambda stages, *_: residual(stages),
        None,
        stages,
        linear_solver=solver,
        throw=False,
    )[0]
