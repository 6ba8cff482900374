"""Changes to a traced function, so that it moves no data on a mesh."""

from typing import Any

import jax
from jaxtyping import Array

from .devices import Explicit, retype_p
from .jaxprs import as_function, has_code, rewrite
from .unstable import Jaxpr, Literal, eval_jaxpr, varying_axes, with_inputs


def without_sums(jaxpr: Jaxpr, axes: frozenset) -> Jaxpr:
    """`jaxpr`, whose transpose does not sum a shared array's cotangents over `axes`.

    The boundary does that once. Here it would be inside a loop, whose length differs
    from one device to the next.
    """
    return rewrite(jaxpr, lambda eqn: _without_sum(eqn, axes))


def _without_sum(eqn: Any, axes: frozenset) -> Any:
    name = eqn.primitive.name
    copied = set(eqn.params["axes"]) if name == "pvary" else set()
    inputs = [v for v in eqn.invars if not isinstance(v, Literal)]
    mixed = len({bool(varying_axes(v.aval) & axes) for v in inputs}) > 1
    if (copied & axes and copied - axes) or (name.startswith("custom_") and mixed):
        raise ValueError(
            "Under `shard_map`, this function closes over an array that the devices "
            "share, and uses it in a way that cannot be followed. Pass it in `args`."
        )
    if copied & axes:
        varying = varying_axes(eqn.outvars[0].aval)
        return eqn.replace(primitive=retype_p, params={"axes": varying})
    return eqn


def run_plain(closed: Any, boundary: Explicit, *inputs: Array) -> list[Array]:
    """A jaxpr that was traced on an explicit mesh, but splits nothing, on plain arrays.

    Its types say that each array is whole. Under an outer `vmap` they would say so of
    the batch too, and gather it.
    """
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    read = lambda v: v.val if isinstance(v, Literal) else values[v]
    for eqn in jaxpr.eqns:
        operands = [read(v) for v in eqn.invars]
        if eqn.primitive.name == "jit":
            results = run_plain(eqn.params["jaxpr"], boundary, *operands)
        elif eqn.primitive.name == "reshard":
            results = operands
        elif has_code(list(eqn.params.values())):
            results = _run_typed(jaxpr, eqn, boundary, values)
        else:
            plain = {k: None for k in eqn.params if k.endswith("sharding")}
            results = as_function(eqn.replace(params=eqn.params | plain))(operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(v) for v in jaxpr.outvars]


def _run_typed(jaxpr: Jaxpr, eqn: Any, boundary: Explicit, values: dict) -> list[Array]:
    variables = list(dict.fromkeys(v for v in eqn.invars if not isinstance(v, Literal)))
    alone = with_inputs(jaxpr, variables, [eqn], eqn.outvars)
    typed = [boundary.to_typed(jax.numpy.asarray(values[v])) for v in variables]
    with boundary.context(plain=False):
        results = eval_jaxpr(alone, (), *typed)
    return [boundary.to_plain(x) for x in results]
