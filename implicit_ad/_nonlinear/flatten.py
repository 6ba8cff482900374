"""From the user's function of a pytree to a traced function of a flat real vector."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._analysis.formulas.reading import with_formulas
from .._compile.context import quiet
from .._compile.tracing import Traced, trace
from .._compile.trees import is_tracer
from .._core.layout import Layout, as_arrays, promote
from .._core.mistakes import calling
from .._core.modes import with_forward_mode
from .._core.vectors import Scalar, Vector
from .._implicit import square_residual
from .complementarity import Complementarity
from .problem import Fit, FixedPoint, Minimum, Problem


def flatten(
    kind: type[Problem], fn: Callable, y0: PyTree, args: PyTree, has_aux: bool
) -> tuple[Traced, Vector, Layout]:
    """`fn` as `y -> (output, aux)`, the guess as such a `y`, and their layout."""
    split = output_and_aux if has_aux else lambda out: (out, None)

    def flat_fn(params: tuple, y: Vector) -> tuple[Array, PyTree]:
        out, aux = split(params[0](layout.unflatten(y), params[1]))
        return _FLAT_OUTPUT[kind](out, layout), aux

    # An inner solve that fails at a trial point must only reject that point.
    with quiet(True), calling(fn, "fn", "y", "args"):
        output = lambda y: split(fn(y, args))[0]
        y0 = promote(as_arrays(y0, "y0"), output, to_complex=not kind.minimises)
        layout = Layout.of(y0)
        y = layout.flatten(y0)
        traced = with_forward_mode(trace(flat_fn, (fn, args), y).pinned())
    return with_formulas(traced), y, layout


def smoothing_of(smoothing: Any, y: Vector) -> Scalar | None:
    """The user's `smoothing`, which has no derivative."""
    if smoothing is None:
        return None
    number = eqx.is_array_like(smoothing) and jnp.ndim(smoothing) == 0
    if not (number and (is_tracer(smoothing) or 0 <= smoothing < jnp.inf)):
        raise ValueError(
            f"`smoothing` must be a scalar that is not negative: {smoothing!r}."
        )
    return jax.lax.stop_gradient(jnp.asarray(smoothing, y.dtype))


def output_and_aux(out: Any) -> tuple[PyTree, PyTree]:
    if not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("With `has_aux=True`, `fn` must return a pair, `(output, aux)`.")
    return out[0], out[1]


def _equations(out: PyTree, layout: Layout) -> Vector:
    return square_residual(out, layout, "fn")


def _paired(out: PyTree, layout: Layout) -> Vector:
    return _image(out, layout, "complementarity")


def _image(out: PyTree, layout: Layout, kind: str = "a fixed point") -> Vector:
    found = Layout.of(as_arrays(out, "fn(y, args)"))
    if (found.treedef, found.shapes) != (layout.treedef, layout.shapes):
        raise ValueError(
            f"For {kind}, `fn` must return the structure and shapes of `y0`, "
            f"{layout.describe()}, but returned {found.describe()}."
        )
    return layout.flatten(out)


def _objective(out: Any, layout: Layout) -> Scalar:
    if not (eqx.is_array_like(out) and jnp.size(out) == 1 and jnp.isrealobj(out)):
        found = eqx.tree_pformat(out)
        raise ValueError(
            f"To minimise, `fn` must return one real scalar, but returned {found}. Sum "
            "it, or use `least_squares` for residuals or `has_aux=True` for extras."
        )
    return jnp.asarray(out, layout.dtype).reshape(())


def _misfit(out: PyTree, layout: Layout) -> Vector:
    out = as_arrays(out, "fn(y, args)")
    return jax.lax.convert_element_type(Layout.of(out).flatten(out), layout.dtype)


_FLAT_OUTPUT: dict[type[Problem], Callable[[Any, Layout], Array]] = {
    Problem: _equations,
    Complementarity: _paired,
    FixedPoint: _image,
    Minimum: _objective,
    Fit: _misfit,
}
