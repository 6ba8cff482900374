"""What a program must hold at once, and the refusal of one that cannot fit."""

import math
import os
import pathlib
from collections.abc import Iterable, Iterator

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
# A CPU's last cache holds about this much.
_CACHE_BYTES = 16 * 2**20
# XLA may hold a loop's carry twice, and the other half is for the rest of the program.
_DEVICE_SHARE = 1 / 4
_UNKNOWN_DEVICE_BYTES = 2**30
# A gradient through a loop of solves holds what each of them keeps.
_SPARE_SHARE = 1 / 256
_OWN_CGROUPS = pathlib.Path("/proc/self/cgroup")
_CGROUPS = pathlib.Path("/sys/fs/cgroup")


def nbytes(types: Iterable) -> int:
    return sum(x.size * x.dtype.itemsize for x in types)


def working_bytes(jaxpr: Jaxpr) -> int:
    """The most that one of its loops carries, or one of its factorisations makes."""
    whole = (eqn for eqn in equations(jaxpr) if eqn.primitive.name in _WHOLE)
    return max([1, *(nbytes(v.aval for v in eqn.outvars) for eqn in whole)])


def group_bytes(cpu: bool) -> int:
    """The most that the members of a batch which XLA runs together may work on."""
    if cpu:
        return _CACHE_BYTES
    limit = _device_bytes()
    return int(_DEVICE_SHARE * limit) if limit < math.inf else _UNKNOWN_DEVICE_BYTES


def spare_bytes() -> int:
    """The most that a batch keeps of what it could compute again. On a CPU, fresh pages
    cost more than that work."""
    limit = _device_bytes()
    return int(_SPARE_SHARE * limit) if limit < math.inf else _CACHE_BYTES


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
    """The machine's memory, or a lower cap on this process, its job or its container."""
    if os.name != "posix":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [
        resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ]
    limits += [int(text) for text in map(_text, _cgroup_limit_files()) if text.isdigit()]
    return min(x for x in limits if x > 0)


def _cgroup_limit_files() -> Iterator[pathlib.Path]:
    """Those of this process's control group and of each one above it, as in cgroups(7).

    SLURM and systemd set the limit on some ancestor. A container may see its own group
    at the root, under none of the names on its path.
    """
    # By controller. Version 2 has a single hierarchy, which names none.
    paths = {"": "/", "memory": "/"}
    for line in _text(_OWN_CGROUPS).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), path)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = pathlib.PurePath(paths[controller].lstrip("/"))
        for group in (own, *own.parents):
            yield _CGROUPS / controller / group / name


def _text(file: pathlib.Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
