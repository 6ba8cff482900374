"""Running a function as one kernel, or failing if it cannot be one."""

import jax

from implicit_ad import _native as native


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
