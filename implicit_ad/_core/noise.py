"""Fixed pseudo-random vectors, for probes. A hash fuses with whatever reads it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._compile.devices import place_in_span


def noise(like: Array, seed: Any) -> Array:
    """Numbers of either sign and of size 0.5 to 1.5, in the shape and type of `like`."""
    unsigned = lambda x: jnp.asarray(x).astype(jnp.uint32)
    bits = jnp.arange(like.size, dtype=jnp.uint32)
    bits += unsigned(place_in_span()[0]) * jnp.uint32(like.size)
    bits += (unsigned(seed) + 1) * jnp.uint32(0x9E3779B9)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(multiplier)
    uniform = (bits >> 8).astype(jnp.float32) / 2**23 - 1
    signed = uniform + jnp.where(uniform < 0, -0.5, 0.5).astype(jnp.float32)
    return jnp.zeros_like(like) + signed.reshape(like.shape).astype(like.dtype)


def irregular(like: Array) -> Array:
    """Numbers between a half and one, in no pattern that a stencil would cancel."""
    return 0.25 + jnp.abs(noise(like, 0)) / 2
