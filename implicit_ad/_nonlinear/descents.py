"""Steps that lower a quadratic within a trust region."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._compile.devices import place_in_span
from .._core.vectors import Count, Flag, Mask, Scalar, Vector, dot, dots, length, matmul
from .._linear.backend import Matvec
from .._linear.spectrum import spectrum
from .quadratic import Quadratic

_MAX_CG_STEPS, _MAX_SHIFTS = 200, 30
# How far a step may miss the radius (Moré, 1978).
_SLACK = 0.1


class _Conjugate(NamedTuple):
    x: Vector
    residual: Vector
    direction: Vector
    steps: Count
    going: Flag


def steihaug(hessian: Matvec, gradient: Vector, radius: Scalar, rtol: float) -> Vector:
    """Lower `gradient . x + x . hessian(x) / 2` subject to `|x| <= radius`.

    These are conjugate gradients that stop at the boundary, and go there along any
    direction of negative curvature (Steihaug, 1983). A zero gradient costs nothing.
    """
    # In units of the radius and of the gradient, no square overflows.
    size = length(gradient)
    max_steps = min(4 * gradient.size * place_in_span()[1], _MAX_CG_STEPS)

    def step(last: _Conjugate) -> _Conjugate:
        x, r, p, steps, _ = last
        q = radius / size * hessian(p)
        curvature, square, *to_ball = dots((p, q), (r, r), (x, x), (x, p), (p, p))
        limit = _to_boundary(*to_ball)
        inside = square < limit * curvature
        distance = jnp.where(inside, square / curvature, limit)
        distance = jnp.where(jnp.isnan(curvature), 0, distance)
        left = dot(r := r - distance * q, r)
        going = inside & (left > rtol**2) & (steps + 1 < max_steps)
        return _Conjugate(x + distance * p, r, r + left / square * p, steps + 1, going)

    down, going = -gradient / size, (size > 0) & (size < jnp.inf)
    start = _Conjugate(jnp.zeros_like(gradient), down, down, jnp.int32(0), going)
    return radius * jax.lax.while_loop(lambda state: state.going, step, start).x


def _to_boundary(xx: Scalar, xp: Scalar, pp: Scalar) -> Scalar:
    """The `t >= 0` at which `x + t * p` leaves the unit ball, from their products."""
    return jnp.where(pp > 0, (jnp.sqrt(xp**2 + pp * jnp.maximum(1 - xx, 0)) - xp) / pp, 0)


def dogleg(hessian: Matvec, gradient: Vector, newton: Vector, radius: Scalar) -> Vector:
    """From Steihaug's point towards Newton's, unless negative curvature spoils that."""
    inner = steihaug(hessian, gradient, radius, 0.1)
    x, p = inner / radius, (newton - inner) / radius
    onward = jnp.minimum(_to_boundary(*dots((x, x), (x, p), (p, p))), 1)
    steps = jnp.stack([inner + onward * (newton - inner), inner])
    outer, plain = jax.lax.map(lambda x: dot(x, gradient + hessian(x) / 2), steps)
    return jnp.where(outer <= (1 - _SLACK) * plain, steps[0], inner)


def levenberg_marquardt(
    model: Quadratic, unit: Vector, radius: Scalar, room: Any, wanted: Flag, plain: bool
) -> Vector:
    """The least of `model` subject to `|step / unit| <= radius` and to the bounds `room`.

    An entry that meets its bound stays there while the others are solved for again (Lin
    and Moré, 1999).
    """
    values, units = model.values, jnp.where(model.free, model.scale * unit, 0)
    factor = jnp.sqrt(jnp.abs(values))[:, None] * model.vectors * units[None]
    hessian = matmul(factor.T, jnp.sign(values)[:, None] * factor)
    gradient = matmul(model.slopes, model.vectors) * units
    # Only a slope that the model itself has along a flat direction is followed.
    sloping, convex = ((values == 0) & (model.slopes != 0)).any(), values.min() >= 0

    def on_face(face: tuple[Vector, Mask, Flag]) -> tuple[Vector, Mask, Flag]:
        last, free, _ = face
        block = jnp.where(jnp.outer(free, free), hessian, 0)
        sizes, vectors = spectrum(jnp.where(free[None], factor, 0), block, convex, plain)
        fixed = jnp.where(free, 0, last / unit)
        slopes = matmul(vectors, jnp.where(free, gradient + matmul(hessian, fixed), 0))
        left = jnp.sqrt(jnp.maximum(1 - dot(fixed / radius, fixed / radius), _SLACK**2))
        slopes = jnp.where((sizes == 0) & ~sloping, 0, slopes)
        x = _within_ball(sizes, slopes, left * radius)
        target = jnp.where(free, matmul(x, vectors) * unit, last)
        if room is None:
            return target, free, jnp.array(False)
        projected, change = room.clip(target), target - last
        outside = projected != target
        fractions = jnp.where(outside, (projected - last) / change, 1)
        first = outside & (fractions <= fractions.min())
        cut = jnp.where(first, projected, room.clip(last + fractions.min() * change))
        whole = model.change(projected) <= model.change(cut)
        step, free = jnp.where(whole, projected, cut), free & ~(first | (whole & outside))
        better = model.change(step) <= model.change(last)
        return jnp.where(better, step, last), free, better & outside.any() & free.any()

    newton = model.newton()
    shortened = jnp.fmin(radius / length(newton / unit), 1) * newton
    shortened = shortened if room is None else room.clip(shortened)
    enough = (shortened == newton).all() & model.regular
    start = jnp.zeros_like(unit), model.free, wanted & ~enough
    step, _, _ = jax.lax.while_loop(lambda face: face[2], on_face, start)
    # In these units, directions that the model resolves may be lost in rounding.
    return jnp.where(model.change(step) < model.change(shortened), step, shortened)


def _within_ball(values: Vector, slopes: Vector, radius: Scalar) -> Vector:
    """The least of a diagonal quadratic in a ball, by Newton's method on the reciprocal
    of the step's length, which converges from below (Moré and Sorensen, 1983).

    It is first shifted until its most negative curvature is as large and positive.
    Following that curvature to the boundary instead often ends in a valley with no floor.
    """
    values, slopes = values - 2 * jnp.minimum(values.min(), 0), slopes / radius
    at = lambda shift: jnp.where(slopes == 0, 0, -slopes / (values + shift))

    def improve(state: tuple[Scalar, Count]) -> tuple[Scalar, Count]:
        shift, x = state[0], at(state[0])
        square, slope = dots((x, x), (x, jnp.where(x == 0, 0, x / (values + shift))))
        return shift + (jnp.sqrt(square) - 1) * square / slope, state[1] + 1

    outside = lambda s: (jnp.linalg.norm(at(s[0])) > 1 + _SLACK) & (s[1] < _MAX_SHIFTS)
    start = jnp.maximum((jnp.abs(slopes) - values).max(), 0), jnp.int32(0)
    return radius * at(jax.lax.while_loop(outside, improve, start)[0])
