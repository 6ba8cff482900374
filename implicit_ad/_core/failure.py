"""What a failed solve does: raise, or give a NaN derivative that can be masked."""

import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._compile.context import quiet
from .._compile.failing import one_unless
from .._compile.trees import is_inexact, is_tracer
from .results import Code, Messages

_PLAIN = Messages()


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

    def report(self, code: Int[Array, ""], tree: PyTree, texts: Messages = _PLAIN) -> Any:
        """`tree`, after acting on a `code` that is not success. It indexes `texts`."""
        if self is OnFailure.RAISE:
            return raise_on(code, tree, texts)
        if self is OnFailure.POISON:
            poison = jnp.where(code == Code.success, 0.0, jnp.nan)
            add = lambda x: x + poison.astype(x.dtype) if is_inexact(x) else x
            return jax.tree.map(add, tree)
        return tree


def raise_on(code: Int[Array, ""], tree: PyTree, texts: Messages = _PLAIN) -> PyTree:
    """`tree`, or an error with the message of `code` unless that is success."""
    if not is_tracer(code):
        if int(code) != Code.success:
            raise eqx.EquinoxRuntimeError(texts[int(code)])
        return tree
    # Tangents and cotangents go through `passed` as well, so that the check survives
    # in a program that returns only a derivative.
    passed = one_unless(code, texts)

    def after_check(x: Any) -> Any:
        if eqx.is_array(x) and x.dtype == bool:
            return x & (passed == 1)
        return x * passed.astype(x.dtype) if is_inexact(x) else x

    return jax.tree.map(after_check, tree)
