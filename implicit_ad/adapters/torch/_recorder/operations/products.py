"""Products of matrices."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from .arguments import Rule, each, equals, times, typed


def matmul(a: Array, b: Array) -> Array:
    # On a GPU, JAX's default rounds float32 to ten bits, and Torch's does not.
    return jnp.matmul(a, b, precision="highest")


def _added(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def rule(c: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
        result = times(alpha, product(a, b))
        return result if equals(beta, 0) else result + times(beta, c)

    return rule


_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _added(matmul)),
}
RULES: dict[str, Rule] = each(typed, _PRODUCTS)
