"""Writing a block's operations in turn, and deciding what is stored, and where."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from . import arrays
from .arrays import Array, Registers, entries, held, parts, reads, stored
from .buffers import Buffer
from .code import Code, Scalar
from .loops import assign, copy_by_lanes, is_written_out
from .program import DTYPES, SMALL, Block, Shape

# A formula of at most this cost is computed again by each loop that needs it.
CHEAP = 2

# For each operation: from the frame, the operation and its arrays, to its results.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable], Callable]:
    def register(fn: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


class Callee(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def arena(self) -> int: ...


@dataclasses.dataclass
class Function:
    """What the frames of one function share. `callee(block, lanes of each input,
    grouped)` compiles another."""

    vector_bytes: int
    callee: Callable[[Block, tuple[int, ...], bool], Callee]
    code: Code = dataclasses.field(default_factory=Code)
    buffers: list[Buffer] = dataclasses.field(default_factory=list)

    def buffer(self, kind: str, size: int, lanes: int = 1, home: Any = None) -> Buffer:
        now = self.code.tick()
        self.buffers.append(Buffer(self.code, kind, size, lanes, now, now, home=home))
        return self.buffers[-1]

    def constant(self, data: bytes, kind: str) -> Buffer:
        name = f"@data.{hashlib.blake2b(data, digest_size=12).hexdigest()}"
        text = "\\" + data.hex("\\")
        line = f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'
        self.code.declared[line] = None
        return self.buffer(kind, len(data) // DTYPES[kind].itemsize, home=name)


class Frame:
    """One run of a block. `live` has the values that a later operation will read."""

    def __init__(self, function: Function) -> None:
        self.function, self.code = function, function.code
        self.live = dict[int, Array]()

    def run(self, block: Block, inputs: Sequence[Array]) -> list[Array]:
        last, live, count = block.last_uses, self.live, len(inputs)
        # An array may be told where it is stored, which holds only within this frame.
        live.update(
            (i, dataclasses.replace(x)) for i, x in enumerate(inputs) if last[i] >= 0
        )
        with self.code.in_parts() as cut:
            for position, op in enumerate(block.ops):
                args = [live[i] for i in op.args]
                for i in op.args:
                    if last[i] == position:
                        live.pop(i, None)
                if any(t.size for t in op.types):
                    results = RULES[op.name](self, op, *args)
                else:
                    results = [held([], *t) for t in op.types]
                for x in [results] if type(results) is Array else results:
                    if last[count] > position:
                        live[count] = x
                    count += 1
                cut()
        outputs, self.live = [live[i] for i in block.outputs], {}
        return outputs

    def inline(self, block: Block, inputs: Sequence[Array]) -> list[Array]:
        """The outputs of another block, here. Its inputs are `fixed`."""
        inner = Frame(self.function)
        outputs = inner.run(block, inputs)
        for x in arrays.views(outputs):
            if isinstance(x.base, Buffer) and x.base.owner is inner:
                x.base.owner = self
        return outputs

    def empty(self, shape: Shape, kind: str, lanes: int) -> Array:
        buffer = self.function.buffer(kind, int(np.prod(shape)), lanes)
        buffer.owner = self
        return stored(buffer, shape)

    def scalar(self, x: Array) -> Scalar:
        return entries(self.code, x)[0]

    def in_registers(self, x: Array) -> Array:
        return held(entries(self.code, x), x.shape, x.kind)

    def spill(self, sources: Iterable[Array]) -> None:
        """Let a loop read `sources`."""
        for x in arrays.views(sources):
            if isinstance(x.base, Registers) and x.constant is None:
                self._spilled(x.base, x.kind)

    def _spilled(self, base: Registers, kind: str) -> Buffer:
        known, scalars = self.code.part.known, base.scalars
        if base not in known and all(x.value is not None for x in scalars):
            data = np.array([x.value for x in scalars], DTYPES[kind]).tobytes()
            known[base] = self.function.constant(data, kind)
        elif base not in known:
            known[base] = self.function.buffer(kind, len(scalars), base.lanes)
            for i, x in enumerate(scalars):
                known[base].store(x, self.code.index(i))
        return known[base]

    def in_memory(self, x: Array, in_order: bool = False) -> Array:
        """`x` as a view of a buffer or, `in_order`, as the whole of one."""
        if isinstance(x.base, Registers):
            x = dataclasses.replace(x, base=self._spilled(x.base, x.kind))
        if x.base is None or (in_order and x.whole is None):
            copy = self.empty(x.shape, x.kind, x.lanes)
            self.assign([copy], [x])
            if x.size > SMALL:
                x.become(copy)
            return copy
        return x

    def fix(self, values: Iterable[Array]) -> None:
        """Compute what a loop, a branch or a view would compute again and again."""
        self.store([x for x in values if x.fn is not None or x.scattered])

    def store(self, values: Sequence[Array]) -> None:
        """Give each of `values` registers or a buffer of its own."""
        values = list(dict.fromkeys(values))
        large = [x for x in values if x.size > SMALL or (x.scattered and x.size > 1)]
        copies = {x: self.empty(x.shape, x.kind, x.lanes) for x in large}
        self.assign(list(copies.values()), large, keep=False)
        for x in values:
            x.become(copies.get(x) or self.in_registers(x))

    def shared(self, values: Sequence[Array]) -> list[Array]:
        """The formulas within `values` that are needed later, and are worth storing."""
        inside = [x for x in parts(values) if x.cost > CHEAP]
        if not inside:
            return []
        later = [x for x in self.live.values() if x.cost > CHEAP]
        needed = set(parts(later, stop=inside))
        return [x for x in inside if x in needed]

    def assign(
        self,
        targets: Sequence[Array],
        sources: Sequence[Array],
        in_place: bool = False,
        keep: bool = True,
    ) -> None:
        """Store `sources`, with a loop for each shape. It also stores what is `shared`,
        which includes the sources themselves if it is to `keep` them."""
        groups = dict[tuple, tuple[list, list]]()
        for target, source in zip(targets, sources, strict=True):
            apart = target.scattered or source.scattered
            if apart and source.size > 1 and not in_place:
                source = self.in_memory(source) if source.rows is None else source
            by_lanes = apart and isinstance(source.base, Buffer) and not in_place
            key = (
                source.shape,
                source.rows,
                by_lanes,
                in_place or source.lanes * target.lanes > 1,
            )
            if source.size and (source.rows is None or source.rows.value != 0):
                group = groups.setdefault(key, ([], []))
                group[0].append(target)
                group[1].append(source)
        for (_, rows, by_lanes, _), (places, values) in groups.items():
            if by_lanes:
                copy_by_lanes(self.code, places, values, rows)
                continue
            extra = [x for x in self.shared(values) if keep or x not in values]
            copies = [self.empty(x.shape, x.kind, x.lanes) for x in extra]
            if rows is not None or not is_written_out(values):
                self.spill(values)
            width = self.function.vector_bytes
            assign(self.code, places + copies, values + extra, width, rows, in_place)
            for x, copy in zip(extra, copies, strict=True):
                x.become(copy)

    def claim(self, x: Array, lanes: int, others: Sequence[Array] = ()) -> Array:
        """`x` in a buffer that may be changed, while live values and `others` stay."""
        buffer = x.whole
        if buffer is not None and buffer.owner is self and buffer.lanes == lanes:
            readers = [y for y in (*self.live.values(), *others) if reads(y, buffer)]
            if sum(y.size for y in readers if y.fn is None) < x.size:
                self.store(readers)
                return stored(buffer, x.shape)
        copy = self.empty(x.shape, x.kind, lanes)
        self.assign([copy], [x])
        return copy

    def deliver(self, targets: Sequence[Array], results: Sequence[Array]) -> None:
        """Store `results` in whole buffers that nothing reads, or make them there."""
        pairs = zip(targets, results, strict=True)
        left = [(to, x) for to, x in pairs if not self.move(x, to.whole)]
        self.assign([to for to, _ in left], [x for _, x in left])

    def move(self, x: Array, home: Buffer | None) -> bool:
        """Let `x` have been made in `home` all along, if it can."""
        buffer = x.whole
        if home is None or buffer is None or buffer.owner is not self:
            return False
        if buffer.home is not None or buffer.lanes != home.lanes:
            return False
        buffer.home = home
        home.pointer()
        return True
