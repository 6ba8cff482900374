"""What a failed solve does: raise, or give a NaN derivative that can be masked."""

import enum
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._compile.context import quiet
from .._compile.trees import is_inexact, is_tracer, stop_gradient
from .._compile.unstable import unvmap_any
from .masking import borrow, undefined_derivative
from .results import Code
from .vectors import Flag


class OnFailure(enum.Enum):
    """`throw`, as the context of the call resolves it."""

    RAISE = enum.auto()
    FLAG = enum.auto()
    # Asked to raise where nothing may: the value becomes NaN, which the caller sees.
    POISON = enum.auto()

    @classmethod
    def of(cls, throw: bool) -> "OnFailure":
        if not throw:
            return cls.FLAG
        return cls.POISON if quiet.value else cls.RAISE

    def report(self, code: Int[Array, ""], tree: PyTree) -> PyTree:
        """`tree`, after acting on a `code` that is not success."""
        if self is OnFailure.RAISE:
            return raise_on(code, tree)
        if self is OnFailure.POISON:
            poison = jnp.where(code == Code.success, 0.0, jnp.nan)
            add = lambda x: x + poison.astype(x.dtype) if is_inexact(x) else x
            return jax.tree.map(add, tree)
        return tree


def raise_on(code: Int[Array, ""], tree: PyTree) -> PyTree:
    """`tree`, or an error with the message of `code` unless that is success."""
    if not is_tracer(code):
        if code != Code.success:
            raise eqx.EquinoxRuntimeError(Code(int(code)).message)
        return tree
    # Tangents and cotangents go through `passed` as well, so that the check survives
    # in a program that returns only a derivative.
    passed = _one_unless(code)

    def after_check(x: Any) -> Any:
        if eqx.is_array(x) and x.dtype == bool:
            return x & (passed == 1)
        return x * passed.astype(x.dtype) if is_inexact(x) else x

    return jax.tree.map(after_check, tree)


@jax.jit
def _one_unless(code: Int[Array, ""]) -> Array:
    """It raises or, where Equinox is set not to, is NaN."""
    messages = [c.message for c in Code]
    return eqx.branched_error_if(jnp.float32(1), code != Code.success, code, messages)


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
