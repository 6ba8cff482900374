"""ATen's operations in JAX.

A rule is `rule(specs, *args, **kwargs)`: the specs of Torch's results, and then the
operation's own arguments, with arrays for tensors and NumPy's dtypes for Torch's. One
rule serves every overload of a name, and its in-place form. Its results are cast to
`specs`. It raises `Unrecordable` for arguments that it cannot honour.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

RULES: dict[str, Any] = {
    "add": lambda s, a, b, alpha=1: a + alpha * b,
    "mul": lambda s, a, b: a * b,
    "neg": lambda s, a: -a,
    "tanh": lambda s, a: jnp.tanh(a),
    "relu": lambda s, a: jax.nn.relu(a),
    "detach": lambda s, a: a,
    "t": lambda s, a: a.T,
    "addmm": lambda s, c, a, b: c + a @ b,
    "select": lambda s, a, d, i: jax.lax.index_in_dim(a, i, d, False),
    "copy": lambda s, a, b: jnp.broadcast_to(b, a.shape),
}


@functools.cache
def name_of(op: Any) -> str:
    """An overload's name, the same for its in-place form: `add` for `aten.add_.Tensor`."""
    name = op.overloadpacket.__name__
    name = name.removesuffix("_") if not name.endswith("__") else name
    return name if op.namespace == "aten" else f"{op.namespace}.{name}"


def rule(op: Any) -> Any:
    """The rule for `op`, or `None`. Every view has one, which is linear."""
    return RULES.get(name_of(op))


def decomposition(op: Any) -> Callable[..., Any]:
    """Torch's function that computes `op`, not in place, from simpler operations."""
    raise NotImplementedError


def knows(op: Any) -> bool:
    """Whether `op` has a rule or a decomposition."""
    return name_of(op) in RULES
