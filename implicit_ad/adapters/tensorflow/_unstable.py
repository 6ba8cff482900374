"""Every use of a private part of TensorFlow or Keras."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import call_module
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.record import (
    could_possibly_record,
    record_operation,
    should_record_backprop,
    stop_recording,
)
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.parallel_for.pfor import wrap

__all__ = [
    "allow_any_argument",
    "call_module",
    "compiling",
    "eager_mode",
    "has_tangent",
    "is_taped",
    "record_operation",
    "set_batching_rule",
    "stop_recording",
]


def is_taped(tensor: tf.Tensor) -> bool:
    """Whether an active `GradientTape` follows `tensor`."""
    return bool(should_record_backprop([tensor]))


def has_tangent(tensor: tf.Tensor) -> bool:
    """Whether an active `ForwardAccumulator` follows `tensor`."""
    return bool(could_possibly_record() and pack_tangents([tensor]).tangents)


def compiling() -> bool:
    """Whether the graph under construction has `jit_compile=True`."""
    return bool(GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def set_batching_rule(
    op: tf.Operation, rule: Callable[[list[Any], list[bool]], Sequence[tf.Tensor]]
) -> None:
    """Make `tf.vectorized_map` and `tape.jacobian` replace `op` by `rule`.

    `rule(inputs, stacked)` returns the first of the op's outputs, each with a leading
    batch axis. Any others become zeros.
    """

    def converter(batch: Any) -> list[Any]:
        inputs = [x.t for x in batch.inputs]
        outputs = rule(inputs, [x.is_stacked for x in batch.inputs])
        rest = [tf.zeros((), y.dtype) for y in batch.outputs[len(outputs) :]]
        return [wrap(y, True) for y in outputs] + [wrap(y, False) for y in rest]

    op.pfor_converter = converter


def allow_any_argument(layer: Any) -> None:
    """Let a Keras layer take positional arguments that are not tensors."""
    layer._allow_non_tensor_positional_args = True
