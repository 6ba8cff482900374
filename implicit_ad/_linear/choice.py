"""From the user's `linear_solver`, which may be `None`, to a backend."""

from typing import Any

import lineax as lx

from .._core.context import portable
from .backend import Backend, System
from .dense import DenseLU
from .hybrid import Hybrid
from .krylov import Iterative, Krylov
from .lineax_solver import Lineax, is_matrix_free
from .tiny import Elimination

_MAX_TINY = 4
_MAX_DENSE = 256
_MAX_DENSE_STEPPER = 2048
_MAX_HYBRID = 8192
_MAX_DENSE_BYTES = 2 * 2**30


def choose(linear_solver: Any, system: System) -> Backend:
    """Set up `linear_solver` for `system`. Call this at the entry point of a solve."""
    if isinstance(linear_solver, Backend):
        return linear_solver
    if isinstance(linear_solver, lx.AbstractLinearSolver):
        if not is_matrix_free(linear_solver):
            _refuse_if_too_large(system)
        return Lineax(linear_solver, stepper=system.stepper)
    if isinstance(linear_solver, Krylov):
        return Iterative.of(linear_solver, system)
    if linear_solver is not None:
        raise TypeError(
            "`linear_solver` must be None, `Krylov(...)`, `SparseLU(...)` or a Lineax "
            f"solver, but is {linear_solver!r}."
        )
    n = system.y.size
    if n <= (_MAX_DENSE_STEPPER if system.stepper else _MAX_DENSE):
        return _dense(system)
    if n <= _MAX_HYBRID and not system.stepper:
        return Hybrid.of(system, _dense(system))
    return Iterative.of(Krylov(), system)


def _dense(system: System) -> Backend:
    if system.y.size <= _MAX_TINY or portable.value:
        return Elimination(stepper=system.stepper)
    return DenseLU(stepper=system.stepper)


def _refuse_if_too_large(system: System) -> None:
    n = system.y.size
    size = n * n * system.y.dtype.itemsize
    if size > _MAX_DENSE_BYTES:
        raise ValueError(
            f"A dense Jacobian for {n:,} unknowns would take {size / 1e9:,.1f} GB. Use "
            "`linear_solver=Krylov()` or `SparseLU()`, or leave the choice to `None`."
        )
