"""Pytrees as flat real vectors, which is all that the solvers see."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._compile.trees import weakly
from .mistakes import wrong_kind
from .vectors import Vector


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of a pytree lies in a real vector.

    A complex leaf takes its real parts and then its imaginary parts, so that nothing
    downstream assumes that a function is holomorphic.
    """

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Layout":
        leaves, treedef = jax.tree.flatten(tree)
        shapes = tuple(tuple(x.shape) for x in leaves)
        return cls(treedef, shapes, tuple(np.dtype(x.dtype) for x in leaves))

    @property
    def sizes(self) -> list[int]:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return [math.prod(shape) * (1 + (dtype.kind == "c")) for shape, dtype in pairs]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def dtype(self) -> np.dtype:
        """The vector's type: wide enough for every leaf."""
        wide = any(jnp.finfo(dtype).bits == 64 for dtype in self.dtypes)
        return np.dtype(np.float64 if wide else np.float32)

    @property
    def eps(self) -> float:
        """The precision of the narrowest leaf, which limits any tolerance."""
        return max(float(jnp.finfo(dtype).eps) for dtype in self.dtypes)

    @property
    def precision(self) -> str:
        """`"float32"` or `"float64"`, whichever `eps` is that of."""
        return "float32" if self.eps > 1e-10 else "float64"

    def flatten(self, tree: PyTree) -> Vector:
        parts = []
        for leaf, dtype in zip(jax.tree.leaves(tree), self.dtypes, strict=True):
            # Unlike `ravel`, this compiles nothing for a vector outside jit.
            leaf = jnp.asarray(leaf).reshape(-1)
            parts += [leaf.real, leaf.imag] if dtype.kind == "c" else [leaf]
        parts = [part.astype(self.dtype) for part in parts]
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts)

    def unflatten(self, vector: Vector) -> PyTree:
        """The pytree of `vector`. Any leading axes go to each leaf."""
        sizes, leaves = self.sizes, []
        parts = jax.lax.split(vector, sizes, vector.ndim - 1) if sizes[1:] else [vector]
        for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True):
            if dtype.kind == "c":
                part = jax.lax.complex(*jnp.split(part, 2, axis=-1))
            leaves.append(part.reshape(vector.shape[:-1] + shape).astype(dtype))
        return jax.tree.unflatten(self.treedef, leaves)

    def spread(self, prefix: PyTree, name: str, like: str = "`y0`") -> Vector:
        """One real number for each entry, from a scalar or a pytree like this one."""
        template = jax.tree.unflatten(self.treedef, range(len(self.shapes)))
        try:
            if self.treedef.num_nodes == 1:
                values = [jnp.asarray(prefix)]
            else:
                values = jax.tree.leaves(jax.tree.broadcast(prefix, template))
            parts = []
            for x, shape, dtype in zip(values, self.shapes, self.dtypes, strict=True):
                part = jnp.broadcast_to(jnp.asarray(x, self.dtype), shape).ravel()
                parts += [part, part] if dtype.kind == "c" else [part]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`{name}` must be a scalar or a pytree like {like}: {self.describe()}."
            ) from error
        return jnp.concatenate(parts)

    def describe(self) -> str:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        leaves = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in pairs]
        tree = jax.tree.unflatten(self.treedef, leaves)
        return eqx.tree_pformat(tree, struct_as_array=True)


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """The user's numbers as arrays of float32 or wider.

    Integers become weakly typed, as Python's floats are, so that they take on the
    precision of the problem.
    """

    def convert(x: Any) -> jax.Array:
        if not eqx.is_array_like(x):
            raise wrong_kind(name, "an array or a pytree of arrays", x)
        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return weakly(x)
        return x if jnp.finfo(x.dtype).bits >= 32 else x.astype(jnp.float32)

    if hasattr(tree, "rtol") and hasattr(tree, "step"):
        raise TypeError(
            f"`{name}` must be an array or a pytree of arrays, but is the solver "
            f"{type(tree).__name__}. Pass a solver by keyword: `solver=...`."
        )
    arrays = jax.tree.map(convert, tree)
    if not any(x.size for x in jax.tree.leaves(arrays)):
        raise ValueError(f"`{name}` holds no numbers: it is {tree!r}.")
    return arrays


def promote(y0: PyTree, fn: Callable[[PyTree], PyTree], *, to_complex: bool) -> PyTree:
    """`y0`, as wide as `fn(y0)` and, if `to_complex`, complex where that is.

    Weakly typed leaves, such as Python's numbers, take the precision of `fn(y0)`.
    """
    # A leaf that widens can widen another, so repeat until nothing changes.
    while True:
        leaves, treedef = jax.tree.flatten(y0)
        shapes = jax.eval_shape(lambda y: eqx.filter(fn(y), eqx.is_inexact_array), y0)
        outputs = jax.tree.leaves(shapes)
        if [x.shape for x in outputs] == [x.shape for x in leaves]:
            groups = [[x] for x in outputs]
        else:
            groups = [outputs] * len(leaves)
        dtypes = [_widest(x, g, to_complex) for x, g in zip(leaves, groups, strict=True)]
        pairs = list(zip(leaves, dtypes, strict=True))
        widened = [jax.lax.convert_element_type(*pair) for pair in pairs]
        y0 = jax.tree.unflatten(treedef, widened)
        if all(x.dtype == dtype for x, dtype in pairs):
            return y0


def _widest(leaf: jax.Array, outputs: list, to_complex: bool) -> jnp.dtype:
    strong = [x.dtype for x in (leaf, *outputs) if not x.weak_type] or [leaf.dtype]
    wide = any(jnp.finfo(dtype).bits == 64 for dtype in strong)
    kinds = [x.dtype.kind for x in (leaf, *(outputs if to_complex else ()))]
    if "c" in kinds:
        return jnp.dtype(jnp.complex128 if wide else jnp.complex64)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)
