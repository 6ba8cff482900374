"""The test of success for a problem without constraints: the claim, and its verdict."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._analysis.rounding import has_own_tolerance
from .._core.vectors import Flag, Scalar, Vector, dot, everywhere, matmul, maxima, noise
from .._linear.backend import Operator
from .._linear.conditioning import Factorised, Linearisation, sample_rounding
from .._linear.whitening import Whitened, finer_than
from .accuracy import Scale
from .bounds import Held
from .claims import Claim, Point, is_explained
from .evaluation import Evaluator, Request
from .problem import restrict
from .quadratic import Spectral
from .saddles import curving_down, descend
from .small_entries import finish
from .verify import Verdict, verify


class Offer(NamedTuple):
    """What is kept of the evaluation that a solver offers. Each is as in `Evaluation`."""

    y: Vector
    merit: Scalar
    residual: Vector
    correction: Vector
    held: Held | None


class Judgement(NamedTuple):
    """The `verdict`, with what only these problems have.

    Attributes:
        uneven: Some of a field's entries need their own tolerance.
        lower: A point from which a minimiser should go on.
    """

    verdict: Verdict
    uneven: Flag
    lower: Vector


@dataclass(frozen=True)
class Check:
    """Of an `offer`, whose Jacobian or Hessian the `evaluator` left as `model`."""

    evaluator: Evaluator
    offer: Offer
    model: PyTree
    scale: Scale

    @classmethod
    def of(
        cls, evaluator: Evaluator, offer: Offer, model: PyTree, entrywise: Flag
    ) -> "Check":
        """A problem that was solved in another form is tested in its own."""
        if (own := evaluator.problem.own_form(offer.y)) is not None:
            evaluator = replace(evaluator, problem=own)
            y = own.box.snap(offer.y, own.held)
            at = evaluator(Request.at(y, claim=True), model, entrywise)
            offer, model = Offer(y, at.merit, at.residual, at.correction, None), at.model
        scale = evaluator.problem.accuracy.at(offer.y, entrywise=entrywise).spread()
        return cls(evaluator, offer, model, scale)

    def judge(
        self, solver: Any, start: Vector, stalled: Flag, settled: Flag, spent: Flag
    ) -> Judgement:
        """If it is `settled`, the solver has aimed at each entry's own tolerance. If
        it is `spent`, it has no steps left."""
        problem, offer = self.evaluator.problem, self.offer
        point = Point(offer.y, offer.merit, self._restricted(offer.residual))
        jacobian, correction = self._true_hessian(), offer.correction
        if jacobian is not None:
            correction = jacobian.solve(-point.residual, 0)[0]
        claim = Claim(
            point=point,
            correction=self._restricted(correction),
            scale=self.scale,
            start=start,
            stalled=stalled,
            slack=solver._slack,
            polishes=solver._polished,
            jacobian=jacobian or self._jacobian(),
            evaluate=self._evaluate,
            rounding=jax.jit(lambda y, seed: self._rounding(y, seed)),
            inexact=self._inexact,
            minimises=problem.minimises,
            fit=problem.is_fit,
        )
        verdict, uneven, lower = verify(claim), jnp.array(False), offer.y
        if problem.accuracy.has_fields:
            verdict, uneven = self._with_small_entries(claim, verdict, settled, spent)
        verdict = self._still_held(verdict)
        if problem.minimises:
            verdict, lower = self._second_order(claim, verdict)
        return Judgement(verdict._replace(ok=verdict.ok & ~uneven), uneven, lower)

    def _with_small_entries(
        self, claim: Claim, verdict: Verdict, settled: Flag, spent: Flag
    ) -> tuple[Verdict, Flag]:
        """`verdict` with those entries corrected, and whether the solver must go on."""
        accuracy = self.evaluator.problem.accuracy
        # In the end, an entry that tends to zero is measured against its guess.
        final = spent | (settled & claim.stalled)
        zero = final.astype(claim.start.dtype) * (accuracy.zero or 0)
        answer, accurate = finish(claim, verdict, accuracy.tolerance, zero)
        # Noise, or a set of solutions, leaves an entry no better value to find.
        accurate |= settled & (claim.inexact | ~verdict.bound.isolated)
        bound = verdict.bound._replace(answer=answer)
        return verdict._replace(bound=bound), verdict.ok & ~accurate

    def _still_held(self, verdict: Verdict) -> Verdict:
        """A faint force may change its sign over the correction, and so free or hold an
        unknown, after which the solution may lie far off."""
        problem, y = self.evaluator.problem, verdict.bound.answer.y
        if (own := problem.own_form(y)) is not None:
            moved = own.held.free != problem.held.free
        elif self.offer.held is not None and self.evaluator.lands:
            moved = problem.box.holds(y, self._condition(y)[1]).free & ~self._free
        else:
            return verdict
        changed = verdict.ok & ~everywhere(~moved)
        return verdict._replace(
            ok=verdict.ok & ~changed, unfinished=verdict.unfinished | changed
        )

    def _second_order(self, claim: Claim, verdict: Verdict) -> tuple[Verdict, Vector]:
        """`verdict` once curvature is counted, and a point that is no higher."""
        downward, bound = self._downward(claim, verdict.ok), verdict.bound
        probe = lambda step: (claim.evaluate(self._inward(step)), 0)
        falls, lower = descend(claim, bound, downward, probe, verdict.ok)
        if self.evaluator.is_fit or claim.inexact:
            return verdict._replace(ok=verdict.ok & ~falls), lower
        # A straight walk misses a curved valley that falls, but the Hessian shows it.
        # Beside a level valley it may curve down too, until the point is within rounding.
        curvature = dot(downward, claim.jacobian.product(downward))
        suspect = verdict.ok & ~falls & bound.isolated & (curvature < 0)
        exact = is_explained(claim.point.residual, bound.rounding)
        unfinished = suspect & ~exact & claim.polishes
        saddle = suspect & exact
        reach = self.scale.noise_level**0.5 / maxima(downward / self.scale.own_size)[0]
        lower = jnp.where(saddle, self.offer.y + reach * downward, lower)
        ok, unfinished = (
            verdict.ok & ~(falls | saddle | unfinished),
            verdict.unfinished | unfinished,
        )
        return verdict._replace(ok=ok, unfinished=unfinished), lower

    @property
    def _free(self) -> Any:
        return True if self.offer.held is None else self.offer.held.free

    def _restricted(self, v: Vector) -> Vector:
        return v if self.offer.held is None else jnp.where(self._free, v, 0)

    def _inward(self, step: Vector) -> Vector:
        box = self.evaluator.problem.box
        return step if box is None else box.inward(self.offer.y, step)

    def _evaluate(self, step: Vector) -> Point:
        problem, y = self.evaluator.problem, self.offer.y
        if self.offer.held is not None:
            y = problem.box.snap(y, self.offer.held)
        y = problem.clip(y + self._restricted(step))
        merit, residual = self._condition(y)
        return Point(y, merit, self._restricted(residual))

    @functools.cached_property
    def _condition(self) -> Callable[[Vector], tuple[Scalar, Vector]]:
        """It is jitted so that it is traced once, and is one function of a kernel."""
        return jax.jit(lambda y: self.evaluator.condition(y))

    @property
    def _inexact(self) -> bool:
        return has_own_tolerance(self.evaluator.problem.fn.program.jaxpr)

    def _true_hessian(self) -> Linearisation | None:
        """A dense fit's, whose secant estimate could hide that it is ill-conditioned.

        Through a solve it would take long to compile, and be no more exact than that.
        """
        evaluator, y = self.evaluator, self.offer.y
        if self._inexact or not (evaluator.is_fit and evaluator.is_quadratic):
            return None
        problem = replace(evaluator.problem, held=self.offer.held)
        try:
            hessian = problem.hessian_in_parts(y, negligible=self.scale.noise_level)
        except NotImplementedError:  # `fn` has no second derivative.
            return None
        return Factorised.of(Whitened("dense", problem.backend, y.size), hessian)

    def _jacobian(self) -> Linearisation:
        backend, y = self.evaluator.problem.backend, self.offer.y
        if self.evaluator.is_quadratic:
            return Spectral(self.model)
        if self.model is not None and backend.dense:
            return Factorised(backend, Operator.of(self.model.matrix), self.model.factors)
        operator = Operator(
            restrict(self.evaluator.product(y), self._free),
            y,
            (y,),
            factored=self.evaluator.is_fit,
        )
        finer = finer_than(backend, y.size, y.size) if self.evaluator.is_fit else None
        if self.model is None:
            return Factorised.of(backend, operator, finer)
        return Factorised(backend, operator, self.model.factors, finer)

    def _rounding(self, y: Vector, seed: Any) -> Vector:
        """Only with a positive `seed` is a tiny entry of a field rounded as a zero is,
        by the size of that field."""
        problem = self.evaluator.problem
        units = problem.accuracy.at(y).own_size
        if problem.accuracy.has_fields:
            units = jnp.where(seed > 0, units, jnp.abs(y))
        units = self._restricted(units)
        if not self.evaluator.is_fit:
            condition = lambda y: self.evaluator.condition(y)[1]
            sample = sample_rounding(condition, y, units, seed)
            if problem.minimises and self.model is not None:
                # A regular Hessian that is formed resolves no more than its entries do.
                terms = matmul(jnp.abs(self.model.second), units)
                terms = jnp.where((self.model.values != 0).all(), terms, 0)
                sample += problem.layout.eps * terms * noise(y, 16 * seed + 8)
            return self._restricted(sample)
        # That of `J' misfit`, without second derivatives.
        if self.evaluator.is_quadratic:
            misfit, columns = self.model.secant.misfit, self.model.secant.columns
            transposed = lambda v: matmul(columns, v)
        else:
            misfit, pull = jax.vjp(problem.misfit, y)
            transposed = lambda v: pull(v)[0]
        terms = jnp.abs(transposed(misfit * noise(misfit, 16 * seed + 8)))
        of_sum = problem.layout.eps * terms * noise(y, 16 * seed + 9)
        of_misfit = transposed(sample_rounding(problem.misfit, y, units, seed))
        return self._restricted(of_misfit + of_sum)

    def _downward(self, claim: Claim, wanted: Flag) -> Vector:
        """A direction in which the objective curves down, or zeros."""
        y, jacobian, unit = (
            self.offer.y,
            claim.jacobian,
            self._restricted(self.scale.unit),
        )
        if self.evaluator.is_fit:
            return self._downward_of_fit(claim, wanted)
        if self.evaluator.is_quadratic:
            return self.model.combine(jnp.where(self.model.values < 0, noise(y, 1), 0))
        assert isinstance(jacobian, Factorised)
        found, known = jacobian.backend.negative_curvature(jacobian.factors, y.size, y)
        scaled = restrict(lambda v: unit * jacobian.product(unit * v), self._free)
        return jnp.where(known, found, unit * curving_down(scaled, y, wanted & ~known))

    def _downward_of_fit(self, claim: Claim, wanted: Flag) -> Vector:
        """Gauss-Newton's model never curves down. Differences of the gradient give the
        true Hessian, in coordinates in which any dense model is the identity."""
        forward = backward = lambda v: self._restricted(self.scale.unit * v)
        if self.model is not None:
            forward, backward = self.model.whitened, self.model.whitened_gradient

        def hessian(v: Vector) -> Vector:
            step = forward(v)
            share = self.scale.noise_level**0.5 / maxima(step / self.scale.own_size)[0]
            change = (
                claim.evaluate(self._inward(share * step)).residual - claim.point.residual
            )
            return backward(change) / share + (v - self._moving(v))

        return forward(curving_down(hessian, self.offer.y, wanted))

    def _moving(self, v: Vector) -> Vector:
        """`v`, less any part that only moves unknowns which a bound holds."""
        if self.model is None:
            return self._restricted(v)
        vectors = self.model.vectors
        return matmul(vectors, self._restricted(matmul(v, vectors)))
