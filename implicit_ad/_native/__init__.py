"""A program in, a CPU kernel out. It knows no solver.

`read` turns a jaxpr into a `Block`, and `run` or `lower` puts that into a JAX program as
one call of machine code.
"""

from . import reading_arrays, reading_complex, reading_control  # noqa: F401
from .lanes import MAX_TOGETHER
from .primitives import each, failure_block, kernel_p, lower, run, scalars_block
from .program import Block, Graph, Op, Type, Unsupported
from .reading import (
    DEFINITIONS,
    MAX_ENTRIES,
    constant,
    finished,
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
    "Graph",
    "Op",
    "Type",
    "Unsupported",
    "constant",
    "each",
    "failure_block",
    "finished",
    "kernel_p",
    "lower",
    "read",
    "read_equation",
    "reader",
    "remembering_definitions",
    "run",
    "scalars_block",
    "type_of",
]
