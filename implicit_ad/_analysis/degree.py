"""The degree of a function as a polynomial, from its jaxpr."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._compile.jaxprs import interpret, scan_counts
from .._compile.tracing import Traced
from .._compile.unstable import Literal

_LINEAR = """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum
    dynamic_slice dynamic_update_slice gather neg pad reduce_sum reshape rev scatter
    scatter-add select_n slice split squeeze stack sub tile transpose unstack"""
_PRODUCTS = "bcoo_dot_general", "conv_general_dilated", "dot_general", "mul"


def degree(fn: Traced) -> float:
    """That of the first output in the last input. It is infinite if it cannot be told."""
    return _degrees(fn.program.jaxpr, [0] * len(fn.consts) + [1])[0]


def _degrees(jaxpr: Any, inputs: list) -> list:
    return interpret(jaxpr, inputs, lambda _, eqn, xs: _equation(eqn, xs), lambda _: 0)


def _equation(eqn: Any, inputs: list) -> list:
    name, highest = eqn.primitive.name, max(inputs, default=0)
    if name == "jit":
        return _degrees(eqn.params["jaxpr"], inputs)
    if name == "scan" and highest:
        return _through_scan(eqn, inputs)
    if name in _LINEAR.split() or (name == "div" and not inputs[1]) or not highest:
        found = highest
    elif name in _PRODUCTS:
        found = sum(inputs)
    else:
        found = highest * _exponent(eqn)
    real = lambda v: jnp.issubdtype(v.aval.dtype, jnp.floating)
    return [(found if real(v) else math.inf) if highest else 0 for v in eqn.outvars]


def _exponent(eqn: Any) -> float:
    name, last = eqn.primitive.name, eqn.invars[-1]
    power = {"square": 2, "integer_pow": eqn.params.get("y")}.get(name)
    if name == "pow" and isinstance(last, Literal) and not np.ndim(last.val):
        power = float(last.val)
    return power if power in (1, 2) else math.inf


def _through_scan(eqn: Any, inputs: list) -> list:
    consts, carried = scan_counts(eqn)
    while True:
        outputs = _degrees(eqn.params["jaxpr"], inputs)
        old = inputs[consts : consts + carried]
        new = [max(pair) for pair in zip(old, outputs, strict=False)]
        new = [x if x <= 2 else math.inf for x in new]
        if new == old:
            return new + outputs[carried:]
        inputs = inputs[:consts] + new + inputs[consts + carried :]
