"""From the user's `linear_solver`, which may be `None`, to a backend."""

import importlib.util
from typing import Any

import lineax as lx

from .._compile.context import portable, spanned
from .._core.mistakes import wrong_kind
from .backend import Backend, System
from .dense import DenseLU, Elimination
from .hybrid import Hybrid
from .inverse import MAX_INVERSE, Inverse
from .krylov import Iterative, Krylov
from .lineax_solver import Lineax, is_matrix_free
from .placement import near_host, on_many_devices
from .sparse.detection import Limits, detect
from .sparse.pattern import Pattern
from .sparse.skeleton import Undetectable
from .sparse.solver import Sparse, SparseLU, pattern_for

_MAX_TINY = 8
_MAX_DENSE = 256
_MAX_DENSE_STEPPER = 2048
_MAX_HYBRID = 8192
_MAX_DENSE_BYTES = 2 * 2**30

_MAX_SPARSE = 300_000
_DETECTION = Limits(memory=1.5e9, paths=512, inner_product=16)
_MAX_PRODUCTS = 64
_MAX_SEPARATOR = 1500


def choose(linear_solver: Any, system: System) -> Backend:
    """Set up `linear_solver` for `system`. Call this at the entry point of a solve."""
    if isinstance(linear_solver, Backend):
        return linear_solver
    if spanned.value and not isinstance(linear_solver, Krylov | None):
        raise ValueError(
            "The unknowns of this solve span the devices of a `shard_map`, so its "
            "`linear_solver` must be None or `Krylov(...)`."
        )
    if isinstance(linear_solver, lx.AbstractLinearSolver):
        if not is_matrix_free(linear_solver):
            _refuse_if_too_large(system)
        return Lineax(linear_solver, stepper=system.stepper)
    if isinstance(linear_solver, Krylov):
        return Iterative.of(linear_solver, system)
    if isinstance(linear_solver, SparseLU):
        return Sparse.of(pattern_for(linear_solver, system), system, None)
    if linear_solver is not None:
        wanted = "None, `Krylov(...)`, `SparseLU(...)` or a Lineax solver"
        raise wrong_kind("linear_solver", wanted, linear_solver)
    return _automatic(system)


def _automatic(system: System) -> Backend:
    n = system.y.size
    if n <= _MAX_DENSE and not spanned.value:
        return _dense(system)
    if spanned.value or on_many_devices(system):
        return Iterative.of(Krylov(), system)
    if (pattern := _worthwhile_pattern(system)) is not None:
        return Sparse.of(pattern, system, elsewhere=_matrix_free(system))
    if system.stepper:
        # A step solves many times with one matrix, and is retried shorter if that fails.
        return (
            _dense(system) if n <= _MAX_DENSE_STEPPER else Iterative.of(Krylov(), system)
        )
    return _matrix_free(system)


def _worthwhile_pattern(system: System) -> Pattern | None:
    """The Jacobian's pattern, if a sparse factorisation is available and cheap."""
    if system.y.size > _MAX_SPARSE or not near_host():
        return None
    try:
        if importlib.util.find_spec("asdex") is None:
            return None
        pattern = detect(system, _DETECTION)
    except (ImportError, Undetectable):
        return None
    if pattern.matrix.nnz > _MAX_PRODUCTS * pattern.size:
        return None
    cheap = pattern.separator <= _MAX_SEPARATOR and pattern.products <= _MAX_PRODUCTS
    return pattern if cheap else None


def _matrix_free(system: System) -> Backend:
    if system.y.size <= _MAX_HYBRID:
        return Hybrid.of(system, _dense(system))
    return Iterative.of(Krylov(), system)


def _dense(system: System) -> Backend:
    if system.stepper and system.y.size <= MAX_INVERSE:
        return Inverse("tiny" if system.y.size <= _MAX_TINY else "dense", stepper=True)
    if system.y.size <= _MAX_TINY or portable.value:
        return Elimination(stepper=system.stepper)
    return DenseLU(stepper=system.stepper)


def _refuse_if_too_large(system: System) -> None:
    n = system.y.size
    size = n * n * system.y.dtype.itemsize
    if size >= _MAX_DENSE_BYTES:
        raise ValueError(
            f"A dense Jacobian for {n:,} unknowns would take {size / 1e9:,.1f} GB. Use "
            "`linear_solver=Krylov()` or `SparseLU()`, or leave the choice to `None`."
        )
