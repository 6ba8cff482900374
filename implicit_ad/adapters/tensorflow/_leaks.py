"""Finding a value that leaves TensorFlow, as by `.numpy()`, and then comes back.

To the tape it is a constant, so that part of the derivative would be lost. It shows as
an operand that no operation made, and that moves when the function's argument does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..._bridge import Native
from ..._compile.trees import replace
from ._tensors import inexact, nudged
from ._unstable import eager_recording, is_taped, observing


class _Operation(NamedTuple):
    kind: str
    constants: list[np.ndarray]
    results: list[tf.Tensor]


class _Run:
    """One eager call, with a tape that follows the result of every operation."""

    def __init__(self, fn: Native, inputs: Sequence[tf.Tensor]) -> None:
        self.operations: list[_Operation] = []
        self._tape = tf.GradientTape(watch_accessed_variables=False)
        with self._tape, observing(self._note):
            self._tape.watch(inexact(inputs))
            # An output may itself be a constant, so each passes through an operation.
            self._outputs = [-y for y in inexact(fn(inputs))]

    def _note(self, kind: str, operands: Sequence, results: Sequence) -> None:
        if kind == "Identity":  # how `tf.custom_gradient` takes over a value
            return
        if kind == "StopGradient":
            operands = ()
        with eager_recording():  # some operations run with the tape stopped
            constants = [np.asarray(x) for x in inexact(operands) if not is_taped(x)]
            self._tape.watch(inexact(results))
        self.operations.append(_Operation(kind, constants, inexact(results)))

    def reaches(self, tensors: list[tf.Tensor]) -> bool:
        """Whether the outputs' gradient gets back to any of `tensors`."""
        return any(g is not None for g in self._tape.gradient(self._outputs, tensors))


def leaks(fn: Native, inputs: Sequence[tf.Tensor], i: int) -> bool:
    """Whether the gradient of `fn` meets a constant that depends on input `i`."""
    # Two steps, since a branch in Python may choose another constant after one.
    moved = [replace(inputs, [i], [nudged(inputs[i], steps)]) for steps in range(3)]
    try:
        runs = [_Run(fn, point) for point in moved]
    except Exception:  # the steps left its domain
        return False
    suspects = []
    for first, second, third in zip(*[run.operations for run in runs], strict=False):
        if not first.kind == second.kind == third.kind:
            break
        if _moved(first, second) and _moved(second, third):
            suspects += first.results
    return bool(suspects) and runs[0].reaches(suspects)


def _moved(before: _Operation, after: _Operation) -> bool:
    pairs = zip(before.constants, after.constants, strict=False)
    return any(a.shape == b.shape and a.tobytes() != b.tobytes() for a, b in pairs)
