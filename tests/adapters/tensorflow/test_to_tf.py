import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import implicit_ad as iad
from implicit_ad.adapters.tensorflow import to_tf
from tests.adapters.tensorflow.tapes import f64, forward, function, grad, jacobian

same = lambda fn: fn

# How to bridge a JAX function, and how to run the TensorFlow code around it.
SETTINGS = {
    "eager": (to_tf, same),
    "tape in graph": (to_tf, function),
    "graph in tape": (lambda fn: function(to_tf(fn)), same),
    "portable": (to_tf(portable=True), function(jit_compile=True)),
}
everywhere = pytest.mark.parametrize(("bridge", "run"), SETTINGS.values(), ids=SETTINGS)


def cubic(p):
    fn = lambda x, p: x**3 + x - p
    return iad.root_find(fn, jnp.ones_like(p), p, solver=iad.Newton())


mixing = lambda x: jnp.sin(x) * jnp.sum(x**2)


@everywhere
def test_nested_tapes_reach_fourth_order_beside_native_terms(bridge, run):
    quartic = bridge(lambda x: x**4)

    def orders(x):
        fn, found = lambda x: quartic(x) + x**4, []
        for _ in range(4):
            fn = grad(fn)
            found.append(fn(x))
        return found

    assert_allclose(run(orders)(f64(2.0)), [64.0, 96.0, 96.0, 48.0])


@everywhere
def test_forward_mode_alone_and_composed(bridge, run):
    fn = bridge(lambda x: x**4)
    modes = [forward(fn), forward(forward(fn)), forward(grad(fn))]
    assert_allclose([run(mode)(f64(2.0)) for mode in modes], [32.0, 48.0, 48.0])


# TensorFlow cannot do this around any `tf.function`, even of its own operations.
@pytest.mark.parametrize("setting", ["eager", "tape in graph", "portable"])
def test_reverse_mode_over_forward_mode(setting):
    bridge, run = SETTINGS[setting]
    assert run(grad(forward(bridge(lambda x: x**4))))(f64(2.0)) == 48.0


@everywhere
def test_jacobian_and_jacobian_of_jacobian(bridge, run):
    x, fn = np.array([0.5, -1.0, 2.0]), bridge(mixing)
    assert_allclose(run(jacobian(fn))(f64(x)), jax.jacfwd(mixing)(x))
    assert_allclose(run(jacobian(jacobian(fn)))(f64(x)), jax.hessian(mixing)(x))


@pytest.mark.parametrize("portable", [False, True])
def test_vectorized_map_gives_each_member_its_own_gradient(portable):
    xs, fn = np.arange(6.0).reshape(2, 3), to_tf(mixing, portable=portable)
    expected = jax.vmap(jax.grad(lambda x: mixing(x).sum()))(xs)
    assert_allclose(tf.vectorized_map(grad(fn), f64(xs)), expected)
    assert_allclose(grad(lambda xs: tf.vectorized_map(fn, xs))(f64(xs)), expected)


@pytest.mark.parametrize("portable", [False, True])
def test_gradient_through_a_loop_and_a_branch(portable):
    square = to_tf(lambda x: x**2, portable=portable)

    @tf.function
    def fn(x):
        for _ in tf.range(2):
            x = square(x) if x > 0 else x
        return x

    assert grad(fn)(f64(2.0)) == 32.0
    assert grad(grad(fn))(f64(2.0)) == 48.0


@everywhere
def test_gradient_of_a_reversal(bridge, run):
    reverse = bridge(lambda x: x[::-1])
    assert run(grad(lambda x: reverse(x)[0]))(f64([1.0, 2.0])).numpy().tolist() == [0, 1]


@everywhere
def test_a_gathered_result_has_a_gradient(bridge, run):
    square = bridge(jnp.square)
    gradient = run(grad(lambda x: tf.gather(square(x), [1, 1])))(f64([1.0, 2.0]))
    assert gradient.numpy().tolist() == [0.0, 8.0]


@everywhere
def test_complex_derivatives_follow_tensorflow(bridge, run):
    z = tf.constant(3 + 4j)
    assert_allclose(run(grad(bridge(lambda z: jnp.abs(z) ** 2)))(z), 6 + 8j)
    ours, native = bridge(lambda z: z**2 * z.conj()), lambda z: z * z * tf.math.conj(z)
    for mode in (forward, lambda fn: grad(grad(fn))):
        assert_allclose(run(mode(ours))(z), mode(native)(z))


@everywhere
def test_an_unused_output_with_an_infinite_slope_adds_nothing(bridge, run):
    pair = bridge(lambda x: (2 * x, jnp.sqrt(x)))
    assert run(grad(lambda x: pair(x)[0]))(f64(0.0)) == 2.0


@pytest.mark.parametrize("run", [same, function])
def test_an_unused_output_or_input_adds_nothing_at_second_order(run):
    pair = to_tf(lambda x, c: (x**2 + jnp.sqrt(c), jnp.sqrt(x)))
    first = lambda x: pair(x, f64(0.0))[0]
    assert run(grad(grad(first)))(f64(0.0)) == 2.0
    assert run(forward(grad(first)))(f64(0.0)) == 2.0


@everywhere
def test_64_bit_types_survive_with_x64_off(bridge, run):
    with jax.enable_x64(False):
        fn = run(bridge(lambda x, n: ((x + 1e-10) - 1, n + 5)))
        small, large = fn(f64(1.0), tf.constant(2**32, tf.int64))
    assert_allclose(small, 1e-10, rtol=1e-6)
    assert int(large) == 4294967301


@everywhere
def test_nested_arguments_variables_and_static_values(bridge, run):
    def fn(tree, mode, *, power):
        assert mode == "scale"
        a, (b, n) = tree["a"], tree["rest"]
        return {"y": (a**power * b * n, None), "large": a > 1, "count": n + 1}

    holder = tf.Module()  # it wraps the containers in classes of its own
    a, b = tf.Variable(f64([1.0, 2.0])), tf.Variable(f64(3.0))
    holder.tree = {"a": a, "rest": (b, np.int32(2))}
    bridged = bridge(lambda tree: fn(tree, "scale", power=2))

    def step():
        with tf.GradientTape() as tape:
            out = bridged(holder.tree)
        return out, tape.gradient(out["y"][0], [a, b])

    out, (by_a, by_b) = run(step)()
    assert out["y"][1] is None
    assert out["large"].numpy().tolist() == [False, True]
    assert out["count"] == 3
    assert (by_a.numpy().tolist(), by_b) == ([12.0, 24.0], 10.0)
    assert to_tf(fn)(holder.tree, "scale", power=3)["y"][0].numpy().tolist() == [6, 48]


def test_an_input_assigned_before_the_backward_pass_keeps_its_gradient():
    x, c = tf.Variable(f64([2.0] * 64)), np.ones(64)
    with tf.GradientTape() as tape:
        y = to_tf(lambda x, c: c * x**3)(x, c)
    x.assign_add(tf.ones_like(x))
    c[:] = 5.0
    assert_allclose(tape.gradient(y, x), 12.0)


def test_a_result_changed_as_a_variable_leaves_the_gradient_right():
    x = tf.Variable(f64([0.0] * 64))
    with tf.GradientTape() as tape:
        y = to_tf(jnp.exp)(x)
    tf.Variable(y).assign_add(2 * y)
    assert_allclose(tape.gradient(y, x), 1.0)


@everywhere
def test_a_solution_arrives_with_tensors(bridge, run):
    solution = run(bridge(cubic))(f64(10.0))
    assert isinstance(solution, iad.Solution)
    assert solution.ok.dtype == tf.bool
    assert solution.ok
    assert_allclose(solution.value, 2.0)
    assert solution.result.name == "success"


@pytest.mark.parametrize("portable", [False, True])
def test_an_unknown_batch_size_traces_once(portable):
    cube = to_tf(jax.vmap(lambda p, s: s * p**3), portable=portable)

    @function(input_signature=[tf.TensorSpec([None, 2], tf.float64)])
    def derivatives(p):
        fn = lambda p: cube(p, tf.ones_like(p))
        assert fn(p).shape.as_list() == [None, 2]
        return fn(p), grad(fn)(p), forward(fn)(p), grad(grad(fn))(p)

    for n in (1, 3):
        found = np.array(derivatives(tf.fill([n, 2], f64(3.0))))
        expected = np.array([27.0, 27.0, 27.0, 18.0])
        assert_allclose(found, np.tile(expected[:, None, None], (1, n, 2)))


@pytest.mark.parametrize("portable", [False, True])
def test_jacobian_with_an_unknown_size(portable):
    spec = [tf.TensorSpec([None], tf.float64)]
    fn = function(jacobian(to_tf(mixing, portable=portable)), input_signature=spec)
    for x in (np.array([1.0, 2.0]), np.array([0.5, -1.0, 2.0])):
        assert_allclose(fn(x), jax.jacfwd(mixing)(x))


def test_a_function_that_needs_an_unknown_size_as_a_number():
    def fn(x):
        return jnp.stack([x[i] * (i + 1) for i in range(len(x))]), x.sum(0)

    spec = [tf.TensorSpec([None, 2], tf.float64)]
    bridged = function(to_tf(fn), input_signature=spec)
    shapes = [y.shape.as_list() for y in bridged.get_concrete_function().outputs]
    assert shapes == [[None, 2], [2]]
    gradient = grad(lambda x: bridged(x)[0])(f64(np.ones((3, 2))))
    assert gradient.numpy().tolist() == [[1, 1], [2, 2], [3, 3]]
    with pytest.raises(ValueError, match="Fix the size"):
        function(to_tf(fn, portable=True)).get_concrete_function(*spec)


@pytest.mark.parametrize("setting", ["eager", "tape in graph", "graph in tape"])
def test_forward_and_backward_run_the_solver_once(setting):
    bridge, run = SETTINGS[setting]
    calls = []

    def solve(y0, args):
        calls.append(0)
        return np.asarray(args[0] * args[1] + args[2])

    @bridge
    def root(*args):
        fn = lambda y, args: y**3 - (args[0] * args[1] + args[2]) ** 3
        return iad.root_find(fn, 1.0, args, solver=iad.External(solve, host=True)).value

    gradient = run(grad(lambda x: root(x[0], x[1], x[2])))(f64([2.0, 3.0, 1.0]))
    assert_allclose(gradient, [3.0, 2.0, 1.0])
    assert len(calls) == 1


def test_gradients_are_right_after_the_residuals_have_been_dropped():
    fn, x = function(to_tf(jnp.sin)), tf.Variable(f64(0.0))
    with tf.GradientTape(persistent=True) as tape:
        total = sum(fn(x + k) for k in range(100))
    for _ in range(2):
        assert_allclose(tape.gradient(total, x), np.cos(np.arange(100)).sum())


def test_a_discarded_graph_is_freed():
    fn = function(grad(to_tf(jnp.sin)))
    graph = weakref.ref(fn.get_concrete_function(f64(1.0)).graph)
    del fn
    gc.collect()
    assert graph() is None


@pytest.mark.parametrize("setting", ["eager", "tape in graph", "graph in tape"])
def test_a_failed_solve_raises_its_message_and_the_next_works(setting):
    bridge, run = SETTINGS[setting]
    root = bridge(
        lambda p: iad.root_find(lambda x, p: x**2 - p, 0.7, p, solver=iad.Newton()).value
    )
    slope = run(grad(root))
    with pytest.raises((RuntimeError, tf.errors.OpError), match="not converge") as error:
        slope(f64(-1.0))
    text = str(error.value)
    assert "XlaRuntimeError" not in text
    assert len(text) < (400 if setting == "eager" else 2000), text
    assert_allclose(slope(f64(4.0)), 0.25)


def test_a_function_without_a_derivative_evaluates_under_a_tape():
    x, host = f64(0.0), to_tf(lambda x: jax.pure_callback(np.exp, x, x))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = host(x)
    assert y == 1.0
    with pytest.raises(ValueError, match="JVP"):
        tape.gradient(y, x)


@pytest.mark.parametrize("run", [same, function])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.ragged.constant([[1.0], []]), "ragged"),
        (lambda: tf.sparse.eye(2), "sparse"),
        (lambda: tf.constant("text"), "dtype string"),
    ],
)
def test_a_tensor_that_cannot_cross_is_named(run, make, message):
    with pytest.raises(TypeError, match=message):
        run(to_tf(lambda x: x))(make())


def test_an_unknown_rank_is_refused():
    with pytest.raises(ValueError, match="unknown rank"):
        function(to_tf(jnp.sin)).get_concrete_function(tf.TensorSpec(None))


def test_jit_compile_asks_for_portable():
    with pytest.raises(ValueError, match="portable=True"):
        tf.function(to_tf(jnp.sin), jit_compile=True)(f64(1.0))
