"""The primitive that runs a graph on arrays."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ... import _native as native
from ..._compile.kernels import ENABLED, has_kernels, lower_plainly
from ..._compile.mapping import Levels, batch_shape
from ..._compile.trees import replace
from ..._compile.unstable import ShapedArray, ad, lowering_target, mlir, primitive
from . import calculus, code
from .errors import Errors
from .graph import Graph, in_real_parts

Shape = tuple[int, ...]

# So many operations take ten times as long as waking another thread.
_THREADED = 500_000


@dataclasses.dataclass(frozen=True)
class Call:
    """A graph whose inputs and outputs are the entries of arrays of these shapes. Each
    input is `batched` or not by each `vmap`, outermost first. Those axes lead.

    With `errors`, its tangent includes the rounding error of each node.
    """

    graph: Graph
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    batched: tuple[tuple[bool, ...], ...]
    errors: Errors | None = None

    def __repr__(self) -> str:
        return repr(self.graph)

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.inputs))

    @property
    def levels(self) -> Levels:
        return tuple(zip(*self.batched, strict=True))

    def bind(self, arrays: Sequence[Array]) -> list[Array]:
        return formulas_p.bind(*arrays, call=self)


def evaluate(graph: Graph, arrays: Sequence[Array], *shapes: Shape) -> list[Array]:
    """The outputs of `graph` in arrays of these `shapes`, in every mode and order."""
    inputs = tuple(x.shape for x in arrays)
    return Call(graph, inputs, shapes, ((),) * len(arrays)).bind(arrays)


def _entries(shapes: Sequence[Shape], chosen: Sequence[int]) -> tuple[int, ...]:
    """The positions of the entries of the `chosen` arrays among those of all."""
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    return tuple(k for i in chosen for k in range(ends[i], ends[i + 1]))


def _run(*arrays: Array, call: Call) -> list[Array]:
    levels, sizes = call.levels, map(math.prod, call.outputs)
    pairs = zip(arrays, call.inputs, map(sum, call.batched), strict=True)
    flat = [x.reshape(*x.shape[:rank], math.prod(shape)) for x, shape, rank in pairs]
    parts = np.split(np.array(call.graph.outputs), np.cumsum(list(sizes))[:-1])
    flat = code.straight(call.graph, flat, parts, levels)
    return [x.reshape(x.shape[:-1] + s) for x, s in zip(flat, call.outputs, strict=True)]


def _in_kernel(*arrays: Array, call: Call) -> list[Array]:
    types = lambda shapes: [ShapedArray(shape, arrays[0].dtype) for shape in shapes]
    inputs, outputs = types(call.inputs), types(call.outputs)
    graph = in_real_parts(call.graph) if arrays[0].dtype.kind == "c" else call.graph
    block = native.scalars_block(graph, inputs, outputs)
    member = lambda *xs: native.run(block, xs, outputs)
    if not call.levels:
        return member(*arrays)
    work = call.graph.size * math.prod(batch_shape(arrays, call.levels))
    return native.each(
        jax.make_jaxpr(member)(*inputs), arrays, call.batched, work > _THREADED
    )


def _lower(ctx: Any, *arrays: Any, call: Call) -> Any:
    platforms, _, exported = lowering_target(ctx)
    # Each of several devices runs all of a kernel, which only a long graph is worth.
    long = ENABLED and call.graph.size > code.MAX_STRAIGHT
    if not (has_kernels(ctx) or (long and platforms == ("cpu",) and not exported)):
        return lower_plainly(ctx, arrays, lambda xs: _run(*xs, call=call))
    plain = [ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
    block = native.read(jax.make_jaxpr(functools.partial(_in_kernel, call=call))(*plain))
    return native.lower(ctx, arrays, native.kernel(block))


def _abstract(*arrays: Any, call: Call) -> list[ShapedArray]:
    if not all(x.sharding.mesh.empty for x in arrays):
        # On a mesh, only JAX knows the types of the results.
        return jax.make_jaxpr(functools.partial(_run, call=call))(*arrays).out_avals
    batch = batch_shape(arrays, call.levels)
    return [ShapedArray((*batch, *shape), arrays[0].dtype) for shape in call.outputs]


def _jvp(primals: Sequence, tangents: Sequence, *, call: Call) -> tuple[list, list]:
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]
    extended = lambda xs: (*xs, *(xs[i] for i in moving))
    entries = _entries(call.inputs, moving)
    graph = calculus.tangent(call.graph, call.count, entries, call.errors)
    # An output that does not move must be known not to, as after `stop_gradient`.
    moves = lambda k: graph.nodes[graph.outputs[k]] != ("number", "0.0")
    outputs = range(len(call.outputs))
    moved = [i for i in outputs if any(map(moves, _entries(call.outputs, [i])))]
    places = tuple(graph.outputs[k] for k in _entries(call.outputs, moved))
    linear = Call(
        dataclasses.replace(graph, outputs=places),
        extended(call.inputs),
        tuple(call.outputs[i] for i in moved),
        extended(call.batched),
    )
    values = call.bind(primals)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]
    dots = linear.bind([*primals, *(tangents[i] for i in moving)]) if moved else []
    return values, replace(zeros, moved, dots)


def _transpose(cotangents: Sequence, *arrays: Any, call: Call) -> list:
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    given = [i for i, c in enumerate(cotangents) if type(c) is not ad.Zero]
    if not given:
        return [None] * len(arrays)
    joined = lambda xs, cs: (
        *(x for i, x in enumerate(xs) if i not in linear),
        *(cs[i] for i in given),
    )
    entries = _entries(call.inputs, linear), _entries(call.outputs, given)
    everywhere = [(True,) * len(call.batched[0])] * len(cotangents)
    back = Call(
        calculus.transposed(call.graph, call.count, *entries),
        joined(call.inputs, call.outputs),
        tuple(call.inputs[i] for i in linear),
        joined(call.batched, everywhere),
    )
    summed = lambda i, x: x.sum([k for k, own in enumerate(call.batched[i]) if not own])
    results = list(map(summed, linear, back.bind(joined(arrays, cotangents))))
    return replace([None] * len(arrays), linear, results)


def _batch(arrays: Sequence, axes: Sequence, *, call: Call) -> tuple[list, list]:
    pairs = zip(axes, call.batched, strict=True)
    call = dataclasses.replace(call, batched=tuple((i is not None, *b) for i, b in pairs))
    leading = lambda x, axis: x if axis is None else jnp.moveaxis(x, axis, 0)
    return call.bind(list(map(leading, arrays, axes))), [0] * len(call.outputs)


formulas_p = primitive("formulas", _run, _abstract, _jvp, _transpose, _batch)
mlir.register_lowering(formulas_p, _lower)
native.DEFINITIONS[formulas_p.name] = _in_kernel
