"""Forward mode over pytrees that also hold integers and flags."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
from jaxtyping import Array, PyTree

from .._compile.trees import floats, is_inexact, partial_jvp, with_floats

T = TypeVar("T")


class Dual(eqx.Module, Generic[T]):
    """A value and its tangent, which has `None` for the leaves that are not floats."""

    value: T
    tangent: Any

    def part(self, get: Callable[[Any], Any]) -> "Dual":
        return Dual(get(self.value), get(self.tangent))


def push(
    fn: Callable, params: PyTree, direction: list[Array | None], *inputs: Dual
) -> Dual:
    """`fn(params, *inputs)` and its tangent, as `floats(params)` move in `direction`."""
    values = [x.value for x in inputs]

    def on_floats(leaves: list[Array]) -> PyTree:
        return eqx.partition(fn(*with_floats((params, *values), leaves)), is_inexact)

    tangents = [*direction, *floats([x.tangent for x in inputs])]
    out, tangent, rest = partial_jvp(
        on_floats, floats((params, values)), tangents, has_aux=True
    )
    return Dual(eqx.combine(out, rest), tangent)
