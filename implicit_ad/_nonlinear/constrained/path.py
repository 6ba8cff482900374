"""A start for a large problem within bounds, by the interior-point method's steps.

On a mesh, Newton's method moves the edge of the contact by a cell or so in each step.
Interior steps hardly grow with the mesh. Where forces take the place of an objective's
gradient there is no line search, so the path's end is only a guess.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._compile.trees import select
from ..._core.vectors import Count, Flag, Scalar, Vector, maxima
from ..problem import Problem
from . import attempts
from .active_set import Guess
from .barrier import Barrier, Point, advance, start, with_distances
from .expansion import Expansion, Linear
from .newton import Units
from .program import Program
from .steps import Stepper

_MAX_STEPS = 60


class _State(NamedTuple):
    point: Point
    barrier: Barrier
    steps: Count
    going: Flag
    arrived: Flag


def follow(
    problem: Problem, y0: Vector, most: int = _MAX_STEPS, smoothing: Any = None
) -> tuple[Vector, Count]:
    """The end of the path or else `y0`, and the steps taken: at `most` so many."""
    program, no, eps = (
        Program.of_bounds(problem, y0),
        jnp.array(False),
        problem.layout.eps,
    )
    target = jnp.zeros((), y0.dtype) if smoothing is None else smoothing
    typical = jnp.broadcast_to(problem.accuracy.at(problem.clip(y0)).size, y0.shape)
    sizes = lambda y: jnp.maximum(problem.accuracy.at(y).size, typical)

    def step(last: _State) -> _State:
        at = _expand(program, last.point.y)
        begun = start(at, sizes(at.y), no, target)
        point, barrier = select(last.steps == 0, begun, (last.point, last.barrier))
        point, units = with_distances(at, point), Units.at(at, sizes(at.y), barrier.units)
        stepper = Stepper(at, units, point, barrier, Guess.none(point), target)
        solve, _ = stepper.system.augmented(problem.backend, barrier.damping, 0.0)
        _, centred, mu = stepper.both(solve, exact=~no)
        onward, barrier, found, _ = advance(
            at, point, centred, barrier._replace(mu=mu), units, no, ~no
        )
        length, taken = maxima(centred.y / units.sizes, (onward.y - at.y) / units.sizes)
        arrived = (length <= eps**0.5) & (taken >= length / 2)
        point = select(found, onward, point)
        return _State(point, barrier, last.steps + 1, found & ~arrived, arrived)

    y = attempts.inside(program, y0, typical)
    rows = jnp.zeros(program.general.shape, y.dtype)
    barrier = Barrier.empty(Units(typical, rows + 1, jnp.ones_like(target)))
    bounded = (program.with_bounds(y[:0], y) > -jnp.inf).any()
    first = _State(Point(y, rows, rows), barrier, jnp.int32(0), bounded, no)
    going = lambda state: state.going & (state.steps < min(most, _MAX_STEPS))
    end = jax.lax.while_loop(going, step, first)
    ends = jnp.stack([end.point.y, problem.clip(y0)])
    there, here = jax.lax.map(problem.merit, ends)
    # The path may end at a maximum of an objective that is not convex.
    better = (there < here) | (end.arrived & (not problem.minimises))
    return jnp.where(better, ends[0], ends[1]), end.steps


def _expand(program: Program, y: Vector) -> Expansion:
    problem = program.problem

    def forces_at(y: Vector) -> tuple[Vector, Scalar]:
        if not problem.minimises:
            return problem.fn(y)[0], jnp.zeros((), y.dtype)
        objective, gradient = problem.merit_and_gradient(y)
        return gradient, objective

    forces, times, objective = jax.linearize(forces_at, y, has_aux=True)
    no_rows = Linear(lambda v: v[:0], lambda _: jnp.zeros_like(y))
    hessian = Linear(times, times)
    return Expansion.of(program, y, objective, forces, y[:0], no_rows, hessian)
