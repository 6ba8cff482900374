"""Two whole jobs, each as a function and the point at which to call it."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import implicit_ad as iad


def cart_pole(intervals=100, by_odeint=False):
    """A swing-up's least effort by multiple shooting, and its slope in the pole's mass.

    It is from Kelly, SIAM Review 59, 849 (2017). IPOPT gives 62.3464 and 96.3911.
    """
    h, upright = 2 / intervals, np.array([1, np.pi, 0, 0])

    def rates(x, force, mass):
        sine, cosine = jnp.sin(x[1]), jnp.cos(x[1])
        swing, inertia = 0.5 * mass * sine * x[3] ** 2, 1 + mass * sine**2
        cart = swing + force + 9.81 * mass * cosine * sine
        pole = cosine * swing + cosine * force + 9.81 * (1 + mass) * sine
        return jnp.stack([x[2], x[3], cart / inertia, -pole / (0.5 * inertia)])

    def advance(x, force, mass):
        field = lambda x: rates(x, force, mass)
        if by_odeint:
            return iad.odeint(lambda t, x, _: field(x), x, [0, h]).value[-1]
        slopes = [field(x)]
        for share in (0.5, 0.5, 1):
            slopes.append(field(x + share * h * slopes[-1]))
        return x + h / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])

    def defects(z, mass):
        ends = jax.vmap(advance, (0, 0, None))(z["x"][:-1], z["u"], mass)
        return z["x"][0], z["x"][1:] - ends, z["x"][-1] - upright

    effort = lambda z, _: h * jnp.sum(z["u"] ** 2)
    guess = {"x": np.linspace(0, upright, intervals + 1), "u": np.zeros(intervals)}
    upper = {"x": np.tile([2, np.inf, np.inf, np.inf], (intervals + 1, 1))}
    upper["u"] = np.full(intervals, 10.0)
    options = {"equalities": defects, "bounds": (jax.tree.map(np.negative, upper), upper)}
    least = lambda mass: effort(iad.minimise(effort, guess, mass, **options).value, mass)
    return lambda mass: jax.jvp(least, (mass,), (1.0,)), 0.3


def theophylline():
    """Minus the log likelihood of a mixed-effects model of 12 subjects, and its gradient.

    Each subject's effects on absorption and clearance are integrated out by Laplace's
    approximation. The parameters are the logs of the rates of elimination and absorption,
    of the clearance, of the effects' spreads, and of the noise.
    """
    data = json.loads(pathlib.Path(__file__).with_name("theophylline.json").read_text())
    subjects = [
        jnp.array(data[name], float) for name in ("dose", "time", "concentration")
    ]

    def marginal(p, dose, ts, measured):
        def joint(effects, p):
            elimination, (absorption, clearance) = (
                jnp.exp(p[0]),
                jnp.exp(p[1:3] + effects),
            )
            field = lambda t, y, _: jnp.stack(
                [-absorption * y[0], absorption * y[0] - elimination * y[1]]
            )
            dosing = {"jumps": [0.0], "on_jump": lambda i, t, y, _: y.at[0].add(dose)}
            amounts = iad.odeint(field, jnp.zeros(2), ts, t0=0.0, **dosing).value[:, 1]
            misfit = amounts * elimination / clearance - measured
            return (
                -norm.logpdf(misfit, 0, jnp.exp(p[5])).sum()
                - norm.logpdf(effects, 0, jnp.exp(p[3:5])).sum()
            )

        mode = iad.minimise(joint, jnp.zeros(2), p).value
        curvature = jax.hessian(joint)(mode, p) / (2 * np.pi)
        return joint(mode, p) + jnp.linalg.slogdet(curvature)[1] / 2

    total = lambda p: jax.vmap(marginal, (None, 0, 0, 0))(p, *subjects).sum()
    return jax.value_and_grad(total), np.array([-2.5, 0.5, -3.2, -0.5, -1.5, -0.3])
