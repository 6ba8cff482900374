"""Fourier transforms."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from .arguments import Rule, each, plain

# NumPy's names for Torch's codes, which divide by 1, by the root of n, and by n.
_FORWARD = "backward", "ortho", "forward"
_INVERSE = _FORWARD[::-1]


def _complex(x: Array, dim: Sequence[int], scaling: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dim, norm=_FORWARD[scaling])
    return jnp.fft.ifftn(x, axes=dim, norm=_INVERSE[scaling])


def _from_real(x: Array, dim: Sequence[int], scaling: int, onesided: bool) -> Array:
    transform = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return transform(x, axes=dim, norm=_FORWARD[scaling])


def _to_real(x: Array, dim: Sequence[int], scaling: int, last: int) -> Array:
    sizes = [*(x.shape[d] for d in dim[:-1]), last]
    return jnp.fft.irfftn(x, sizes, dim, _INVERSE[scaling])


_TRANSFORMS = {"_fft_c2c": _complex, "_fft_r2c": _from_real, "_fft_c2r": _to_real}
RULES: dict[str, Rule] = each(plain, _TRANSFORMS)
