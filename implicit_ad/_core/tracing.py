"""Closure conversion: a user's function as a program and the arrays that it reads."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .unstable import ClosedJaxpr, Jaxpr, Literal, Tracer, Var, eval_jaxpr, with_inputs

_MAX_LIFTED = 64


class Program:
    """A jaxpr that compares by what it computes.

    So a fresh lambda reuses a compiled solve, and a function whose globals have
    changed does not.
    """

    def __init__(self, jaxpr: Jaxpr, shape: PyTree, rest: Any, origin: Any) -> None:
        self.jaxpr, self.shape, self.rest = jaxpr, shape, rest
        self._origin = origin
        self._key: Hashable = None
        # Under jit, JAX derives each jvp and transpose of the program only once.
        self.run = jax.jit(lambda *inputs: eval_jaxpr(jaxpr, (), *inputs))

    @property
    def key(self) -> Hashable:
        if self._key is None:
            rules: list = []
            code = _fingerprint(self.jaxpr, rules)
            # Custom rules are opaque thunks, so fall back on jit's own convention.
            origin = by_value(self._origin) if rules else None
            self._key = (code, origin, by_value(self.shape), by_value(self.rest))
        return self._key

    def __hash__(self) -> int:
        return hash((len(self.jaxpr.eqns), len(self.jaxpr.invars)))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)


class Traced(eqx.Module):
    """A function whose every array, passed or closed over, is a leaf of `consts`."""

    program: Program = eqx.field(static=True)
    consts: list[Array]

    def __call__(self, *inputs: Array) -> PyTree:
        outputs = self.program.run(*self.consts, *inputs)
        arrays = jax.tree.unflatten(jax.tree.structure(self.program.shape), outputs)
        return eqx.combine(arrays, self.program.rest)

    def with_consts(self, consts: list[Array]) -> "Traced":
        return Traced(self.program, list(consts))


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
    program = Program(with_inputs(whole, invars, eqns), shape, rest[0], static)
    return Traced(program, [x if _is_numeric(x) else jnp.asarray(x) for _, x in used])


def is_staging() -> bool:
    """Whether operations are going into a program, as under jit, instead of running."""
    return isinstance(jax.lax.neg(np.float32(0)), Tracer)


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


def equations(x: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, and of the jaxprs within it."""
    if isinstance(x, Jaxpr | ClosedJaxpr):
        for eqn in x.eqns:
            yield eqn
            yield from equations(list(eqn.params.values()))
    elif isinstance(x, tuple | list):
        for item in x:
            yield from equations(item)


def _is_numeric(x: Any) -> bool:
    return eqx.is_array(x) and getattr(x.dtype, "kind", "f") not in "OSU"


class _ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value


def by_value(tree: PyTree) -> Hashable:
    """A hashable stand-in for a pytree, equal only where the pytrees are."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple(_leaf_key(x) for x in leaves)


def _leaf_key(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic | float | complex):
        array = np.asarray(x)
        return type(x), array.dtype, array.shape, array.tobytes()
    try:
        hash(x)
    except TypeError:
        return _ByIdentity(x)
    return type(x), x


def _fingerprint(x: Any, rules: list) -> Hashable:
    """The structure of a jaxpr or of an equation's parameter. Collects custom rules."""
    if isinstance(x, tuple | list):
        return tuple(_fingerprint(item, rules) for item in x)
    if not isinstance(x, Jaxpr | ClosedJaxpr):
        return _leaf_key(x)
    jaxpr, consts = getattr(x, "jaxpr", x), getattr(x, "consts", ())
    numbers: dict[int, int] = {}

    def name(v: Any) -> Hashable:
        if isinstance(v, Literal):
            return _leaf_key(v.val), v.aval
        return numbers.setdefault(id(v), len(numbers)), v.aval

    code: list = [tuple(map(name, jaxpr.constvars)), tuple(map(name, jaxpr.invars))]
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            rules.append(eqn.primitive)
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((k, _fingerprint(v, rules)) for k, v in params.items())
        variables = tuple(map(name, [*eqn.invars, *eqn.outvars]))
        code.append((eqn.primitive, settings, variables))
    return (*code, tuple(map(name, jaxpr.outvars)), _fingerprint(consts, rules))
