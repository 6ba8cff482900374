"""`SparseLU`, and the backends that stand for it in a program."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from ..._compile.callback import call_host
from ..._compile.trees import is_tracer
from ..._core.vectors import Flag, Scalar, Vector, all_finite
from ..backend import ROUGH, Backend, Factors, Matvec, Operator, System
from . import host
from .detection import Limit, Undetectable, detect
from .factorisations import plan_for
from .pattern import Pattern

_DETECTION = Limit(2**27)
_MAX_COMPRESSED_BYTES = 2 * 2**30


class SparseLU(eqx.Module):
    """A direct linear solver for sparse Jacobians, which runs on the host.

    It gets the entries from one product for each colour of the columns (Curtis, Powell
    and Reid, 1974). SciPy's SuperLU factorises them, or LAPACK if they fit a narrow
    band. In a nonlinear solve one factorisation preconditions the later steps and the
    derivative, for as long as that is quicker than another.

    It works in every mode and under `vmap`. A program that uses it has host callbacks,
    so it cannot be exported.

    Args:
        sparsity: Where the Jacobian may be non-zero: a square NumPy or JAX array, a
            SciPy sparse array, a `BCOO` or an asdex pattern. It is indexed by the
            flattened leaves of `y0`, in order; a complex leaf counts its real parts and
            then its imaginary parts. For a stepper it covers the field and the mass.
            The diagonal is always included. If it misses an entry, the solve fails.
            `None` detects it.

    Example:
        ```python
        def bratu(u, lam):
            return jnp.diff(jnp.pad(u, 1), 2) * 101**2 + lam * jnp.exp(u)

        pattern = sum(jnp.eye(100, k=k) for k in (-1, 0, 1))
        solver = iad.Newton(linear_solver=iad.SparseLU(pattern))
        iad.root_find(bratu, jnp.zeros(100), 1.0, solver=solver)
        ```
    """

    sparsity: Pattern | None = eqx.field(static=True)

    def __init__(self, sparsity: Any = None) -> None:
        if not (sparsity is None or isinstance(sparsity, Pattern)):
            sparsity = Pattern.of(_entries(sparsity), given=True)
        self.sparsity = sparsity


def _entries(sparsity: Any) -> scipy.sparse.coo_array:
    if any(map(is_tracer, jax.tree.leaves(sparsity))):
        raise TypeError(
            "`sparsity` must be known when the solve is traced. Build it with NumPy or "
            "SciPy, or make the `SparseLU` outside `jit`."
        )
    sparsity = getattr(sparsity, "sparsity", sparsity)
    shape = tuple(sparsity.shape) if hasattr(sparsity, "shape") else np.shape(sparsity)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"`sparsity` must be a square matrix, but has shape {shape}.")
    if scipy.sparse.issparse(sparsity):
        return scipy.sparse.coo_array(sparsity)
    if hasattr(sparsity, "cols"):
        where = np.stack([sparsity.rows, sparsity.cols])
    elif hasattr(sparsity, "n_sparse"):
        # A BCOO pads its indices with some that are out of range.
        where = np.asarray(sparsity.indices).T
        where = where[:, (where < shape[0]).all(axis=0)]
    else:
        where = np.stack(np.nonzero(np.asarray(sparsity)))
    return scipy.sparse.coo_array((np.ones(where.shape[1], bool), tuple(where)), shape)


def pattern_for(settings: SparseLU, system: System) -> Pattern:
    """The given or detected pattern, or an error that says why there is none."""
    pattern, n = settings.sparsity, system.y.size
    try:
        pattern = pattern or detect(system, _DETECTION)
    except Undetectable as error:
        raise ValueError(
            f"`SparseLU` cannot detect the sparsity of this function, since {error}. "
            "Pass the pattern, as `SparseLU(sparsity)`, or use `Krylov()`."
        ) from error
    if pattern.size != n:
        raise ValueError(
            f"`sparsity` is {pattern.size} by {pattern.size}, but there are {n} real "
            f"unknowns, with structure {system.layout.describe()}."
        )
    size = pattern.products * n * system.y.dtype.itemsize
    if size > _MAX_COMPRESSED_BYTES:
        raise ValueError(
            f"This Jacobian is too dense for `SparseLU`: finding its entries would take "
            f"{size / 1e9:,.1f} GB. Use `Krylov()`."
        )
    return pattern


class Sparse(Backend):
    """`SparseLU`, set up for a system. Its factors are the compressed Jacobian.

    Attributes:
        pattern: That of the Jacobian.
        zero: From the call that starts the host afresh, which every solve thus follows.
        reuse: Whether old factors precondition a new matrix.
        elsewhere: For an automatic choice, what a program uses that may not call the
            host. That is known only when it is compiled.
    """

    name = "sparse"
    pattern: Pattern = eqx.field(static=True)
    zero: Scalar
    reuse: bool = eqx.field(static=True)
    elsewhere: Backend | None

    @classmethod
    def of(cls, pattern: Pattern, system: System, elsewhere: Backend | None) -> "Sparse":
        # A band is quick to factorise, and a step makes many solves with one matrix.
        reuse = not (system.stepper or plan_for(pattern).banded)
        zero = jnp.zeros((), jnp.float32)
        if reuse:
            zero, _ = call_host(host.Forget(pattern), zero, optional=True)
        return cls(pattern, zero, reuse, elsewhere, stepper=system.stepper)

    @property
    def direct(self) -> bool:  # type: ignore[override]
        return not self.reuse

    def factorise(self, operator: Operator) -> Factors:
        values = self.pattern.compress(operator)
        other = None if self.elsewhere is None else self.elsewhere.factorise(operator)
        return Factors((values, other), ~all_finite(values))

    def certify(self, factors: Factors) -> Factors:
        values, test = factors.data[0], host.IsSingular(self.pattern, self.reuse)
        flag, _ = self._call(test, values, 0, jnp.zeros_like(values[0, :1].real))
        return Factors(factors.data, factors.singular | (flag[0] == 1))

    def solve_at_root(
        self, factors: Factors, matvec: Matvec, test: Vector, b: Vector, transpose: bool
    ) -> tuple[Vector, Vector, Flag]:
        values, other = factors.data
        solve = host.Solve(self.pattern, self.reuse, transpose)
        z, _ = self._call(solve, values, ROUGH, test)
        x, called = self._call(solve, values, 0, b)
        on_host = lambda: (z, x, all_finite(x))
        if (backend := self.elsewhere) is None:
            return on_host()
        instead = lambda: backend.solve_at_root(other, matvec, test, b, transpose)
        return jax.lax.cond(called, on_host, instead)

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        values, other = factors.data
        solve = host.Solve(self.pattern, self.reuse, transpose)
        x, called = self._call(solve, values, 0 if rtol is None else rtol, b)
        on_host = lambda: (x, all_finite(x))
        if (backend := self.elsewhere) is None:
            return on_host()
        instead = lambda: backend.solve(other, matvec, b, transpose, rtol)
        return jax.lax.cond(called, on_host, instead)

    def _call(self, fn: Any, values: Array, rtol: Any, last: Array) -> list[Array]:
        rtol = jnp.fmax(jnp.asarray(rtol, jnp.float32), self.zero)
        return call_host(fn, values, rtol, last, optional=self.elsewhere is not None)
