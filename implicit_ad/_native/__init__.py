"""A program in, a CPU kernel out. It knows no solver.

`read` turns a jaxpr into a `Block`, and `kernel` that into machine code. `run` and
`lower` put a call of it into a JAX program.
"""

from . import reading_arrays, reading_complex, reading_control  # noqa: F401
from .cache import kernel
from .direct import Direct, can_call_directly
from .ffi import runtime
from .lanes import MAX_TOGETHER
from .primitives import each, failure_block, kernel_p, lower, run, scalars_block
from .program import Block, Graph, Op, Type, Unsupported
from .pruning import without_dead_code
from .reading import (
    DEFINITIONS,
    MAX_ENTRIES,
    constant,
    read,
    read_equation,
    reader,
    remembering_definitions,
    type_of,
)

__all__ = [
    "DEFINITIONS",
    "MAX_ENTRIES",
    "MAX_TOGETHER",
    "Block",
    "Direct",
    "Graph",
    "Op",
    "Type",
    "Unsupported",
    "can_call_directly",
    "constant",
    "each",
    "failure_block",
    "without_dead_code",
    "kernel",
    "kernel_p",
    "lower",
    "read",
    "read_equation",
    "reader",
    "remembering_definitions",
    "run",
    "runtime",
    "scalars_block",
    "type_of",
]
