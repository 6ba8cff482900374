"""Arrays while their code is being written: views of numbers, and formulas of views.

Neither costs an instruction until a loop reads it. That is how loops are fused.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from .buffers import Buffer
from .code import Code, Scalar
from .program import Shape


class Registers:
    """Numbers that are held apart. A loop reads them from a copy in memory."""

    def __init__(self, scalars: Sequence[Scalar]) -> None:
        self.scalars = scalars
        self.lanes = max([x.width for x in scalars], default=1)


@dataclasses.dataclass(eq=False, slots=True)
class Array:
    """A formula, `fn` of the same entry of each of `args`, which may also look into a
    `table`. Or else a view, whose entry at `index` lies in its `base` at
    `start + shift + index . strides`. With no base, it is that number itself.

    Only the first `rows` matter, if they are given. The `cost` of a formula is about its
    number of instructions.
    """

    shape: Shape
    kind: str
    lanes: int
    base: Buffer | Registers | None = None
    strides: Shape = ()
    start: int = 0
    shift: Scalar | None = None
    rows: Scalar | None = None
    fn: Callable[..., Scalar] | None = None
    args: Sequence["Array"] = ()
    table: Buffer | None = None
    cost: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Buffer | None:
        """The buffer that holds just this array, in order."""
        base = self.base
        if not isinstance(base, Buffer) or self.shift is not None or self.start:
            return None
        in_order = self.strides == strides_of(self.shape)
        return base if in_order and base.size == self.size else None

    @property
    def constant(self) -> Scalar | None:
        """The number that every entry is, if they are known to be the same."""
        if isinstance(self.base, Registers) and self.size and not any(self.strides):
            return self.base.scalars[self.start]
        return None

    @property
    def scattered(self) -> bool:
        """Whether each lane reads another place."""
        return self.base is not None and self.shift is not None and self.shift.width > 1

    def view(
        self,
        shape: Shape,
        strides: Sequence[int],
        start: int = 0,
        shift: Scalar | None = None,
    ) -> "Array":
        """Another view of its base, which starts so much later."""
        if shift is not None and shift.value is not None:
            start, shift = start + shift.value, None
        if self.shift is not None:
            shift = self.shift if shift is None else self.shift + shift
        steps = tuple([s * (n > 1) for n, s in zip(shape, strides, strict=True)])
        lanes = max(self.lanes, shift.width if shift else 1)
        return Array(shape, self.kind, lanes, self.base, steps, self.start + start, shift)

    def become(self, view: "Array") -> None:
        """The same numbers are now in `view`, for all who hold this array."""
        for name in self.__slots__:
            setattr(self, name, getattr(view, name))


@functools.lru_cache(maxsize=1024)
def strides_of(shape: Shape) -> Shape:
    """Those of an array in order. An axis of one entry has none."""
    return tuple(math.prod(shape[i + 1 :]) * (n > 1) for i, n in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def offsets_of(shape: Shape, strides: Shape) -> list[int]:
    total = np.zeros((), int)
    for n, stride in zip(shape, strides, strict=True):
        total = total[..., None] + stride * np.arange(n)
    return total.ravel().tolist()


def held(scalars: Sequence[Scalar], shape: Shape, kind: str) -> Array:
    base = Registers(scalars)
    return Array(shape, kind, base.lanes, base, strides_of(shape))


def stored(buffer: Buffer, shape: Shape) -> Array:
    return Array(shape, buffer.kind, buffer.lanes, buffer, strides_of(shape))


def formula(
    fn: Callable[..., Scalar], args: Sequence[Array], kind: str, cost: int = 1
) -> Array:
    lanes, total = max(x.lanes for x in args), cost + sum(x.cost for x in args)
    return Array(args[0].shape, kind, lanes, fn=fn, args=args, cost=total)


def parts(arrays: Iterable[Array], stop: Iterable[Array] = ()) -> Iterator[Array]:
    """`arrays` and all that they are made of, each once, without looking into `stop`."""
    pending, seen, closed = list(arrays), set[Array](), set(stop)
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            yield x
            pending += () if x in closed else x.args


def views(arrays: Iterable[Array]) -> list[Array]:
    return [x for x in parts(arrays) if x.fn is None]


def reads(array: Array, buffer: Buffer) -> bool:
    if array.fn is None:
        return array.base is buffer
    return any(buffer in (x.base, x.table) for x in parts([array]))


def entries(code: Code, array: Array) -> list[Scalar]:
    """Every entry, in order, with no loop."""
    if array.fn is not None:
        found = dict[Array, list]()

        def of(x: Array) -> list[Scalar]:
            if x not in found:
                found[x] = list(map(x.fn, *map(of, x.args))) if x.fn else entries(code, x)
            return found[x]

        return of(array)
    return [entry(code, array, i) for i in offsets_of(array.shape, array.strides)]


def entry(code: Code, view: Array, offset: int) -> Scalar:
    base, at = view.base, view.start + offset
    if type(base) is Registers:
        return base.scalars[at]
    shift = view.shift or code.index(0)
    return base.load(shift, at) if isinstance(base, Buffer) else shift + at


def reshaped_strides(view: Array, shape: Shape) -> list[int] | None:
    """Those that give its entries this `shape`, if there are any."""
    runs: list[list[int]] = []
    for n, stride in zip(view.shape, view.strides, strict=True):
        if n > 1 and runs and runs[-1][1] == n * stride:
            runs[-1] = [runs[-1][0] * n, stride]
        elif n > 1:
            runs.append([n, stride])
    strides = []
    for n in shape:
        if n == 1:
            strides.append(0)
            continue
        runs[0][0], rest = divmod(runs[0][0], n)
        if rest:
            return None
        strides.append(runs[0][0] * runs[0][1])
        runs = runs[runs[0][0] == 1 :]
    return strides
