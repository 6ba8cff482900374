"""Finding what would make a TensorFlow function silently wrong inside JAX.

TensorFlow gives the gradient `None` both where a result does not depend on an input and
where it cannot tell how it does. JAX must get zero for the one and an error for the
other. JAX also repeats calls at will, so a function must not be random.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from ..._bridge import Indices, Native
from ._leaks import HOST_OPS, lost_derivative
from ._tensors import inexact, nudged

_BLOCKED = "ImplicitAdBlocked"
_DRAWS = re.compile(
    r"Random(?!Dataset).*|.*TruncatedNormal|Multinomial|Stateful(Uni|Sta|Ran).*|Rng.*"
)


class Impure(ValueError):
    """The function gives different results for the same arguments."""


class NoGradient(TypeError):
    """The function cannot be differentiated, for the given reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The TensorFlow function has no gradient: {reason}. Give it one with "
            "tf.custom_gradient, or put jax.lax.stop_gradient on its arguments."
        )


@tf.RegisterGradient(_BLOCKED)
def _refuse(op: tf.Operation, *cotangents: Any) -> Any:
    raise NoGradient("it goes through tf.numpy_function")


def _differ(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor], loose: bool) -> bool:
    """Whether two results differ; if `loose`, by more than threads reorder a sum."""
    for a, b in zip(map(np.asarray, first), map(np.asarray, second), strict=True):
        if a.shape != b.shape:
            continue  # the bridge reports this in better terms
        rounds = loose and jnp.issubdtype(a.dtype, jnp.inexact)
        tolerance = float(jnp.finfo(a.dtype).eps) ** 0.5 if rounds else 0.0
        a, b = a.astype(complex), b.astype(complex)
        scale = np.max(np.abs(a), where=np.isfinite(a), initial=0.0)
        if not np.allclose(a, b, 0.0, tolerance * scale, equal_nan=True):
            return True
    return False


class Audit:
    """What is known of a function, for one structure of its arguments.

    Args:
        fn: The function.
        inputs: Eager tensors, in its domain.
        outputs: What it returned for them.

    Attributes:
        transparent: Whether TensorFlow's own operations make up the whole function and
            its gradient, so that the gradient can be differentiated in turn.
        single_use: Whether it has a `tf.py_function`, whose tape serves one gradient.
    """

    def __init__(
        self,
        fn: Native,
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
    ) -> None:
        self._fn = fn
        self._sound_at: Any = None
        self._passed: set[int] = set()
        self._specs = [tf.TensorSpec.from_tensor(x) for x in inputs]
        try:
            graph = self._trace(fn).as_graph_def()
            library = [node for f in graph.library.function for node in f.node_def]
            nodes = [*graph.node, *library]
        except Exception:  # it needs values: `.numpy()`, or a branch in Python
            library = nodes = []
        ops = {node.op for node in nodes}
        self._calls_host = bool(ops & HOST_OPS)
        self._opaque = not nodes or any(node.op in HOST_OPS for node in library)
        custom = any("_gradient_op_type" in node.attr for node in nodes)
        self.single_use = "EagerPyFunc" in ops
        self.transparent = not (self._opaque or custom or self.single_use)
        # Keras draws from stateless operations, with a seed variable that it advances.
        seeded = "AssignVariableOp" in ops and any("StatelessRandom" in op for op in ops)
        draws = seeded or any(map(_DRAWS.fullmatch, ops))
        if draws or _differ(outputs, fn(_detach(inputs)), loose=True):
            raise Impure(
                "The TensorFlow function is random or changes from call to call, as with "
                "dropout, so its value and its gradient would not match. Draw the mask "
                "or noise outside and pass it in, or use a stateless operation."
            )

    def _trace(self, fn: Native) -> tf.Graph:
        def body(*inputs: tf.Tensor) -> list[Any]:
            overrides = dict.fromkeys(HOST_OPS, _BLOCKED)
            with tf.compat.v1.get_default_graph().gradient_override_map(overrides):
                return fn(inputs)

        staged = tf.function(body, autograph=False)
        return staged.get_concrete_function(*self._specs).graph

    def require_gradient(self, inputs: Sequence[tf.Tensor], wrt: Indices) -> None:
        """Raise if the tape's gradient for the inputs `wrt` would miss a dependence."""
        for i in set(wrt) - self._passed:
            self._require_connection(inputs, i)
            self._passed.add(i)
        if not (wrt and (self._opaque or self.single_use)):
            return
        # What Python does with values may differ at each point. A Jacobian repeats one.
        point = wrt, [np.asarray(x).tobytes() for x in inputs]
        if point != self._sound_at:
            if reason := lost_derivative(self._fn, _detach(inputs), wrt):
                raise NoGradient(reason)
            self._sound_at = point

    def _require_connection(self, inputs: Sequence[tf.Tensor], i: int) -> None:
        if self._calls_host:
            self._trace(lambda xs: tf.gradients(inexact(self._fn(xs)), xs[i]))
        inputs = _detach(inputs)
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inexact(inputs))
            outputs = inexact(self._fn(inputs))
        if outputs and not _connected(tape, outputs, inputs[i]):
            # Where the whole graph is in view, a function with a gradient for another
            # input stops this one's on purpose.
            others = [] if self._opaque else inexact(inputs)
            on_purpose = any(_connected(tape, outputs, x, False) for x in others)
            if not on_purpose and self._depends(inputs, i, outputs):
                raise NoGradient(
                    "its result depends on an argument for which TensorFlow's gradient "
                    "is None, as after .numpy(), rounding or a cast to integers"
                )

    def _depends(self, inputs: list[tf.Tensor], i: int, outputs: list[tf.Tensor]) -> bool:
        moved = list(inputs)
        # A long step shows a staircase. In Python it might take another branch.
        moved[i] = nudged(inputs[i], 1) if self._opaque else inputs[i] * -3.3 - 7.7
        try:
            return _differ(outputs, inexact(self._fn(moved)), loose=False)
        except Exception:  # only a value that it reads can leave its domain
            return True


def _detach(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.stop_gradient(x) for x in tensors]


def _connected(tape: Any, outputs: list[Any], x: tf.Tensor, strict: bool = True) -> bool:
    try:
        return tape.gradient(outputs, x) is not None
    except LookupError as error:
        if strict:
            raise NoGradient(str(error).splitlines()[0].rstrip(".")) from None
        return False
