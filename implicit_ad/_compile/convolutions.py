"""Convolutions that are as quick in a loop on the CPU as they are outside one.

XLA's CPU libraries take a convolution only with its channels last. XLA transposes any
other to suit them, but not in a loop or a branch. There it emits scalar code, which is 10
to 30 times slower. A gradient in the kernel never has its channels last, whatever the
user's layout, so a program is rewritten when it is lowered, after every derivative.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .jaxprs import as_function, calling, equations, rewrite
from .unstable import Jaxpr, eval_jaxpr

# At each place in the window the library spends as long as on this many scalar products.
_MIN_CHANNEL_PAIRS = 8
# A window that is written out has a slice for each of its places: at most 7 by 7.
_MAX_PLACES = 49


def has_convolution(jaxpr: Jaxpr) -> bool:
    return any(map(_is_convolution, equations(jaxpr)))


def with_fast_convolutions(fn: Callable[[list], list]) -> Callable[[list], list]:
    """`fn`, for a CPU's lowering rule."""

    def run(inputs: list) -> list:
        closed = jax.make_jaxpr(fn)(inputs)
        return eval_jaxpr(rewrite(closed.jaxpr, _fastest), closed.consts, *inputs)

    return run


def _is_convolution(eqn: Any) -> bool:
    return eqn.primitive.name == "conv_general_dilated"


def _fastest(eqn: Any) -> Any:
    if not _is_convolution(eqn) or eqn.params["out_sharding"] is not None:
        return eqn
    kernel, out, params = eqn.invars[1].aval, eqn.outvars[0].aval, eqn.params
    outputs, inputs, *window = (kernel.shape[i] for i in params["dimension_numbers"][1])
    groups = params["feature_group_count"] * params["batch_group_count"]
    pairs = inputs * outputs // groups
    # A sum in half precision would be rounded at each term.
    exact = out.dtype.name in ("float32", "float64") and params["batch_group_count"] == 1
    if exact and _is_at_most(pairs, 1) and _is_at_most(math.prod(window), _MAX_PLACES):
        return calling(eqn, lambda xs: [_written_out(eqn, *xs)])
    if groups == 1 and _is_at_most(pairs, _MIN_CHANNEL_PAIRS - 1):
        return eqn
    return calling(eqn, lambda xs: [_channels_last(eqn, *xs)])


def _is_at_most(size: Any, most: int) -> bool:
    """An exported size may be symbolic, and an empty array needs no help."""
    return isinstance(size, int) and 0 < size <= most


def _channels_last(eqn: Any, x: Array, kernel: Array) -> Array:
    """The same convolution, with the layouts NHWC and HWIO."""
    (lhs, rhs, out), n = eqn.params["dimension_numbers"], x.ndim - 2
    image = 0, n + 1, *range(1, n + 1)
    numbers = jax.lax.ConvDimensionNumbers(image, (n + 1, n, *range(n)), image)
    convolve = as_function(
        eqn.replace(params=eqn.params | {"dimension_numbers": numbers})
    )
    (y,) = convolve([_moved(x, lhs, image), _moved(kernel, rhs, numbers.rhs_spec)])
    # Fused with a transpose, the arithmetic that follows would not be vectorised.
    return jax.lax.optimization_barrier(_moved(y, image, out))


def _written_out(eqn: Any, x: Array, kernel: Array) -> Array:
    """A convolution of each channel by itself, as a weighted sum of shifted slices."""
    params, result, order = eqn.params, eqn.outvars[0].aval, range(x.ndim)
    lhs, rhs, out = params["dimension_numbers"]
    if not (x.size and result.size):
        return jnp.zeros(result.shape, result.dtype)
    x, kernel = _moved(x, lhs, order), _moved(kernel, rhs, order)
    pads = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0)] * 2 + [(*ends, step - 1) for ends, step in pads]
    x = jax.lax.pad(x.astype(result.dtype), np.zeros((), result.dtype), widths)
    weights, window = kernel.astype(result.dtype).swapaxes(0, 1), kernel.shape[2:]
    axes = x.shape[2:], window, params["rhs_dilation"], params["window_strides"]

    def term(place: tuple[int, ...]) -> Array:
        shifts = zip(place, *axes, strict=True)
        cut = [
            slice(i * gap, n - (k - 1 - i) * gap, step) for i, n, k, gap, step in shifts
        ]
        return x[:, :, *cut] * weights[:, :, *(slice(i, i + 1) for i in place)]

    first, *rest = map(term, itertools.product(*map(range, window)))
    return _moved(sum(rest, first), order, out)


def _moved(x: Array, source: Sequence[int], destination: Sequence[int]) -> Array:
    return jnp.moveaxis(x, tuple(source), tuple(destination))
