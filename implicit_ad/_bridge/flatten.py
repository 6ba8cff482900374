"""Splitting pytrees into arrays, which cross the bridge, and the rest, which stays."""

import copy
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LIBRARIES = {"jax", "jaxlib", "implicit_ad", *sys.stdlib_module_names} - {"__main__"}


class Spec(NamedTuple):
    """An array's shape and NumPy dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def inexact(self) -> bool:
        """Whether it can carry a derivative."""
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))

    @property
    def wide(self) -> bool:
        """Whether JAX needs x64 to hold it."""
        return self.dtype.itemsize == (16 if self.dtype.kind == "c" else 8)

    def struct(self) -> jax.ShapeDtypeStruct:
        """The same, as JAX's tracing functions take it."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(array: Any) -> Spec:
    """The spec of a NumPy or JAX array, or of anything with their two attributes."""
    return Spec(tuple(array.shape), np.dtype(array.dtype))


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is a numeric NumPy or JAX array."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array)


class Outline(NamedTuple):
    """A pytree without its arrays. `None`, never a leaf, marks their places."""

    treedef: Any
    static: tuple[Any, ...]

    def unflatten(self, arrays: Iterable[Any]) -> Any:
        """The pytree with `arrays`, of any framework, in those places."""
        rest = iter(arrays)
        return self.treedef.unflatten(
            [next(rest) if leaf is None else leaf for leaf in self.static]
        )

    def key(self) -> Hashable:
        """A cache key, which tells 1 from 1.0 and `True`, and sees inside a set."""
        return self.treedef, *[x if x is None else _static_key(x) for x in self.static]

    def frozen(self) -> "Outline":
        """An outline to keep: later changes to a mutable leaf do not reach it."""
        static = [x if _hashable(x) else copy.deepcopy(x) for x in self.static]
        return Outline(self.treedef, tuple(static))


def flatten(
    tree: Any, crosses: Callable[[Any], bool] = is_array
) -> tuple[list[Any], Outline]:
    """The leaves of `tree` that `crosses` accepts, and the outline of the rest."""
    leaves, treedef = jax.tree_util.tree_flatten(tree)
    arrays = []
    for i, leaf in enumerate(leaves):
        if crosses(leaf):
            arrays.append(leaf)
            leaves[i] = None
    return arrays, Outline(treedef, tuple(leaves))


def _hashable(leaf: Any) -> bool:
    try:
        hash(leaf)
    except TypeError:
        return False
    return True


def _has_own_state(leaf: Any) -> bool:
    """Whether it is an object of the user's that equals itself however it has changed."""
    kind = type(leaf)
    by_identity = kind.__hash__ is object.__hash__ and not isinstance(leaf, type)
    library = str(kind.__module__).partition(".")[0] in _LIBRARIES
    return by_identity and not library


def _state(owner: Any, seen: set[int]) -> Hashable:
    """The attributes of `owner`, and of those objects in it that have not been `seen`."""
    own = object.__getstate__(owner)  # its dictionary, and any slots
    leaves, treedef = jax.tree_util.tree_flatten(own)

    def key(leaf: Any) -> Hashable:
        if _has_own_state(leaf):
            new = id(leaf) not in seen
            seen.add(id(leaf))
            return leaf, new and _state(leaf, seen)
        try:
            return _static_key(leaf)
        except TypeError:
            return id(leaf)

    return treedef, *map(key, leaves)


def _static_key(leaf: Any) -> tuple[Any, Any]:
    if type(leaf) is float:
        return float, leaf.hex()  # NaN must equal itself, and -0.0 must not equal 0.0
    if _has_own_state(leaf):
        return type(leaf), (leaf, _state(leaf, {id(leaf)}))
    if _hashable(leaf):
        return type(leaf), leaf
    try:
        return type(leaf), pickle.dumps(leaf)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    if hasattr(leaf, "__dict__"):
        return type(leaf), flatten(vars(leaf), lambda _: False)[1].key()
    raise TypeError(
        f"An argument of type {type(leaf).__name__} is not an array, a pytree or "
        "hashable, so there is no telling when it has changed. Pass its contents "
        "in a tuple or a dict."
    )
