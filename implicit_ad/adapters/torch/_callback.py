"""Torch callables that a compiled solve calls back.

The solve is compiled for the shapes alone. Which callable it calls is one of its
run-time inputs, so a fresh lambda or a changed weight never compiles it again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from ..._bridge import Imported, Indices, Native, Spec, flatten
from ._closure import Closure
from ._framework import Torch
from ._tensors import to_numpy


def _dispatch(handle: Tensor, captured: list[Tensor], inputs: list[Tensor]) -> Any:
    return Closure.find(handle)(captured, inputs)


class _Reusing(Torch):
    """Keeps a closure's last graph, since a Krylov solve asks about one point often."""

    def pullback(
        self, fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices, again: bool
    ) -> Native:
        build = functools.partial(super().pullback, fn, inputs, wrt, used, again)
        return build() if again else _reuse(("vjp", fn, wrt, used), inputs, build)

    def pushforward(
        self, fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices, again: bool
    ) -> Native:
        build = functools.partial(super().pushforward, fn, inputs, wrt, used, again)
        return build() if again else _reuse(("jvp", fn, wrt, used), inputs, build)


def _reuse(key: Any, inputs: Sequence[Tensor], build: Callable[[], Native]) -> Native:
    closure, point = Closure.find(inputs[0]), [to_numpy(x) for x in reversed(inputs)]
    last = closure.last_linearisation
    if not (last and last[0] == key and all(map(np.array_equal, last[1], point))):
        last = closure.last_linearisation = key, point, build()
    return last[2]


class _Pinned(_Reusing):
    """For a closure with pinned tensors, which cannot stand for a batch of themselves."""

    vectorised = False

    def watch(self, inputs: Sequence[Tensor], wrt: Indices) -> list[Tensor]:
        closure, watched = Closure.find(inputs[0]), super().watch(inputs, wrt)
        for i, tensor in enumerate(closure.captured, 1):
            if i in wrt and id(tensor) in closure.pinned:
                watched[i] = tensor
        return watched


class Callback(eqx.Module):
    """A closure as a pytree. Once it has crossed, it is a JAX function."""

    handle: Any
    captured: list[Any]
    result: Any  # with a `jax.ShapeDtypeStruct` for each tensor
    in_specs: tuple[Spec, ...] = eqx.field(static=True)
    pinned: bool = eqx.field(static=True)

    @classmethod
    def of(cls, closure: Closure) -> "Callback":
        result = closure.result_shape()
        captured, pinned = list(closure.captured), bool(closure.pinned)
        return cls(closure.handle(), captured, result, closure.in_specs, pinned)

    def __call__(self, *inputs: Any) -> Any:
        pairs = zip(jax.tree.leaves(inputs), self.in_specs, strict=True)
        arrays = [jnp.asarray(x).astype(spec.dtype) for x, spec in pairs]
        structs, outline = flatten(
            self.result, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct)
        )
        imported = Imported(_dispatch, _Pinned() if self.pinned else _Reusing(), structs)
        return outline.unflatten(imported(self.handle, self.captured, arrays))
