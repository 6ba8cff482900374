"""What the adapter assumes of TensorFlow's private parts."""

import jax
import numpy as np
import tensorflow as tf

from implicit_ad.adapters.tensorflow import _unstable
from tests.adapters.tensorflow.tapes import function, grad


def test_tapes_and_accumulators_take_recorded_rules():
    x, other = tf.constant(1.0), tf.constant([1.0])
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, x) as accumulator:
        tape.watch(x)
        assert _unstable.is_taped(x) and _unstable.has_tangent(x)
        assert not _unstable.is_taped(other) and not _unstable.has_tangent(other)
        with _unstable.stop_recording():
            y = 100 * x
        _unstable.record_operation("Op", [y], [x], lambda g: [2 * g], lambda t: [3 * t])
    assert (tape.gradient(y, x), accumulator.jvp(y)) == (2.0, 3.0)


def test_a_batching_rule_replaces_its_operation():
    def member(x):
        y = tf.sin(x)
        _unstable.set_batching_rule(y.op, lambda xs, stacked: [xs[0] + sum(stacked)])
        return y

    assert tf.vectorized_map(member, tf.range(2.0)).numpy().tolist() == [1.0, 2.0]


def test_the_kind_of_graph_is_known_while_tracing():
    def modes():
        with _unstable.eager_recording():
            eager = tf.executing_eagerly()
        return _unstable.compiling(), eager

    assert np.array(function(modes)()).tolist() == [False, True]
    assert np.array(function(modes, jit_compile=True)()).tolist() == [True, True]


def test_recording_can_resume_inside_stop_recording():
    with _unstable.stop_recording():
        with _unstable.eager_recording():
            assert grad(tf.square)(tf.constant(3.0)) == 6.0
        assert grad(tf.square)(tf.constant(3.0)) is None


def test_tensorflow_runs_the_modules_that_jax_exports():
    module = jax.export.export(jax.jit(lambda x: 2 * x))(np.float32(0))
    (y,) = _unstable.call_module(
        [tf.constant(4.0)],
        version=module.calling_convention_version,
        module=module.mlir_module_serialized,
        Tout=[tf.float32],
        Sout=[[]],
        platforms=["CPU"],
    )
    assert y == 8.0
