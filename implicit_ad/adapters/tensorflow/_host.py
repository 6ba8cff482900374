"""Running a program in JAX, from eager TensorFlow or from an operation in a graph."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._bridge import Indices, Program, Saved, run_and_save
from ._call import Call, static_shape
from ._unstable import BriefOrigin, compiling

_GRADIENT = "ImplicitAdHostCall"
# Limits on the residuals that wait for a backward pass, which may never come.
_MAX_WAITING = 64
_MAX_WAITING_BYTES = 2**28


def pull_back(
    program: Program,
    saved: Saved | None,
    wrt: Indices,
    used: Indices,
    arrays: Sequence[Any],
) -> list[Any]:
    """The value of `program.vjp(wrt, used)`, from residuals if they serve."""
    n = len(arrays) - len(used)
    inputs, cotangents = arrays[:n], dict(zip(used, arrays[n:], strict=True))
    if len(used) > 1:
        # Across a `tf.function` an unused output's cotangent arrives as plain zeros,
        # and zero times that output's infinite slope would be NaN.
        cotangents = {i: ct for i, ct in cotangents.items() if ct.any()} or cotangents
    used, values = tuple(cotangents), list(cotangents.values())
    if saved is None or not set(wrt).issubset(saved.wrt):
        return program.vjp(wrt, used)(*inputs, *values)
    gradients = saved.backward(inputs, used, values)
    return [gradients[i] for i in wrt]


class _Cloakroom:
    """Holds residuals while the graph passes on only a ticket for them.

    A backward pass whose residuals have gone runs the function again.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[int, tuple[Saved, int]] = OrderedDict()
        self._bytes = 0
        self._tickets = itertools.count(1)
        self._lock = threading.RLock()

    def deposit(self, saved: Saved | None) -> np.int64:
        if saved is None:
            return np.int64(0)
        size = sum(x.nbytes for x in saved.residuals)
        with self._lock:
            while self._waiting and (
                len(self._waiting) >= _MAX_WAITING or self._bytes > _MAX_WAITING_BYTES
            ):
                self.collect(next(iter(self._waiting)))
            ticket = next(self._tickets)
            self._waiting[ticket] = saved, size
            self._bytes += size
        return np.int64(ticket)

    def collect(self, ticket: Any) -> Saved | None:
        with self._lock:
            saved, size = self._waiting.pop(int(ticket), (None, 0))
            self._bytes -= size
        return saved


_cloakroom = _Cloakroom()


class Forward:
    """The body of a graph's forward operation. Its last result is a ticket.

    Attributes:
        wrt: The inputs to keep residuals for. A tape outside a `tf.function` builds its
            gradient after the trace, so this grows when a gradient is built.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.wrt: Indices = ()

    def __call__(self, *arrays: Any) -> list[Any]:
        outputs, saved = run_and_save(self._program, arrays, self.wrt)
        return [*outputs, _cloakroom.deposit(saved)]

    def backward(self, wrt: Indices, used: Indices) -> Callable[..., list[Any]]:
        """The body of the backward operation. Its last argument is the ticket."""
        self.wrt = tuple(sorted({*self.wrt, *wrt}))
        return lambda *arrays: pull_back(
            self._program, _cloakroom.collect(arrays[-1]), wrt, used, arrays[:-1]
        )


# One entry for each operation that is running. JAX may call back on any thread, so this
# cannot be thread-local.
_running: list[None] = []


def graph_is_waiting() -> bool:
    """Whether an operation of some graph is running JAX at this moment."""
    return bool(_running)


class _Kernel:
    """The Python side of one operation. Its graph keeps it alive."""

    def __init__(self, call: Call, body: Callable[..., Any], gradient: Callable) -> None:
        self._body, self.gradient = body, gradient
        self._shapes = list(map(static_shape, call.out_specs))

    def run(self, *arrays: Any) -> list[np.ndarray]:
        _running.append(None)
        try:
            outputs = [np.asarray(y) for y in self._body(*arrays)]
        except RuntimeError as error:
            # TensorFlow prints the traceback of what a callback raises, so keep it short.
            raise RuntimeError(str(error)) from None
        finally:
            _running.pop()
        for y, shape in zip(outputs, self._shapes, strict=False):
            if any(n not in (None, m) for n, m in zip(shape, y.shape, strict=True)):
                raise ValueError(
                    f"A result has shape {y.shape}, but tracing with unknown sizes gave "
                    f"{shape}. Fix the sizes in the input_signature."
                )
        return outputs


_kernels: weakref.WeakValueDictionary[bytes, _Kernel] = weakref.WeakValueDictionary()


@tf.RegisterGradient(_GRADIENT)
def _gradient(op: tf.Operation | None, *cotangents: Any) -> Any:
    if op is None:  # how `tf.saved_model.save` asks
        raise ValueError("Only a function from to_tf(..., portable=True) can be saved.")
    return _kernels[op.get_attr("token")].gradient(op, cotangents)


def graph_op(
    call: Call,
    body: Callable[..., Any],
    inputs: Sequence[tf.Tensor],
    gradient: Callable[[tf.Operation, Sequence[Any]], Any],
) -> tf.Operation:
    """Add an operation that runs `body`, and has `gradient` as its graph gradient."""
    if compiling():
        raise ValueError(
            "jit_compile=True cannot call back into JAX. Use to_tf(..., portable=True), "
            "which puts the function into the graph, or turn jit_compile off."
        )
    kernel = _Kernel(call, body, gradient)
    dtypes = [tf.as_dtype(spec.dtype) for spec in call.out_specs]
    shapes = list(map(static_shape, call.out_specs))
    if isinstance(body, Forward):
        dtypes, shapes = [*dtypes, tf.int64], [*shapes, []]
    graph = tf.compat.v1.get_default_graph()
    with graph.gradient_override_map({"PyFuncStateless": _GRADIENT}), BriefOrigin():
        outputs = tf.numpy_function(kernel.run, inputs, dtypes, stateful=False)
    for y, shape in zip(outputs, shapes, strict=True):
        y.set_shape(shape)
    _kernels[outputs[0].op.get_attr("token")] = kernel
    return outputs[0].op
