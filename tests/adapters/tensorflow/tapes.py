"""TensorFlow's ways to differentiate, as transformations of a function."""

import functools

import tensorflow as tf

f64 = functools.partial(tf.constant, dtype=tf.float64)
function = functools.partial(tf.function, autograph=False)


def grad(fn):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tape.gradient(y, x)

    return gradient


def forward(fn):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = fn(x)
        return accumulator.jvp(y)

    return tangent


def jacobian(fn):
    def matrix(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tape.jacobian(y, x)

    return matrix
