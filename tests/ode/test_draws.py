"""A hunt for silent errors, in systems with pulses, doses, thresholds and events."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize_scalar

import implicit_ad as iad
from tests.ode.piecewise import System, draw, exact
from tests.ode.spellings import RAMPS, WINDOWS

SEEDS = {"quick": 2, "long": 50}
DRAWS = {"quick": 200, "long": 2000}
STEPPERS = [iad.AutoSwitch, iad.Rodas5P, iad.AutoSwitch, iad.Radau5, iad.AutoSwitch]


def solver_for(seed):
    """Each seed has its own spellings, stepper, mode and precision."""
    pick = lambda table, stride, shift: list(table)[(stride * seed + shift) % len(table)]
    names = pick(WINDOWS, 1, 1), pick(WINDOWS, 7, 4), pick(RAMPS, 1, 0)
    pulse, band, ramp = WINDOWS[names[0]], WINDOWS[names[1]], RAMPS[names[2]]
    stepper = STEPPERS[(seed + seed // 25) % len(STEPPERS)]()

    def solve(parameters, ts):
        span = ts[-1] - ts[0]

        def field(t, y, p):
            t, (x, z) = t.astype(y.dtype), y
            inside = band(x, p.low, p.high)
            sources = p.pulse * pulse(t, p.on, p.off) + p.band * inside
            sources += p.ramp * span * ramp((t - p.ramp_time) / span)
            sources += p.train * (t % p.period < p.duty)
            rate = p.rate + (p.band_rate - p.rate) * inside
            return jnp.stack([rate * (p.limit - x), sources - p.decay * z])

        p = System(*parameters)
        scale = lambda t, y, p: y.at[1].multiply(p.factor)
        sol = iad.odeint(
            field,
            jnp.stack([p.start, 0 * p.start]),
            ts,
            p,
            solver=stepper,
            jumps=p.dose_time[None],
            on_jump=lambda i, t, y, p: y.at[0].add(p.dose),
            events=iad.Event(lambda t, y, p: y[0] - p.mark, direction=1, reset=scale),
            throw=False,
        )
        return sol.value, (sol.value, sol.result.code)

    jacobian = (jax.jacrev, jax.jacfwd)[seed % 2](solve, has_aux=True)
    return names, jax.jit(lambda *xs: jax.lax.map(lambda x: jacobian(*x), xs))


def in_tolerances(found, found_slopes, parameters, ts, rtol, shift=0):
    """The errors of one draw, beside the system whose levels are higher by a `shift`."""
    p = System(*parameters.astype(float))
    levels = {name: getattr(p, name) * (1 + shift) for name in ("low", "high", "mark")}
    values, slopes, sizes, slope_sizes = exact(
        np.array(p._replace(**levels)), ts.astype(float)
    )
    # A sensitivity that is zero, or nearly, has the scale of its state and parameter.
    units = np.where(parameters == 0, p.limit, abs(parameters))
    scales = np.maximum(slope_sizes, sizes[:, None] / units)
    return abs(found - values) / (rtol * sizes), abs(found_slopes - slopes) / (
        rtol * scales
    )


def judged(found, found_slopes, parameters, ts, rtol):
    """An output inside a thin band, or next to a crossing, magnifies any error in the
    level. So it may be that of a system whose levels differ by up to one tolerance."""
    worst = lambda errors: max(np.nan_to_num(x).max() for x in errors)
    at = lambda x: in_tolerances(found, found_slopes, parameters, ts, rtol, x * rtol)
    if worst(errors := at(0)) <= 1000:
        return errors
    best = minimize_scalar(lambda x: worst(at(x)), bounds=(-1, 1)).x
    return min(errors, at(-1), at(best), at(1), key=worst)


def hunt(seed, count):
    """Each draw's code, and the errors of its value and derivative in tolerances."""
    single = seed % 6 == 5
    dtype, rtol, narrowest = (np.float32, 1e-4, 1e-2) if single else (float, 1e-8, 1e-8)
    rng = np.random.default_rng(seed)
    draws = (draw(rng, narrowest) for _ in range(count))
    parameters, ts = (np.array(x, dtype) for x in zip(*draws, strict=True))
    names, solve = solver_for(seed)
    slopes, (values, codes) = jax.tree.map(np.array, solve(parameters, ts))
    errors = (
        judged(*row, rtol) for row in zip(values, slopes, parameters, ts, strict=True)
    )
    return names, codes, *map(np.array, zip(*errors, strict=True))


def test_no_value_or_derivative_is_silently_wrong(seed, request):
    count = DRAWS["long" if request.config.getoption("long") else "quick"]
    names, codes, errors, slope_errors = hunt(seed, count)
    assert errors[codes == 0].max() < 1000, names
    assert np.nanmax(slope_errors) < 1000, names
    failed = (codes != 0) | np.isnan(slope_errors).any(axis=(1, 2, 3))
    assert failed.sum() <= count // 1000, (names, np.flatnonzero(failed))
