"""Loops over arrays. One that has no lanes to run takes a vector of entries at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .arrays import Array, Registers, entries, offsets_of, views
from .buffers import Buffer
from .code import Code, Scalar
from .program import DTYPES, SMALL, Shape

# A loop is written out if that takes at most so many instructions.
UNROLLED = 24


class Axis(NamedTuple):
    """An axis to loop over. With a greater `size` it runs on into those before it."""

    number: int
    size: int


class Position:
    """An index along each axis, as a variable and a constant. It stands for `width`
    entries along the axis `vector`."""

    def __init__(
        self,
        code: Code,
        index: dict[int, tuple[Scalar, int]],
        vector: int = 0,
        width: int = 1,
    ) -> None:
        self.code, self.index, self.vector, self.width = code, index, vector, width
        self._values = dict[Array, Scalar]()

    def read(self, x: Array) -> Scalar:
        if x not in self._values:
            self._values[x] = x.fn(*map(self.read, x.args)) if x.fn else self._load(x)
        return self._values[x]

    def write(self, view: Array, x: Scalar) -> None:
        assert isinstance(view.base, Buffer)
        view.base.store(x, *self._locate(view))

    def _load(self, view: Array) -> Scalar:
        if (constant := view.constant) is not None:
            return constant
        base, (at, start, step, width) = view.base, self._locate(view)
        if base is None:
            return at + start + self.code.ramp(width if step else 1, step)
        buffer = self.code.part.known[base] if isinstance(base, Registers) else base
        return buffer.load(at, start, step, width)

    def _locate(self, view: Array) -> tuple[Scalar, int, int, int]:
        at, start = view.shift or self.code.index(0), view.start
        for axis, (variable, constant) in self.index.items():
            if stride := view.strides[axis]:
                at, start = at + variable * stride, start + constant * stride
        return at, start, view.strides[self.vector] if self.width > 1 else 0, self.width


def merged(shape: Shape, among: Sequence[int], leaves: Sequence[Array]) -> list[Axis]:
    """The fewest loops that go through these axes of every view."""
    axes: list[Axis] = []
    for i in among:
        if (n := shape[i]) == 1:
            continue
        if axes and all(x.strides[axes[-1].number] == n * x.strides[i] for x in leaves):
            n *= axes.pop().size
        axes.append(Axis(i, n))
    return axes


def widest(arrays: Sequence[Array], vector_bytes: int) -> int:
    """How many of their entries one instruction can take."""
    if any(x.lanes > 1 for x in arrays):
        return 1
    sizes = [DTYPES[x.kind].itemsize for x in (*arrays, *views(arrays)) if not x.constant]
    return max(vector_bytes // max([4, *sizes]), 1)


def fitting(width: int, size: int) -> int:
    """The widest vector within both."""
    return min(width, 1 << (size.bit_length() - 1))


def assign(
    code: Code,
    targets: Sequence[Array],
    sources: Sequence[Array],
    vector_bytes: int,
    rows: Scalar | None = None,
    in_place: bool = False,
) -> None:
    """Store each of `sources`, or its first `rows`, in one pass. They have one shape.

    With `in_place`, an entry may be made from the same entry of any target.
    """
    shape, leaves = sources[0].shape, views([*targets, *sources])
    if rows is None and is_written_out(sources):
        return write_out(code, targets, sources)
    axes = merged(shape, range(len(shape)), leaves) or [Axis(0, 1)]
    sizes: list = [axis.size for axis in axes]
    if rows is not None:
        sizes[0] = rows * (axes[0].size // shape[0])
    last, size = axes[-1], sizes[-1]
    width = fitting(widest([*targets, *sources], vector_bytes), last.size)
    unroll = UNROLLED // (len(leaves) + sum(x.cost for x in sources))

    def body(index: dict, i: Scalar, width: int) -> None:
        position = Position(code, index | {last.number: (i, 0)}, last.number, width)
        values = list(map(position.read, sources))
        for target, x in zip(targets, values, strict=True):
            position.write(target, x)

    def row(index: dict) -> None:
        if isinstance(size, int) and (size % width == 0 or not in_place):
            # The last vector ends with the row, and makes some entries again.
            start = lambda i: i.min(size - width) if size % width else i
            trip = lambda i, _: body(index, start(i), width)
            code.count_to(size, trip, step=width, unroll=unroll or 1)
            return
        whole = code.index(size) & -width
        code.count_to(whole, lambda i, _: body(index, i, width), step=width)
        if width > 1:
            code.count_to(size, lambda i, _: body(index, i, 1), start=whole)

    nest(code, [(axis.number, n) for axis, n in zip(axes[:-1], sizes, strict=False)], row)


def copy_by_lanes(
    code: Code, targets: Sequence[Array], sources: Sequence[Array], rows: Scalar | None
) -> None:
    """As `assign`, between views of buffers where each lane has its own place."""

    def own(view: Array, lane: Scalar) -> Array:
        assert isinstance(view.base, Buffer)
        n, shift = view.base.lanes, view.shift or code.index(0)
        if shift.width > 1:
            shift = code.pure(
                "i64", 1, f"extractelement {code.typed(shift)}, {code.typed(lane)}"
            )
        whole = Array((), view.kind, 1, view.base.plain())
        first = shift * n + lane if n > 1 else shift
        return whole.view(
            view.shape, [n * s for s in view.strides], n * view.start, first
        )

    def copy(lane: Scalar, _: list) -> None:
        places, values = ([own(x, lane) for x in side] for side in (targets, sources))
        if rows is None and sources[0].size <= UNROLLED:
            return write_out(code, places, values)
        assign(code, places, values, 0, rows)

    code.count_to(max(x.lanes for x in (*targets, *sources)), copy)


def write_out(code: Code, targets: Sequence[Array], sources: Sequence[Array]) -> None:
    columns = [entries(code, x) for x in sources]
    for target, column in zip(targets, columns, strict=True):
        assert isinstance(target.base, Buffer)
        for offset, x in zip(
            offsets_of(target.shape, target.strides), column, strict=True
        ):
            target.base.store(x, target.shift or code.index(0), target.start + offset)


def is_written_out(sources: Sequence[Array]) -> bool:
    """Whether they are stored with no loop. One would first have to store registers."""
    apart = any(isinstance(x.base, Registers) and not x.constant for x in sources)
    return sources[0].size <= (SMALL if apart else 3)


def nest(
    code: Code,
    axes: Sequence[tuple],
    body: Callable[[dict], None],
    index: dict | None = None,
) -> None:
    """`body(index)` in a loop for each axis, which is given with its size."""
    if not axes:
        return body(index or {})
    (number, size), outer = axes[0], index or {}
    code.count_to(size, lambda i, _: nest(code, axes[1:], body, outer | {number: (i, 0)}))
