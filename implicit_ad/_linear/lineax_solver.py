"""Any Lineax solver as a backend."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx

from .._compile.context import step_limit, tightening
from .._core.tolerance import tightened
from .._core.vectors import Flag, Vector, dot, everywhere, max_norm, nonzero_or_one, norm
from .backend import SLACK, Backend, Factors, Matvec, Operator, System
from .dense import MAX_DENSE, DenseLU
from .probes import row_norms

_ITERATIVE = (lx.BiCGStab, lx.CG, lx.GMRES, lx.LSMR)
DEFINITE = (lx.CG, lx.Cholesky)
_TAGS = {
    lx.CG: lx.positive_semidefinite_tag,
    lx.Cholesky: lx.positive_semidefinite_tag,
    lx.Diagonal: lx.diagonal_tag,
    lx.Tridiagonal: lx.tridiagonal_tag,
}


def is_matrix_free(solver: lx.AbstractLinearSolver) -> bool:
    """Whether `solver` works without ever forming a dense matrix."""
    inner = solver.inner_solver if isinstance(solver, lx.Normal) else solver
    return isinstance(inner, (*_ITERATIVE, lx.Diagonal, lx.Tridiagonal))


def claimed_tags(solver: Any) -> frozenset[object]:
    """The structure that the choice of `solver` claims for the Jacobian."""
    if isinstance(solver, lx.Triangular):
        raise ValueError(
            "`linear_solver=Triangular()` does not say whether the Jacobian is upper or "
            "lower triangular. Use `SparseLU()`, or leave the choice to the solver."
        )
    return frozenset(tag for kind, tag in _TAGS.items() if isinstance(solver, kind))


class Lineax(Backend):
    """Takes the choice of a structured solver as a claim that the Jacobian has that
    structure, and checks each answer against the true residual."""

    name = "lineax"
    direct = False
    solver: lx.AbstractLinearSolver

    @classmethod
    def of(cls, solver: lx.AbstractLinearSolver, system: System) -> "Lineax":
        iterates = lambda part: isinstance(part, _ITERATIVE)

        def tighten(part: Any) -> Any:
            if not iterates(part):
                return part
            rtol, atol = tightened(part.rtol, part.atol, system.layout)
            steps = part.max_steps and step_limit(part.max_steps)
            return dataclasses.replace(part, rtol=rtol, atol=atol, max_steps=steps)

        if tightening.value is not None:
            solver = jax.tree.map(tighten, solver, is_leaf=iterates)
        return cls(solver, stepper=system.stepper)

    def factorise(self, operator: Operator) -> Factors:
        if is_matrix_free(self.solver):
            return Factors(None, jnp.array(False))
        sign = self._sign(operator.matvec, jnp.ones_like(operator.like))
        tags = claimed_tags(self.solver)
        matrix = lx.MatrixLinearOperator(sign * operator.matrix(), tags)
        arrays, rest = eqx.partition(self.solver.init(matrix, {}), eqx.is_array)
        return Factors((arrays, _Static(rest), sign), jnp.array(False))

    def solve(
        self, factors: Factors, matvec: Matvec, b: Vector, transpose: bool, rtol: Any
    ) -> tuple[Vector, Flag]:
        # A unit right-hand side makes the solver's absolute tolerance a relative one.
        size = max_norm(b).astype(b.dtype)
        b = jnp.where(size == 0, 1, b / nonzero_or_one(size))
        if factors.data is None:
            sign = self._sign(matvec, b)
            like = jax.ShapeDtypeStruct(b.shape, b.dtype)
            signed = lambda v: sign * matvec(v)
            operator = lx.FunctionLinearOperator(signed, like, claimed_tags(self.solver))
            state = self.solver.init(operator, {})
        else:
            arrays, rest, sign = factors.data
            state = eqx.combine(arrays, rest.value)
            if transpose:
                state, _ = self.solver.transpose(state, {})
        x, _, _ = self.solver.compute(state, sign * b, {})
        tolerance = jnp.maximum(
            SLACK * self._tolerance, jnp.finfo(b.dtype).eps ** (1 / 3)
        )
        residual = matvec(x) - b
        ok = norm(residual) <= tolerance * norm(b)
        if factors.data is not None and not self.stepper:
            # In mixed units, each equation is judged beside its own terms.
            ok |= everywhere(jnp.abs(residual) <= tolerance * row_norms(matvec, x))
        return jnp.where(size == 0, 0, size * x), ok | (size == 0)

    def truncated(self, size: int) -> Backend:
        if size <= MAX_DENSE or not is_matrix_free(self.solver):
            return DenseLU().truncated(size)
        return self

    def accuracy(self, dtype: Any) -> Any:
        return jnp.maximum(SLACK * self._tolerance, super().accuracy(dtype))

    @property
    def _tolerance(self) -> Any:
        return getattr(self.solver, "rtol", 0) + getattr(self.solver, "atol", 0)

    def _sign(self, matvec: Matvec, v: Vector) -> jax.Array:
        """-1 for a negative definite matrix whose solver wants a positive one."""
        negative = isinstance(self.solver, DEFINITE) and dot(v, matvec(v)).real < 0
        return jnp.where(negative, -1, 1).astype(v.dtype)


class _Static(eqx.Module):
    value: Any = eqx.field(static=True)
