"""A JAX function on pytrees, as a program on the arrays and numbers among them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pyadjoint import stop_annotating

from ..._bridge import (
    Cache,
    Indices,
    Outline,
    Program,
    Spec,
    flatten,
    guarded,
    is_array,
    run_and_save,
)
from ..._compile.trees import is_key, replace
from ._overloaded import is_overloaded, plain

# `(used outputs, their cotangents) -> gradients by position`.
Backward = Callable[[Indices, Sequence[Any]], dict[int, Any]]


def is_numeric(leaf: Any) -> bool:
    """Whether `leaf` is an array or a number. A `bool` is an option, not a number."""
    return is_overloaded(leaf) or is_array(leaf) or type(leaf) in (int, float)


def snapshot(leaf: Any) -> Any:
    """The value of a numeric leaf, as an array that nobody else can change."""
    return leaf if isinstance(leaf, jax.Array) else np.array(plain(leaf))


def _spec(array: Any) -> Spec:
    return Spec(array.shape, array.dtype)


class _Uncompiled(Program):
    """A program that runs operation by operation, so Python can branch on values."""

    def __init__(self, fn: Callable[..., Sequence[Any]], x64: bool) -> None:
        super().__init__(fn, x64)
        self.fn = lambda *arrays: fn(*map(jnp.asarray, arrays))  # type: ignore[assignment]
        self._alone = self.fn

    def derive(self, key: Hashable, fn: Callable[..., Sequence[Any]]) -> Program:
        return _Uncompiled(fn, self.x64)


class Operation:
    """A function, for one structure of its arguments.

    Attributes:
        program: The function, on the `snapshot`s of the leaves.
        result: `result.unflatten(outputs)` is what the function last returned.
    """

    result: Outline

    def __init__(
        self, fn: Callable[..., Any], outline: Outline, leaves: list[Any], jit: bool
    ) -> None:
        # As in JAX, a Python number does not widen the arrays that it meets.
        weak = [not hasattr(leaf, "dtype") for leaf in leaves]
        arrays = [snapshot(leaf) for leaf in leaves]

        def flat(*inputs: Any) -> list[Any]:
            args, kwargs = outline.unflatten(
                jax.lax.full_like(0.0 if x.dtype.kind == "f" else 0, x) if flag else x
                for x, flag in zip(inputs, weak, strict=True)
            )
            with stop_annotating():
                result = fn(*args, **kwargs)
            outputs, self.result = flatten(result, is_numeric)
            outputs = [jnp.asarray(plain(y)) for y in outputs]
            if any(map(jnp.iscomplexobj, outputs)):
                raise TypeError(
                    "pyadjoint differentiates real numbers, but the function returned "
                    "a complex array. Return its real and imaginary parts."
                )
            return outputs

        narrow = [x for x in arrays if not is_key(x) and not _spec(x).wide]
        single = any(_spec(x).inexact for x in narrow)
        x64 = bool(jax.enable_x64.value) or not single or any(map(_is_wide, leaves))
        self.program = (Program if jit else _Uncompiled)(flat, x64)
        if jit:
            self.program.out_specs(tuple(map(_spec, arrays)))
        self._jit = jit

    def linearize(
        self, arrays: list[Any], wrt: Indices
    ) -> tuple[list[Any], Backward | None]:
        """The outputs, and their backward pass unless the function has none."""
        if self._jit or not wrt:
            outputs, saved = run_and_save(self.program, arrays, wrt)
            return outputs, None if saved is None else partial(saved.backward, arrays)
        program, primals = self.program, [arrays[i] for i in wrt]
        varied = lambda *xs: program.fn(*replace(arrays, wrt, xs))
        try:
            with jax.enable_x64(program.x64):
                outputs, linear = guarded(jax.linearize, varied, *primals)
        except (TypeError, ValueError, NotImplementedError):
            # A function without a derivative still evaluates. Any other fault recurs.
            return program(*arrays), None

        def backward(used: Indices, cotangents: Sequence[Any]) -> dict[int, Any]:
            def chosen(*tangents: Any) -> tuple[Any, ...]:
                pushed = linear(*tangents)
                return tuple(pushed[i] for i in used)

            transposed = lambda *cts: jax.linear_transpose(chosen, *primals)(cts)
            gradients = _Uncompiled(transposed, program.x64)(*cotangents)
            return dict(zip(wrt, gradients, strict=True))

        return guarded(jax.block_until_ready, outputs), backward


def _is_wide(leaf: Any) -> bool:
    """Whether `leaf` needs 64-bit types. An `AdjFloat` does, a Python number not."""
    if not hasattr(leaf, "dtype"):
        return is_overloaded(leaf)
    return not is_key(leaf) and _spec(leaf).wide


class Operations:
    """A bounded cache of operations, by function and structure of the arguments."""

    def __init__(self, jit: bool, size: int = 64) -> None:
        self._jit = jit
        self._cache: Cache[Any] = Cache(size)

    def find(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Operation, list[Any]]:
        """The operation for this call, and the leaves that are its inputs.

        Python numbers are inputs, so that a new one compiles nothing, unless `fn` needs
        their values: an axis, say.
        """
        attempts = [
            is_numeric,
            lambda leaf: is_numeric(leaf) and type(leaf) is not int,
            lambda leaf: is_overloaded(leaf) or is_array(leaf),
        ]
        *lenient, last = attempts if self._jit else attempts[1:2]
        for crosses in lenient:
            operation, leaves = self._find(fn, (args, kwargs), crosses, lenient=True)
            if operation:
                return operation, leaves
        return self._find(fn, (args, kwargs), last, lenient=False)

    def _find(
        self, fn: Callable[..., Any], tree: Any, crosses: Callable, lenient: bool
    ) -> tuple[Any, list[Any]]:
        leaves, outline = flatten(tree, crosses)

        def build() -> Operation | None:
            try:
                return Operation(fn, outline.frozen(), leaves, self._jit)
            except Exception:
                if lenient and any(type(leaf) in (int, float) for leaf in leaves):
                    return None
                raise

        kinds: list[Any] = [_spec(x) if hasattr(x, "dtype") else type(x) for x in leaves]
        key = (fn, outline.key(), *kinds, bool(jax.enable_x64.value))
        return self._cache.get(key, build), leaves
