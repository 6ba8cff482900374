"""Batches of solves: what each member costs, and what it leaves to the others."""

import jax
import jax.numpy as jnp
import numpy as np

import implicit_ad as iad
from implicit_ad._compile import calls, kernels, schedules


def chain(k, **options):
    field = lambda t, y, k: jnp.stack([-k * y[0], k * y[0] - y[1], y[1]])
    return iad.odeint(field, jnp.array([1.0, 0, 0]), [0, 1], k, **options).value[-1, 1]


def exact(k):
    return k * (jnp.exp(-k) - jnp.exp(-1.0)) / (1 - k)


@jax.default_device("cpu")
def test_a_hundred_thousand_gradients_plan_little_memory():
    ks = jnp.linspace(4, 9, 100_000)
    run = jax.jit(jax.vmap(jax.grad(lambda k: chain(k, solver=iad.Rodas5P(1e-5)))))
    run = run.lower(ks).compile()
    assert run.memory_analysis().temp_size_in_bytes < 200e6
    np.testing.assert_allclose(run(ks), jax.vmap(jax.grad(exact))(ks), rtol=1e-4)


def test_a_batch_that_runs_in_groups_solves_again_for_its_gradients(monkeypatch):
    monkeypatch.setattr(kernels, "ENABLED", False)
    monkeypatch.setattr(schedules, "_shares_work", lambda *_: True)
    monkeypatch.setattr(schedules, "group_bytes", lambda cpu: 2**20)
    monkeypatch.setattr(calls, "spare_bytes", lambda: 2**20)
    ks, slope = jnp.linspace(2, 9, 22).reshape(2, 11), jax.grad(chain)
    found = jax.jit(jax.vmap(jax.vmap(lambda k: slope(k, solver=iad.Tsit5()))))(ks)
    np.testing.assert_allclose(found, jax.vmap(jax.vmap(jax.grad(exact)))(ks), rtol=1e-6)


@jax.default_device("cpu")
def test_no_member_waits_for_another():
    """The host counts the evaluations of a field that no kernel can hold."""
    seen = []

    @jax.custom_batching.sequential_vmap
    def counted(y):
        return jax.pure_callback(lambda y: (seen.append(1), y)[1], y, y)

    def stats(k):
        field = lambda t, y, k: -k * counted(y)
        return iad.odeint(field, 1.0, [0, 1], k, solver=iad.Tsit5(1e-4)).stats

    own = jax.block_until_ready(jax.jit(jax.vmap(stats))(jnp.array([1.0, 1, 1, 300])))
    assert own["evaluations"][3] > 10 * own["evaluations"][0]
    assert len(seen) < 1.1 * own["evaluations"].sum()


def test_a_member_that_blows_up_leaves_the_others_as_they_are_alone():
    def loss(k, starts):
        field = lambda t, y, k: k * y**2
        sol = jax.vmap(lambda y0: iad.odeint(field, y0, [0, 1], k, throw=False))(starts)
        ends = jnp.where(sol.ok, sol.value[:, -1], 0)
        return ends.sum(), ends

    run, starts = jax.jit(jax.grad(loss, (0, 1), has_aux=True)), np.array([0.5, 2, -1])
    (in_k, in_starts), ends = run(1.0, starts)
    np.testing.assert_allclose(ends, [1, 0, -0.5], rtol=1e-7)
    np.testing.assert_allclose([in_k, *in_starts], [1.25, 4, 0, 0.25], rtol=1e-6)
    (_, beside_sound), sound_ends = run(1.0, np.array([0.5, 0.1, -1]))
    np.testing.assert_array_equal(ends[::2], sound_ends[::2])
    np.testing.assert_array_equal(in_starts[::2], beside_sound[::2])


def test_fixed_steps_go_on_for_the_others_when_a_member_fails():
    """The solution is y0 / (1 - y0 t). There are enough members to fill many vectors."""
    ts, solver = np.linspace(0, 1, 5), iad.Tsit5(dt=1 / 64)
    starts = np.linspace(-1, 0.5, 600)
    starts[[0, 301, 302]] = np.nan, 1.7, 3

    def final(y0):
        sol = iad.odeint(lambda t, y, _: y * y, y0, ts, solver=solver, throw=False)
        return jnp.where(sol.ok, sol.value[-1], 0), (sol.value, sol.stats["steps"])

    slopes, (values, steps) = jax.jit(jax.vmap(jax.grad(final, has_aux=True)))(starts)
    lasts = 1 - np.outer(starts, ts)
    expected = np.where(lasts > 0, starts[:, None] / lasts, np.nan)
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    np.testing.assert_allclose(slopes, np.where(starts < 1, lasts[:, -1] ** -2, 0), 1e-8)
    assert steps[0] == 0 and abs(steps[302] - 64 / 3) < 2 and steps[303] == 64
