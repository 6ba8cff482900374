import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_schedules import Revolve, SingleMemoryStorageSchedule
from numpy.testing import assert_allclose
from pyadjoint import (
    AdjFloat,
    Control,
    OverloadedType,
    ReducedFunctional,
    stop_annotating,
    taylor_to_dict,
)

import implicit_ad as iad
from implicit_ad.adapters.pyadjoint import array, to_pyadjoint


def cubic(p):
    fn = lambda x, p: x**3 + x - p
    return iad.root_find(fn, jnp.ones_like(p), p, solver=iad.Newton())


def assert_taylor_rates(functional, point, direction):
    orders = taylor_to_dict(functional, point, direction)
    for rate in (1, 2, 3):
        assert_allclose(orders[f"R{rate - 1}"]["Rate"], rate, atol=0.05)


def test_taylor_rates_through_a_root():
    p = array([10.0, 2.0])
    loss = to_pyadjoint(cubic)(p).value.prod()
    assert_taylor_rates(ReducedFunctional(loss, Control(p)), p, array([3.0, 1.0]))


def test_taylor_rates_through_an_ode():
    @to_pyadjoint
    def final(y0, k):
        field = lambda t, y, k: jnp.stack([y[1], -k * jnp.sin(y[0])])
        solver = iad.Tsit5(rtol=1e-12, atol=1e-12)
        return iad.odeint(field, y0, jnp.array([0.0, 2.0]), k, solver=solver).value[-1, 0]

    point = [array([1.0, 0.0]), AdjFloat(2.0)]
    functional = ReducedFunctional(final(*point), list(map(Control, point)))
    assert_taylor_rates(functional, point, [array([0.5, 1.0]), AdjFloat(1.0)])


@pytest.mark.parametrize("options", [{}, {"jit": False}, {"checkpoint": True}])
def test_nested_inputs_and_outputs_in_every_mode(options):
    def fn(pair, c, scale=1.0):
        a, k = pair
        return k * jnp.sin(a) * c, (scale * jnp.sum(a**2) * k**2, jnp.argmax(a))

    def loss(fn, a, k):
        vector, (scalar, _) = fn((a, k), np.array([2.0, 3.0]), scale=k)
        return (vector**2).sum() * scalar

    a, k = array([1.0, 2.0]), AdjFloat(0.5)
    taped = loss(to_pyadjoint(fn, **options), a, k)
    functional = ReducedFunctional(taped, [Control(a), Control(k)])
    point, direction = (np.array([0.3, -0.4]), 1.5), (np.array([1.0, 2.0]), -1.0)
    overload = lambda pair: [array(pair[0]), AdjFloat(pair[1])]
    both = jax.value_and_grad(lambda a, k: loss(fn, a, k), (0, 1))
    (value, gradient), (slope, action) = jax.jvp(jax.jit(both), point, direction)
    assert_allclose(functional(overload(point)), value)
    assert_allclose(np.hstack(functional.derivative()), np.hstack(gradient))
    assert_allclose(functional.tlm(overload(direction)), slope)
    assert_allclose(np.hstack(functional.hessian(overload(direction))), np.hstack(action))


def test_a_call_is_one_named_block(tape):
    def law(a):
        return a + 1, a * 2

    a = array([1.0])
    to_pyadjoint(law)(a)
    to_pyadjoint(name="other")(law)(a, ad_block_tag="mine")
    assert [str(block) for block in tape.get_blocks()] == ["law", "other"]
    assert len(tape.get_blocks("mine")) == 1


def test_results_are_fresh_writable_arrays_and_adjfloats():
    a = array([1.0, 2.0])
    same, total, count = to_pyadjoint(lambda a: (a, a.sum(), (a > 0).sum()))(a)
    assert (type(same), type(total), type(count)) == (array, AdjFloat, array)
    same[0] = 7.0
    assert a.tolist() == [1.0, 2.0]


def test_a_value_used_in_two_calls_adds_its_gradients():
    squares = to_pyadjoint(lambda a: jnp.sum(a**2))
    a = array([1.0, 2.0])
    functional = ReducedFunctional(squares(a) + squares(3 * a), Control(a))
    assert functional.derivative().tolist() == [20.0, 40.0]


def test_a_value_passed_twice_adds_its_derivatives():
    k = AdjFloat(2.0)
    functional = ReducedFunctional(to_pyadjoint(lambda x, y: x * y**2)(k, k), Control(k))
    assert functional.derivative() == 12.0
    assert functional.tlm(AdjFloat(1.0)) == 12.0
    assert functional.hessian(AdjFloat(1.0)) == 12.0


def test_changing_inputs_or_results_later_leaves_the_gradient_right():
    a, c = array([0.0, 0.0]), np.array([1.0, 2.0])
    control = Control(a)
    y = to_pyadjoint(lambda a, c: jnp.exp(a) * c)(a, c)
    y *= 3
    c[:] = 100.0
    a += 5.0
    functional = ReducedFunctional(y.sum(), control)
    assert functional.derivative().tolist() == [3.0, 6.0]
    assert functional(array([0.0, 0.0])) == 9.0


def test_an_argument_outside_argnums_is_replayed_but_has_no_derivative():
    x, y = AdjFloat(2.0), AdjFloat(3.0)
    product = to_pyadjoint(lambda x, y: x * y, argnums=-1)(x, y)
    functional = ReducedFunctional(product, [Control(x), Control(y)])
    assert functional([AdjFloat(5.0), AdjFloat(7.0)]) == 35.0
    assert functional.derivative() == [0.0, 5.0]
    assert functional.tlm([AdjFloat(1.0), AdjFloat(0.0)]) == 0.0


def test_a_static_argument_arrives_as_it_is():
    def fn(weights, x):
        assert isinstance(weights, np.ndarray)
        return x * 2 if weights[0] > 0 else x * 3

    scaled = to_pyadjoint(fn, static_argnums=0)
    assert scaled(np.array([1.0]), AdjFloat(1.0)) == 2.0
    assert scaled(np.array([-1.0]), AdjFloat(1.0)) == 3.0


def test_python_numbers_are_traced_unless_the_function_needs_them():
    traces = []
    shift = to_pyadjoint(lambda x, step, t: traces.append(0) or x + step * t)
    assert [shift(1.0, step, 0.5 * step) for step in range(3)] == [1.0, 1.5, 3.0]
    assert len(traces) == 1
    total = to_pyadjoint(lambda a, axis, how: getattr(jnp, how)(a, axis))
    assert total(array([[1.0, 2.0]]), 1, "sum").tolist() == [3.0]


def test_without_jit_python_branches_anew_in_a_replay():
    k = AdjFloat(2.0)
    branch = to_pyadjoint(lambda x: x**2 if x > 0 else x**3, jit=False)
    functional = ReducedFunctional(branch(k), Control(k))
    assert functional(AdjFloat(-1.0)) == -1.0
    assert functional.derivative() == 3.0
    assert functional.hessian(AdjFloat(1.0)) == -6.0
    assert branch.jacobian(-2.0)[0][0] == 12.0


@pytest.mark.parametrize(("checkpoint", "runs"), [(False, 1), (True, 2)])
def test_the_solver_runs_again_only_under_checkpoint(checkpoint, runs):
    calls = []

    def solve(y0, args):
        calls.append(0)
        return np.asarray(args[0] * args[1] + args[2])

    @to_pyadjoint(checkpoint=checkpoint)
    def root(*args):
        fn = lambda y, args: y**3 - (args[0] * args[1] + args[2]) ** 3
        return iad.root_find(fn, 1.0, args, solver=iad.External(solve, host=True)).value

    point = [AdjFloat(2.0), AdjFloat(3.0), AdjFloat(1.0)]
    functional = ReducedFunctional(root(*point), list(map(Control, point)))
    assert_allclose(functional.derivative(), [3.0, 2.0, 1.0])
    assert len(calls) == runs


def test_residuals_are_not_used_at_another_point():
    k = AdjFloat(1.0)
    control = Control(k)
    functional = ReducedFunctional(to_pyadjoint(lambda x: x**3)(k), control)
    control.update(AdjFloat(2.0))
    assert functional.derivative() == 12.0


@pytest.mark.parametrize("frees", [True, False])
def test_time_stepping_under_a_checkpointing_schedule(tape, frees):
    tape.enable_checkpointing(Revolve(5, 2) if frees else SingleMemoryStorageSchedule())
    step = to_pyadjoint(lambda y, k: y * k)
    k, y = AdjFloat(2.0), array([1.0, 2.0])
    for _ in tape.timestepper(iter(range(5))):
        y = step(y, k)
        loss = y.sum()
    functional = ReducedFunctional(loss, Control(k))
    assert functional.derivative() == 15 * 2.0**4
    assert functional(AdjFloat(3.0)) == 3 * 3.0**5
    if frees:
        with pytest.raises(RuntimeError, match="checkpointing schedule"):
            functional.derivative()
    else:
        assert functional.derivative() == 15 * 3.0**4
    functional(AdjFloat(2.0))
    assert functional.derivative() == 15 * 2.0**4


def test_arrays_may_change_in_place_under_a_checkpointing_schedule(tape):
    tape.enable_checkpointing(Revolve(4, 2))
    k, y, load = AdjFloat(2.0), array([1.0, 2.0]), array([0.0, 0.0])
    for i in tape.timestepper(iter(range(4))):
        with stop_annotating():
            load[:] = i + 1
        y *= load * k
        loss = y.sum()
    assert ReducedFunctional(loss, Control(k)).derivative() == 3 * 24 * 4 * 2.0**3


def test_nothing_is_recorded_when_not_annotating(tape):
    double = to_pyadjoint(lambda x: 2 * x)
    assert double(AdjFloat(1.0), annotate=False) == 2.0
    with stop_annotating():
        assert double(array([1.0])).tolist() == [2.0]
    assert not tape.get_blocks()


def test_under_jax_it_is_the_plain_function(tape):
    cube = to_pyadjoint(lambda x: x**3)
    assert jax.grad(cube)(2.0) == 12.0
    assert jax.vmap(cube)(jnp.array([1.0, 2.0])).tolist() == [1.0, 8.0]
    assert jax.jit(lambda x: x + cube(AdjFloat(2.0)))(1.0) == 9.0
    assert not tape.get_blocks()


@pytest.mark.parametrize("jit", [True, False])
def test_one_taped_function_inside_another_is_one_block(tape, jit):
    inner = to_pyadjoint(jax.jit(lambda x: x**2))
    k = AdjFloat(2.0)
    result = to_pyadjoint(lambda x: inner(x) * x, jit=jit)(k)
    assert len(tape.get_blocks()) == 1
    assert ReducedFunctional(result, Control(k)).derivative() == 12.0


def test_a_function_without_a_derivative_still_evaluates_and_replays():
    host = to_pyadjoint(lambda x: jax.pure_callback(np.exp, x, x))
    k = AdjFloat(0.0)
    functional = ReducedFunctional(host(k), Control(k))
    assert_allclose(functional(AdjFloat(1.0)), np.e)
    with pytest.raises(ValueError, match="JVP"):
        functional.derivative()


def test_float32_and_random_keys_cross():
    noisy = to_pyadjoint(lambda a, key: 2.0 * a * jax.random.normal(key, (2,), a.dtype))
    a, key = array([1.0, 1.0], np.float32), jax.random.key(0)
    y = noisy(a, key)
    assert y.dtype == np.float32
    assert ReducedFunctional(y.sum(), Control(a)).derivative().tolist() == y.tolist()


def test_replaying_compiles_nothing():
    p = array([10.0, 2.0])
    functional = ReducedFunctional((to_pyadjoint(cubic)(p).value ** 2).sum(), Control(p))

    def sweep(values):
        functional(array(values))
        functional.derivative()
        functional.hessian(array(values))

    events = []
    listen = lambda event, duration, **_: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        sweep([3.0, 4.0])
        assert any("compile" in event for event in events)
        events.clear()
        sweep([5.0, 6.0])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


@pytest.mark.parametrize("jit", [True, False])
def test_a_failed_solve_leaves_the_tape_usable(tape, jit):
    @to_pyadjoint(jit=jit)
    def root(p):
        return iad.root_find(lambda x, p: x**2 - p, 0.7, p, solver=iad.Newton()).value

    with pytest.raises(RuntimeError, match="did not converge") as error:
        root(AdjFloat(-1.0))
    assert len(str(error.value)) < 400
    assert not tape.get_blocks()
    p = AdjFloat(4.0)
    functional = ReducedFunctional(root(p), Control(p))
    with pytest.raises(RuntimeError, match="did not converge"):
        functional(AdjFloat(-1.0))
    assert_allclose(functional(AdjFloat(9.0)), 3.0)
    assert_allclose(functional.derivative(), 1 / 6)


class Mesh(OverloadedType):
    pass


@pytest.mark.parametrize(
    ("options", "argument", "message"),
    [
        ({"argnums": 1}, 1.0, "argnums has 1, which is out of range"),
        ({"static_argnums": (-2,)}, 1.0, "static_argnums has -2"),
        ({"argnums": (0, -1)}, 1.0, "twice"),
        ({"argnums": 0, "static_argnums": 0}, 1.0, "both"),
        ({"static_argnums": 0}, AdjFloat(1.0), "on the tape"),
        ({}, np.array(1j), "complex"),
        ({}, Mesh(), "Mesh"),
    ],
)
def test_bad_input_names_its_cause(tape, options, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_pyadjoint(lambda x: x, **options)(argument)
    assert not tape.get_blocks()


def test_a_replay_with_another_shape_is_refused():
    a = array([1.0, 2.0])
    functional = ReducedFunctional(to_pyadjoint(jnp.sum)(a), Control(a))
    with pytest.raises(ValueError, match="shape"):
        functional(array([1.0]))
