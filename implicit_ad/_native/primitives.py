"""The operations that only a kernel has, and the one that is a kernel.

They appear only while a program is being lowered, so they have no derivatives.
"""

import base64
import pickle
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .buffers import ALIGNMENT
from .cache import Kernel, kernel
from .ffi import TARGET, runtime
from .lanes import Batch
from .program import Block, Graph, Op, Type, Unsupported
from .reading import called, read, reader, type_of
from .unstable import Primitive, ShapedArray, mlir


def _primitive(name: str, types: Any) -> Primitive:
    new = Primitive(f"implicit_ad_{name}")
    new.multiple_results = True
    new.def_abstract_eval(types)
    return new


def each(
    jaxpr: Any,
    inputs: Sequence[jax.Array],
    batched: Sequence[Sequence[bool]],
    threads: bool = False,
    together: bool = False,
) -> list[jax.Array]:
    """`jaxpr` for each member of a batch. Each input is `batched` or not by each of its
    axes, and those lead. With `together`, they are all in the lanes of one vector."""
    sizes = dict[int, int]()
    for x, flags in zip(inputs, batched, strict=True):
        sizes.update(zip(np.flatnonzero(flags).tolist(), x.shape, strict=False))
    batch = Batch(
        tuple(n for _, n in sorted(sizes.items())), tuple(map(tuple, batched)), threads
    )
    return _each_p.bind(*inputs, jaxpr=jaxpr, batch=batch, together=together)


def _each_types(*_: Any, jaxpr: Any, batch: Batch, together: bool) -> list[ShapedArray]:
    return [
        ShapedArray((*batch.sizes, *v.aval.shape), v.aval.dtype) for v in jaxpr.outvars
    ]


_each_p = _primitive("each", _each_types)


@reader(_each_p.name, blind=True)
def _read_each(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    block, name = (
        read(eqn.params["jaxpr"]),
        "together" if eqn.params["together"] else "each",
    )
    if name == "together" and name in block.names:
        raise Unsupported("two batches that need the lanes")
    types = tuple(type_of(v.aval) for v in eqn.outvars)
    return graph.add(Op(name, xs, types, eqn.params["batch"], (block,)))


def scalars_block(graph: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Block:
    """That of a graph of scalar operations, between arrays of these types. It has `nodes`
    and `outputs`, and its `repr` tells it from every other."""
    inner = Graph(map(type_of, inputs))
    types = tuple(map(type_of, outputs))
    return inner.block(inner.add(Op("scalars", tuple(inner.inputs), types, graph)))


def failure_block(messages: Any) -> Block:
    """From a code to the number one. Unless the code is zero, the kernel's call raises
    with `messages[code]`. They must pickle."""
    inner = Graph([Type((), "i32")])
    code = inner.one("across", [0], inner.types[0])
    description = base64.b64encode(pickle.dumps(messages))
    return inner.block([inner.one("fail", [code], Type((), "f32"), description)])


def run(
    block: Block, inputs: Sequence[jax.Array], results: Sequence[Any]
) -> list[jax.Array]:
    """`block`, whose outputs have the types `results`: as a kernel, or as part of one."""
    return kernel_p.bind(*inputs, block=block, results=tuple(results))


kernel_p = _primitive("kernel", lambda *_, block, results: list(results))


@reader(kernel_p.name, blind=True)
def _read_kernel(graph: Graph, eqn: Any, *xs: int) -> list[int]:
    return called(graph, eqn.params["block"], xs)


def lower(ctx: Any, operands: Sequence[Any], compiled: Kernel) -> Sequence[Any]:
    """A call of a kernel, for a lowering rule. Its arena is one more result."""
    runtime()
    arena = ShapedArray((compiled.arena + ALIGNMENT,), np.dtype(np.uint8))
    wider = ctx.replace(avals_out=[*ctx.avals_out, arena])
    return list(jax.ffi.ffi_lowering(TARGET)(wider, *operands, code=compiled.text))[:-1]


def _lower(ctx: Any, *operands: Any, block: Block, **_: Any) -> Sequence[Any]:
    return lower(ctx, operands, kernel(block))


mlir.register_lowering(kernel_p, _lower, platform="cpu")
