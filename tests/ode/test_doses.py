"""`on_jump`: dose tables, against the sum of each dose's own decay."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad

TS = np.array([0.0, 1.0, 2.5, 3.0])
# Out of order, at the start, tied, at an output, at the end, and outside the span.
TIMES = jnp.array([2.0, 0.0, 1.0, 2.0, jnp.inf, 3.0, -1.0, 7.0])
TABLE = {"k": jnp.array(0.5), "doses": jnp.arange(1.0, 9.0), "times": TIMES}


def decay(t, y, table):
    return -table["k"] * y


def add_dose(i, t, y, table):
    return y + table["doses"][i]


def solve(table, **options):
    jumps = table["times"]
    return iad.odeint(decay, 0.0, TS, table, jumps=jumps, on_jump=add_dose, **options)


def exact(table):
    given = (table["times"] >= 0) & (table["times"] <= TS[:, None])
    elapsed = jnp.where(given, TS[:, None] - table["times"], 0)
    return jnp.where(given, table["doses"] * jnp.exp(-table["k"] * elapsed), 0).sum(1)


def assert_trees_close(a, b, rtol=1e-6):
    check = lambda x, y: np.testing.assert_allclose(x, y, rtol=rtol, atol=1e-9)
    jax.tree.map(check, a, b)


def test_a_dose_at_the_start_applies():
    field, dose = lambda t, y, _: -y / 2, lambda i, t, y, _: y + 1
    sol = iad.odeint(field, 0.0, [0, 3], jumps=[0], on_jump=dose)
    np.testing.assert_allclose(sol.value, [1, 0.22313016], rtol=1e-7)


@pytest.mark.parametrize(
    ("solver", "mode"),
    [
        (iad.Rodas5P(), jax.jacrev),
        (iad.Tsit5(), jax.jacfwd),
        (iad.Tsit5(dt=0.02), jax.jacrev),
    ],
)
def test_every_dose_and_every_time_has_its_own_derivative(solver, mode):
    outputs = lambda table: (solve(table, solver=solver).value,) * 2
    slopes, values = jax.jit(mode(outputs, has_aux=True))(TABLE)
    assert_trees_close((values, slopes), (exact(TABLE), mode(exact)(TABLE)))


def test_second_derivatives_hold_at_equal_times():
    final = lambda fn: lambda times: fn(TABLE | {"times": times})[-1]
    ours = final(lambda table: solve(table, solver=iad.Tsit5()).value)
    found, expected = (jax.jit(jax.hessian(fn))(TIMES) for fn in (ours, final(exact)))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("ts", [[0, 2], [2, 0]])
def test_equal_times_apply_in_the_order_given(ts):
    digit = lambda i, t, y, _: 10 * y + i + 1
    still, jumps = lambda t, y, _: 0 * y, [1, np.inf, 1, 2, 1, 0]
    sol = iad.odeint(still, 0.0, ts, jumps=jumps, on_jump=digit, solver=iad.Tsit5())
    np.testing.assert_allclose(sol.value, [6, 61354] if ts[1] else [4, 41356])


def test_a_padded_batch_masks_a_member_with_a_bad_table():
    times = jnp.stack([TIMES, jnp.full(8, jnp.inf).at[0].set(1.5), TIMES, TIMES])
    doses = jnp.tile(TABLE["doses"], (4, 1)).at[3, 0].set(jnp.nan)
    tables = {"doses": doses, "times": times.at[2, 1].set(jnp.nan)}

    def loss(k, tables):
        sol = jax.vmap(lambda table: solve(table | {"k": k}, throw=False))(tables)
        return jnp.where(sol.ok, sol.value[:, -1], 0).sum(), sol.result

    def expected(k, tables):
        member = lambda i: {"k": k} | jax.tree.map(lambda x: x[i], tables)
        return exact(member(0))[-1] + exact(member(1))[-1]

    gradient, result = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(0.5, tables)
    assert result.name == ["success", "success", "bad_times", "nonfinite_jump"]
    assert_trees_close(gradient, jax.grad(expected, (0, 1))(0.5, tables))


def test_a_dose_fires_no_event_and_throws_a_switch():
    """Above 2 the level falls at the rate 3, and below it at 1, until it is empty."""

    def emptied(dose):
        field = lambda t, y, _: jnp.where(y > 2, -3.0, -1.0)
        options = {"jumps": [0, 1], "on_jump": lambda i, t, y, _: y + dose[i]}
        empty = iad.Event(lambda t, y, _: y)
        sol = iad.odeint(field, 0.0, [0, 9], events=empty, solver=iad.Tsit5(), **options)
        return sol.event.t

    value, slopes = jax.jit(jax.value_and_grad(emptied))(jnp.array([1.5, 4.5]))
    np.testing.assert_allclose([value, *slopes], [4, 1 / 3, 1 / 3], rtol=1e-6)


def test_the_algebraic_variables_follow_a_dose():
    field = lambda t, y, _: jnp.stack([-y[1], y[1] - 2 * y[0]])
    options = {"jumps": [1, 1], "on_jump": lambda i, t, y, _: y.at[0].add(1)}
    sol = iad.odeint(field, np.zeros(2), [0, 1, 2], mass=np.array([1.0, 0]), **options)
    np.testing.assert_allclose(sol.value[:, 1], [0, 4, 4 * np.exp(-2)], rtol=1e-6)


def test_a_longer_table_makes_no_longer_program():
    def lines(count):
        table = TABLE | {"doses": jnp.ones(count), "times": jnp.linspace(0, 3, count)}
        loss = lambda table: solve(table, solver=iad.Tsit5()).value.sum()
        return len(jax.jit(jax.grad(loss)).lower(table).as_text().splitlines())

    assert lines(300) <= 1.02 * lines(3)


def test_a_layer_trains_the_modules_that_dose_and_save():
    class Scale(eqx.Module):
        factor: jax.Array

        def __call__(self, *inputs):
            return self.factor * inputs[-2]

    field, two, three = lambda t, y, _: -y, Scale(jnp.array(2.0)), Scale(jnp.array(3.0))
    layer = iad.ODESolve(field, jumps=[0.5], on_jump=two, save=three, solver=iad.Tsit5())
    slopes = eqx.filter_grad(lambda layer: layer(1.0, [0, 1])[-1])(layer)
    found = [slopes.on_jump.factor, slopes.save.factor]
    np.testing.assert_allclose(found, [3 / np.e, 2 / np.e], rtol=1e-6)
    assert jax.tree.leaves(iad.ODESolve(field)) == [field]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"jumps": None}, ValueError, "`on_jump` acts at the times `jumps`"),
        ({"on_jump": lambda i, t, y, _: (y, y)}, ValueError, "`on_jump` must return the"),
        ({"on_jump": lambda t, y, _: y}, TypeError, r"on_jump\(i, t, y, args\)"),
        ({"adjoint": iad.BacksolveAdjoint()}, ValueError, "takes no on_jump"),
        ({"adjoint": iad.InterpolatingAdjoint()}, ValueError, "takes no on_jump"),
        ({"jumps": [np.nan]}, eqx.EquinoxRuntimeError, "`jumps` must not be NaN"),
    ],
)
def test_mistakes_are_named(options, error, message):
    options = {"jumps": [1.0], "on_jump": lambda i, t, y, _: y + 1} | options
    with pytest.raises(error, match=message):
        iad.odeint(lambda t, y, _: -y, 1.0, [0, 2], solver=iad.Tsit5(), **options)
