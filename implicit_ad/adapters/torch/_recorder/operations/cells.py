"""The gates of recurrent cells, which Torch fuses into one kernel on CUDA.

Each kernel is given the products of the input and of the state with their weights. Its
last result is a workspace for a backward kernel, which has no rule: a gradient taken with
`create_graph=True` does not use it.
"""

import jax.numpy as jnp
from jax import Array, lax

from .arguments import UNUSED, Rule, each, typed


def _biased(gates: Array, bias: Array | None) -> Array:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Array,
    from_state: Array,
    cell: Array,
    input_bias: Array | None = None,
    state_bias: Array | None = None,
) -> tuple[Array, Array, object]:
    gates = _biased(from_input, input_bias) + _biased(from_state, state_bias)
    admit, forget, candidate, emit = jnp.split(gates, 4, -1)
    cell = lax.logistic(forget) * cell + lax.logistic(admit) * jnp.tanh(candidate)
    return lax.logistic(emit) * jnp.tanh(cell), cell, UNUSED


def _gru(
    from_input: Array,
    from_state: Array,
    state: Array,
    input_bias: Array | None = None,
    state_bias: Array | None = None,
) -> tuple[Array, object]:
    x_reset, x_update, x_new = jnp.split(_biased(from_input, input_bias), 3, -1)
    h_reset, h_update, h_new = jnp.split(_biased(from_state, state_bias), 3, -1)
    new = jnp.tanh(x_new + lax.logistic(x_reset + h_reset) * h_new)
    return new + lax.logistic(x_update + h_update) * (state - new), UNUSED


RULES: dict[str, Rule] = each(
    typed, {"_thnn_fused_lstm_cell": _lstm, "_thnn_fused_gru_cell": _gru}
)
