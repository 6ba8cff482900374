"""The inward primitive, with eager JAX standing for the foreign framework."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from implicit_ad._bridge import Framework, Imported, Program, guarded, spec_of


class Eager(Framework):
    name = "eager"

    def describe(self, leaf):
        return spec_of(leaf) if isinstance(leaf, jax.Array) else None

    def run(self, fn, arrays):
        with jax.enable_x64(True):
            return [np.asarray(y) for y in fn([jnp.asarray(x) for x in arrays])]

    def pushforward(self, fn, inputs, wrt, used, again):
        def part(varied):
            outputs = fn([varied.get(i, x) for i, x in enumerate(inputs)])
            return [outputs[i] for i in used]

        at = {i: inputs[i] for i in wrt}
        return lambda ts: jax.jvp(part, (at,), (dict(zip(wrt, ts, strict=True)),))[1]

    def pullback(self, fn, inputs, wrt, used, again):
        push = self.pushforward(fn, inputs, wrt, used, again)
        transpose = jax.linear_transpose(push, [inputs[i] for i in wrt])
        return lambda cts: [g.conj() for g in transpose([c.conj() for c in cts])[0]]

    def vmap(self, fn, mapped):
        return jax.vmap(fn, ([0 if flag else None for flag in mapped],))


class Looping(Eager):
    vectorised = False


def coupled(x, y):
    return jnp.sin(x) * jnp.sum(x * y * y)


X = np.random.default_rng(0).normal(size=(2, 3, 2))
Y = np.random.default_rng(1).normal(size=(3, 2))
TRANSFORMS = {
    "shared input": lambda f: jax.grad(lambda y: jax.vmap(f, (0, None))(X[0], y).prod())(
        Y[0]
    ),
    "points and directions": lambda f: jax.vmap(jax.jacfwd(f, (0, 1)), (0, None))(
        X[0], Y[0]
    ),
    "directions outside points": lambda f: jax.jacrev(jax.vmap(f))(X[0], Y),
    "outer product": lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(X[:, 0], Y),
    "second order": lambda f: jax.vmap(jax.jacrev(jax.jacrev(f), 1))(X[0], Y),
    "complex": lambda f: jax.grad(lambda z: jnp.abs(f(z, z.conj())[0]))(Y[0] + 1j),
    "empty batch": lambda f: jax.vmap(f)(X[0, :0], Y[:0]),
}


@pytest.mark.parametrize("framework", [Eager, Looping])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_agree_with_jax(name, framework):
    found = TRANSFORMS[name](Imported(coupled, framework()))
    jax.tree.map(np.testing.assert_allclose, found, TRANSFORMS[name](coupled))


@pytest.mark.parametrize("value", [1 + 1e-10, 2**32 + 5, 1e-10 + 1j, True])
def test_every_bit_survives_a_compiled_callback(value):
    x = np.full((2, 3), value)
    np.testing.assert_array_equal(jax.jit(Imported(lambda x: x, Eager()))(x), x)


def test_an_exception_comes_out_of_a_compiled_callback_as_itself():
    def fail(x):
        raise KeyError("missing")

    fn = jax.jit(Imported(fail, Eager(), jax.ShapeDtypeStruct((), np.float64)))
    with pytest.raises(KeyError, match="missing"):
        guarded(lambda: fn(1.0).block_until_ready())


def test_a_program_inside_a_callback_runs_on_a_client_of_its_own():
    inner, clients = Program(lambda x: [2 * x], True), []

    def fn(x):
        (y,) = inner(np.asarray(x))
        clients.append(y.device.client)
        return jnp.asarray(np.asarray(y))

    outer = jax.jit(Imported(fn, Eager(), jax.ShapeDtypeStruct((), np.float64)))
    assert outer(3.0) == 6
    assert clients[0] is not jax.devices("cpu")[0].client
