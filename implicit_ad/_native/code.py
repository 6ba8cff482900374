"""Writing one function as LLVM IR, in text.

Every instruction is written at most once in a scope, and constants are folded on the way,
so that LLVM has little left to optimise. Its time grows faster than a function's length,
so a long function is written in parts, which pass values through memory.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .program import DTYPES

TYPES = {kind: f"i{8 * dtype.itemsize}" for kind, dtype in DTYPES.items()}
TYPES |= {"b": "i1", "f32": "float", "f64": "double", "ptr": "ptr"}
# Every function has these: the state of the call, its own memory, and a group's number.
PARAMETERS = "ptr %call, ptr %arena, i64 %group"
# Code generation takes 13 µs an instruction up to this length, and then more and more.
_PART = 2500
_MAX_STORES = 32

# Filled by `operations.py`.
OPERATIONS: dict[str, Callable[..., "Scalar"]] = {}


def type_of(kind: str, width: int) -> str:
    return TYPES[kind] if width == 1 else f"<{width} x {TYPES[kind]}>"


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], "Scalar"]:
    def apply(self: "Scalar", other: Any) -> "Scalar":
        other = other if type(other) is Scalar else self.like(other)
        return (
            OPERATIONS[name](other, self) if reflected else OPERATIONS[name](self, other)
        )

    return apply


class Scalar:
    """One number or, with a `width`, a vector of them. A constant has its `value`."""

    __slots__ = ("code", "kind", "line", "name", "part", "slot", "value", "width")

    def __init__(self, code: "Code", name: str, kind: str, width: int = 1) -> None:
        self.code, self.name, self.kind, self.width = code, name, kind, width
        self.value: Any = None
        self.part: Part | None = None
        self.line = 0
        self.slot: int | None = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__ = _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right_arithmetic")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    eq, ne, max, min = (
        _operator("eq"),
        _operator("ne"),
        _operator("max"),
        _operator("min"),
    )

    def __neg__(self) -> "Scalar":
        return OPERATIONS["neg"](self)

    def __abs__(self) -> "Scalar":
        return OPERATIONS["abs"](self)

    def __invert__(self) -> "Scalar":
        return OPERATIONS["not"](self)

    def like(self, value: Any) -> "Scalar":
        return self.code.const(value, self.kind)

    def to(self, kind: str) -> "Scalar":
        return OPERATIONS["convert"](self, kind)

    def bits_as(self, kind: str) -> "Scalar":
        return OPERATIONS["bitcast"](self, kind)

    def choose(self, then: Any, otherwise: Any) -> "Scalar":
        then = then if type(then) is Scalar else otherwise.like(then)
        otherwise = otherwise if type(otherwise) is Scalar else then.like(otherwise)
        return OPERATIONS["select_n"](self, otherwise, then)


class Part:
    """The lines of one LLVM function, and the buffers that it uses."""

    def __init__(self, number: int) -> None:
        self.number, self.label = number, "entry"
        self.lines: list[str] = []
        self.known: dict[Any, Any] = {}
        self.buffers: dict[Any, None] = {}

    def text(self) -> Iterator[str]:
        """Its lines. LLVM's scheduler compares every store with every access until it
        meets a barrier, which costs no instruction."""
        stores = 0
        for line in self.lines:
            yield line
            stores = 0 if line.endswith(":") else stores + ("store " in line)
            if stores >= _MAX_STORES:
                stores = 0
                yield 'call void asm sideeffect "", "~{memory}"()'


class Code:
    """A function in the making. `declared` has the lines that stand outside it."""

    def __init__(self) -> None:
        self.part = Part(0)
        self.parts = [self.part]
        self.declared: dict[str, None] = {}
        self.slot_bytes = self.count = 0
        # For each open loop, its start and the buffers that it needs until it ends.
        self.loops: list[tuple[int, dict]] = []
        # Changes wherever what was loaded may be out of date.
        self.epoch = 0
        self._constants: dict[tuple, Scalar] = {}

    def tick(self) -> int:
        """A new number: a name, and a time."""
        self.count += 1
        return self.count

    def const(self, value: Any, kind: str) -> Scalar:
        # The sign of a zero or of a NaN takes no part in a comparison.
        key = struct.pack("d", value) if kind[0] == "f" else value, kind
        if (known := self._constants.get(key)) is None:
            value, name = _literal(value, kind)
            known = self._constants[key] = Scalar(self, name, kind)
            known.value = value
        return known

    def index(self, value: Any) -> Scalar:
        return value if type(value) is Scalar else self.const(value, "i64")

    def ramp(self, width: int, step: int = 1) -> Scalar:
        """The vector 0, `step`, 2 `step`, and so on."""
        entries = ", ".join(f"i64 {i * step}" for i in range(width))
        return Scalar(self, f"<{entries}>", "i64", width) if width > 1 else self.index(0)

    def write(self, line: str) -> None:
        self.part.lines.append(line)

    def new(self, kind: str, width: int, text: str) -> Scalar:
        """The result of the instruction `text`."""
        self.count += 1
        part, x = self.part, Scalar(self, f"%v{self.count}", kind, width)
        x.part, x.line = part, len(part.lines)
        part.lines.append(f"{x.name} = {text}")
        return x

    def pure(self, kind: str, width: int, text: str, *key: Any) -> Scalar:
        """The same, unless it is known already."""
        known, full = self.part.known, (text, kind, *key)
        if (x := known.get(full)) is None:
            x = known[full] = self.new(kind, width, text)
        return x

    def text(self, x: Scalar, width: int = 0) -> str:
        """How to name `x` here, as a vector of `width` if one is given."""
        if x.part is not self.part and x.part is not None:
            x = self._fetched(x)
        if x.width >= width:
            return x.name
        if x.value is not None:
            return f"splat ({TYPES[x.kind]} {x.name})"
        return self.widened(x, width).name

    def typed(self, x: Scalar, width: int = 0) -> str:
        return f"{type_of(x.kind, width or x.width)} {self.text(x, width)}"

    def widened(self, x: Scalar, width: int) -> Scalar:
        if x.width == width:
            return x
        if x.value is not None:
            return Scalar(self, self.text(x, width), x.kind, width)
        vector = type_of(x.kind, width)
        first = f"insertelement {vector} poison, {self.typed(x)}, i32 0"
        both = f"{vector} {self.pure(x.kind, width, first).name}, {vector} poison"
        mask = f"<{width} x i32> zeroinitializer"
        return self.pure(x.kind, width, f"shufflevector {both}, {mask}")

    def lane(self, x: Scalar, i: int) -> Scalar:
        if x.width == 1:
            return x
        return self.pure(x.kind, 1, f"extractelement {self.typed(x)}, i32 {i}")

    def shuffled(self, x: Scalar, lanes: Sequence[int]) -> Scalar:
        if len(lanes) == 1:
            return self.lane(x, lanes[0])
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {i}' for i in lanes)}>"
        both = f"{self.typed(x)}, {type_of(x.kind, x.width)} poison"
        return self.pure(x.kind, len(lanes), f"shufflevector {both}, {mask}")

    def call(self, name: str, kind: str, width: int, *args: Scalar) -> Scalar:
        """The result of a pure function, whose arguments are as they are given."""
        result = type_of(kind, width)
        types = ", ".join(type_of(x.kind, x.width) for x in args)
        traits = "nounwind willreturn memory(none)"
        self.declared[f"declare {result} @{name}({types}) {traits}"] = None
        text = f"call {result} @{name}({', '.join(map(self.typed, args))})"
        return self.pure(kind, width, text)

    def _fetched(self, x: Scalar) -> Scalar:
        """`x`, from another part. It is stored where it is made."""
        assert x.part is not None
        kind = type_of(x.kind, x.width)
        if x.slot is None:
            size = max(8, x.width * (8 if x.kind == "ptr" else DTYPES[x.kind].itemsize))
            x.slot = -(-self.slot_bytes // size) * size
            self.slot_bytes = x.slot + size
            x.part.lines[x.line] += (
                f"\n{x.name}.slot = getelementptr i8, ptr %slots, i64 {x.slot}"
                f"\nstore {kind} {x.name}, ptr {x.name}.slot, align 8"
            )
        place = self.pure("ptr", 1, f"getelementptr i8, ptr %slots, i64 {x.slot}")
        return self.pure(x.kind, x.width, f"load {kind}, ptr {place.name}, align 8")

    @contextlib.contextmanager
    def in_parts(self) -> Iterator[Callable[[], None]]:
        """Gives a function to call between statements. It starts a new part if due."""
        home, start = self.part, len(self.part.lines)

        def cut() -> None:
            nonlocal start
            if len(self.part.lines) - start > _PART:
                self.part, start = Part(len(self.parts)), 0
                self.parts.append(self.part)
                home.lines.append(f"call void @part{self.part.number}({PARAMETERS})")

        yield cut
        self.part = home

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run: what it computes is forgotten afterwards."""
        known, count = self.part.known, len(self.part.known)
        yield
        while len(known) > count:
            known.popitem()

    def _enter(self, label: str) -> None:
        self.write(f"{label}:")
        self.part.label = label

    def _phis(self, likes: Sequence[tuple[str, int]]) -> list[Scalar]:
        """Each is completed by `_arrive`. Stores may only follow the last of them."""
        phis = [self.new(*like, f"phi {type_of(*like)} ") for like in likes]
        self.write("")
        for x in phis:
            x.line = len(self.part.lines) - 1
        return phis

    def _arrive(self, phis: Sequence[Scalar], edges: Sequence[tuple[str, list]]) -> None:
        for i, x in enumerate(phis):
            sources = ", ".join(f"[{names[i]}, %{label}]" for label, names in edges)
            self.part.lines[x.line - len(phis) + i] += sources

    def _leave(self, values: Sequence[Scalar], widths: Sequence[int]) -> tuple[str, list]:
        assert all(x.width <= width for x, width in zip(values, widths, strict=True))
        return self.part.label, list(map(self.text, values, widths))

    def loop(
        self,
        start: Sequence[Scalar],
        widths: Sequence[int],
        test: Callable[[list[Scalar]], Scalar],
        body: Callable[[list[Scalar]], Sequence[Scalar]],
        at_least_once: bool = False,
    ) -> Sequence[Scalar]:
        """`while test(carry): carry = body(carry)`, and the last carry."""
        number, entry = self.tick(), self._leave(start, widths)
        head, inside, end = f"head{number}", f"body{number}", f"end{number}"
        self.loops.append((number, {}))
        self.epoch = self.tick()
        self.write(f"br label %{head}")
        self._enter(head)
        carry = self._phis([(x.kind, w) for x, w in zip(start, widths, strict=True)])
        with self.scope():
            if not at_least_once:
                self.write(f"br {self.typed(test(carry))}, label %{inside}, label %{end}")
                self._enter(inside)
            last = list(body(carry))
            again = at_least_once and self.typed(test(last))
            self._arrive(carry, [entry, self._leave(last, widths)])
        self.write(
            f"br {again}, label %{head}, label %{end}" if again else f"br label %{head}"
        )
        self._enter(end)
        self.epoch = self.tick()
        for buffer in self.loops.pop()[1]:
            buffer.last = self.epoch
        return list(map(self.widened, last, widths)) if at_least_once else carry

    def count_to(
        self,
        stop: Scalar | int,
        body: Callable[[Scalar, list[Scalar]], Sequence[Scalar] | None],
        carry: Sequence[Scalar] = (),
        step: int = 1,
        start: Scalar | int = 0,
        unroll: int = 1,
    ) -> Sequence[Scalar]:
        """`carry = body(i, carry)` for `i` in a range, with no loop for `unroll` trips.

        Each carry keeps its width.
        """
        first, end, widths = self.index(start), self.index(stop), [x.width for x in carry]
        fixed = first.value is not None and end.value is not None
        if fixed and len(trips := range(first.value, end.value, step)) <= unroll:
            for i in trips:
                carry = body(self.index(i), list(carry)) or ()
            return carry
        trip = lambda xs: [*(body(xs[-1], xs[:-1]) or ()), xs[-1] + step]
        test = lambda xs: xs[-1] < end
        return self.loop([*carry, first], [*widths, 1], test, trip, fixed)[:-1]

    def switch(
        self,
        which: Scalar,
        branches: Sequence[Callable[[], Sequence[Scalar]]],
        likes: Sequence[tuple[str, int]] = (),
    ) -> list[Scalar]:
        """The results of one branch, or of the last if `which` is out of range."""
        number, edges = self.tick(), []
        labels = [f"case{number}.{i}" for i in range(len(branches))]
        kind = TYPES[which.kind]
        cases = " ".join(f"{kind} {i}, label %{x}" for i, x in enumerate(labels[:-1]))
        self.write(f"switch {self.typed(which)}, label %{labels[-1]} [{cases}]")
        for label, branch in zip(labels, branches, strict=True):
            self._enter(label)
            with self.scope():
                edges.append(self._leave(branch(), [width for _, width in likes]))
            self.write(f"br label %end{number}")
        self._enter(f"end{number}")
        results = self._phis(likes)
        self._arrive(results, edges)
        return results


def _literal(value: Any, kind: str) -> tuple[Any, str]:
    """`value` as the kind holds it, and as LLVM writes it."""
    if kind == "b":
        return bool(value), "true" if value else "false"
    if kind[0] == "f":
        with np.errstate(over="ignore"):
            value = float(DTYPES[kind].type(value))
        return value, f"0x{struct.pack('>d', value).hex()}"
    half = 1 << (8 * DTYPES[kind].itemsize - 1)
    signed = (int(value) + half) % (2 * half) - half
    return signed if kind[0] == "i" else signed % (2 * half), str(signed)
