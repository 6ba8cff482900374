"""A pattern that depends on traced indices, such as a mesh's connectivity.

The host detects and colours it when the program runs, once for each mesh.
"""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from ..._compile.callback import call_host, members
from ..._compile.trees import put
from ..._compile.unstable import make_cpu_client
from ..._core.vectors import Flag
from ..backend import Operator
from .detection import Detector, Undetectable
from .pattern import Pattern, probe
from .policy import MAX_PRODUCTS, Policy

# The products are kept in a buffer of a fixed size, of about this many entries at most.
_MAX_ENTRIES = 2**25


@dataclasses.dataclass(frozen=True)
class Finder:
    """On the host: the pattern for some indices, if the `policy` takes it."""

    detector: Detector
    policy: Policy

    @property
    def capacity(self) -> int:
        """The most colours."""
        n, most = self.detector.size, MAX_PRODUCTS * (1 if self.policy.automatic else 4)
        return min(max(_MAX_ENTRIES // n, MAX_PRODUCTS // 2), most, n)

    def pattern(self, indices: Any) -> Pattern | None:
        try:
            with jax.default_device(_device()):
                pattern = self.detector.pattern(indices)
        except Undetectable:
            return None
        fits = self.policy.takes(pattern) and not len(pattern.long_rows)
        return pattern if fits and pattern.products <= self.capacity + 1 else None

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        """The colours for each member of a batch, or -1."""
        *indices, like = arrays
        colours = np.empty_like(like)
        for own, part in members(indices, like.ndim - 1):
            pattern = self.pattern(own)
            colours[part] = -1 if pattern is None else pattern.colours
        return colours


@functools.cache
def _device() -> Any:
    """Detection runs JAX operations, which must not wait for the caller's threads."""
    return make_cpu_client(asynchronous=False).local_devices()[0]


class Mesh(eqx.Module):
    """In the program: the indices, and the `colours` that the host gave for them."""

    finder: Finder = eqx.field(static=True)
    indices: list[Array]
    colours: Array

    @classmethod
    def of(cls, finder: Finder, indices: list[Array]) -> "Mesh":
        like = jnp.zeros(finder.detector.size, jnp.int32)
        colours, called = call_host(
            finder, *indices, like, optional=finder.policy.automatic
        )
        return cls(finder, indices, jnp.where(called, colours, -1))

    @property
    def found(self) -> Flag:
        return self.colours[0] >= 0

    def compress(self, operator: Operator) -> Inexact[Array, "products n"]:
        """As `Pattern.compress`, with rows of zeros before the product with the probe."""
        like, last, count = operator.like, self.finder.capacity, self.colours.max() + 1
        random = probe(like.size).astype(like.dtype)

        def product(i: Array, rows: Array) -> Array:
            seed = jnp.where(i < count, (self.colours == i).astype(like.dtype), random)
            return put(rows, jnp.where(i < count, i, last), operator.matvec(seed))

        rows = jnp.zeros((last + 1, like.size), like.dtype)
        return jax.lax.fori_loop(
            jnp.int32(0), count + jnp.int32(self.found), product, rows
        )
