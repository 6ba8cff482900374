"""A function's derivative, reduced to how it moves and adds the entries of a vector.

asdex keeps a Python set for each entry of each intermediate array, so it can exhaust
the memory on a dense problem. The skeleton has the same sparsity with far fewer arrays,
and all its coefficients are one. Applied to a vector of ones it therefore counts paths,
which bounds those sets before any is built.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._compile.unstable import Literal, Tracer, eval_context

_ENTRYWISE = {
    *("add", "add_any", "sub", "neg", "mul", "div", "select_n", "copy", "copy_p"),
    *("convert_element_type", "real", "imag", "complex", "conj", "reduce_precision"),
    *("name", "device_put", "sharding_constraint"),
}
_MOVES = {
    *("slice", "pad", "reshape", "squeeze", "transpose", "rev", "broadcast_in_dim"),
    *("concatenate", "split", "stack", "unstack", "tile", "gather", "dynamic_slice"),
}
_SUMS = {
    *("reduce_sum", "cumsum", "dot_general", "conv_general_dilated"),
    *("scatter", "scatter-add", "dynamic_update_slice"),
}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint"}
_CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}


class Undetectable(Exception):
    """The sparsity cannot be found. The message says why."""


@dataclasses.dataclass(frozen=True)
class _Linear:
    """A sum of arrays of the skeleton, by their numbers, with each counted once."""

    terms: frozenset[int]


# What does not depend on the vector is a thunk for its value, or `None` if not known.
_Value = _Linear | Callable[[], Any] | None


class Skeleton:
    """Evaluates the skeleton of a jaxpr that is linear in its last input.

    Attributes:
        sums: Each array that was formed by adding others.
        widest: The longest inner product in a matrix product with many results.
    """

    def __init__(self, closed: Any, known: Sequence[Callable[[], Any] | None]) -> None:
        self._closed, self._known = closed, known
        self._arrays: list[Array] = []
        self._totals: dict[tuple, Array] = {}
        self.sums: list[Array] = []
        self.widest = 0

    def __call__(self, v: Array) -> Array:
        (out,) = self._run(self._closed, [*self._known, self._term(v)])
        return self._array(out, v.shape) if isinstance(out, _Linear) else 0 * v

    def _run(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.constvars, map(_constant, consts), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))
        read = lambda v: _constant(v.val) if isinstance(v, Literal) else values[v]
        for eqn in jaxpr.eqns:
            results = self._equation(eqn, [read(v) for v in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[_Value]) -> list[_Value]:
        name, count = eqn.primitive.name, len(eqn.outvars)
        if name in _CALLS | _CUSTOM_CALLS:
            return self._run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
        if not any(isinstance(x, _Linear) for x in inputs):
            return [None] * count if None in inputs else _deferred(eqn, inputs)
        if name == "cond":
            branches = [
                self._run(branch, inputs[1:]) for branch in eqn.params["branches"]
            ]
            return [_union(results) for results in zip(*branches, strict=True)]
        if name in _ENTRYWISE and count == 1:
            return [_union(inputs)]
        if name not in _MOVES | _SUMS:
            raise Undetectable(f"its derivative uses the primitive `{name}`")
        return [self._term(x) for x in self._apply(eqn, inputs)]

    def _apply(self, eqn: Any, inputs: list[_Value]) -> list[Array]:
        name, params = eqn.primitive.name, dict(eqn.params)
        pairs = zip(inputs, eqn.invars, strict=True)
        operands = [self._operand(x, v.aval, name) for x, v in pairs]
        if "preferred_element_type" in params:
            params["preferred_element_type"] = None
        if "fill_value" in params:
            params["fill_value"] = 0
        if name == "dot_general":
            length = math.prod(
                operands[0].shape[axis] for axis in params["dimension_numbers"][0][0]
            )
            self.widest = max(self.widest, min(length, eqn.outvars[0].aval.size))
        out: Any
        if name == "scatter-add":
            flags = {k: params[k] for k in ("unique_indices", "mode")}
            array, indices, updates = operands
            numbers = params["dimension_numbers"]
            out = jax.lax.scatter_add(array, indices, updates, numbers, **flags)
        else:
            out = eqn.primitive.bind(*operands, **params)
        results = out if eqn.primitive.multiple_results else [out]
        self.sums += results if name in _SUMS else []
        return results

    def _operand(self, x: _Value, aval: Any, name: str) -> Any:
        if isinstance(x, _Linear):
            return self._array(x, aval.shape)
        if jnp.issubdtype(aval.dtype, jnp.inexact):
            coefficient = name in ("dot_general", "conv_general_dilated")
            return np.broadcast_to(np.float32(coefficient), aval.shape)
        if x is None:
            raise Undetectable(
                "it indexes by an array that is traced (an argument of a jitted function "
                "is; an array that it closes over is not)"
            )
        return np.asarray(x(), aval.dtype)

    def _term(self, array: Array) -> _Linear:
        self._arrays.append(array)
        return _Linear(frozenset([len(self._arrays) - 1]))

    def _array(self, x: _Linear, shape: tuple[int, ...]) -> Array:
        if (x, shape) not in self._totals:
            total, *rest = (jnp.broadcast_to(self._arrays[i], shape) for i in x.terms)
            for term in rest:
                total = total + term
                self.sums.append(total)
            self._totals[x, shape] = total
        return self._totals[x, shape]


def _constant(value: Any) -> _Value:
    return None if isinstance(value, Tracer) else lambda: value


def _union(values: Sequence[_Value]) -> _Value:
    terms = [x.terms for x in values if isinstance(x, _Linear)]
    return _Linear(frozenset().union(*terms)) if terms else None


def _deferred(eqn: Any, inputs: list) -> list[_Value]:
    """The results of an equation of constants. Only indices are ever computed."""

    @functools.cache
    def results() -> list:
        with eval_context():
            out = eqn.primitive.bind(*(x() for x in inputs), **eqn.params)
        return out if eqn.primitive.multiple_results else [out]

    return [lambda i=i: results()[i] for i in range(len(eqn.outvars))]  # type: ignore[misc]
