"""Reductions, and matrix products as reductions of a formula.

A product is quick if its sums stay in registers and each load serves several of them. So
the results are made a tile at a time (Goto and van de Geijn, ACM TOMS 34, 12, 2008).
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .arrays import Array, entries, formula, held, views
from .code import Code, Scalar
from .frames import Frame, rule
from .loops import UNROLLED, Axis, Position, fitting, merged, widest
from .pointwise import on_scalars
from .program import SMALL, Op

Combine = Callable[[Sequence[Scalar], Sequence[Scalar]], Sequence[Scalar]]

# Two multipliers with a latency of four cycles are kept busy by so many sums.
_TILE = 8
# With fewer terms a tile saves less than it costs to compile.
_TILED_TERMS = 256
# A gather takes about as long as loading its entries one by one.
_GATHER = 4


@rule("reduce")
def _reduce(frame: Frame, op: Op, *args: Array) -> list[Array]:
    """Its arguments are the arrays, and then the start of each."""
    terms, starts = args[: len(op.types)], args[len(op.types) :]
    combine = lambda a, b: on_scalars(op.blocks[0], [*a, *b])
    frame.store(frame.shared(terms))
    return reduced(frame, terms, op.attrs, list(map(frame.scalar, starts)), combine)


@rule("dot")
def _dot(frame: Frame, op: Op, a: Array, b: Array) -> list[Array]:
    """The axes of each are its batch, its own, and those that are summed, in order."""
    (batch, summed), (shape, kind) = op.attrs, op.types[0]
    inner = a.shape[len(a.shape) - summed :]
    own = [x.shape[batch : len(x.shape) - summed] for x in (a, b)]
    rows, columns = map(math.prod, own)
    frame.store([x for x, uses in ((a, columns), (b, rows)) if x.fn and uses > 1])
    frame.store(frame.shared([a, b]))
    if (
        min(rows, columns) >= _TILE
        and b.lanes * a.lanes == 1
        and b.strides[-summed - 1] > 1
    ):
        b = _summed_first(frame, b, batch, summed)

    def spread(x: Array, at: int, count: int) -> Array:
        if x.fn is not None:
            wider = formula(x.fn, [spread(arg, at, count) for arg in x.args], x.kind)
            wider.table, wider.lanes = x.table, x.lanes
            return wider
        return x.view((*shape, *inner), [*x.strides[:at], *[0] * count, *x.strides[at:]])

    factors = spread(a, batch + len(own[0]), len(own[1])), spread(b, batch, len(own[0]))
    terms, axes = (
        formula(Scalar.__mul__, factors, kind),
        range(len(shape), len(shape) + summed),
    )
    return reduced(
        frame, [terms], axes, [frame.code.const(0, kind)], lambda s, x: [s[0] + x[0]]
    )


def _summed_first(frame: Frame, x: Array, batch: int, summed: int) -> Array:
    """`x`, stored so that its own axes are the last in memory."""
    rank = len(x.shape)
    order = [*range(batch), *range(rank - summed, rank), *range(batch, rank - summed)]
    copy = frame.empty(tuple(x.shape[i] for i in order), x.kind, x.lanes)
    frame.assign([copy], [x.view(copy.shape, [x.strides[i] for i in order])])
    return copy.view(x.shape, [copy.strides[i] for i in np.argsort(order)])


def reduced(
    frame: Frame,
    terms: Sequence[Array],
    axes: Sequence[int],
    starts: Sequence[Scalar],
    combine: Combine,
) -> list[Array]:
    shape = terms[0].shape
    kept = [i for i in range(len(shape)) if i not in axes]
    out = tuple(shape[i] for i in kept)
    if not terms[0].size:
        return [held([x], (), x.kind).view(out, [0] * len(out)) for x in starts]
    if terms[0].size <= 2 * SMALL:
        rows = list(zip(*(entries(frame.code, x) for x in terms), strict=True))
        order = np.arange(len(rows)).reshape(shape).transpose(*kept, *axes)
        groups = order.reshape(math.prod(out), -1).tolist()
        totals = [
            functools.reduce(combine, (rows[i] for i in group), starts)
            for group in groups
        ]
        return [held(xs, out, xs[0].kind) for xs in zip(*totals, strict=True)]
    lanes = max(*(x.lanes for x in terms), *(x.width for x in starts))
    results = [frame.empty(out, x.kind, lanes) for x in terms]
    along = lambda x: [
        x.strides[kept.index(i)] if i in kept else 0 for i in range(len(shape))
    ]
    frame.spill(terms)
    targets = [x.view(shape, along(x)) for x in results]
    width = widest([*terms, *results], frame.function.vector_bytes)
    # The lanes of one sum each begin with its start, which must not then count twice.
    splits = all(a is b for a, b in zip(combine(starts, starts), starts, strict=True))
    _Tiles(frame.code, terms, targets, kept, axes, width, splits).write(starts, combine)
    return results


class _Tiles:
    """The loops of a reduction: over tiles of the `outer` axes, and then the `inner`."""

    def __init__(
        self,
        code: Code,
        terms: Sequence[Array],
        targets: Sequence[Array],
        kept: Sequence[int],
        summed: Sequence[int],
        width: int,
        splits: bool,
    ) -> None:
        self.code, self.terms, self.targets = code, terms, targets
        shape, leaves = terms[0].shape, views(terms)
        self.outer = merged(shape, kept, [*leaves, *targets])
        self.inner = merged(shape, summed, leaves)
        self.count = math.prod(axis.size for axis in self.inner)

        def time(axis: Axis) -> float:
            gathers = sum(x.strides[axis.number] not in (0, 1) for x in leaves)
            # Lanes of one sum have yet to be added, and scattered results to be stored.
            finish = _GATHER * (targets[0].strides[axis.number] != 1) / self.count
            finish *= width if axis in self.inner else 1
            return (1 + _GATHER * gathers + finish) / fitting(width, axis.size)

        self.vector = min([*self.outer[::-1], *self.inner[-1:]], key=time)
        gains = time(self.vector) < 1 and (splits or self.vector in self.outer)
        self.width = fitting(width, self.vector.size) if gains else 1
        self.cost = len(leaves) + len(terms) + sum(x.cost for x in terms)
        self.tiles = self._tiles()

    def _step(self, axis: Axis) -> int:
        return self.width if axis == self.vector else 1

    def _tiles(self) -> dict[Axis, list[int]]:
        """The offsets within a tile, along each outer axis."""
        many = self.terms[0].size >= _TILED_TERMS * self.width and self.count > 2
        room, tiles = _TILE if many and self.cost <= _TILE else 1, dict[Axis, list[int]]()
        axes = sorted(self.outer, key=lambda axis: (axis == self.vector, axis.number))
        for axis in reversed(axes):
            step, shares = self._step(axis), len(axes) > 1 and not tiles
            units = -(-axis.size // step)
            count = -(-units // -(-units // min(room, 2 if shares else room)))
            tiles[axis] = [min(k * step, axis.size - step) for k in range(count)]
            room //= count
        return {axis: tiles[axis] for axis in axes}

    def write(
        self, starts: Sequence[Scalar], combine: Combine, index: dict | None = None
    ) -> None:
        """The loops over the outer axes that are not yet in the `index`."""
        index = index or {}
        if len(index) == len(self.tiles):
            return self._tile(starts, combine, index)
        axis = list(self.tiles)[len(index)]
        span = self.tiles[axis][-1] + self._step(axis)

        def trip(i: Scalar, _: list) -> None:
            # The last tile ends with the axis, and makes some results again.
            first = i.min(axis.size - span) if axis.size % span else i
            self.write(starts, combine, index | {axis: first})

        self.code.count_to(axis.size, trip, step=span)

    def _tile(self, starts: Sequence[Scalar], combine: Combine, corner: dict) -> None:
        code, n = self.code, len(starts)
        indices = [
            {axis.number: (i, k) for (axis, i), k in zip(corner.items(), ks, strict=True)}
            for ks in itertools.product(*self.tiles.values())
        ]
        width = max(self.width, self.targets[0].lanes)
        first = [code.widened(x, width) for x in starts] * len(indices)
        sums = self._sums(self.inner, indices, first, combine, None)
        apart = self.vector in self.inner and self.width > 1
        for k, index in enumerate(indices):
            totals = sums[k * n : (k + 1) * n]
            while apart and (half := totals[0].width // 2):
                halves = range(half), range(half, 2 * half)
                totals = combine(*([code.shuffled(x, h) for x in totals] for h in halves))
                totals = [code.widened(x, half) for x in totals]
            position = Position(
                code, index, self.vector.number, 1 if apart else self.width
            )
            for target, x in zip(self.targets, totals, strict=True):
                position.write(target, x)

    def _sums(
        self,
        axes: Sequence[Axis],
        indices: list[dict],
        sums: Sequence[Scalar],
        combine: Combine,
        fresh: Scalar | None,
    ) -> Sequence[Scalar]:
        """`sums`, with the terms along `axes`. Only the `fresh` lanes count, if given."""
        code, n = self.code, len(self.terms)
        if not axes:
            new: list[Scalar] = []
            for k, index in enumerate(indices):
                position = Position(code, index, self.vector.number, self.width)
                new += combine(
                    sums[k * n : (k + 1) * n], list(map(position.read, self.terms))
                )
            pairs = zip(new, sums, strict=True)
            return [
                code.widened(fresh.choose(x, old) if fresh else x, old.width)
                for x, old in pairs
            ]
        axis, step = axes[0], self._step(axes[0])

        def trip(i: Scalar, sums: list[Scalar]) -> Sequence[Scalar]:
            first = i.min(axis.size - step) if axis.size % step else i
            counts = None if first is i else code.ramp(step) >= i - first
            further = [index | {axis.number: (first, 0)} for index in indices]
            return self._sums(axes[1:], further, sums, combine, counts)

        unroll = 2 * UNROLLED // (self.cost * len(indices)) if len(axes) == 1 else 1
        return code.count_to(axis.size, trip, sums, step, unroll=unroll or 1)
