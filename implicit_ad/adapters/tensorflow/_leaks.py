"""Finding a value that leaves TensorFlow, as by `.numpy()`, and then comes back.

To the tape it is a constant, so that part of the derivative would be lost. It shows as
an operand that no operation made, and that moves when the function's argument does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..._bridge import Indices, Native
from ..._compile.trees import replace
from ._tensors import inexact
from ._unstable import (
    eager_recording,
    functions_inlined,
    is_taped,
    observing,
    operations_in,
)

HOST_OPS = {"PyFunc", "PyFuncStateless"}
# The first is long enough to show in single precision. The others are for a point near a
# branch, a jump or the edge of the domain, or an argument in small units.
_STEPS = [2.0**-n for n in range(12, 72, 10)]
_LEAKS = (
    "part of its result comes from an argument by way of .numpy(), float() or "
    "tf.numpy_function, and not through tf.stop_gradient"
)
_ISOLATED = (
    "it reads values in Python, and fails or takes another branch at every point beside "
    "this one, so part of its derivative may be lost. tf.where needs no such branch"
)


class _Operation(NamedTuple):
    kind: str
    constants: list[np.ndarray]
    results: list[tf.Tensor]


class _Run:
    """One eager call, with a tape that follows the result of every operation."""

    def __init__(self, fn: Native, inputs: Sequence[tf.Tensor]) -> None:
        self.operations: list[_Operation] = []
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with self._tape, functions_inlined(), observing(self._note):
            self._tape.watch(inexact(inputs))
            # An output may itself be a constant, so each passes through an operation.
            self._outputs = [-y for y in inexact(fn(inputs))]

    def _note(self, kind: str, operands: Sequence, results: Sequence) -> None:
        if kind == "Identity":  # how `tf.custom_gradient` takes over a value
            return
        if kind == "StopGradient":
            operands = ()
        # A concrete function cannot be inlined, and may give any operand to NumPy.
        opaque = not HOST_OPS.isdisjoint(operations_in(kind))
        with eager_recording():  # some operations run with the tape stopped
            unseen = [x for x in inexact(operands) if opaque or not is_taped(x)]
            self._tape.watch(inexact(results))
        constants = [*map(np.asarray, unseen)]
        self.operations.append(_Operation(kind, constants, inexact(results)))

    def is_like(self, other: "_Run") -> bool:
        """Whether both took the same branches."""
        return self._outline() == other._outline()

    def _outline(self) -> list[tuple]:
        return [(x.kind, *(c.shape for c in x.constants)) for x in self.operations]

    def depends_on(self, operations: list[_Operation]) -> bool:
        """Whether the outputs' gradient gets back to any of `operations`."""
        if not (results := [y for x in operations for y in x.results]):
            return False
        # The body of a `tf.py_function` has a tape of its own, where this one cannot see.
        if any(x.kind == "EagerPyFunc" for x in self.operations):
            return True
        return any(g is not None for g in self._tape.gradient(self._outputs, results))


def lost_derivative(fn: Native, inputs: Sequence[tf.Tensor], wrt: Indices) -> str | None:
    """Why the gradient of `fn` in the inputs `wrt` is not to be trusted at this point.

    A constant that stands still for a step to either side has no derivative. One that
    moves at each of two steps has. One that moves once may have jumped, as after a branch
    in Python, and shorter steps tell.
    """
    here, compared = _Run(fn, inputs), False
    if not any(x.constants for x in here.operations):
        return None

    def beside(step: float, count: int) -> _Run | None:
        try:
            moved = [_moved(inputs[i], step, count, seed=i) for i in wrt]
            run = _Run(fn, replace(inputs, wrt, moved))
        except Exception:  # outside of its domain
            return None
        return run if run.is_like(here) else None

    for step in _STEPS:
        for side in (1, -1):
            if (near := beside(step, side)) is None:
                continue
            if not here.depends_on(_moving(here, near)):
                return None
            if (far := beside(step, 2 * side)) is None:
                continue
            if here.depends_on(_moving(here, near, far)):
                return _LEAKS
            compared = True
    if compared or not here.depends_on([x for x in here.operations if x.constants]):
        return None
    return _ISOLATED


def _moved(x: tf.Tensor, step: float, count: int, seed: int) -> tf.Tensor:
    """`x` after `count` steps, each of which moves every entry in the same sense."""
    values = np.asarray(x)
    least = 8 * float(np.spacing(np.ones((), values.real.dtype)))
    sizes = step + max(step, least) * np.abs(values).astype(float)
    shares = np.random.default_rng(seed).uniform(0.5, 1, (2, *values.shape))
    direction = shares[0] + 1j * shares[1] if x.dtype.is_complex else shares[0]
    return tf.constant(np.asarray(values + count * sizes * direction, values.dtype))


def _moving(*runs: _Run) -> list[_Operation]:
    """The first run's operations with a constant entry that moves at each run."""

    def moves(constants: Sequence[np.ndarray]) -> bool:
        before, after = np.stack(constants[:-1]), np.stack(constants[1:])
        differ = (before != after) & ((before == before) | (after == after))  # not NaN
        return bool(differ.all(0).any())

    return [
        same[0]
        for same in zip(*(run.operations for run in runs), strict=True)
        if any(map(moves, zip(*(x.constants for x in same), strict=True)))
    ]
