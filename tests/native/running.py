"""Running a function as one kernel, or failing if it cannot be one."""

import jax
import numpy as np

from implicit_ad import _native as native
from implicit_ad._compile.jaxprs import as_function, interpret, scan_counts


def in_kernel(fn):
    def run(*xs):
        closed, shape = jax.make_jaxpr(fn, return_shape=True)(*xs)
        outputs = native.run(native.read(closed), jax.tree.leaves(xs), closed.out_avals)
        return jax.tree.unflatten(jax.tree.structure(shape), outputs)

    return jax.jit(run)


def in_lanes(fn, batched, threads=False):
    """As `vmap` over the inputs that are `batched`."""

    def run(*xs):
        one = [x[0] if own else x for x, own in zip(xs, batched, strict=True)]
        closed, shape = jax.make_jaxpr(fn, return_shape=True)(*one)
        outputs = native.each(closed, xs, [[own] for own in batched], threads)
        return jax.tree.unflatten(jax.tree.structure(shape), outputs)

    return in_kernel(run)


def one_by_one(code, inputs):
    """A jaxpr's outputs, where XLA sees one operation at a time."""

    def apply(_, eqn, xs):
        name, params = eqn.primitive.name, eqn.params
        if name in ("jit", "cond"):
            inner = (
                params["branches"][int(xs.pop(0))] if name == "cond" else params["jaxpr"]
            )
            return one_by_one(inner, xs)
        if name == "while":
            first, count = params["cond_nconsts"], len(xs) - len(eqn.outvars)
            carry = xs[count:]
            while (
                going := one_by_one(params["cond_jaxpr"], xs[:first] + carry)[0]
            ).any():
                pairs = zip(
                    one_by_one(params["body_jaxpr"], xs[first:count] + carry),
                    carry,
                    strict=True,
                )
                carry = [
                    np.where(going.T, np.transpose(a), np.transpose(b)).T
                    for a, b in pairs
                ]
            return carry
        if name != "scan":
            return as_function(eqn)(xs)
        (first, count), rows = scan_counts(eqn), []
        order, carry = (
            slice(None, None, -1 if params["reverse"] else 1),
            xs[first:][:count],
        )
        for i in range(params["length"])[order]:
            new = one_by_one(
                params["jaxpr"],
                [*xs[:first], *carry, *(x[i] for x in xs[first + count :])],
            )
            carry, rows = new[:count], [*rows, new[count:]]
        return [*carry, *map(np.stack, zip(*rows[order], strict=True))]

    return interpret(code, list(inputs), apply)


def operations(block):
    """Every one that is compiled. A function counts once, however often it is called."""
    found, functions, pending = [], set(), [block]
    while pending:
        for op in pending.pop().ops:
            found.append(op)
            pending += [x for x in op.blocks if x not in functions]
            functions.update(op.blocks if op.name == "call" else ())
    return found
