"""An Equinox module's arrays, by name."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax

from .._compile.trees import is_key
from .flatten import flatten, is_array, spec_of

_BUFFERS = jax.tree_util.GetAttrKey("buffers")


class Weights:
    """How a module's arrays are named, and how to put others in their places.

    It holds none of the arrays: get it, with them, from `Weights.split(module)`.

    Attributes:
        paths: Each array's attribute names, indices and keys, outermost first, such as
            `("fn", "layers", "0", "weight")`. A layer's `buffers` is left out of them.
        trainable: Whether each is a weight. Integers, booleans, random keys (as their
            integer data) and whatever is under an attribute `buffers` are not.
        has_modes: Whether inference mode changes the module.
    """

    def __init__(self, module: Any) -> None:
        found = [x for x in jax.tree.leaves_with_path(module) if is_array(x[1])]
        self.paths = [
            tuple(jax.tree_util.keystr((k,), simple=True) for k in path if k != _BUFFERS)
            for path, _ in found
        ]
        self.trainable = [
            _BUFFERS not in path and not is_key(x) and spec_of(x).inexact
            for path, x in found
        ]
        self._impls = [str(jax.random.key_impl(x)) if is_key(x) else "" for _, x in found]
        # Unlike a treedef, a skeleton can be copied and pickled like the module.
        self._skeleton = jax.tree.map(lambda x: _Slot() if is_array(x) else x, module)
        inferring = eqx.nn.inference_mode(self._skeleton)
        self.has_modes = not eqx.tree_equal(inferring, self._skeleton)

    @classmethod
    def split(cls, module: Any) -> tuple["Weights", list[Any]]:
        """The description of `module`, and its arrays in the order of `paths`."""
        arrays, _ = flatten(module)
        return cls(module), [jax.random.key_data(x) if is_key(x) else x for x in arrays]

    def combine(self, arrays: Sequence[Any]) -> Any:
        """The module, holding `arrays` (JAX arrays or tracers) in place of its own."""
        _, outline = flatten(self._skeleton, lambda leaf: isinstance(leaf, _Slot))
        return outline.unflatten(
            jax.random.wrap_key_data(x, impl=impl) if impl else x
            for x, impl in zip(arrays, self._impls, strict=True)
        )

    def call(
        self,
        name: str,
        arrays: Sequence[Any],
        args: Any,
        kwargs: Any,
        infer: bool = False,
    ) -> Any:
        """Call the method `name` of the module that holds `arrays`. With `infer`, its
        dropout and the like are in inference mode."""
        module = self.combine(arrays)
        module = eqx.nn.inference_mode(module) if infer else module
        return getattr(module, name)(*args, **kwargs)


class _Slot:
    """Where an array was."""
