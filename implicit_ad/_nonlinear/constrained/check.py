"""The test of success under constraints: the one for a root, of the optimality conditions
on the active set, and then a search for a way down along the constraints."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._analysis.rounding import has_own_tolerance
from ..._compile.trees import select
from ..._core.results import Code, first_failure
from ..._core.vectors import (
    Count,
    Flag,
    Mask,
    Scalar,
    Vector,
    all_finite,
    dot,
    dots,
    matmul,
    maxima,
)
from ..._linear.backend import Backend, Operator, map_products
from ..._linear.conditioning import Factorised, resolution, sample_rounding
from ..._linear.regularity import Evidence
from ..._linear.saddle import Regularised
from ..._linear.whitening import finer_than
from ..accuracy import Scale
from ..claims import Claim, Point, is_explained
from ..problem import is_first_order
from ..saddles import curving_down, descend
from ..verify import Verdict, verify
from .attempts import Best
from .conditions import Conditions
from .exchange import blocking, entering, leaving, towards_zero
from .newton import equilibration
from .program import Program

# A broken constraint's square weighs this much beside the curvature of the Lagrangian.
_PENALTY = 100


class Tested(NamedTuple):
    """A point, with what its derivative needs.

    Attributes:
        z: The unknowns and then the general rows' multipliers.
        multipliers: Those of every row.
        binding: The rows that hold it.
        scales: Those of the Jacobian of `Conditions`.
        failure: Why it is no solution, or zero.
        polishing: It has been corrected, and more such steps should make it one.
        restart: Where another attempt should then begin.
    """

    z: Vector
    multipliers: Vector
    binding: Mask
    scales: Vector
    evidence: Evidence
    failure: Count
    polishing: Flag
    restart: Vector


def judge(
    program: Program,
    backend: Backend,
    y0: Vector,
    best: Best,
    smoothing: Any,
    solved: Flag,
) -> Tested:
    """Of the `best` iterate, which is left as it is unless an attempt `solved` for it."""
    problem, n, scales = program.problem, y0.size, _scales(program, best, smoothing)
    regularised = Regularised(backend.name, backend, scales, n)
    conditions = Conditions(
        problem.fn, problem.accuracy, None, regularised, problem.layout, program=program
    )
    conditions = replace(conditions, binding=best.binding, smoothing=smoothing)
    z = jnp.concatenate([best.y, program.split(best.multipliers)[0]])
    held, on = conditions.held(), program.split(best.binding)[0]
    free = jnp.ones(n, bool) if held is None else held.free
    moving = jnp.concatenate([free, on])
    scale = _scale(program, best, moving)

    @jax.jit
    def evaluate(step: Vector) -> Point:
        there = z + jnp.where(moving, step, 0)
        there = there.at[:n].set(problem.clip(there[:n]))
        residual, objective = conditions.residual(there), problem.merit(there[:n])
        return Point(there, jnp.where(all_finite(residual), objective, jnp.inf), residual)

    here, operator = (
        evaluate(jnp.zeros_like(z)),
        Operator.jacobian(conditions.residual, z)[1],
    )
    finer = finer_than(backend, n, z.size) if program.factored else None
    if program.factored and (finer or backend).dense:
        operator = _without_noise(operator, problem, best.y, free)
    finer = finer and replace(regularised, inner=finer)
    jacobian = Factorised.of(regularised, operator, finer)

    def rounding(there: Vector, seed: Any) -> Vector:
        own = scale.own_size.at[:n].set(problem.accuracy.at(there[:n]).own_size)
        return sample_rounding(
            conditions.residual, there, jnp.where(moving, own, 0), seed
        )

    functions = problem.fn.program.jaxpr, program.constraints.program.jaxpr
    claim = Claim(
        point=here,
        correction=jacobian.solve(-here.residual, resolution(z))[0],
        scale=scale,
        start=z.at[:n].set(problem.clip(y0)),
        stalled=jnp.array(True),
        slack=1.0,
        polishes=True,
        jacobian=jacobian,
        evaluate=evaluate,
        rounding=jax.jit(rounding),
        inexact=has_own_tolerance(functions),
        minimises=True,
        fit=problem.is_fit,
        linear=program.quadratic and smoothing is None,
    )
    verdict = verify(claim)
    # Rows that are nearly dependent, but not quite, leave the rank in doubt.
    clear = verdict.bound.isolated | ~regularised.is_doubtful(jacobian.factors)
    bound = verdict.bound._replace(determined=verdict.bound.determined & clear)
    ok = solved & verdict.ok & clear
    values = program.constraints(bound.answer.y[:n])
    ok &= _keeps_its_active_set(program, best, bound.answer.y, values)
    enters = entering(program, best, verdict.evidence, values) & ok & (not claim.inexact)
    ok &= ~enters.any()
    near = solved & ~ok & (maxima(claim.correction / scale.noise_tol)[0] <= 1)
    enters |= near & blocking(program, best, claim.correction[:n])
    # The steps stop short where their matrix is damped, as at a degenerate minimum. Then
    # Newton's own go on, from nearby or, for a quadratic, from anywhere.
    onward = bound.answer.y
    polishing = bound.determined & (maxima((onward - z) / scale.noise_tol)[0] <= 1)
    if not claim.linear:
        onward = _off_a_flat(claim, verdict, onward)
    else:
        whole = z + jnp.where(moving, claim.correction, 0)
        far = (
            ~polishing & all_finite(whole) & (problem.clip(whole[:n]) == whole[:n]).all()
        )
        far &= ~bound.located & ~jacobian.factors.singular
        onward, polishing = jnp.where(far, whole, onward), polishing | far
    polishing &= solved & ~ok & ~bound.ran_away & (onward != z).any()
    polishing &= _keeps_its_active_set(
        program, best, onward, program.constraints(onward[:n])
    )
    polishing |= enters.any()
    answer = jnp.where(ok, bound.answer.y, jnp.where(polishing, onward, z))
    y, binding = answer[:n], best.binding | enters
    multipliers = best.multipliers.at[: on.size].set(answer[n:])

    # An inequality is better left out than left to make the rank doubtful.
    weakest = jacobian.factors.data.weakest[n:]
    change = jnp.where(clear, claim.correction[n:], towards_zero(program, best, weakest))
    leaves, *without = leaving(program, best, change, verdict.consistent & clear)
    leaves &= near
    y, binding, multipliers = select(
        leaves, (best.y, *without), (y, binding, multipliers)
    )

    along = _Along(program, claim, jacobian, best.binding, scales)
    falls, lower = jnp.array(False), z
    # A quadratic has no higher order, and dense steps have the inertia of its Hessian.
    if not (program.quadratic and backend.dense):
        falls, lower = descend(claim, bound, along.downward(ok), along.probe, ok)
    failure = first_failure(
        (bound.ran_away, Code.unbounded),
        (~bound.determined & bound.located, Code.imprecise),
        (~ok | falls, Code.not_a_solution),
    )
    evidence = verdict.evidence.with_factors(backend, jacobian.factors).only_if(ok)
    return Tested(
        z=jnp.concatenate([y, multipliers[: on.size]]),
        multipliers=multipliers,
        binding=binding,
        scales=scales,
        evidence=evidence,
        failure=failure,
        polishing=polishing | leaves,
        restart=lower[:n],
    )


def _off_a_flat(claim: Claim, verdict: Verdict, onward: Vector) -> Vector:
    """`onward` or, if the test has left the point as it is, the end of the correction
    without its part along the weakest direction.

    Beside a curved set of minima that part is noise, and would leave a larger residual.
    """
    z, size, weakest = claim.point.y, claim.scale.size, verdict.conditioning.response
    stuck = verdict.bound.located & verdict.bound.isolated & (onward == z).all()
    stuck &= ~verdict.ok & ~is_explained(claim.point.residual, verdict.bound.rounding)
    weakest = weakest / maxima(weakest / size)[0]
    along, square = dots((weakest / size, claim.correction / size), (weakest / size,) * 2)
    step = claim.correction - along / square * weakest
    return jnp.where(stuck & all_finite(step), claim.evaluate(step).y, onward)


def _without_noise(operator: Operator, fit: Any, y: Vector, free: Mask) -> Operator:
    """The `operator` of a fit's conditions, with Gauss-Newton's Hessian if as good."""
    n, true = y.size, jax.jit(lambda v: operator.matvec(v))
    jacobian = jnp.where(free[None], jax.jacfwd(fit.misfit)(y), 0)
    hessian = map_products(true, jnp.eye(n, operator.like.size, dtype=y.dtype))[:, :n]
    second = jnp.where(jnp.outer(free, free), hessian - matmul(jacobian.T, jacobian), 0)
    plain = is_first_order(jacobian, second, fit.accuracy.noise_level)

    def matvec(v: Vector) -> Vector:
        whole, pull = true(v), true(v.at[:n].set(0))[:n]
        top = pull + matmul(matmul(jacobian, v[:n]), jacobian)
        return whole.at[:n].set(jnp.where(plain & free, top, whole[:n]))

    return replace(operator, matvec=matvec)


def _keeps_its_active_set(
    program: Program, best: Best, z: Vector, values: Vector
) -> Flag:
    """Whether no multiplier has changed its sign at `z`, and no other row's value there
    is beyond the tolerance."""
    n, (binding, equal) = (
        best.y.size,
        (program.split(x)[0] for x in (best.binding, program.equal)),
    )
    room = program.problem.accuracy.tolerance.rtol * program.split(best.units.rows)[0]
    return jnp.where(binding, equal | (z[n:] >= 0), values <= room).all()


class _Along(NamedTuple):
    """Steps from a claim that keep to its constraints."""

    program: Program
    claim: Claim
    jacobian: Factorised
    binding: Mask
    scales: Vector

    @property
    def _rows(self) -> Mask:
        return jnp.arange(self.scales.size) >= self.program.problem.layout.size

    def downward(self, wanted: Flag) -> Vector:
        """A direction in which the Lagrangian curves down, or zeros."""
        backend: Any = self.jacobian.backend
        if backend.inner.dense:
            return jnp.zeros_like(self.scales)  # The steps' own inertia has found none.
        n, rows = self.program.problem.layout.size, self._rows
        found, known = backend.negative_curvature(self.jacobian.factors, n, self.scales)
        scaled = lambda v: self.scales * self.jacobian.product(self.scales * v)

        def penalised(v: Vector) -> Vector:
            image = scaled(jnp.where(rows, 0, v))
            return jnp.where(
                rows, v, image + _PENALTY * scaled(jnp.where(rows, image, 0))
            )

        searched = self.scales * curving_down(penalised, self.scales, wanted & ~known)
        return jnp.where(known, found, searched)

    def probe(self, step: Vector) -> tuple[Point, Scalar]:
        """The point after `step` and a Newton correction of the constraints that bind,
        and a penalty for what is still broken."""
        if (box := self.program.problem.box) is not None:
            n = box.lower.size
            step = step.at[:n].set(box.inward(self.claim.point.y[:n], step[:n]))
        broken = lambda point: jnp.where(self._rows, point.residual, 0)
        back, solved = self.jacobian.solve(-broken(self.claim.evaluate(step)), 0)
        back = jnp.where(solved & all_finite(back) & ~self._rows, back, 0)
        point, program = self.claim.evaluate(step + back), self.program
        left = self.scales * (broken(point) - broken(self.claim.point))
        values = program.constraints(point.y[: program.problem.layout.size])
        outside = (~program.split(self.binding)[0] & (values > 0)).any()
        # The Lagrangian says nothing of a step across the constraints.
        outside |= _PENALTY * dot(left, left) > dot(
            step / self.scales, step / self.scales
        )
        return point, jnp.where(outside, jnp.inf, _PENALTY * dot(left, left))


def _scale(program: Program, best: Best, moving: Mask) -> Scale:
    """The unknowns' own, and then the multipliers', whose errors do not count.

    One that is not `moving` has the identity for its equation. Its unit gives that the
    size of the others, so that an iteration neither neglects it nor stops by it.
    """
    scale = program.problem.accuracy.at(best.y).spread()
    natural = best.units.objective / best.units.rows
    own = program.split(jnp.maximum(jnp.abs(best.multipliers), natural))[0]
    any_error = jnp.full_like(own, jnp.inf)
    multipliers = replace(
        jax.tree.map(lambda _: any_error, scale), own_size=own, unit=own, sizeless=own < 0
    )
    scale = jax.tree.map(lambda *parts: jnp.concatenate(parts), scale, multipliers)
    neutral = jnp.sqrt(best.units.objective)
    return replace(
        scale,
        size=jnp.where(moving, scale.size, jnp.inf),
        unit=jnp.where(moving, scale.unit, neutral),
        own_size=jnp.where(moving, scale.own_size, neutral),
    )


def _scales(program: Program, point: Best, smoothing: Any) -> Vector:
    k = jnp.zeros_like(point.objective) if smoothing is None else smoothing
    soft = point.binding & ~program.equal & (k > 0)
    compliance = jnp.where(soft, k / point.multipliers**2, 0)
    diagonal, free = jnp.zeros_like(point.y), True
    if program.problem.box is not None:
        _, lower, upper = program.split(jnp.where(soft, 1 / compliance, 0))
        _, below, above = program.split(point.binding & ~soft)
        diagonal, free = lower + upper, ~(below | above)
    general = (program.split(x)[0] for x in (compliance, point.binding))
    return equilibration(point.units, diagonal, free, *general)
