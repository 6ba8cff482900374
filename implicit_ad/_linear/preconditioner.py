"""A user's preconditioner, as arrays and programs that act on flat vectors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.tracing import Traced, trace
from .._compile.trees import stop_gradient
from .._core.layout import Layout, as_arrays
from .._core.mistakes import calling
from .._core.vectors import Vector
from .backend import Matvec, System


def convert(preconditioner: Callable, system: System) -> Traced:
    """The set-up, from an operator's `point` to another `Traced` that is linear."""
    layout = system.layout

    def apply(linear: Callable, v: Vector) -> Vector:
        out = as_arrays(linear(layout.unflatten(v)), "preconditioner")
        found = Layout.of(out)
        if found.size != layout.size:
            raise ValueError(
                "The function that `preconditioner` returns must give a pytree like "
                f"`y0`, which is {layout.describe()}, but gave {found.describe()}."
            )
        return found.flatten(out).astype(v.dtype)

    def set_up(params: tuple, *point: Array) -> Traced:
        fn, args = params
        if system.stepper:
            t, y, shift = point
            given = {"t": t, "y": layout.unflatten(y), "args": args, "shift": shift}
        else:
            (y,) = point
            given = {"y": layout.unflatten(y), "args": args}
        with calling(fn, "preconditioner", *given):
            linear = fn(*given.values())
        if not callable(linear):
            raise TypeError(
                "`preconditioner` must return a linear function that approximates the "
                f"inverse of the matrix, but returned {linear!r}."
            )
        return trace(apply, linear, y)

    scalar = jnp.zeros((), system.y.dtype)
    point = (scalar, system.y, scalar) if system.stepper else (system.y,)
    return stop_gradient(trace(set_up, (preconditioner, system.args), *point).pinned())


def prepare(set_up: Traced, point: tuple[Array, ...]) -> Traced:
    """The linear function at `point`. A complex shift counts by its modulus."""
    if len(point) == 1:
        return set_up(*point)
    t, y, shift = point
    shift = jnp.abs(shift) if jnp.iscomplexobj(shift) else shift
    return set_up(jnp.asarray(t, y.dtype), y, jnp.asarray(shift, y.dtype))


def product(linear: Traced, transpose: bool) -> Matvec:
    """`linear` or its transpose, for real and complex vectors alike."""

    def real(v: Vector) -> Vector:
        if transpose:
            return jax.vjp(linear, jnp.zeros_like(v))[1](v)[0]
        return linear(v)

    def apply(v: Vector) -> Vector:
        if jnp.iscomplexobj(v):
            return jax.lax.complex(real(v.real), real(v.imag))
        return real(v)

    return apply
