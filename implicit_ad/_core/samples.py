"""The samples of a batch that is solved as one problem, within its flat vector."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .layout import Layout
from .vectors import Vector, nonzero_or_one


@dataclasses.dataclass(frozen=True)
class Samples:
    """Each leaf is a block of the shape `(before, count, after)`, in `blocks`."""

    blocks: tuple[tuple[int, int, int], ...]

    @classmethod
    def along(cls, axis: Any, layout: Layout) -> "Samples":
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(f"`batch_axis` must be a Python integer or None: {axis!r}.")
        i, found = int(axis), layout.describe()
        if not all(-len(shape) <= i < len(shape) for shape in layout.shapes):
            raise ValueError(
                f"With `batch_axis={i}`, every leaf of `y0` must have that axis: {found}."
            )
        count, *others = {shape[i] for shape in layout.shapes}
        if others:
            raise ValueError(
                f"With `batch_axis={i}`, every leaf of `y0` must have the same number of "
                f"samples along that axis: {found}."
            )
        afters = [max(math.prod(shape[i:][1:]), 1) for shape in layout.shapes]
        pairs = zip(layout.sizes, afters, strict=True)
        return cls(tuple((n // (count * after), count, after) for n, after in pairs))

    @property
    def count(self) -> int:
        return self.blocks[0][1]

    def largest(self, x: Vector) -> Vector:
        """For each entry, the largest magnitude in its sample."""
        return self._spread(functools.reduce(jnp.maximum, self._reduced(_largest, x)))

    def largest_by_leaf(self, x: Vector) -> Vector:
        """For each entry, the largest magnitude in its sample of its own leaf."""
        return self._spread(*self._reduced(_largest, x))

    def lengths(self, x: Vector) -> Vector:
        """For each entry, the 2-norm of its sample."""
        unit = nonzero_or_one(self.largest(x))
        first, *rest = self._reduced(lambda v: jnp.sum(v * v, axis=(0, 2)), x / unit)
        return unit * self._spread(jnp.sqrt(sum(rest, first)))

    def _reduced(self, reduce: Callable, x: Vector) -> list[Float[Array, " count"]]:
        parts = jax.lax.split(jax.lax.stop_gradient(x), [*map(math.prod, self.blocks)])
        return list(map(reduce, map(jnp.reshape, parts, self.blocks)))

    def _spread(self, *values: Float[Array, " count"]) -> Vector:
        """From one number for each sample: of each leaf, or of them all."""
        values = values * len(self.blocks) if len(values) == 1 else values
        pairs = zip(values, self.blocks, strict=True)
        blocks = [jax.lax.broadcast_in_dim(x, shape, (1,)) for x, shape in pairs]
        return jnp.concatenate([x.ravel() for x in blocks])


def _largest(x: Float[Array, "before count after"]) -> Float[Array, " count"]:
    return jnp.abs(x).max(axis=(0, 2), initial=0)
