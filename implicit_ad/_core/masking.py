"""Derivatives that are NaN when they are used, and exactly zero when they are not."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._compile.trees import floats, is_inexact, is_key, stop_gradient, with_floats
from .._compile.unstable import primitive, unvmap_any
from .derivatives import Derivatives, attach
from .failure import OnFailure
from .layout import Layout
from .vectors import Flag


def differentiate_if(ok: Flag, fn: Callable, inputs: PyTree, fallback: PyTree) -> PyTree:
    """`fn(inputs)` if `ok`, and otherwise `fallback` with a NaN derivative.

    At every order that NaN times a zero cotangent is zero, whatever `fn` does at the
    failed inputs. So a masked member of a batch adds nothing to a shared gradient.
    """
    arrays, static = eqx.partition(inputs, eqx.is_array)
    # One flag for the whole batch: a flag per member would make a copy of each shared
    # parameter's cotangent for every member. Failed members borrow a sound point.
    any_ok = unvmap_any(ok)
    gate = lambda x: jnp.where(any_ok, x, stop_gradient(x)) if is_inexact(x) else x
    out = fn(eqx.combine(borrow(ok, jax.tree.map(gate, arrays)), static))
    pick = lambda x, y: jnp.where(ok, x, y) if eqx.is_array(x) else x
    out = jax.tree.map(pick, out, stop_gradient(fallback))
    return undefined_derivative(~ok, arrays, out)


def undefined_derivative(failed: Flag, inputs: PyTree, outputs: PyTree) -> PyTree:
    """`outputs`, whose every derivative in `inputs` is NaN if `failed`."""

    def zeros(failed: Flag, point: list[Array], like: list[Array]) -> list[Array]:
        rules = _Undefined(OnFailure.FLAG, failed, Layout.of(like))
        return attach(rules, point, rules.zeros())

    # Through scalars, so that an input which a batch shares is never broadcast.
    scalar, old = [jnp.float32(0)], floats(outputs)
    links = [zeros(jnp.array(True), [x], scalar)[0] for x in floats(inputs)]
    return with_floats(outputs, list(map(jnp.add, old, zeros(failed, links, old))))


class _Undefined(Derivatives):
    failed: Flag
    outputs: Layout = eqx.field(static=True)

    def zeros(self) -> list[Array]:
        return list(map(jnp.zeros, self.outputs.shapes, self.outputs.dtypes))

    def forward(self, point: list[Array], directions: Any) -> tuple:
        return self.zeros(), jnp.int32(self.failed)

    def reverse(self, point: list[Array], _: Any, __: Any, wanted: tuple) -> tuple:
        return [jnp.zeros_like(point[i]) for i in wanted], jnp.int32(self.failed)


def borrow(ok: Flag, tree: PyTree) -> PyTree:
    """`tree`; but under `vmap`, members that are not `ok` get the values of one that is.

    Tangents pass unchanged, and what the batch shares stays shared.
    """
    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, _borrow_p.bind(ok, *leaves))


def _borrow_batch(args: Sequence, axes: Sequence) -> tuple:
    (ok, *arrays), (ok_axis, *array_axes) = args, axes
    if ok_axis is None or not ok.size:
        return _borrow_p.bind(ok.any(), *arrays), array_axes
    lender = jnp.arange(ok.size) == jnp.argmax(ok)

    def lend(x: Array, axis: int | None) -> Array:
        if axis is None or is_key(x):
            return x
        along = lambda mask: jax.lax.broadcast_in_dim(mask, x.shape, (axis,))
        # A sum, since indexing would gather a batch that is sharded.
        masked = jnp.where(along(lender), x, jnp.zeros_like(x))
        loan = masked.sum(axis, keepdims=True).astype(x.dtype)
        return jnp.where(along(ok), x, jax.lax.stop_gradient(loan))

    arrays = [lend(x, axis) for x, axis in zip(arrays, array_axes, strict=True)]
    return _borrow_p.bind(ok.any(), *arrays), array_axes


_same, _borrow_jvp = lambda ok, *xs: xs, lambda xs, ts: (_borrow_p.bind(*xs), ts[1:])
_borrow_p: Any = primitive("borrow", _same, _same, _borrow_jvp, None, _borrow_batch)
