"""The matrix of transformations that every solve must pass."""

import jax
import jax.numpy as jnp
import numpy as np


def forward(fn):
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


def in_scan(fn):
    return lambda x: jax.lax.scan(lambda c, _: (fn(c), None), x, length=1)[0]


def in_batch(fn):
    return lambda x: jax.vmap(fn)(jnp.stack([x, 1.1 * x])).sum()


reverse = jax.grad

MODES = {
    "value": lambda f: f,
    "jvp": forward,
    "vjp": reverse,
    "jvp-jvp": lambda f: forward(forward(f)),
    "jvp-vjp": lambda f: forward(reverse(f)),
    "vjp-jvp": lambda f: reverse(forward(f)),
    "vjp-vjp": lambda f: reverse(reverse(f)),
    "third": lambda f: reverse(forward(reverse(f))),
    "jit-vjp": lambda f: jax.jit(reverse(f)),
    "vmap-vjp": lambda f: in_batch(reverse(f)),
    "vjp-vmap": lambda f: reverse(in_batch(f)),
    "vjp-vjp-scan": lambda f: reverse(reverse(in_scan(f))),
}


def assert_mode_matches(mode, fn, exact, x, rtol):
    """Compare a scalar function of a scalar with its closed form, in one mode."""
    x = jnp.asarray(x)
    np.testing.assert_allclose(MODES[mode](fn)(x), MODES[mode](exact)(x), rtol=rtol)
