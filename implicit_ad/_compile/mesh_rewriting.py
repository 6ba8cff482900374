"""Changes to a traced function, so that it moves no data on a mesh."""

from typing import Any

import jax
from jaxtyping import Array

from .devices import Explicit, retype_p
from .jaxprs import as_function, has_code, interpret, rewrite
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

    def apply(_: int, eqn: Any, operands: list) -> list:
        if eqn.primitive.name == "jit":
            return run_plain(eqn.params["jaxpr"], boundary, *operands)
        if eqn.primitive.name == "reshard":
            return operands
        if not has_code(list(eqn.params.values())):
            plain = {k: None for k in eqn.params if k.endswith("sharding")}
            return as_function(eqn.replace(params=eqn.params | plain))(operands)
        pairs = zip(eqn.invars, map(jax.numpy.asarray, operands), strict=True)
        typed = {v: boundary.to_typed(x) for v, x in pairs if not isinstance(v, Literal)}
        alone = with_inputs(
            getattr(closed, "jaxpr", closed), [*typed], [eqn], eqn.outvars
        )
        with boundary.context(plain=False):
            results = eval_jaxpr(alone, (), *typed.values())
        return [boundary.to_plain(x) for x in results]

    return interpret(closed, list(inputs), apply)
