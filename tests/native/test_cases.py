"""Ordinary programs that are hard on a compiler."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import implicit_ad as iad
from tests.compilation import generated_code

TS = np.linspace(0, 1, 5)


def decays(k):
    solve = lambda y0: iad.odeint(lambda t, y, k: -k * y, y0, TS, k).value
    return jax.vmap(solve)(jnp.ones((3, 2)))


def test_the_jacobian_of_a_batch_of_odes():
    found = jax.jacfwd(lambda k: decays(k).sum())(jnp.ones(2))
    np.testing.assert_allclose(found, -3 * np.sum(TS * np.exp(-TS)), rtol=1e-7)


def test_a_fit_through_a_batch_of_odes():
    rates = np.array([0.5, 2.0])
    misfit = lambda k, _: decays(k) - np.exp(-TS[:, None] * rates)
    found = iad.least_squares(misfit, jnp.ones(2)).value
    np.testing.assert_allclose(found, rates, rtol=1e-7)


def test_the_hessian_of_a_batch_of_odes():
    end = lambda x: iad.odeint(lambda t, y, _: -y * y, x, [0, 1]).value[-1]
    x = np.array([1.0, 2, 3])
    found = jax.hessian(lambda x: jax.vmap(end)(x).sum())(x)
    np.testing.assert_allclose(found, np.diag(-2 / (1 + x) ** 3), rtol=1e-6)


def test_a_small_gradient_is_all_kernels_and_calls_no_python():
    end = lambda k: iad.odeint(lambda t, y, k: -k * y * y, np.ones(3), [0, 1], k).value[
        -1, 0
    ]
    program = jax.jit(jax.grad(end)).lower(1.0).compile()
    text = program.as_text()
    assert "implicit_ad_kernel" in text
    assert " while(" not in text and "callback" not in text
    np.testing.assert_allclose(program(1.0), -0.25, rtol=1e-7)


def test_a_field_with_a_loop_over_one_large_array():
    def field(t, y, k):
        small = lambda x: x[0] < 1e-3
        return (
            -k
            * y
            * jax.lax.while_loop(lambda x: ~small(x), lambda x: x / 2, jnp.ones(4000))[7]
        )

    found = iad.odeint(field, 1.0, [0, 1], 1024.0).value[-1]
    np.testing.assert_allclose(found, np.exp(-1), rtol=1e-7)


@pytest.mark.parametrize("cube", [lambda r: r**-3, lambda r: 1 / (r * r * r)])
def test_an_orbit_in_float32_and_metres(cube):
    def field(t, y, _):
        pull = -3.986e14 * cube(jnp.sqrt(y[0] ** 2 + y[1] ** 2 + y[2] ** 2))
        return jnp.stack([y[3], y[4], y[5], pull * y[0], pull * y[1], pull * y[2]])

    def reference(v):
        rates = lambda t, y: [*y[3:], *(-3.986e14 * y[:3] / np.linalg.norm(y[:3]) ** 3)]
        start, tight = [7e6, 0, 0, 0, v, 1000], {"rtol": 1e-12, "atol": 1e-6}
        return scipy.integrate.solve_ivp(rates, (0, 3000), start, **tight).y[0, -1]

    start = lambda v: jnp.array([7e6, 0, 0, 0, v, 1000], np.float32)
    end = lambda v: iad.odeint(field, start(v), np.float32([0, 3000])).value[-1, 0]
    slope = (reference(7500.01) - reference(7499.99)) / 0.02
    for mode in (jax.grad, jax.jacfwd):
        np.testing.assert_allclose(mode(end)(np.float32(7500)), slope, rtol=1e-3)


def test_a_field_that_sets_each_of_400_entries_in_turn():
    a = np.random.default_rng(0).normal(size=(400, 400)) / 40

    def field(t, y, k):
        change = jnp.zeros_like(y)
        for i in range(400):
            change = change.at[i].set(k * (a[i] @ y))
        return change

    found = iad.odeint(field, np.ones(400), [0, 1], 1.0, solver=iad.Tsit5()).value[-1]
    np.testing.assert_allclose(found, scipy.linalg.expm(a).sum(axis=1), atol=1e-6)


def test_multiple_shooting_through_odes_has_a_sensitivity():
    """The least effort that takes y' = u - k y from 0 to 1, in four constant parts."""
    h = 0.25
    step = lambda y, u, k: iad.odeint(lambda t, y, _: u - k * y, y, [0, h]).value[-1]

    def gaps(z, k):
        ends = jax.vmap(step, (0, 0, None))(jnp.append(0, z["y"]), z["u"], k)
        return ends - jnp.append(z["y"], 1)

    def exact(k):
        gains = (1 - jnp.exp(-k * h)) / k * jnp.exp(-k * h * np.arange(4))
        return 1 / jnp.sum(gains**2)

    effort, guess = (
        lambda z, _: jnp.sum(z["u"] ** 2),
        {"y": np.zeros(3), "u": np.zeros(4)},
    )
    cost = lambda k: effort(iad.minimise(effort, guess, k, equalities=gaps).value, k)
    found, expected = (
        jax.jit(lambda k, f=f: jax.jvp(f, (k,), (1.0,)))(0.7) for f in (cost, exact)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_memory_that_a_gradient_touches_does_not_follow_max_steps():
    end = lambda k: iad.odeint(
        lambda t, y, k: -k * y, 1.0, [0, 1], k, max_steps=2**24
    ).value[-1]
    slope, faults = (
        jax.jit(jax.grad(end)),
        lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
    )
    np.testing.assert_allclose(slope(1.0), -np.exp(-1), rtol=1e-7)
    before = faults()
    slope(2.0).block_until_ready()
    # Its logs have 80,000 pages, or 160 huge ones.
    assert faults() - before < 100


def _instructions(fn, *args):
    with generated_code() as functions:
        value = jax.jit(fn)(*args)
    lengths = [part.count("\n") for text in functions for part in text.split("\ndefine")]
    return value, sum(lengths), max(lengths)


@pytest.mark.parametrize("shape", [(), (40,)])
def test_a_long_field_is_compiled_in_short_parts(shape):
    def end(count):
        def field(t, y, k):
            x = y
            for i in range(count):
                x = x * (1 + 1e-3 * (-1) ** i) + (
                    1e-9 * jnp.roll(x, 1) if shape else 1e-9 * y
                )
            return -k * x

        return lambda k: iad.odeint(
            field, np.ones(shape), [0, 1], k, solver=iad.Tsit5()
        ).value[-1]

    count = 150 if shape else 1500
    (_, short, _), (value, long, longest) = (
        _instructions(end(n), 1.0) for n in (count, 3 * count)
    )
    rate = np.prod(1 + 1e-9 + 1e-3 * (-1.0) ** np.arange(3 * count))
    np.testing.assert_allclose(value, np.exp(-rate), rtol=1e-7)
    assert long < 3.3 * short and longest < 6000


def test_loops_nested_fifty_deep():
    def nested(depth, x, n):
        if not depth:
            return x + 1
        return jax.lax.fori_loop(0, n, lambda _, x: nested(depth - 1, x, n), x)

    rate = lambda depth, k: nested(depth, k, jnp.int32(k > 0))
    end = lambda depth: jax.vmap(
        lambda k: iad.odeint(
            lambda t, y, k: -rate(depth, k) * y, 1.0, [0, 1], k, solver=iad.Tsit5()
        ).value[-1]
    )
    ks = np.array([0.5, 1.0])
    (_, shallow, _), (value, deep, _) = (
        _instructions(end(depth), ks) for depth in (10, 50)
    )
    np.testing.assert_allclose(value, np.exp(-ks - 1), rtol=1e-7)
    assert deep < 5 * shallow
