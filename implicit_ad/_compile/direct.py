"""Which whole programs run as one kernel, with no call of XLA."""

from collections.abc import Sequence
from typing import Any

from .. import _native as native
from .jaxprs import has_code
from .kernels import ENABLED
from .memory import nbytes, refuse_unless_fits

# XLA takes longer to dispatch an operation on so few entries than to make them.
_SMALL = 1024
# A longer program with no solve takes XLA less time to compile, and hides its dispatch.
_SHORT = 2000


def direct_kernel(closed: Any, loops: bool) -> native.Direct | None:
    """That of a closed jaxpr for the CPU, if it is tiny or is little more than a solve.

    Any loop outside of a solve is the user's and stays with XLA, unless `loops`.
    """
    if not (ENABLED and native.can_call_directly()):
        return None
    if not loops and _has_own_loop(closed):
        return None
    if not all(getattr(x.dtype, "kind", "V") in "biufc" for x in closed.out_avals):
        return None
    try:
        with native.remembering_definitions():
            block = native.read(closed)
    except native.Unsupported:
        return None
    if "each" in block.names:  # a batch, which needs XLA's threads
        return None
    tiny = block.weight <= _SHORT and all(x.size <= _SMALL for x in block.types)
    if not (tiny or "while" in block.names):
        return None
    kernel = native.kernel(block)
    refuse_unless_fits(kernel.arena + nbytes(closed.out_avals), 1, cpu=True)
    return native.Direct(kernel, closed.out_avals)


def _has_own_loop(code: Any) -> bool:
    if isinstance(code, Sequence):
        return any(map(_has_own_loop, filter(has_code, code)))
    return any(
        eqn.primitive.name in ("while", "scan") or _has_own_loop([*eqn.params.values()])
        for eqn in code.eqns
        if eqn.primitive.name not in native.DEFINITIONS
    )
