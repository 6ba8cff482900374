"""How the bridge runs and differentiates TensorFlow functions: eagerly, with tapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from ..._bridge import Framework, Indices, Native, Spec
from ..._compile.trees import replace
from ._audit import NoGradient
from ._tensors import describe, probe
from ._unstable import eager_recording


class TensorFlow(Framework):
    """TensorFlow, for one imported function.

    Attributes:
        transparent: Whether every `Audit` of that function found it so.
        single_use: Whether any did.
    """

    name = "TensorFlow"
    # `tf.vectorized_map` traces at every call, and drops custom gradients.
    vectorised = False

    def __init__(self) -> None:
        self.transparent = True
        self.single_use = False

    def describe(self, leaf: Any) -> Spec | None:
        return describe(leaf)

    def run(self, fn: Native, arrays: list[np.ndarray]) -> list[np.ndarray]:
        with eager_recording():
            return [np.asarray(y) for y in fn([tf.convert_to_tensor(x) for x in arrays])]

    def abstract(self, fn: Native, specs: Sequence[Spec]) -> None:
        staged = tf.function(lambda *xs: fn(xs), autograph=False)
        staged.get_concrete_function(*[tf.TensorSpec(*spec) for spec in specs])

    def pullback(
        self, fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices, again: bool
    ) -> Native:
        outputs, pull = _record(fn, inputs, wrt, used)
        if self.single_use:
            _require_first_order(again)
            return lambda cotangents: _record(fn, inputs, wrt, used)[1](cotangents)
        if again and not self.transparent:
            self._transpose(pull, outputs)([probe(inputs[i]) for i in wrt])
        return pull

    def pushforward(
        self, fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices, again: bool
    ) -> Native:
        # A `ForwardAccumulator` would trace a function for every operation that it meets.
        outputs, pull = _record(fn, inputs, wrt, used)
        if self.single_use:
            _require_first_order(again)
            fresh = lambda: self._transpose(_record(fn, inputs, wrt, used)[1], outputs)
            return lambda tangents: fresh()(tangents)
        return self._transpose(pull, outputs)

    def _transpose(self, pull: Native, outputs: Sequence[Any]) -> Native:
        """The transpose of the linear map `pull`, which is its pullback anywhere."""
        probes = list(map(probe, outputs))
        pulled, push = _record(pull, probes, tuple(range(len(probes))), None)
        if self.transparent:
            return push

        def checked(tangents: Sequence[Any]) -> list[Any]:
            pushed = push(tangents)
            _require_adjoint(probes, pushed, pulled, tangents)
            return pushed

        return checked

    def vmap(self, fn: Native, mapped: tuple[bool, ...]) -> Native:
        def loop(inputs: Sequence[Any]) -> list[Any]:
            where = tuple(i for i, flag in enumerate(mapped) if flag)
            members = zip(*[tf.unstack(inputs[i]) for i in where], strict=True)
            results = [fn(replace(inputs, where, member)) for member in members]
            return [tf.stack(ys) for ys in zip(*results, strict=True)]

        return loop


def _record(
    fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices | None
) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
    """The outputs `used`, by default all, and their pullback to the inputs `wrt`."""
    # Fresh tensors keep the inputs apart, even if one was computed from another.
    sources = [tf.identity(inputs[i]) for i in wrt]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = fn(replace(inputs, wrt, sources))
    if used is not None:
        outputs = [outputs[i] for i in used]

    def pull(cotangents: Sequence[Any]) -> list[Any]:
        try:
            gradients = tape.gradient(outputs, sources, list(cotangents))
        except LookupError as error:
            raise NoGradient(str(error).splitlines()[0].rstrip(".")) from None
        return [
            tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)
            for x, gradient in zip(sources, gradients, strict=True)
        ]

    return outputs, pull


def _require_first_order(again: bool) -> None:
    if again:
        raise TypeError(
            "tf.py_function has only a first derivative. Call its body directly: from_tf "
            "already runs the function eagerly."
        )


def _require_adjoint(
    probes: Sequence[Any],
    pushed: Sequence[Any],
    pulled: Sequence[Any],
    tangents: Sequence[Any],
) -> None:
    """Check that <u, J t> = <J' u, t>. It fails if the tape cannot see all of J' u."""

    def products(left: Sequence[Any], right: Sequence[Any]) -> np.ndarray:
        pairs = zip(map(np.asarray, left), map(np.asarray, right), strict=True)
        return np.concatenate([(a.astype(complex).conj() * b).ravel() for a, b in pairs])

    eps = max(float(jnp.finfo(x.dtype.as_numpy_dtype).eps) for x in [*probes, *pulled])
    with np.errstate(invalid="ignore", over="ignore"):
        terms = np.concatenate([products(probes, pushed), -products(pulled, tangents)])
        # The second bound covers terms that are nothing but rounding errors.
        floor = eps**0.75 * np.abs(products(tangents, tangents)).sum() ** 0.5
        mismatch = abs(terms.real.sum()) > eps**0.4 * np.abs(terms).sum() + floor
    if mismatch:
        raise TypeError(
            "The TensorFlow function's custom gradient cannot itself be differentiated, "
            "which forward mode, solvers and second derivatives all need. Write it in "
            "TensorFlow operations."
        )
