"""Scalar equations, each with a guess and any root, that mislead a test of success."""

import jax.numpy as jnp
import numpy as np

ROOTS = {
    "tiny": (lambda y: y**2 - 1e-24, 1.0, 1e-12),
    "huge": (lambda y: y**2 - 1e24, 1.0, 1e12),
    "far guess": (lambda y: y**2 - 1, 1e20, 1.0),
    "zero": (jnp.sin, 0.5, 0.0),
    "zero in rounding": (lambda y: jnp.exp(y) * 0.1 + 0.2 - 0.3, 0.5, 0.0),
    "zero from rounding": (lambda y: jnp.exp(y) * 0.1 + 0.2 - 0.3, 1e-17, 0.0),
    "double zero": (lambda y: y**2, 1.0, 0.0),
    "triple zero": (lambda y: y**3, 1.0, 0.0),
    "double": (lambda y: (y - 1) ** 2, 3.0, 1.0),
    "double in rounding": (lambda y: y**2 - 0.6 * y + 0.09, 3.0, 0.3),
    "everywhere": (lambda y: 0 * y, 3.0, 3.0),
    "edge of the domain": (lambda y: jnp.log(y) + 20, 1.0, np.exp(-20)),
    "noisy": (lambda y: y - 2 + 1e-8 * jnp.sign(jnp.sin(1e12 * y)), 1.0, 2.0),
}
NOT_ROOTS = {
    "pole": (lambda y: 1 / y, 1e-13),
    "offset pole": (lambda y: 1 / (y - 1), 1 + 1e-13),
    "jump": (lambda y: y + jnp.where(y < 0, -1.0, 1.0), 0.7),
    "small jump": (lambda y: y + jnp.where(y < 0, -1e-12, 1e-12), 0.7e-12),
    "decay": (lambda y: jnp.exp(-y), 0.0),
    "underflow": (lambda y: jnp.exp(-y), 800.0),
    "gaussian": (lambda y: jnp.exp(-(y**2)), 1e-3),
    "saturation": (lambda y: jnp.tanh(y) - 1, 0.5),
    "algebraic decay": (lambda y: 1 / (1 + y**2), 2.0),
    "local minimum": (lambda y: y**2 + 1, 0.7),
    "faint local minimum": (lambda y: 1e-30 * (y**2 + 1), 0.7),
    "near miss": (lambda y: (y - 1) ** 2 + 1e-12, 3.0),
    "constant": (lambda y: 1e-300 + 0 * y, 1.0),
}
