"""Dense and pointwise Jacobians of a JAX function from arrays to a list of arrays.

Seeding one component at every point at once gives that column of all the diagonal
blocks, so the number of passes does not depend on the number of points.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

Arrays = Sequence[Array]
Blocks = list[list[Array]]

# Seeds that go through the function together. Each holds a copy of its intermediates.
_SEEDS_AT_ONCE = 32


class _Side(NamedTuple):
    """An input or an output: its value, and whether its first axis counts points."""

    value: Array
    pointwise: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape at one point."""
        return self.value.shape[int(self.pointwise) :]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def seed(self, component: Any) -> Array:
        """One in `component` at every point; all zero if that is out of range."""
        unit = (jnp.arange(self.size) == component).reshape(self.shape)
        return jnp.broadcast_to(unit.astype(self.value.dtype), self.value.shape)


def jacobian(
    fn: Callable[..., tuple[Arrays, Sequence[bool]]],
    primals: Arrays,
    pointwise: Sequence[bool],
) -> tuple[Blocks, Bool[Array, ""]]:
    """The blocks `J[output][input]`, and whether the points prove to be coupled.

    `fn` returns its outputs, and which of them are pointwise.
    """
    values, linear, out_pointwise = jax.linearize(fn, *primals, has_aux=True)
    out_pointwise = list(map(bool, out_pointwise))
    inputs = list(map(_Side, primals, pointwise))
    outputs = list(map(_Side, values, out_pointwise))
    forward = lambda: _by_columns(linear, inputs, outputs)

    def reverse(known: Blocks) -> Blocks:
        """Each output's row by reverse mode, but for `known` ones that are pointwise."""
        rows: Blocks = []
        for i, y in enumerate(outputs):
            if known and y.pointwise:
                rows.append(known[i])
            else:
                rows.append(_by_rows(linear, inputs, y, i, _zero_after([known, rows])))
        return rows

    # Reverse mode sums a shared input's block over the points, and forward mode a
    # shared output's. Where neither would, take the mode with fewer passes.
    if any(out_pointwise) and not all(pointwise):
        blocks = reverse(forward())
    elif any(pointwise) and not all(out_pointwise):
        blocks = reverse([])
    else:
        modes = [forward, lambda: reverse([])]
        if sum(y.size for y in outputs) < sum(x.size for x in inputs):
            modes.reverse()
        try:
            blocks = modes[0]()
        except (TypeError, ValueError, NotImplementedError):
            # A `custom_vjp` has no forward mode, and a `while_loop` no reverse mode.
            blocks = modes[1]()
    return blocks, _coupled(linear, inputs, outputs, blocks)


def _zero_after(arrays: Any) -> Array:
    """An integer zero that XLA cannot know until it has computed `arrays`.

    It makes one pass wait for another. Side by side, two large batches of LAPACK calls
    can each wait for the other's thread in jaxlib's pool, and never finish.
    """
    total = sum((x.ravel()[:1].sum() for x in jax.tree.leaves(arrays)), jnp.zeros(()))
    return (jnp.isnan(total) & jnp.isinf(total)).astype(int)


def _each_seed(fn: Callable[[Array], Any], count: int) -> Any:
    if count <= _SEEDS_AT_ONCE:
        return jax.vmap(fn)(jnp.arange(count))
    return jax.lax.map(fn, jnp.arange(count), batch_size=_SEEDS_AT_ONCE)


def _by_columns(linear: Callable, inputs: list[_Side], outputs: list[_Side]) -> Blocks:
    starts = [sum(x.size for x in inputs[:j]) for j in range(len(inputs))]
    placed = list(zip(inputs, starts, strict=True))
    column = lambda k: linear(*(x.seed(k - start) for x, start in placed))
    columns = _each_seed(column, sum(x.size for x in inputs))

    def block(stack: Array, y: _Side, x: _Side, start: int) -> Array:
        entries = jnp.moveaxis(stack[start : start + x.size], 0, -1)
        return entries.reshape(y.value.shape + x.shape)

    return [
        [block(stack, y, x, start) for x, start in placed]
        for stack, y in zip(columns, outputs, strict=True)
    ]


def _by_rows(
    linear: Callable, inputs: list[_Side], y: _Side, i: int, zero: Array
) -> list[Array]:
    # Transposing one output alone keeps another's infinite slope out of its rows.
    one_output = lambda *tangents: linear(*tangents)[i]
    transposed = jax.linear_transpose(one_output, *(x.value for x in inputs))
    rows = _each_seed(lambda k: transposed(y.seed(k + zero)), y.size)
    return [
        jnp.moveaxis(stack, 0, 1).reshape(y.value.shape + x.shape)
        if y.pointwise
        else stack.reshape(y.shape + x.value.shape)
        for stack, x in zip(rows, inputs, strict=True)
    ]


def _coupled(
    linear: Callable, inputs: list[_Side], outputs: list[_Side], blocks: Blocks
) -> Bool[Array, ""]:
    """Whether the diagonal blocks miss part of the derivative in one random direction."""
    coupled = jnp.array(False)
    if not (any(x.pointwise for x in inputs) and any(y.pointwise for y in outputs)):
        return coupled
    keys = jax.random.split(jax.random.key(_zero_after(blocks)), len(inputs))
    tangents = [
        jax.random.normal(key, x.value.shape, x.value.dtype) * x.pointwise
        for key, x in zip(keys, inputs, strict=True)
    ]
    try:
        # Under `vmap`, a missing forward mode shows now and not when compiling.
        exact = jax.vmap(linear)(*(t[None] for t in tangents))
    except (TypeError, NotImplementedError):
        return coupled
    for y, row, (change,) in zip(outputs, blocks, exact, strict=True):
        if not y.pointwise:
            continue
        n = len(y.value)
        terms = jnp.concatenate(
            [
                block.reshape(n, y.size, x.size) * t.reshape(n, 1, x.size)
                for block, x, t in zip(row, inputs, tangents, strict=True)
                if x.pointwise
            ],
            axis=-1,
        )
        missed = jnp.abs(change.reshape(n, y.size) - terms.sum(axis=-1))
        # Loose enough for a derivative that an iterative solver found.
        eps = max(jnp.finfo(side.value.dtype).eps for side in [y, *inputs])
        tolerance = eps**0.25 * jnp.nanmax(jnp.abs(terms), initial=0)
        coupled |= jnp.any(missed > tolerance)
    return coupled
