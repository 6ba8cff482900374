"""Closure conversion: a user's function as a program and the arrays that it reads."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .context import full_precision
from .interpreter import builds_programs
from .jaxprs import by_value, fingerprint
from .unstable import (
    Jaxpr,
    Literal,
    Tracer,
    Var,
    eval_jaxpr,
    stop_gradient_p,
    with_inputs,
)

_MAX_LIFTED = 64


class Program:
    """A jaxpr that compares by what it computes.

    So a fresh lambda reuses a compiled solve, and a function whose globals have
    changed does not. `numbers` has the inputs that were written as literals, and
    `written` is the jaxpr from before any of its rules were replaced.
    """

    def __init__(self, jaxpr: Jaxpr, shape: PyTree, rest: Any, numbers: Any = ()) -> None:
        self.jaxpr, self.shape, self.rest = jaxpr, shape, rest
        self.numbers, self.written = dict(numbers), jaxpr
        # Under jit, JAX derives each jvp and transpose of the program only once.
        self.run = jax.jit(lambda *inputs: eval_jaxpr(jaxpr, (), *inputs))

    @functools.cached_property
    def key(self) -> Hashable:
        return fingerprint(self.jaxpr), by_value(self.shape), by_value(self.rest)

    def assemble(self, outputs: list) -> PyTree:
        arrays = jax.tree.unflatten(jax.tree.structure(self.shape), outputs)
        return eqx.combine(arrays, self.rest)

    def __hash__(self) -> int:
        return hash((len(self.jaxpr.eqns), len(self.jaxpr.invars)))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)


class Traced(eqx.Module):
    """A function whose every array, passed or closed over, is a leaf of `consts`."""

    program: Program = eqx.field(static=True)
    consts: list[Array]

    def __call__(self, *inputs: Array) -> PyTree:
        return self.program.assemble(self.program.run(*self.consts, *inputs))

    def with_consts(self, consts: list[Array]) -> "Traced":
        return Traced(self.program, list(consts))

    def pinned(self) -> "Traced":
        """Itself, with its custom rules traced now, before what they read can change."""
        _ = self.program.key
        return self


@builds_programs
def trace(fn: Callable, params: PyTree, *inputs: Any) -> Traced:
    """Trace `fn(params, *inputs)` once, as a function of the arrays `inputs`.

    `params` holds the user's callables and `args`. It and the result may hold
    non-arrays.
    """
    arrays, static = eqx.partition(params, _is_numeric)
    leaves, treedef = jax.tree.flatten(arrays)
    rest = []

    def staged(leaves: list[Array], *inputs: Array) -> PyTree:
        out = fn(eqx.combine(jax.tree.unflatten(treedef, leaves), static), *inputs)
        out, out_static = eqx.partition(out, _is_numeric)
        rest.append(out_static)
        return out

    with full_precision():
        closed, shape = jax.make_jaxpr(staged, return_shape=True)(leaves, *inputs)
    whole = closed.jaxpr
    variables = [*whole.constvars, *whole.invars[: len(leaves)]]
    read = {id(v) for eqn in whole.eqns for v in eqn.invars}
    read |= {id(v) for v in whole.outvars}
    values = zip(variables, [*closed.consts, *leaves], strict=True)
    used = [(v, x) for v, x in values if id(v) in read]
    eqns, numbers = (whole.eqns, []) if is_staging() else _lift_numbers(whole.eqns)
    used += numbers
    invars = [v for v, _ in used] + list(whole.invars[len(leaves) :])
    program = Program(with_inputs(whole, invars, eqns), shape, rest[0], numbers)
    return Traced(program, [x if _is_numeric(x) else jnp.asarray(x) for _, x in used])


def is_staging() -> bool:
    """Whether operations are going into a program, as under jit, instead of running."""
    # Any other operation would have to be compiled in order to run.
    return isinstance(stop_gradient_p.bind(np.float32(0)), Tracer)


def _lift_numbers(eqns: list) -> tuple[list, list]:
    """`eqns` with variables for their float literals, and each variable with its value.

    An eager call then does not compile again for each new Python float.
    """
    numbers: list = []

    def lift(v: Any) -> Any:
        aval = v.aval
        literal = isinstance(v, Literal) and not aval.shape and aval.dtype.kind == "f"
        # A zero may be part of the Jacobian's structure.
        if not literal or v.val == 0 or len(numbers) >= _MAX_LIFTED:
            return v
        numbers.append((Var(v.aval), np.asarray(v.val, v.aval.dtype)))
        return numbers[-1][0]

    # A power is much cheaper if its exponent is known.
    fixed = lambda eqn: eqn.primitive.name == "pow"
    eqns = [e if fixed(e) else e.replace(invars=list(map(lift, e.invars))) for e in eqns]
    return eqns, numbers


def _is_numeric(x: Any) -> bool:
    return eqx.is_array(x) and getattr(x.dtype, "kind", "f") not in "OSU"
