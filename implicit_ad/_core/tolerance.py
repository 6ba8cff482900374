"""A solver's tolerances, resolved for one problem."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._compile.context import tightening
from .._compile.trees import is_tracer, stop_gradient
from .layout import Layout
from .vectors import Flag, Scalar, Vector

# No solver can meet a relative tolerance below a few rounding errors.
_MIN_RTOL_IN_EPS = 4


class Tolerance(eqx.Module):
    """`rtol`, and `atol` as a scalar or as one number for each entry of a flat vector.

    If `atol` is only a default, it is also the `ceiling`, and a solve may lower it.
    """

    rtol: Scalar
    atol: Scalar | Vector
    valid: Flag
    ceiling: Scalar | None = None

    @classmethod
    def of(cls, solver: Any, layout: Layout, defaults: dict[str, tuple]) -> "Tolerance":
        """From `solver.rtol` and `solver.atol`. One that is `None` is taken from
        `defaults["float32"]` or `defaults["float64"]`, each `(rtol, atol)`."""
        rtol: Any
        atol: Any
        rtol, atol = defaults[layout.precision]
        given = getattr(solver, "rtol", None), getattr(solver, "atol", None)
        # Outside jit, JAX would compile each of these operations on its own.
        on_device = any(isinstance(x, jax.Array) for x in jax.tree.leaves(given))
        xp: Any = jnp if on_device else np
        if given[0] is not None:
            if jnp.ndim(given[0]):
                raise ValueError("`rtol` must be a scalar; only `atol` may be like `y0`.")
            # A tight rtol would mean little beside the default atol.
            rtol, atol = given[0], xp.minimum(atol, given[0] * (atol / rtol) + 1e-30)
        if given[1] is not None:
            scalar = eqx.is_array_like(given[1]) and jnp.ndim(given[1]) == 0
            atol = given[1] if scalar else layout.spread(given[1], "atol")
            xp = xp if scalar else jnp
        rtol, atol = tightened(rtol, atol, layout)
        rtol, atol = (stop_gradient(xp.asarray(x, layout.dtype)) for x in (rtol, atol))
        valid = (rtol >= 0) & xp.all(atol >= 0)
        rtol = xp.maximum(rtol, xp.asarray(_MIN_RTOL_IN_EPS * layout.eps, layout.dtype))
        return cls(rtol, atol, valid, atol if given[1] is None else None)

    def scale(self, y: Vector) -> Vector:
        """The error allowed in each entry of `y`. It is never zero."""
        return self.atol + self.rtol * jnp.abs(y) + jnp.finfo(y.dtype).tiny


def tightened(rtol: Any, atol: Any, layout: Layout) -> tuple[Any, Any]:
    """The tolerances as they are or, inside `check_tolerances`, tighter."""
    check, floor = tightening.value, _MIN_RTOL_IN_EPS * layout.eps
    if check is None:
        return rtol, atol
    record = lambda rtol: check.rtols.add((float(np.min(rtol)), floor))
    if is_tracer(rtol):
        jax.debug.callback(record, jax.lax.stop_gradient(rtol))
        return jnp.maximum(rtol / check.factor, floor), atol / check.factor
    record(rtol)
    return max(float(rtol) / check.factor, floor), atol / check.factor
