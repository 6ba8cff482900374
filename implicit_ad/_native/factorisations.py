"""Factorisations of small matrices, in place and without blocking, with LAPACK's results.

The algorithms are those of Golub and Van Loan, Matrix Computations (2013), chapters 3, 4.
"""

import math
from collections.abc import Callable

from .arrays import Array, entry, formula, held
from .code import OPERATIONS, Scalar
from .frames import Frame, rule
from .loops import Position, assign, fitting, widest
from .operations import across
from .program import Op


def _line(x: Array, axis: int, i: Scalar, j: Scalar) -> Array:
    """The matrix `x` along an axis, from entry `i, j` on. A loop must stop it in time."""
    shift = i * x.strides[0] + j * x.strides[1]
    return x.view((x.shape[axis],), [x.strides[axis]], shift=shift)


def _get(x: Array, i: Scalar, j: Scalar) -> Scalar:
    return entry(i.code, _line(x, 0, i, j), 0)


def _set(x: Array, i: Scalar, j: Scalar, value: Scalar) -> None:
    Position(i.code, {}).write(_line(x, 0, i, j), value)


def _update(
    frame: Frame, fn: Callable, count: Scalar | None, y: Array, *others: Array
) -> None:
    """`y = fn(y, *others)`, in the first `count` entries."""
    new, width = formula(fn, [y, *others], y.kind), frame.function.vector_bytes
    assign(frame.code, [y], [new], width, count, in_place=True)


def _inner(frame: Frame, x: Array, y: Array, count: Scalar) -> Scalar:
    """The sum of the first `count` products."""
    code, most = frame.code, widest([x, y], frame.function.vector_bytes)

    def part(total: Scalar, start: Scalar | int, stop: Scalar, width: int) -> Scalar:
        def trip(i: Scalar, sums: list[Scalar]) -> list[Scalar]:
            position = Position(code, {0: (i, 0)}, 0, width)
            return [sums[0] + position.read(x) * position.read(y)]

        total = code.widened(total, max(width, x.lanes, y.lanes))
        return code.count_to(stop, trip, [total], width, start)[0]

    zero, width = code.const(0, x.kind), fitting(most, x.size)
    if width == 1:
        return part(zero, 0, count, 1)
    whole = count & -width
    return part(across(part(zero, 0, whole, width), Scalar.__add__), whole, count, 1)


@rule("lu")
def _lu(frame: Frame, op: Op, matrix: Array) -> list[Array]:
    """The factors, each step's pivot, and the permutation of the rows."""
    code, (m, n), lanes = frame.code, matrix.shape, matrix.lanes
    a, zero = frame.claim(matrix, lanes), code.index(0)
    pivots, order = (frame.empty((size, 1), "i32", lanes) for size in (min(m, n), m))
    code.count_to(m, lambda i, _: _set(order, i, zero, i.to("i32")))

    def eliminate(k: Scalar, _: list) -> None:
        def search(i: Scalar, best: list[Scalar]) -> list[Scalar]:
            larger = (size := abs(_get(a, i, k))) > best[0]
            return [larger.choose(size, best[0]), larger.choose(i, best[1])]

        first = [abs(_get(a, k, k)), code.widened(k, lanes)]
        p = code.count_to(m, search, first, start=k + 1)[1]
        _set(pivots, k, zero, p.to("i32"))
        for x in (a, order):
            rows = [_line(x, 1, k, zero), _line(x, 1, p, zero)]
            assign(code, rows, rows[::-1], frame.function.vector_bytes, in_place=True)
        pivot = _get(a, k, k)
        pivot = pivot.eq(0).choose(1, pivot)

        def subtract(i: Scalar, _: list) -> None:
            _set(a, i, k, factor := _get(a, i, k) / pivot)
            rows = _line(a, 1, i, k + 1), _line(a, 1, k, k + 1)
            _update(frame, lambda y, x: y - factor * x, (n - 1) - k, *rows)

        code.count_to(m, subtract, start=k + 1)

    code.count_to(min(m, n), eliminate)
    return [a, *(x.view(x.shape[:1], [1]) for x in (pivots, order))]


@rule("cholesky")
def _cholesky(frame: Frame, op: Op, matrix: Array) -> Array:
    """The factor in the lower triangle. All is NaN if the matrix is not positive."""
    code, n = frame.code, matrix.shape[0]
    a, zero = frame.claim(matrix, matrix.lanes), code.index(0)

    def rest(i: Scalar, j: Scalar) -> Scalar:
        return _get(a, i, j) - _inner(
            frame, _line(a, 1, i, zero), _line(a, 1, j, zero), j
        )

    def column(j: Scalar, _: list) -> None:
        square = rest(j, j)
        _set(a, j, j, root := (square > 0).choose(OPERATIONS["sqrt"](square), math.nan))
        unit = 1 / root
        code.count_to(n, lambda i, _: _set(a, i, j, rest(i, j) * unit), start=j + 1)

    code.count_to(n, column)
    positive = _get(a, code.index(n - 1), code.index(n - 1)) > 0
    flags = held([positive], (), "b").view(a.shape, [0, 0])
    result = formula(lambda ok, x: ok.choose(x, math.nan), [flags, a], a.kind)
    frame.store([result])
    return result


@rule("triangular_solve")
def _triangular_solve(frame: Frame, op: Op, matrix: Array, b: Array) -> Array:
    """The `x` of `matrix @ x = b`."""
    code, (lower, unit), (n, columns) = frame.code, op.attrs, b.shape
    x, zero = frame.claim(b, max(b.lanes, matrix.lanes), [matrix]), code.index(0)
    a = frame.in_memory(matrix)

    def solve(done: Scalar, _: list) -> None:
        i, left = done if lower else (n - 1) - done, (n - 1) - done
        solved, unsolved = (zero, i + 1) if lower else (i + 1, zero)
        pivot = code.const(1, a.kind) if unit else _get(a, i, i)
        if columns > 1:
            row = _line(x, 1, i, zero)
            _update(frame, lambda y: y / pivot, None, row)

            def subtract(j: Scalar, _: list) -> None:
                factor = _get(a, j, i)
                _update(
                    frame, lambda y, z: y - factor * z, None, _line(x, 1, j, zero), row
                )

            code.count_to(unsolved + left, subtract, start=unsolved)
        elif a.strides[1] == 1:
            known = _inner(frame, _line(a, 1, i, solved), _line(x, 0, solved, zero), done)
            _set(x, i, zero, (_get(x, i, zero) - known) / pivot)
        else:
            _set(x, i, zero, value := _get(x, i, zero) / pivot)
            lines = _line(x, 0, unsolved, zero), _line(a, 0, unsolved, i)
            _update(frame, lambda y, z: y - value * z, left, *lines)

    code.count_to(n, solve)
    return x
