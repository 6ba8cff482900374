"""Trace-time flags for the solves inside an opaque function.

Each is part of `jax.jit`'s cache key. Set one with `with quiet(True):` and read it with
`quiet.value`. A solve reads them when it is called, since derivative rules are traced
later, when the `with` block may have ended.
"""

import contextlib
import dataclasses

import jax

# A solve that would raise gives NaN instead, so that an outer solver can reject its
# trial point and a staged graph needs no host callback.
quiet = jax.make_user_context(default_value=False)

# Solves use neither LAPACK nor a host solver, so that the program is plain StableHLO.
portable = jax.make_user_context(default_value=False)

# Inside a solve on a mesh, the axes of a `shard_map` over which its unknowns are spread,
# so that a norm must sum over them. It is `None` outside one, and in a user's function.
spanned = jax.make_user_context(default_value=None)

# Inside `check_tolerances`, a `Tightening`.
tightening = jax.make_user_context(default_value=None)


@dataclasses.dataclass(eq=False)
class Tightening:
    """What a check asks of the solves inside a function, and what they answer.

    It equals only itself, so no cache holds a trace for a new one, and every solve runs
    its Python and answers again.

    Attributes:
        factor: Divides each tolerance.
        more_steps: Multiplies `max_steps`.
        rtols: Each solve's own `rtol`, with the least that its precision allows.
        obstacles: Why some error cannot be made smaller, and what to do.
    """

    factor: int
    more_steps: int
    rtols: set[tuple[float, float]] = dataclasses.field(default_factory=set)
    obstacles: set[str] = dataclasses.field(default_factory=set)


def full_precision() -> contextlib.AbstractContextManager:
    """Matrix products keep every bit, unless the user has set their precision.

    By default a GPU rounds their inputs to 11 bits and a TPU to 8, which a solver would
    take for the error of its steps.
    """
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def default_platform() -> str:
    """Where JAX runs a program whose inputs are not committed to a device.

    It is all that a trace can know of its device, and is part of `jax.jit`'s cache key.
    """
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def cannot_tighten(reason: str) -> None:
    """Tell any check that is running of an error that no tolerance controls."""
    if tightening.value is not None:
        tightening.value.obstacles.add(reason)


def step_limit(max_steps: int) -> int:
    """`max_steps`, with room for the tolerances of any check that is running."""
    if tightening.value is None:
        return max_steps
    # The counters have 32 bits.
    return max(max_steps, min(max_steps * tightening.value.more_steps, 2**30 - 1))
