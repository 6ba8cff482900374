import concurrent.futures

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import implicit_ad as iad
from implicit_ad.adapters.tensorflow import from_tf, to_tf
from tests.adapters.tensorflow.tapes import f64, function, grad

X = np.array([0.5, -1.0, 2.0])
mixing = lambda x: jnp.sin(x) * jnp.sum(x**2)
native_mixing = lambda x: tf.sin(x) * tf.reduce_sum(x**2)
MODES = [jax.grad, jax.jacfwd]


@pytest.mark.parametrize("modes", ["rrrr", "ffff", "rfrf", "frrf"])
def test_fourth_order_in_any_mix_of_modes(modes):
    def derivative(fn):
        for k, mode in enumerate(modes):
            v = jnp.cos(jnp.arange(3.0) + k)
            if mode == "f":
                fn = lambda x, fn=fn, v=v: jax.jvp(fn, (x,), (v,))[1]
            else:
                fn = lambda x, fn=fn, v=v: jax.vjp(fn, x)[1](v)[0]
        return jax.jit(fn)(X)

    assert_allclose(derivative(from_tf(native_mixing)), derivative(mixing))


def test_hessian_and_jacobians():
    fn = from_tf(native_mixing)
    for mode in (jax.jacfwd, jax.jacrev, jax.hessian):
        assert_allclose(jax.jit(mode(fn))(X), jax.jit(mode(mixing))(X))


def test_second_derivatives_beside_native_terms():
    quartic, square = from_tf(lambda x: x**4), from_tf(tf.square)
    assert jax.grad(jax.grad(lambda x: quartic(x) + x**4))(2.0) == 96.0
    assert jax.jacfwd(jax.jacfwd(square))(3.0) == 2.0


def test_vmap_keeps_members_apart():
    xs, fn = np.arange(12.0).reshape(2, 2, 3), from_tf(native_mixing)
    for lift in (jax.vmap, lambda fn: jax.vmap(jax.jacrev(fn))):
        both = [jax.jit(jax.vmap(lift(g), 1))(xs) for g in (fn, mixing)]
        assert_allclose(*both)


def test_pytrees_static_arguments_and_integers():
    @from_tf
    def fn(tree, mode, *, index):
        assert mode == "pick"
        a, b = tree["a"], tree["b"][0]
        return {"y": tf.gather(a, index) * b, "top": tf.argmax(a), "unused": None}

    call = lambda tree: fn(tree, "pick", index=jnp.array([2, 2]))
    tree = {"a": X, "b": [3.0]}
    assert jax.jit(call)(tree)["top"] == 2
    gradient = jax.grad(lambda tree: call(tree)["y"].sum())(tree)
    assert (gradient["a"].tolist(), gradient["b"]) == ([0, 0, 6], [4.0])


def test_gradient_of_a_reversal():
    reverse = from_tf(lambda x: x[::-1])
    assert jax.grad(lambda x: reverse(x)[0])(jnp.ones(2)).tolist() == [0, 1]


def test_complex_derivatives_follow_jax():
    assert_allclose(jax.grad(from_tf(lambda z: tf.abs(z) ** 2))(3 + 4j), 6 - 8j)
    fns = from_tf(lambda z: z * z * tf.math.conj(z)), lambda z: z * z * z.conj()
    assert_allclose(*[jax.jvp(fn, (jnp.array(3 + 4j),), (1 - 2j,))[1] for fn in fns])


@pytest.mark.parametrize("mode", MODES)
def test_an_unused_output_with_an_infinite_slope_adds_nothing(mode):
    pair = from_tf(lambda x: (2 * x, tf.sqrt(x)))
    assert mode(lambda x: pair(x)[0])(0.0) == 2.0


def test_float64_survives_a_large_callback_with_x64_off():
    x = f64(np.ones(200_000))
    with jax.enable_x64(False):
        fn = to_tf(from_tf(lambda x: (x + 1e-10) - 1))
        for _ in range(30):
            assert_allclose(fn(x)[-1], 1e-10, rtol=1e-6)


def test_finding_the_shape_of_a_function_with_a_narrow_domain():
    matrix = np.array([[2.0, 1.0], [0.5, 3.0]])
    assert_allclose(jax.jit(from_tf(tf.linalg.inv))(matrix), np.linalg.inv(matrix))

    def above_ten(x):
        tf.debugging.assert_greater(x, f64(10.0))
        return 2 * x

    assert jax.jit(jax.grad(from_tf(above_ten)))(11.0) == 2.0


@pytest.mark.parametrize(
    "shape",
    [
        jax.ShapeDtypeStruct((2,), float),
        tf.TensorSpec([2], tf.float64),
        lambda x: jax.ShapeDtypeStruct((len(x) - 1,), x.dtype),
    ],
)
def test_result_shape_spares_the_call_on_stand_ins(shape):
    def fn(x):
        assert tf.is_symbolic_tensor(x) or x.numpy().tolist() == X.tolist()
        return x[1:]

    assert jax.jit(from_tf(fn, result_shape=shape))(X).tolist() == [-1.0, 2.0]


def test_a_wrong_result_shape_names_both_shapes():
    fn = from_tf(tf.sin, result_shape=jax.ShapeDtypeStruct((2,), float))
    for run in (fn, jax.jit(fn)):
        with pytest.raises(Exception, match=r"float64\[3\].*result_shape.*float64\[2\]"):
            run(X).block_until_ready()


@pytest.mark.parametrize(
    ("fn", "message"),
    [(tf.sparse.from_dense, "sparse"), (lambda x: tf.ragged.stack([x, x[1:]]), "ragged")],
)
def test_a_result_that_cannot_cross_is_named(fn, message):
    with pytest.raises(TypeError, match=message):
        from_tf(fn)(X)


def test_a_closed_over_variable_is_read_at_each_call():
    weight = tf.Variable(f64(2.0))
    slope = jax.jit(jax.grad(from_tf(tf.function(lambda x: weight * x))))
    assert slope(1.0) == 2.0
    weight.assign(5.0)
    assert slope(1.0) == 5.0


staged_product = function(lambda x, y: x * y)


def through_numpy(x):
    return tf.reshape(tf.numpy_function(np.square, [x], tf.float64), x.shape)


staged_leak = function(lambda x: through_numpy(x) + x)
staged_rescue = function(
    tf.custom_gradient(lambda x: (through_numpy(x), lambda dy: 2 * x * dy))
)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("fn", "value"),
    [
        (through_numpy, 9.0),
        (lambda x: through_numpy(x) + x, 12.0),
        (function(through_numpy), 9.0),
        (lambda x: tf.constant(x.numpy() ** 2), 9.0),
        (lambda x: x * x.numpy(), 9.0),
        (lambda x: x + float(tf.square(x)), 12.0),
        (lambda x: x + through_numpy(x) if x > 0 else x, 12.0),
        (lambda x: staged_product(x, f64(x.numpy())), 9.0),
        (function(lambda x: through_numpy(x) + x), 12.0),
        (lambda x: x + staged_leak(x), 15.0),
        (lambda x: x + staged_leak.get_concrete_function(f64(0.0))(x), 15.0),
        (lambda x: tf.py_function(lambda x: x * x.numpy(), [x], tf.float64), 9.0),
        (tf.round, 3.0),
        (lambda x: tf.linalg.lu(x[None, None]).lu[0, 0], 3.0),
    ],
)
def test_a_function_with_no_gradient_evaluates_but_does_not_differentiate(
    fn, value, mode
):
    assert jax.jit(from_tf(fn))(3.0) == value
    with pytest.raises(TypeError, match="has no gradient"):
        mode(from_tf(fn))(3.0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: 2 * y,
        lambda x, y: f64(1.0),
        lambda x, y: tf.zeros_like(x),
        lambda x, y: tf.stop_gradient(x) * y,
        lambda x, y: y if y.numpy() > 0 else -y,
        lambda x, y: x * 0 + through_numpy(y),
    ],
)
def test_an_argument_without_influence_has_a_zero_derivative(fn, mode):
    assert mode(from_tf(fn))(3.0, 2.0) == 0.0


@pytest.mark.parametrize("x", [-1.0, 0.0])
def test_a_lost_derivative_is_noticed_at_special_points(x):
    for fn in (lambda x: f64(x.numpy() ** 2), lambda x: (x, f64(x.numpy() ** 2))):
        with pytest.raises(TypeError, match="has no gradient"):
            jax.jacrev(from_tf(fn))(x)


def in_a_narrow_domain(x):
    tf.debugging.assert_less(tf.abs(x - 1), f64(1e-6))
    return x * x.numpy()


@pytest.mark.parametrize(
    ("fn", "sound", "lost"),
    [
        (lambda x: x + np.maximum(x.numpy(), 0), -1.0, 1.0),
        (lambda x: x + np.minimum(x.numpy(), 1), 2.0, 1 - 1e-9),
        (lambda x: x + np.tanh(1e9 * x.numpy()), 1.0, 1e-9),
        (lambda x: x * x.numpy() if x > 0 else x, -1.0, 1.0),
        (lambda x: x * x.numpy() if x == 3 else x, 1.0, 3.0),
        (lambda x: in_a_narrow_domain(x) if x > 0 else x, -1.0, 1.0),
    ],
)
def test_a_lost_derivative_is_noticed_at_the_point_where_it_is_lost(fn, sound, lost):
    slope = jax.grad(from_tf(fn, result_shape=jax.ShapeDtypeStruct((), float)))
    assert slope(sound) == 1.0
    with pytest.raises(TypeError, match="has no gradient"):
        slope(lost)


def test_a_function_that_branches_has_second_derivatives():
    fn = from_tf(lambda x: 2 * x**3 if x > 0 else x)
    assert jax.hessian(fn)(1.0) == jax.grad(jax.grad(fn))(1.0) == 12.0
    assert tf.config.functions_run_eagerly() is False


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * (2 + np.sign(x.numpy())),
        lambda x: 2 * x + staged_rescue(x),
        lambda x: x * (3.0 if x.numpy() > 0 else 2.0),
        lambda x: x * tf.stop_gradient(f64(x.numpy() + 2)),
        lambda x: x * tf.identity(tf.stop_gradient(x + 2)) if x.numpy() < 1 else x,
        lambda x: tf.where(x <= x.numpy(), 2 * x, x),
        tf.custom_gradient(lambda x: (f64(2 * x.numpy()), lambda dy: 2 * dy)),
        tf.custom_gradient(lambda x: (x + x.numpy(), lambda dy: 2 * dy)),
    ],
)
def test_reading_a_value_is_allowed_where_no_derivative_is_lost(fn):
    assert jax.grad(from_tf(fn))(0.0) == 2.0


@pytest.mark.parametrize(
    "hide",
    [
        tf.stop_gradient,
        lambda x: tf.constant(x.numpy()),
        lambda x: tf.numpy_function(np.copy, [x], tf.float64),
    ],
)
def test_a_gradient_that_is_not_differentiable_serves_only_reverse_mode(hide):
    square = tf.custom_gradient(lambda x: (x**2, lambda dy: hide(2 * x * dy)))
    fn = from_tf(lambda x: square(x) + x)
    assert jax.grad(fn)(3.0) == 7.0
    for mode in (jax.jacfwd, lambda fn: jax.grad(jax.grad(fn))):
        with pytest.raises(TypeError, match="cannot itself be differentiated"):
            mode(fn)(3.0)


def test_py_function_has_jacobians_and_refuses_a_hessian():
    fn = from_tf(lambda x: tf.py_function(native_mixing, [x], tf.float64))
    for mode in (jax.jacfwd, jax.jacrev):
        assert_allclose(mode(fn)(X), mode(mixing)(X))
    with pytest.raises(TypeError, match="only a first derivative"):
        jax.hessian(fn)(X)


def test_a_custom_gradient_rescues_a_numpy_function():
    square = tf.custom_gradient(lambda x: (through_numpy(x), lambda dy: 2 * x * dy))
    fn = from_tf(square)
    assert (jax.jacfwd(fn)(3.0), jax.hessian(fn)(3.0)) == (6.0, 2.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: tf.nn.dropout(x, 1e-6),
        lambda: lambda x: x + np.random.default_rng().normal(),
        lambda: (lambda layer: lambda x: layer(x, training=True))(
            keras.layers.Dropout(1e-6)
        ),
    ],
)
def test_a_random_function_is_refused(make):
    with pytest.raises(ValueError, match="dropout"):
        jax.jit(from_tf(make()))(X)


def test_a_stateless_mask_is_the_same_for_value_and_gradient():
    dropout = from_tf(lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, [1, 2]))
    value, tangent = jax.jvp(dropout, (jnp.ones(20),), (jnp.ones(20),))
    assert value.tolist() == tangent.tolist()


def test_as_the_residual_of_a_root():
    residual = from_tf(lambda x, p: x**3 + x - p)
    root = lambda p: iad.root_find(residual, 1.0, p, solver=iad.Newton()).value
    found = jax.jit(jax.value_and_grad(jax.grad(root)))(10.0)
    assert_allclose(found, [1 / 13, -12 / 2197])


def test_as_a_field_that_takes_a_gradient_itself():
    @from_tf
    def field(t, y, k):
        return -grad(lambda y: k * y**2 / 2)(y)

    solver = iad.Tsit5(rtol=1e-8, atol=1e-8)
    final = lambda k: iad.odeint(
        field, 1.0, jnp.array([0.0, 1.0]), k, solver=solver
    ).value[1]
    assert_allclose(jax.value_and_grad(final)(2.0), [np.exp(-2), -np.exp(-2)], rtol=1e-6)


def test_a_round_trip_in_graphs_on_several_threads_does_not_deadlock():
    staged = function(native_mixing)
    inner = from_tf(function(lambda x: staged(x)))
    outer = to_tf(lambda x: inner(x).sum())
    gradient = function(grad(lambda x: outer(x) + outer(2 * x) + outer(3 * x)))
    expected = jax.grad(lambda x: sum(mixing(k * x).sum() for k in (1, 2, 3)))(X)
    assert_allclose(gradient(f64(X)), expected)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for found in pool.map(gradient, [f64(X)] * 12):
            assert_allclose(found, expected)


def test_an_error_in_the_function_is_raised_as_itself():
    def picky(x):
        if x > 1:
            raise KeyError("too large")
        return x

    fn = to_tf(from_tf(picky))
    with pytest.raises(KeyError, match="too large"):
        fn(f64(2.0))
    assert fn(f64(0.5)) == 0.5
