"""`SparseLU` and `Multigrid`, and the backend that stands for them in a program."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from ..._compile.callback import call_host
from ..._compile.elsewhere import unless_on_host
from ..._compile.kernels import ENABLED as KERNELS
from ..._compile.tracing import trace
from ..._compile.trees import is_tracer, when
from ..._compile.unstable import make_cpu_client
from ..._core.mistakes import require
from ..._core.vectors import Flag, Scalar, Vector, all_finite
from ..backend import Backend, Factors, Matvec, Operator, System
from ..dense import MAX_DENSE, Truncated
from . import host
from .band import BandLU
from .detection import Limit, Undetectable, detector_for
from .factorisations import plan_for
from .mesh import Finder, Mesh
from .pattern import Pattern
from .policy import Policy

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
        self.sparsity = _given(sparsity)


class Multigrid(eqx.Module):
    """Algebraic multigrid on the host, for elliptic problems (the `multigrid` extra).

    It gets the Jacobian's entries as `SparseLU` does. A cycle on a classical
    hierarchy preconditions conjugate gradients, and one hierarchy serves the later steps
    and the derivative for as long as they converge fast. It is for matrices that are
    definite or nearly so, such as those of diffusion. If it stalls, the solve fails.

    Args:
        rtol: The residual of a derivative's solve, relative to the right-hand side: by
            default 1e-10, or 1e-6 in float32. It is a Python number.
        max_steps: The most cycles in one solve: by default 60.
        sparsity: As for `SparseLU`.

    Example:
        ```python
        solver = iad.Newton(linear_solver=iad.Multigrid())
        poisson = lambda u, f: jnp.diff(jnp.pad(u, 1), 2) * 1001**2 + f
        iad.root_find(poisson, jnp.zeros(1000), 1.0, solver=solver)
        ```
    """

    rtol: float | None = eqx.field(static=True)
    max_steps: int | None = eqx.field(static=True)
    sparsity: Pattern | None = eqx.field(static=True)

    def __init__(
        self, rtol: Any = None, max_steps: Any = None, sparsity: Any = None
    ) -> None:
        require("pyamg", "multigrid")
        if rtol is not None and (is_tracer(rtol) or np.ndim(rtol) or not rtol >= 0):
            raise ValueError(
                f"`rtol` must be a Python number that is not negative: {rtol!r}."
            )
        whole = isinstance(max_steps, numbers.Integral)
        if max_steps is not None and not (whole and max_steps > 0):
            raise ValueError(f"`max_steps` must be a positive integer: {max_steps!r}.")
        self.rtol = None if rtol is None else float(rtol)
        self.max_steps, self.sparsity = max_steps, _given(sparsity)


def _given(sparsity: Any) -> Pattern | None:
    if sparsity is None or isinstance(sparsity, Pattern):
        return sparsity
    return Pattern.of(_entries(sparsity), given=True)


def _entries(sparsity: Any) -> scipy.sparse.coo_array:
    if any(map(is_tracer, jax.tree.leaves(sparsity))):
        raise TypeError(
            "`sparsity` must be known when the solve is traced. Build it with NumPy or "
            "SciPy, or make the solver outside `jit`."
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


def structure_for(
    sparsity: Pattern | None, system: System, policy: Policy
) -> Pattern | Mesh:
    """The given or detected pattern of a solver that the user chose, or else an error."""
    name, n = "Multigrid" if policy.multigrid else "SparseLU", system.y.size
    try:
        pattern = sparsity or detected(system, _DETECTION, policy)
    except Undetectable as error:
        raise ValueError(
            f"`{name}` cannot detect the sparsity of this function, since {error}. "
            f"Pass the pattern, as `{name}(sparsity=...)`, or use `Krylov()`."
        ) from error
    if isinstance(pattern, Mesh):
        return pattern
    if pattern.size != n:
        raise ValueError(
            f"`sparsity` is {pattern.size} by {pattern.size}, but there are {n} real "
            f"unknowns, with structure {system.layout.describe()}."
        )
    size = pattern.products * n * system.y.dtype.itemsize
    if size > _MAX_COMPRESSED_BYTES:
        raise ValueError(
            f"This Jacobian is too dense for `{name}`: finding its entries would take "
            f"{size / 1e9:,.1f} GB. Use `Krylov()`."
        )
    return pattern


def detected(system: System, limit: Limit, policy: Policy) -> Pattern | Mesh:
    detector, indices = detector_for(system, limit)
    if not detector.late:
        return detector.pattern(indices)
    if not make_cpu_client:
        raise Undetectable(
            "it has traced indices, which this JAX cannot read at run time"
        )
    return Mesh.of(Finder(detector, policy), indices)


class Sparse(Backend):
    """A solver on the host, set up for a system. Its factors are the compressed Jacobian.

    Attributes:
        pattern: That of the Jacobian, unless it depends on a `mesh`.
        zero: From the call that starts the host afresh, which every solve thus follows.
        reuse: Whether old factors precondition a new matrix.
        elsewhere: For an automatic choice, what a program uses that may not call the
            host, or whose matrix the host has no method for.
        exact: A solve with a singular matrix fails, and pins no unknown.
    """

    name: str = eqx.field(static=True)  # type: ignore[misc]
    pattern: Pattern | None = eqx.field(static=True)
    mesh: Mesh | None
    policy: Policy = eqx.field(static=True)
    zero: Scalar
    reuse: bool = eqx.field(static=True)
    elsewhere: Backend | None
    exact: bool = eqx.field(static=True, default=False)
    pins = True

    @classmethod
    def of(
        cls, found: Pattern | Mesh, policy: Policy, elsewhere: Backend | None
    ) -> Sparse:
        pattern, mesh = (found, None) if isinstance(found, Pattern) else (None, found)
        cycles = policy.multigrid or (pattern is not None and policy.cycles(pattern))
        # A band is quick to factorise, and a step makes many solves with one matrix.
        quick = policy.stepper or (pattern is not None and plan_for(pattern).banded)
        zero, reuse = jnp.zeros((), jnp.float32), cycles or not quick
        if reuse:
            source = found if isinstance(found, Pattern) else found.finder
            zero, _ = call_host(host.Forget(source), zero, optional=True)
        name = "multigrid" if cycles else "sparse"
        return cls(
            name, pattern, mesh, policy, zero, reuse, elsewhere, stepper=policy.stepper
        )

    @property
    def direct(self) -> bool:  # type: ignore[override]
        return not self.reuse

    def factorise(self, operator: Operator) -> Factors:
        structure: Any = self.mesh or self.pattern
        values = structure.compress(operator)
        other = None
        if self.elsewhere is not None and not self._only_cycles:
            other = self.elsewhere.factorise(operator)
        return Factors((values, other), ~all_finite(values))

    def for_steps(self, dtype: Any) -> Backend:
        # The host works in float64 whatever it is given, which a fine mesh needs.
        if self.pattern is None or dtype != np.float64 or not KERNELS:
            return self
        return BandLU(self.pattern) if self.policy.compiles(self.pattern) else self

    def strict(self, size: int) -> Backend:
        elsewhere = None if self.elsewhere is None else self.elsewhere.strict(size)
        return dataclasses.replace(self, elsewhere=elsewhere, exact=True)

    def truncated(self, size: int) -> Backend:
        return Truncated() if size <= MAX_DENSE else self

    def accuracy(self, dtype: Any) -> Any:
        least = super().accuracy(dtype)
        return max(10 * self.policy.rtol, least) if self.reuse else least

    def negative_curvature(self, factors: Factors, n: int, like: Vector) -> tuple:
        fn = host.NegativeCurvature(self._source, self.policy, False, n=n)
        direction, called = self._call(fn, factors.data[0], like)
        known = called & all_finite(direction)
        return jnp.where(known, direction, 0), known

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        values, other = factors.data
        fn = host.Solve(self._source, self.policy, self.reuse, transpose, self.exact)
        rtol = jnp.fmax(jnp.asarray(0 if rtol is None else rtol, jnp.float32), self.zero)
        x, called = self._call(fn, values, rtol, b)
        found = x, all_finite(x)
        if (elsewhere := self.elsewhere) is None:
            return found
        # That backend serves where the host was not called, or has no factors.
        instead, args = elsewhere.solve, (b, transpose, rtol.astype(b.real.dtype))
        if self.pattern is not None and self.policy.factorises(self.pattern):
            product = trace(lambda _, v: matvec(v), None, x)
            return unless_on_host(found, instead, other, product, *args)

        def fall_back() -> tuple[Vector, Flag]:
            if other is not None:
                return instead(other, matvec, *args)
            survey = elsewhere.factorise(Operator(matvec, b, ()))
            return instead(survey, matvec, b, False, args[-1])

        return when(~(called & found[1]), fall_back, found)

    @property
    def _only_cycles(self) -> bool:
        """Whether `elsewhere` is in reserve for a mesh that is too large to factorise.
        Preparing it for every matrix would then cost as much as finding the entries."""
        if self.name != "multigrid" or self.pattern is None:
            return False
        return not self.policy.factorises(self.pattern)

    @property
    def _source(self) -> Any:
        return self.pattern if self.mesh is None else self.mesh.finder

    def _call(self, fn: Any, *arrays: Array) -> list[Array]:
        indices = [] if self.mesh is None else self.mesh.indices
        return call_host(fn, *indices, *arrays, optional=self.elsewhere is not None)
