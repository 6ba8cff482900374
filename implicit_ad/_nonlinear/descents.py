"""Steps that lower a quadratic within a trust region."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._compile.devices import place_in_span
from .._core.vectors import (
    Flag,
    Scalar,
    Vector,
    dot,
    dots,
    length,
    matmul,
    nonzero_or_one,
    norm,
)
from .._linear.backend import Matvec
from .._linear.spectrum import Spectrum
from .bounds import Box, Mask
from .quadratic import Quadratic

_MAX_CG_STEPS = 200
_MAX_SHIFTS = 30
# How far a step may miss the radius (Moré, 1978).
_SLACK = 0.1


class _Conjugate(eqx.Module):
    x: Vector
    residual: Vector
    direction: Vector
    steps: Int[Array, ""]
    going: Flag


def steihaug(hessian: Matvec, gradient: Vector, radius: Scalar, rtol: float) -> Vector:
    """Lower `gradient . x + x . hessian(x) / 2` subject to `|x| <= radius`.

    These are conjugate gradients that stop at the boundary, and go there along any
    direction of negative curvature (Steihaug, 1983). A zero gradient costs nothing.
    """
    # In units of the radius and of the gradient, no square overflows.
    size = length(gradient)
    gain = radius / nonzero_or_one(size)
    max_steps = min(4 * gradient.size * place_in_span()[1], _MAX_CG_STEPS)

    def step(last: _Conjugate) -> _Conjugate:
        x, r, p = last.x, last.residual, last.direction
        q = gain * hessian(p)
        curvature, square, *to_ball = dots((p, q), (r, r), (x, x), (x, p), (p, p))
        limit = _to_boundary(*to_ball)
        inside = square < limit * curvature
        distance = jnp.where(inside, square / curvature, limit)
        distance = jnp.where(jnp.isnan(curvature), 0, distance)
        r = r - distance * q
        left = dot(r, r)
        going = inside & (left > rtol**2) & (last.steps + 1 < max_steps)
        return _Conjugate(
            x + distance * p, r, r + left / square * p, last.steps + 1, going
        )

    downhill, going = -gradient / nonzero_or_one(size), (size > 0) & (size < jnp.inf)
    start = _Conjugate(jnp.zeros_like(gradient), downhill, downhill, jnp.int32(0), going)
    return radius * jax.lax.while_loop(lambda state: state.going, step, start).x


def _to_boundary(xx: Scalar, xp: Scalar, pp: Scalar) -> Scalar:
    """The `t >= 0` at which `x + t * p` leaves the unit ball, from their products."""
    return (jnp.sqrt(xp**2 + pp * jnp.maximum(1 - xx, 0)) - xp) / nonzero_or_one(pp)


def dogleg(hessian: Matvec, gradient: Vector, newton: Vector, radius: Scalar) -> Vector:
    """From Steihaug's point towards Newton's, unless negative curvature makes that worse."""
    inner = steihaug(hessian, gradient, radius, 0.1)
    x, p = inner / radius, (newton - inner) / radius
    onward = jnp.minimum(_to_boundary(*dots((x, x), (x, p), (p, p))), 1)
    steps = jnp.stack([inner + onward * (newton - inner), inner])
    outer, plain = jax.lax.map(lambda x: dot(x, gradient + hessian(x) / 2), steps)
    return jnp.where(outer <= (1 - _SLACK) * plain, steps[0], inner)


class _Face(eqx.Module):
    """A step within the bounds, of which the entries that are `free` may yet change."""

    step: Vector
    free: Mask
    going: Flag


def levenberg_marquardt(
    model: Quadratic,
    unit: Vector,
    radius: Scalar,
    room: Box | None,
    wanted: Flag,
    plain: bool,
) -> Vector:
    """The least of `model` subject to `|step / unit| <= radius`, and to the bounds `room`.

    An entry that meets its bound stays there while the others are solved for again (Lin
    and Moré, 1999).
    """
    values = model.spectrum.values
    factor = jnp.sqrt(jnp.abs(values))[:, None] * model.spectrum.vectors
    factor = factor * jnp.where(model.free, model.scale * unit, 0)[None]
    hessian = matmul(factor.T, jnp.sign(values)[:, None] * factor)
    gradient = matmul(model.slopes, model.spectrum.vectors) * model.scale * unit

    def solve(face: _Face) -> _Face:
        free, fixed = face.free, jnp.where(face.free, 0, face.step / unit)
        block = jnp.where(free[:, None] & free[None], hessian, 0)
        spectrum = Spectrum.of(
            jnp.where(free[None], factor, 0), block, values.min() >= 0, plain
        )
        slopes = matmul(
            spectrum.vectors, jnp.where(free, gradient + matmul(hessian, fixed), 0)
        )
        # Only a slope that the model itself has along a flat direction is followed.
        sloping = (jnp.where(values == 0, model.slopes, 0) != 0).any()
        slopes = jnp.where((spectrum.values == 0) & ~sloping, 0, slopes)
        left = radius * jnp.sqrt(
            jnp.maximum(1 - dot(fixed / radius, fixed / radius), _SLACK**2)
        )
        x = matmul(_within_ball(spectrum.values, slopes, left), spectrum.vectors)
        target = jnp.where(free, x * unit, face.step)
        if room is None:
            return _Face(target, free, jnp.array(False))
        projected, change = room.clip(target), target - face.step
        outside = projected != target
        fractions = jnp.where(outside, (projected - face.step) / change, 1)
        first = outside & (fractions <= fractions.min())
        cut = jnp.where(first, projected, room.clip(face.step + fractions.min() * change))
        whole = model.change(projected) <= model.change(cut)
        step, free = (
            jnp.where(whole, projected, cut),
            free & ~jnp.where(whole, outside, first),
        )
        better = model.change(step) <= model.change(face.step)
        return _Face(
            jnp.where(better, step, face.step), free, better & outside.any() & free.any()
        )

    newton = model.newton()
    reach = jnp.fmin(radius / length(newton / unit), 1)
    shortened = reach * newton if room is None else room.clip(reach * newton)
    enough = (shortened == newton).all() & model.regular
    start = _Face(jnp.zeros_like(unit), model.free, wanted & ~enough)
    step = jax.lax.while_loop(lambda face: face.going, solve, start).step
    # In these units, directions that the model resolves may be lost in rounding.
    return jnp.where(model.change(step) < model.change(shortened), step, shortened)


def _within_ball(values: Vector, slopes: Vector, radius: Scalar) -> Vector:
    """The least of a diagonal quadratic in a ball, by Newton's method on the reciprocal of
    the step's length, which converges from below (Moré and Sorensen, 1983)."""
    least, eps = jnp.minimum(values.min(), 0), jnp.finfo(values.dtype).eps
    values, slopes = values - least, slopes / radius
    # With no slope along the most negative curvature, any small one gives the step.
    slopes = jnp.where(
        (values == 0) & (jnp.abs(slopes) < -eps * least), eps * least, slopes
    )
    at = lambda shift: jnp.where(slopes == 0, 0, -slopes / (values + shift))

    def improve(state: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
        shift, x = state[0], at(state[0])
        slope = jnp.sum(jnp.where(x == 0, 0, x**2 / (values + shift)))
        return shift + (norm(x) - 1) * dot(x, x) / slope, state[1] + 1

    outside = lambda state: (norm(at(state[0])) > 1 + _SLACK) & (state[1] < _MAX_SHIFTS)
    start = jnp.maximum((jnp.abs(slopes) - values).max(), 0), jnp.int32(0)
    return radius * at(jax.lax.while_loop(outside, improve, start)[0])
