"""Forward mode over pytrees that also hold integers and flags."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
from jaxtyping import Array, PyTree

from .._compile.trees import floats, is_inexact, partial_jvp, with_floats

T = TypeVar("T")


class Pushed(eqx.Module, Generic[T]):
    """A value and its tangent, which has `None` for the leaves that are not floats."""

    value: T
    tangent: Any

    def part(self, get: Callable[[Any], Any]) -> "Pushed":
        tangent = None if self.tangent is None else get(self.tangent)
        return Pushed(get(self.value), tangent)


def push(
    fn: Callable, params: PyTree, direction: list[Array | None] | None, *inputs: Pushed
) -> Pushed:
    """`fn(params, *inputs)` and its tangent, as `floats(params)` move in `direction`.

    With no direction there are no tangents at all.
    """
    values = [x.value for x in inputs]
    if direction is None:
        return Pushed(fn(params, *values), None)

    def on_floats(leaves: list[Array]) -> PyTree:
        return eqx.partition(fn(*with_floats((params, *values), leaves)), is_inexact)

    tangents = [*direction, *floats([x.tangent for x in inputs])]
    out, tangent, rest = partial_jvp(
        on_floats, floats((params, values)), tangents, has_aux=True
    )
    return Pushed(eqx.combine(out, rest), tangent)
