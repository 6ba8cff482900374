"""Every use of a private part of TensorFlow."""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import call_module
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.context import context, eager_mode
from tensorflow.python.eager.forwardprop_util import pack_tangents, push_forwardprop_state
from tensorflow.python.eager.polymorphic_function import eager_function_run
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
    "functions_inlined",
    "has_tangent",
    "is_taped",
    "observing",
    "operations_in",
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


class _Inlining:
    """In place of TensorFlow's flag, which is for the whole process, while any thread is
    within `functions_inlined`. It is true on those threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.threads: list[int] = []
        self.elsewhere: Any = False

    def __bool__(self) -> bool:
        return threading.get_ident() in self.threads or bool(self.elsewhere)


_inlining = _Inlining()


@contextlib.contextmanager
def functions_inlined() -> Iterator[None]:
    """Have this thread run each `tf.function` as plain Python."""
    flags = eager_function_run
    with _inlining.lock:
        if flags.RUN_FUNCTIONS_EAGERLY is not _inlining:
            _inlining.elsewhere = flags.RUN_FUNCTIONS_EAGERLY
            flags.RUN_FUNCTIONS_EAGERLY = _inlining
        _inlining.threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _inlining.lock:
            _inlining.threads.remove(threading.get_ident())
            if not _inlining.threads and flags.RUN_FUNCTIONS_EAGERLY is _inlining:
                flags.RUN_FUNCTIONS_EAGERLY = _inlining.elsewhere


def operations_in(name: str) -> set[str]:
    """The kinds of operation, at any depth, in any graph function of that name."""
    if not context().has_function(name):
        return set()
    nodes = context().get_function_def(name).node_def
    values = [value for node in nodes for value in node.attr.values()]
    called = {f.name for x in values for f in (x.func, *x.list.func)} - {""}
    return {node.op for node in nodes}.union(*map(operations_in, called))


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
