"""The point at which a diagnostic differentiates."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._compile.trees import floats


def as_point(x: PyTree, name: str = "x") -> PyTree:
    """`x` with its Python floats as arrays. In a module they are settings, and stay."""
    is_module = lambda leaf: isinstance(leaf, eqx.Module)
    convert = lambda leaf: (
        jnp.asarray(leaf) if isinstance(leaf, float | complex) else leaf
    )
    x = jax.tree.map(convert, x, is_leaf=is_module)
    if not floats(x):
        raise TypeError(f"`{name}` holds no floating-point numbers to differentiate in.")
    return x
