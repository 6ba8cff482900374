"""What a program must hold at once, and the refusal of one that cannot fit."""

import math
import os
import pathlib
from collections.abc import Iterable

import jax

from .jaxprs import equations
from .unstable import Jaxpr

# XLA fuses most arrays away, but not what these take and give.
_WHOLE = (
    "while",
    "scan",
    "lu",
    "cholesky",
    "qr",
    "svd",
    "implicit_ad_call",
    "implicit_ad_host",
)
_CONTAINER_LIMITS = "memory.max", "memory/memory.limit_in_bytes"


def nbytes(types: Iterable) -> int:
    return sum(x.size * x.dtype.itemsize for x in types)


def working_bytes(jaxpr: Jaxpr) -> int:
    """The most that one of its loops carries, or one of its factorisations makes."""
    whole = (eqn for eqn in equations(jaxpr) if eqn.primitive.name in _WHOLE)
    return max([1, *(nbytes(v.aval for v in eqn.outvars) for eqn in whole)])


def refuse_unless_fits(size: int, batch: int, cpu: bool) -> None:
    """Linux grants an allocation that it cannot back, and ends the process later."""
    if size <= (limit := _host_bytes() if cpu else _device_bytes()):
        return
    remedy = (
        f"It is under a `vmap` of {batch:,}: take that in pieces, with "
        "`jax.lax.map(f, xs, batch_size=...)` where `f` includes any `grad`."
        if batch > 1
        else "Use `linear_solver=Krylov()`, or for an ODE fewer `ts` or a `save`."
    )
    raise MemoryError(
        f"This solve needs at least {size / 1e9:,.1f} GB, and there are "
        f"{limit / 1e9:,.1f} GB. {remedy}"
    )


def _device_bytes() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def _host_bytes() -> float:
    """The machine's memory, or a lower cap on this process or its container."""
    if os.name != "posix":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [
        resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ]
    files = (pathlib.Path("/sys/fs/cgroup", name) for name in _CONTAINER_LIMITS)
    texts = (file.read_text().strip() for file in files if file.exists())
    return min(x for x in (*limits, *map(int, filter(str.isdigit, texts))) if x > 0)
