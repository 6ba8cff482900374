"""From a block to machine code. Each function is compiled once, as its own object."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator, Sequence

from . import control, elementary, factorisations, indexing, lanes, reductions  # noqa: F401
from .arrays import stored
from .buffers import aligned, definition, lay_out
from .code import PARAMETERS, Code, Scalar, type_of
from .frames import Frame, Function
from .machine import Machine
from .program import Block
from .varying import output_lanes

# Probes touch each page of a large frame, with no help from the system's library.
_TRAITS = 'nounwind "probe-stack"="inline-asm"'
_VECTOR_FUNCTION = re.compile(r"@vector\.(\w+)\.(\w+)\.(\d+)\(")


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """A compiled function, which needs so many bytes of `arena`."""

    name: str
    arena: int
    code: bytes
    callees: Sequence["Unit"] = ()

    def with_callees(self, seen: set[str]) -> Iterator["Unit"]:
        if self.name not in seen:
            seen.add(self.name)
            yield self
            for callee in self.callees:
                yield from callee.with_callees(seen)


@functools.lru_cache(maxsize=256)
def unit(machine: Machine, block: Block, inputs: tuple[int, ...], grouped: bool) -> Unit:
    """The function of `block`, for `inputs` of so many lanes each.

    If `grouped`, the block is one batch, of which the function runs one group.
    """
    callees: list[Unit] = []

    def callee(block: Block, inputs: tuple[int, ...], grouped: bool) -> Unit:
        callees.append(unit(machine, block, inputs, grouped))
        return callees[-1]

    function = Function(machine.vector_bytes, callee)
    code, frame = function.code, Frame(function)
    types = zip(
        (*block.inputs, *block.results),
        (*inputs, *output_lanes(block, inputs)),
        strict=True,
    )
    arrays = [
        stored(function.buffer(t.kind, t.size, width, home=i), t.shape)
        for i, (t, width) in enumerate(types)
    ]
    args, results = arrays[: len(inputs)], arrays[len(inputs) :]
    if grouped:
        lanes.run_group(frame, block.ops[0], args, results, Scalar(code, "%group", "i64"))
    else:
        frame.deliver(results, frame.run(block, args))
    slots = lay_out(function.buffers, aligned(8 * len(arrays)))
    key = repr((block, inputs, grouped)).encode()
    name = f"kernel.{hashlib.blake2b(key, digest_size=16).hexdigest()}"
    lines = list(code.declared)
    for part in code.parts:
        head = f"internal void @part{part.number}" if part.number else f"void @{name}"
        lines += [f"define {head}({PARAMETERS}) noinline {_TRAITS} {{", "entry:"]
        lines += [f"%slots = getelementptr i8, ptr %arena, i64 {slots}"]
        lines += [*map(definition, part.buffers), *part.text(), "ret void", "}"]
    for found in _VECTOR_FUNCTION.findall("".join(code.declared)):
        callees.append(_vector_function(machine, found[0], found[1], int(found[2])))
    size = aligned(slots + code.slot_bytes)
    return Unit(name, size, machine.compile("\n".join(lines)), callees)


@functools.cache
def _vector_function(machine: Machine, name: str, kind: str, width: int) -> Unit:
    code, symbol = Code(), f"vector.{name}.{kind}.{width}"
    args = [Scalar(code, f"%x{i}", kind, width) for i in range(1 + (name == "pow"))]
    result = elementary.FUNCTIONS[name](*args)
    head = f"define {type_of(kind, width)} @{symbol}({', '.join(map(code.typed, args))})"
    body = "entry:", *code.part.lines, f"ret {code.typed(result)}"
    text = "\n".join([*code.declared, f"{head} {_TRAITS} {{", *body, "}"])
    return Unit(symbol, 0, machine.compile(text))
