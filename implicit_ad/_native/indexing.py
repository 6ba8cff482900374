"""Putting arrays together, and reading and writing them at computed places.

Every index is clamped before it is used, so that no access leaves its buffer.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array, Registers, entries, formula, held, views
from .buffers import Buffer
from .code import Scalar
from .frames import CHEAP, Frame, rule
from .loops import Position, merged, nest
from .operations import across
from .pointwise import on_scalars
from .program import SMALL, Op, Shape


@rule("assemble")
def _assemble(frame: Frame, op: Op, *pieces: Array) -> Array:
    """Each piece has its first index and its steps. A later one covers an earlier."""
    ((shape, kind),) = op.types
    if op.types[0].size <= SMALL:
        return _in_registers(frame, shape, pieces, op.attrs)
    result = frame.empty(shape, kind, max(x.lanes for x in pieces))
    for x, (first, steps) in zip(pieces, op.attrs, strict=True):
        strides = [a * b for a, b in zip(steps, result.strides, strict=True)]
        frame.assign(
            [result.view(x.shape, strides, int(np.dot(first, result.strides)))], [x]
        )
    return result


def _in_registers(
    frame: Frame, shape: Shape, pieces: Sequence[Array], places: Sequence
) -> Array:
    result = np.empty(shape, object)
    for x, (first, steps) in zip(pieces, places, strict=True):
        ranges = zip(first, steps, x.shape, strict=True)
        where: Any = *(slice(i, i + n * step, step) for i, step, n in ranges), ...
        result[where] = np.array(entries(frame.code, x), object).reshape(x.shape)
    return held(result.ravel().tolist(), shape, pieces[0].kind)


def _clamped(
    frame: Frame, starts: Sequence[Array], shape: Shape, window: Shape
) -> list[Scalar]:
    def clamp(x: Array, most: int) -> Scalar:
        i = frame.scalar(x).to("u64" if x.kind[0] == "u" else "i64")
        return i.max(0).min(most).to("i64") if most else frame.code.index(0)

    return [clamp(x, n - size) for x, n, size in zip(starts, shape, window, strict=True)]


def _window(x: Array, first: Sequence[Scalar], shape: Shape) -> Array:
    terms = [i * stride for i, stride in zip(first, x.strides, strict=True)]
    return x.view(shape, x.strides, shift=sum(terms[1:], terms[0]) if terms else None)


@rule("dynamic_slice")
def _dynamic_slice(frame: Frame, op: Op, x: Array, *starts: Array) -> Array:
    shape = op.types[0].shape
    first = _clamped(frame, starts, x.shape, shape)
    moves = any(i.value is None for i in first)
    if x.fn is not None or (moves and isinstance(x.base, Registers) and not x.constant):
        x = frame.in_memory(x)
    result = _window(x, first, shape)
    if result.scattered or (moves and result.size <= SMALL):
        frame.store([result])
    return result


@rule("dynamic_update_slice")
def _dynamic_update_slice(
    frame: Frame, op: Op, x: Array, new: Array, *starts: Array
) -> Array:
    if new.size in (0, x.size):
        return new if new.size else x
    first = _clamped(frame, starts, x.shape, new.shape)
    if x.size <= SMALL and all(i.value is not None for i in first):
        ones = [1] * len(first)
        places = ([0] * len(first), ones), ([i.value for i in first], ones)
        return _in_registers(frame, x.shape, [x, new], places)
    result = frame.claim(x, max(x.lanes, new.lanes, *(i.width for i in first)), [new])
    frame.assign([_window(result, first, new.shape)], [new])
    return result


@rule("take")
def _take(frame: Frame, op: Op, x: Array, places: Array) -> Array:
    """The entries of the vector `x` at `places`, which the reader has clamped."""
    if places.size <= SMALL:
        indices = entries(frame.code, places)
        if x.size <= SMALL and all(i.value is not None for i in indices):
            scalars = entries(frame.code, x)
            return held([scalars[i.value] for i in indices], *op.types[0])
    x = frame.in_memory(x)
    table, shift = x.base, x.shift or frame.code.index(0)
    assert isinstance(table, Buffer)
    stride, start = x.strides[0], x.start
    result = formula(
        lambda i: table.load(shift + i * stride, start), [places], x.kind, CHEAP + 1
    )
    result.table, result.lanes = table, max(x.lanes, places.lanes)
    return frame.in_registers(result) if result.size <= SMALL else result


@rule("scatter")
def _scatter(frame: Frame, op: Op, x: Array, *args: Array) -> Array:
    """Combines each update, in turn, with the entry of the vector `x` at its place, if
    that is valid. The reader has clamped the places."""
    code, (combine,) = frame.code, op.blocks

    def updated(old: Scalar, valid: Scalar, new: Scalar) -> Scalar:
        return valid.choose(on_scalars(combine, [old, new])[0], old)

    rows = None
    if args[0].size <= SMALL:
        rows = list(zip(*(entries(code, a) for a in args), strict=True))
    if (
        rows is not None
        and x.size <= SMALL
        and all(i.value is not None for i, *_ in rows)
    ):
        scalars = entries(code, x)
        for i, *update in rows:
            scalars[i.value] = updated(scalars[i.value], *update)
        return held(scalars, x.shape, x.kind)
    result = frame.claim(x, max(a.lanes for a in (x, *args)), args)
    buffer = result.base
    assert isinstance(buffer, Buffer)

    def put(at: Scalar, valid: Scalar, new: Scalar) -> None:
        buffer.store(updated(buffer.load(at), valid, new), at)

    if rows is not None:
        for row in rows:
            put(*row)
        return result
    frame.store(frame.shared(args))
    frame.spill(args)
    axes = merged(args[0].shape, range(len(args[0].shape)), views(args))
    nest(code, axes, lambda index: put(*map(Position(code, index).read, args)))
    return result


@rule("only_rows")
def _only_rows(frame: Frame, op: Op, x: Array, count: Array) -> Array:
    if x.size <= SMALL or x.shape[0] == 1 or x.fn is not None:
        return x
    rows = across(frame.scalar(count).to("i64"), Scalar.max)
    return dataclasses.replace(x, rows=rows.max(0).min(x.shape[0]))
