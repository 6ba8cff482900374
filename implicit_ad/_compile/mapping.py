"""Ways to run a function of a list of arrays over a batch.

`levels` says which inputs have each batch axis, outermost first. Those axes lead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .jaxprs import calling, with_code
from .trees import replace, when
from .unstable import Jaxpr, ad, eval_jaxpr

Levels = tuple[tuple[bool, ...], ...]


def batch_shape(inputs: Sequence, levels: Levels) -> list[int]:
    sizes, depths = [], [0] * len(inputs)
    for level in levels:
        first = level.index(True)
        sizes.append(inputs[first].shape[depths[first]])
        depths = [depth + flag for depth, flag in zip(depths, level, strict=True)]
    return sizes


def mapped(fn: Callable, levels: Levels, copies: int = 1) -> Callable:
    """`fn` of `copies` lists of inputs, under `vmap`."""
    for level in reversed(levels):
        fn = jax.vmap(fn, ([0 if flag else None for flag in level],) * copies)
    return fn


def with_lazy_branches(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, where a batch runs a branch only if some member takes it. Under `vmap`,
    JAX would run them all."""
    shared, eqns = set[int](), []
    for eqn in jaxpr.eqns:
        name, eqn = eqn.primitive.name, with_code(eqn, with_lazy_branches)
        same = bool(eqn.invars) and id(eqn.invars[0]) in shared
        if name == "unvmap_any" or (name == "convert_element_type" and same):
            shared.add(id(eqn.outvars[0]))
        if name == "cond" and not same and eqn.params.get("branches_platforms") is None:
            eqn = calling(eqn, functools.partial(_lazily, eqn))
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)


def _lazily(eqn: Any, inputs: list) -> list:
    index, *operands = inputs
    outputs = [ad.instantiate_zeros(ad.Zero(v.aval)) for v in eqn.outvars]
    for k, branch in enumerate(eqn.params["branches"]):
        run = functools.partial(eval_jaxpr, branch.jaxpr, branch.consts, *operands)
        outputs = when(index == k, run, outputs)
    return outputs


def looped(fn: Callable, levels: Levels, own: Sequence[int]) -> Callable:
    """The same, with a loop for each axis that one of the `own` inputs has."""
    if not levels:
        return fn
    level, inner = levels[0], looped(fn, levels[1:], own)
    if not any(level[i] for i in own):
        return mapped(inner, (level,))
    batched = [i for i, flag in enumerate(level) if flag]
    member = lambda xs: lambda parts: inner(replace(xs, batched, parts))
    return lambda xs: jax.lax.map(member(xs), [xs[i] for i in batched])


def grouped(fn: Callable, levels: Levels, own: Sequence[int], most: int) -> Callable:
    """The same, with a loop over groups of at `most` so many members."""
    if not levels:
        return fn
    batched = [i for i, flag in enumerate(levels[0]) if flag]

    def run(xs: list) -> list:
        size = len(xs[batched[0]])
        within = most // max(min(size, most), 1)
        inner = mapped(grouped(fn, levels[1:], own, within), levels[:1])
        if size <= most or not any(levels[0][i] for i in own):
            return inner(xs)
        count = -(-size // most)
        members = np.resize(np.arange(size), (count, -(-size // count)))
        group = lambda parts: inner(replace(xs, batched, parts))
        outputs = jax.lax.map(group, [xs[i][members] for i in batched])
        return [x.reshape(members.size, *x.shape[2:])[:size] for x in outputs]

    return run
