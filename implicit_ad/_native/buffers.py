"""A function's memory: where each buffer lies, and how its entries are read and written.

A function gets one block of memory, its arena. That starts with the addresses of its
arguments and results, and the rest is shared among buffers whose lives do not overlap.
Places are chosen last, so a buffer can be told to be a result, or a loop's carry, after
the code that fills it has been written.
"""

import bisect
import dataclasses
import heapq
from collections.abc import Sequence
from typing import Any

from .code import TYPES, Code, Scalar, type_of
from .operations import suffix
from .program import DTYPES

# A cache line, and the widest vector.
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """`size` entries, each of which is a vector if there are `lanes`.

    Its `home` is another buffer, an argument's number or a constant's name, or else it
    gets an `offset` in the arena. Only its `owner` may change it. It is in use from the
    time when it is `born` to its `last`.
    """

    code: Code
    kind: str
    size: int
    lanes: int
    born: int
    last: int
    owner: Any = None
    home: "Buffer | int | str | None" = None
    offset: int = 0
    version: int = 0
    # The buffer with lanes that this one shows as plain numbers.
    shows: "Buffer | None" = None

    @property
    def nbytes(self) -> int:
        return self.size * self.lanes * DTYPES[self.kind].itemsize

    def plain(self) -> "Buffer":
        """The same memory, with each lane as an entry. It is for use within one loop."""
        return dataclasses.replace(self, size=self.size * self.lanes, lanes=1, shows=self)

    def pointer(self) -> str:
        """Its address, for an instruction that is written now."""
        if self.shows is not None:
            return self.shows.pointer()
        if isinstance(self.home, Buffer):
            self.home.pointer()
        code = self.code
        code.part.buffers[self], self.last = None, code.tick()
        for start, needed in code.loops:
            if start > self.born:
                needed[self] = None
                break
        return f"%b{self.born}"

    def load(self, at: Scalar, start: int = 0, step: int = 0, width: int = 1) -> Scalar:
        """Entry `at + start`, or `width` entries that are `step` apart."""
        code, kind = self.code, self._stored_kind
        address, width = self._address(at, start, step, width)
        vector, size = type_of(kind, width), DTYPES[kind].itemsize
        if address.width == 1:
            text = f"load {vector}, ptr {code.text(address)}, align {size}"
        else:
            name = f"@llvm.masked.gather.{suffix(kind, width)}.v{width}p0"
            types = f"<{width} x ptr>, i32, <{width} x i1>, {vector}"
            code.declared[f"declare {vector} {name}({types})"] = None
            everywhere = f"i32 {size}, <{width} x i1> splat (i1 true), {vector} poison"
            text = f"call {vector} {name}({code.typed(address)}, {everywhere})"
        return code.pure(kind, width, text, code.epoch, self.version).to(self.kind)

    def store(
        self, x: Scalar, at: Scalar, start: int = 0, step: int = 0, width: int = 1
    ) -> None:
        code, kind = self.code, self._stored_kind
        address, width = self._address(at, start, step, width)
        assert x.width <= width and x.kind == self.kind
        value, size = code.typed(x.to(kind), width), DTYPES[kind].itemsize
        self.version += 1
        if address.width == 1:
            code.write(f"store {value}, ptr {code.text(address)}, align {size}")
            return
        name = f"@llvm.masked.scatter.{suffix(kind, width)}.v{width}p0"
        types = f"{type_of(kind, width)}, <{width} x ptr>, i32, <{width} x i1>"
        code.declared[f"declare void {name}({types})"] = None
        everywhere = f"i32 {size}, <{width} x i1> splat (i1 true)"
        code.write(f"call void {name}({value}, {code.typed(address)}, {everywhere})")

    @property
    def _stored_kind(self) -> str:
        return "u8" if self.kind == "b" else self.kind

    def _address(
        self, at: Scalar, start: int, step: int, width: int
    ) -> tuple[Scalar, int]:
        """That of a run of numbers, or a vector of addresses; and how many there are."""
        code, entry, base = self.code, TYPES[self._stored_kind], self.pointer()
        if at.value is not None:
            at, start = code.index(0), start + at.value
        width = width if step else 1
        assert width == 1 or self.lanes == 1
        scattered = at.width > 1 or (width > 1 and step != 1)
        at *= self.lanes
        if scattered and self.lanes * width > 1:
            at += code.ramp(self.lanes * width, step if width > 1 else 1)
        # A constant goes where the instruction's displacement can hold it.
        offsets = [code.index(start * self.lanes), at]
        address = Scalar(code, base, "ptr")
        for offset in offsets if scattered else offsets[::-1]:
            if offset.value != 0:
                text = (
                    f"getelementptr {entry}, {code.typed(address)}, {code.typed(offset)}"
                )
                address = code.pure("ptr", offset.width, text)
        return address, max(address.width, self.lanes, width)


def lay_out(buffers: Sequence[Buffer], start: int) -> int:
    """Give each buffer with no home the first gap that holds it. Returns the end."""
    placed = list[tuple[int, int]]()
    expiring, end = list[tuple[int, tuple[int, int]]](), start
    for buffer in sorted(buffers, key=lambda x: x.born):
        if buffer.home is not None or not buffer.nbytes:
            continue
        while expiring and expiring[0][0] < buffer.born:
            placed.pop(bisect.bisect_left(placed, heapq.heappop(expiring)[1]))
        size, offset = aligned(buffer.nbytes), start
        for low, high in placed:
            if low - offset >= size:
                break
            offset = high
        bisect.insort(placed, span := (offset, offset + size))
        heapq.heappush(expiring, (buffer.last, span))
        buffer.offset, end = offset, max(end, offset + size)
    return end


def definition(buffer: Buffer) -> str:
    """The lines that give its address, once it has been laid out."""
    name = f"%b{buffer.born}"
    while isinstance(buffer.home, Buffer):
        buffer = buffer.home
    if isinstance(buffer.home, str):
        return f"{name} = getelementptr i8, ptr {buffer.home}, i64 0"
    if buffer.home is None:
        return f"{name} = getelementptr i8, ptr %arena, i64 {buffer.offset}"
    return (
        f"{name}.at = getelementptr ptr, ptr %arena, i64 {buffer.home}\n"
        f"{name} = load ptr, ptr {name}.at, !invariant.load !{{}}"
    )
