"""From the user's `linear_solver`, which may be `None`, to a backend."""

import functools
import warnings
from typing import Any

import jax
import lineax as lx
import numpy as np

from .._analysis.formulas.code import MAX_STRAIGHT
from .._analysis.formulas.reading import Jacobian
from .._compile.context import default_platform, portable, spanned
from .._compile.kernels import ENABLED
from .._compile.tracing import trace
from .._core.mistakes import wrong_kind
from .._core.tolerance import tightened
from .backend import Backend, System
from .dense import MAX_DENSE, DenseLU, Elimination, Inverse
from .hybrid import Hybrid
from .krylov import Iterative, Krylov
from .lineax_solver import Lineax, is_matrix_free
from .sparse.detection import Limit, Undetectable, detector_for
from .sparse.mesh import Mesh
from .sparse.pattern import Pattern
from .sparse.policy import MAX_FACTORISED, MAX_PRODUCTS, Policy, is_sparse
from .sparse.solver import Multigrid, Sparse, SparseLU, detected, structure_for
from .sparse.symbolic import SymbolicLU, plan_for

# The most unknowns for each backend. `benchmarks/thresholds.py` times the small ones.
_MAX_TINY, _MAX_INVERSE, _MAX_DENSE_STEPPER = 8, 32, 2048
_MAX_HYBRID, _MAX_SYMBOLIC, _MAX_KRYLOV_LENGTH = 8192, 25_000, 300
_MAX_DENSE_BYTES = 2 * 2**30
# With a good preconditioner the error falls as the residual does, whatever the condition.
_MULTIGRID_RTOL, _MAX_CYCLES = {"float64": 1e-10, "float32": 1e-6}, 60
# With wider matrix products, as in a network's layer, Krylov's are the cheaper.
_MAX_TERMS = 16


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
        return Lineax.of(linear_solver, system)
    if isinstance(linear_solver, Krylov):
        return _krylov(linear_solver, system)
    if isinstance(linear_solver, SparseLU | Multigrid):
        multigrid = linear_solver if isinstance(linear_solver, Multigrid) else None
        policy = _policy(system, False, multigrid)
        return Sparse.of(
            structure_for(linear_solver.sparsity, system, policy), policy, None
        )
    if linear_solver is not None:
        wanted = (
            "None, `Krylov(...)`, `SparseLU(...)`, `Multigrid(...)` or a Lineax solver"
        )
        raise wrong_kind("linear_solver", wanted, linear_solver)
    return _automatic(system)


def _krylov(settings: Krylov, system: System) -> Backend:
    """Rounding stops an iteration long before it stops a factorisation. So a small matrix
    has one in reserve, unless the user or a stepper has other plans for a failure."""
    iterative = Iterative.of(settings, system)
    small = system.y.size <= MAX_DENSE and not spanned.value
    if not small or settings.max_steps or system.lenient or system.stepper:
        return iterative
    return Hybrid(iterative.name, iterative, dense_backend(system))


def _automatic(system: System) -> Backend:
    n = system.y.size
    if system.shrinks and not spanned.value and (backend := _symbolic(system)):
        return backend
    if n <= MAX_DENSE and not spanned.value:
        return dense_backend(system)
    if spanned.value or _on_many_devices(system):
        return Iterative.of(Krylov(), system)
    if (backend := _on_the_host(system)) is not None:
        return backend
    # A step solves many times with one matrix, and is retried shorter if that fails.
    if system.stepper and n <= _MAX_DENSE_STEPPER:
        return dense_backend(system)
    return Iterative.of(Krylov(), system) if system.stepper else _matrix_free(system)


def _symbolic(system: System) -> Backend | None:
    """An LU within the program, if its factors are small or at most half full."""
    n = system.y.size
    if (entries := Jacobian(system.fn, system.y).entries) is not None:
        pattern: Pattern | None = Pattern.at(list(entries), n)
    elif n <= _MAX_TINY:
        pattern = Pattern.of(np.ones((n, n)), given=False)
    else:
        usable = n <= _MAX_SYMBOLIC and not _on_many_devices(system)
        pattern = _fixed_pattern(system) if usable else None
    plan = None if pattern is None else plan_for(pattern)
    if plan is None or len(plan.filled) > max(_MAX_TINY**2, n * n / 2):
        return None
    in_kernels = ENABLED and default_platform() == "cpu" and not portable.value
    if plan.factorisation.size > MAX_STRAIGHT and not in_kernels:
        return None
    return SymbolicLU("tiny" if n <= _MAX_TINY else "sparse", plan, stepper=True)


def _on_many_devices(system: System) -> bool:
    """Whether the unknowns, or an array that `fn` reads, lie on a mesh of devices."""
    arrays = [system.y, *trace(lambda _, y: system.fn(y), None, system.y).consts]
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    return any(mesh.size > 1 for mesh in [jax.sharding.get_abstract_mesh(), *meshes])


def _on_the_host(system: System) -> Backend | None:
    """A sparse solver, if the host can be called and has a method that is cheap."""
    if default_platform() != "cpu" or portable.value:
        return None
    # Krylov suits these, and finding so large a pattern would only hold memory.
    if system.contracts and system.y.size > MAX_FACTORISED:
        return None
    policy = _policy(system, automatic=True)
    try:
        found = detected(system, _limit(system), policy)
    except Undetectable:
        return None
    if isinstance(found, Mesh) or policy.takes(found):
        return Sparse.of(found, policy, elsewhere=_matrix_free(system))
    # Krylov's steps grow with the length of the mesh.
    long = is_sparse(found) and found.size > _MAX_KRYLOV_LENGTH * found.separator
    if long and policy.suits_multigrid(found):
        _mention_multigrid()
    return None


@functools.cache
def _mention_multigrid() -> None:
    warnings.warn(
        "This sparse problem is too large to factorise, and is solved many times faster "
        "with the `multigrid` extra: install implicit_ad[multigrid], or pyamg.",
        stacklevel=2,
    )


def _policy(
    system: System, automatic: bool, multigrid: Multigrid | None = None
) -> Policy:
    rtol = getattr(multigrid, "rtol", None)
    rtol = _MULTIGRID_RTOL[system.layout.precision] if rtol is None else rtol
    if multigrid is not None:
        rtol, _ = tightened(rtol, 0, system.layout)
    steps = getattr(multigrid, "max_steps", None) or _MAX_CYCLES
    return Policy(system.stepper, automatic, multigrid is not None, rtol, steps)


def _limit(system: System) -> Limit:
    return Limit(4 * MAX_PRODUCTS * system.y.size, _MAX_TERMS)


def _fixed_pattern(system: System) -> Pattern | None:
    try:
        detector, indices = detector_for(system, _limit(system))
        pattern = None if detector.late else detector.pattern(indices)
    except Undetectable:
        return None
    return pattern if pattern is not None and is_sparse(pattern) else None


def _matrix_free(system: System) -> Backend:
    if system.y.size <= _MAX_HYBRID:
        return Hybrid.of(system, dense_backend(system))
    return Iterative.of(Krylov(), system)


def dense_backend(system: System) -> Backend:
    if system.stepper and system.y.size <= _MAX_INVERSE:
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
