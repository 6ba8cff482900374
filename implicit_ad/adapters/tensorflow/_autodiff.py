"""A `Call` as one TensorFlow operation, whose derivatives are again such operations.

TensorFlow asks for derivatives in four ways. A `GradientTape` and a `ForwardAccumulator`
take the functions given to `record_operation`. The gradient of a whole `tf.function`
and of a loop takes the graph's gradient. `tape.jacobian` takes a batching rule.
`tf.custom_gradient` covers only some of these, and is silently zero in others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._bridge import Indices, run_and_save
from ..._compile.trees import replace
from . import _host, _portable
from ._call import Call
from ._tensors import is_zero
from ._unstable import (
    has_tangent,
    is_taped,
    record_operation,
    set_batching_rule,
    stop_recording,
)

# Given `wrt` and `used`, a cheaper body for the vjp, and the tensors it takes besides.
Shortcut = Callable[[Indices, Indices], tuple[Callable[..., Any], list[tf.Tensor]]]


def apply(
    call: Call,
    inputs: Sequence[tf.Tensor],
    body: Callable[..., Any] | None = None,
    extra: Sequence[tf.Tensor] = (),
) -> list[tf.Tensor]:
    """Run `call`, differentiably to any order.

    Args:
        call: What to compute.
        inputs: Its inputs.
        body: Computes the same from the arrays of `inputs` and `extra`, if given.
        extra: Tensors that get no derivative.
    """
    if not call.out_specs:
        return []
    inexact = [i for i, spec in enumerate(call.specs) if spec.inexact]
    taped = tuple(i for i in inexact if is_taped(inputs[i]))
    pushed = tuple(i for i in inexact if has_tangent(inputs[i]))
    shortcut = None
    if call.portable:
        outputs = _run_portable(call, inputs)
    elif tf.executing_eagerly():
        outputs, shortcut = _run_eagerly(call, inputs, body, taped)
    else:
        outputs, shortcut = _run_in_graph(call, [*inputs, *extra], body)
    if taped or pushed:
        backward = lambda *cts: _backward(call, inputs, taped, cts, shortcut)
        forward = lambda *tangents: _forward(call, inputs, pushed, tangents)
        record_operation("ImplicitAd", outputs, list(inputs), backward, forward)
    return outputs


def _run_eagerly(
    call: Call, inputs: Sequence[tf.Tensor], body: Callable | None, taped: Indices
) -> tuple[list[tf.Tensor], Shortcut | None]:
    arrays = [np.asarray(x) for x in inputs]
    saved = None
    if body is None:
        results, saved = run_and_save(call.program, arrays, taped)
    else:
        results = body(*arrays)

    def shortcut(wrt: Indices, used: Indices) -> tuple[Callable, list[tf.Tensor]]:
        return lambda *arrays: _host.pull_back(call.program, saved, wrt, used, arrays), []

    return [tf.convert_to_tensor(np.asarray(y)) for y in results], shortcut


def _run_in_graph(
    call: Call, operands: list[tf.Tensor], body: Callable | None
) -> tuple[list[tf.Tensor], Shortcut | None]:
    n, m = len(call.specs), len(call.out_specs)
    forward = _host.Forward(call.program)

    def shortcut(op: tf.Operation) -> Shortcut | None:
        if body is not None:
            return None
        return lambda wrt, used: (forward.backward(wrt, used), [op.outputs[m]])

    def gradient(op: tf.Operation, cotangents: Sequence[Any]) -> list[Any]:
        # `op` may be a copy of the original, in another graph.
        gradients = _backward(call, op.inputs[:n], None, cotangents[:m], shortcut(op))
        return gradients + [None] * (len(op.inputs) - n)

    with stop_recording():
        op = _host.graph_op(call, body or forward, operands, gradient)
    set_batching_rule(op, lambda xs, stacked: _batch(call, xs[:n], stacked[:n]))
    return op.outputs[:m], shortcut(op)


def _run_portable(call: Call, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    with stop_recording():
        outputs, kept = _portable.run(call, inputs)
        if tf.executing_eagerly():
            return outputs

        def batch(operands: list[tf.Tensor], flags: list[bool]) -> list[tf.Tensor]:
            # An input that the module does not read may hold anything.
            blank = [_blank(spec) for spec in call.specs]
            stacked = replace([False] * len(blank), kept, flags)
            return _batch(call, replace(blank, kept, operands), stacked)

        set_batching_rule(outputs[0].op, batch)
        backward = lambda inputs, cotangents: _backward(call, inputs, None, cotangents)
        return _portable.with_gradient(outputs, inputs, backward)


def _blank(spec: Any) -> tf.Tensor:
    return tf.zeros([n if isinstance(n, int) else 1 for n in spec.shape], spec.dtype)


def _backward(
    call: Call,
    inputs: Sequence[tf.Tensor],
    wrt: Indices | None,
    cotangents: Sequence[Any],
    shortcut: Shortcut | None = None,
) -> list[Any]:
    """The gradients of the inputs `wrt`, or of all that can have one."""
    if wrt is None:
        wrt = tuple(i for i, spec in enumerate(call.specs) if spec.inexact)
    given = {
        i: tf.convert_to_tensor(ct)
        for i, ct in enumerate(cotangents)
        if ct is not None and call.out_specs[i].inexact
    }
    if len(given) > 1:
        # TensorFlow fills in zeros for an unused output. Leaving them out keeps that
        # output's infinite slope from making NaN, at every order.
        live = lambda ct: is_taped(ct) or has_tangent(ct) or not is_zero(ct)
        given = {i: ct for i, ct in given.items() if live(ct)} or given
    nothing = [None] * len(inputs)
    if not wrt or not given:
        return nothing
    used = tuple(given)
    body, extra = shortcut(wrt, used) if shortcut else (None, [])
    gradients = apply(call.vjp(wrt, used), [*inputs, *given.values()], body, extra)
    return replace(nothing, wrt, gradients)


def _forward(
    call: Call, inputs: Sequence[tf.Tensor], wrt: Indices, tangents: Sequence[Any]
) -> list[Any]:
    chosen = [tf.convert_to_tensor(tangents[i]) for i in wrt]
    pushed = iter(apply(call.jvp(wrt), [*inputs, *chosen]))
    return [next(pushed) if spec.inexact else None for spec in call.out_specs]


def _batch(call: Call, inputs: list[tf.Tensor], stacked: list[bool]) -> list[tf.Tensor]:
    sizes = [x.shape[0] for x, flag in zip(inputs, stacked, strict=True) if flag]
    size = next((n for n in sizes if n is not None), None)
    return apply(call.vmap(stacked, size), inputs)
