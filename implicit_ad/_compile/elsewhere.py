"""What takes the place of a call of the host, in a program that may not make one.

Most programs may, so it is traced only when one is lowered that may not.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from .. import _native as native
from .jaxprs import by_value
from .kernels import lower_plainly
from .mapping import Levels, mapped
from .unstable import batching, mlir, on_one_cpu, primitive


def unless_on_host(found: PyTree, fn: Callable, *args: PyTree) -> PyTree:
    """`found`, from an optional `call_host`, or `fn(*args)` if that call is not made.

    `fn` must not close over an array, and has no derivative.
    """
    arrays, static = eqx.partition((fn, args), eqx.is_array)
    (leaves, treedef), (results, shape) = map(jax.tree.flatten, (arrays, found))
    call = _Call(treedef, static, by_value(static), len(results))
    return jax.tree.unflatten(shape, _elsewhere_p.bind(*results, *leaves, call=call))


@dataclasses.dataclass(frozen=True)
class _Call:
    """Its inputs are the `count` arrays that were found, and then the arguments."""

    treedef: Any
    static: Any = dataclasses.field(compare=False, repr=False)
    key: Any = dataclasses.field(repr=False)
    count: int
    levels: Levels = ()

    def member(self, inputs: list) -> list:
        arrays = jax.tree.unflatten(self.treedef, inputs[self.count :])
        fn, args = eqx.combine(arrays, self.static)
        return jax.tree.leaves(fn(*args))


def _found(*inputs: Any, call: _Call) -> list:
    return list(inputs[: call.count])


def _batch(inputs: Sequence, axes: Sequence, *, call: _Call) -> tuple[list, list]:
    size = next(x.shape[i] for x, i in zip(inputs, axes, strict=True) if i is not None)
    own = tuple(k < call.count or axis is not None for k, axis in enumerate(axes))
    triples = zip(inputs, axes, own, strict=True)
    leading = [
        batching.bdim_at_front(x, i, size) if flag else x for x, i, flag in triples
    ]
    call = dataclasses.replace(call, levels=(own, *call.levels))
    return _elsewhere_p.bind(*leading, call=call), [0] * call.count


def _lower(ctx: Any, *operands: Any, call: _Call) -> Any:
    if on_one_cpu(ctx):
        return operands[: call.count]
    return lower_plainly(ctx, operands, mapped(call.member, call.levels))


def _run(*inputs: Any, call: _Call) -> list:
    return _eager(*inputs, call=call)


_elsewhere_p = primitive("elsewhere", _run, _found, None, None, _batch)
_eager = jax.jit(_elsewhere_p.bind, static_argnames="call")
mlir.register_lowering(_elsewhere_p, _lower)
native.DEFINITIONS[_elsewhere_p.name] = _found
