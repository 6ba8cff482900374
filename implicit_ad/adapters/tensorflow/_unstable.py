"""Every use of a private part of TensorFlow."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import call_module
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.forwardprop_util import pack_tangents, push_forwardprop_state
from tensorflow.python.eager.record import (
    could_possibly_record,
    record_operation,
    should_record_backprop,
    stop_recording,
)
from tensorflow.python.framework.op_callbacks import add_op_callback, remove_op_callback
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.parallel_for.pfor import wrap
from tensorflow.python.util.tf_stack import StackTraceFilter

__all__ = [
    "BriefOrigin",
    "call_module",
    "compiling",
    "eager_recording",
    "has_tangent",
    "is_taped",
    "observing",
    "record_operation",
    "set_batching_rule",
    "stop_recording",
]


class BriefOrigin(StackTraceFilter):
    """Within this, an operation remembers only the file that called the adapter.

    When it fails, TensorFlow prints all that it remembers ahead of the cause.
    """

    def get_filtered_filenames(self) -> set[str]:
        libraries = os.path.dirname(__file__), os.path.dirname(tf.__file__)
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        callers = [file for file in files if not file.startswith(libraries)]
        return {*files, *self.parent.get_filtered_filenames()} - set(callers[:1])


def is_taped(tensor: tf.Tensor) -> bool:
    """Whether an active `GradientTape` follows `tensor`."""
    return bool(should_record_backprop([tensor]))


def has_tangent(tensor: tf.Tensor) -> bool:
    """Whether an active `ForwardAccumulator` follows `tensor`."""
    return bool(could_possibly_record() and pack_tangents([tensor]).tangents)


@contextlib.contextmanager
def eager_recording() -> Iterator[None]:
    """Run eagerly and let new tapes record, whatever this thread was doing.

    It may be tracing a graph, be in `stop_recording`, or be finding a tangent for an
    accumulator. In the last two a new tape would silently record nothing.
    """
    stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        with eager_mode(), push_forwardprop_state():
            yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


@contextlib.contextmanager
def observing(observe: Callable[[str, Sequence, Sequence], None]) -> Iterator[None]:
    """Call `observe(kind, operands, results)` after this thread's eager operations."""

    def callback(*args: Any, **names: Any) -> None:
        kind, operands, _, results = args[:4]
        if tf.executing_eagerly():
            observe(kind, operands, results or ())

    add_op_callback(callback)
    try:
        yield
    finally:
        remove_op_callback(callback)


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
