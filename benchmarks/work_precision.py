"""Time against the gradient's error, for every adaptive stepper and for Diffrax's.

Give a file name as the argument to save the plot.
"""

import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.flatten_util import ravel_pytree
from stiff import PROBLEMS, diffrax_loss, gradient_error, our_loss
from timing import print_table, race

import implicit_ad as iad

IMPLICIT = [
    iad.Rodas5P,
    iad.Kvaerno5,
    iad.Radau5,
    iad.ImplicitMidpoint,
    iad.ImplicitEuler,
]


def curve(loss, x, reference, tolerances):
    """The gradient's error and the warm time at each tolerance that succeeds."""
    fn, points = jax.jit(jax.value_and_grad(loss)), []
    for rtol in tolerances:
        run = lambda rtol=jnp.asarray(rtol): fn(x, rtol)  # noqa: B008
        # Diffrax gives a finite gradient even when it has run out of steps.
        if (error := gradient_error(run, reference)) < 0.1:
            points.append((error, race({"": run}, rounds=7)[""].warm))
    return np.array(points).T


def stiff_curves():
    problem = PROBLEMS["ROBER"]
    losses = {s.__name__: our_loss(problem, s, throw=False) for s in IMPLICIT}
    for stepper in (diffrax.Kvaerno5, diffrax.Kvaerno3):
        losses[f"Diffrax {stepper.__name__}"] = diffrax_loss(problem, stepper)
    x, tolerances = jnp.log(problem.parameters), 10.0 ** -np.arange(2, 10)
    reference = jax.grad(losses["Rodas5P"])(x, 1e-12)
    return {name: curve(loss, x, reference, tolerances) for name, loss in losses.items()}


def neural_curves():
    """32 trajectories of 4 states, through a tanh network with two layers of 64."""
    network = eqx.nn.MLP(4, 4, 64, 2, jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(network, eqx.is_array)
    x, unravel = ravel_pytree(jax.tree.map(lambda w: 3 * w, weights))
    y0 = jax.random.normal(jax.random.key(1), (32, 4))
    field = lambda t, y, weights: jax.vmap(eqx.combine(weights, rest))(y)

    def ours(x, rtol):
        sol = iad.odeint(field, y0, [0, 3], unravel(x), solver=iad.Tsit5(rtol, rtol))
        return jnp.mean(sol.value[-1] ** 2)

    def theirs(x, rtol):
        problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0, 3, None, y0, unravel(x)
        controller = diffrax.PIDController(rtol, rtol)
        return jnp.mean(
            diffrax.diffeqsolve(*problem, stepsize_controller=controller).ys ** 2
        )

    reference, tolerances = jax.grad(theirs)(x, 1e-13), 10.0 ** -np.arange(2, 11)
    losses = {"Tsit5": ours, "Diffrax Tsit5": theirs}
    return {name: curve(loss, x, reference, tolerances) for name, loss in losses.items()}


def time_at(points, error):
    """Interpolated on logarithmic axes."""
    errors, times = np.log(points[:, np.argsort(points[0])])
    return np.exp(np.interp(np.log(error), errors, times))


def main():
    jax.config.update("jax_enable_x64", True)
    panels = {
        "Neural ODE (non-stiff)": neural_curves(),
        "Robertson (stiff)": stiff_curves(),
    }
    neural = panels["Neural ODE (non-stiff)"]
    print("\nNeural ODE, warm time at equal gradient error\n")
    times = lambda error: {
        k: f"{1e3 * time_at(x, error):.1f} ms" for k, x in neural.items()
    }
    print_table([{"gradient error": f"{e:.0e}"} | times(e) for e in (1e-4, 1e-6, 1e-8)])
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    for panel, (title, curves) in zip(axes, panels.items(), strict=True):
        for name, (errors, times) in curves.items():
            style = "s--" if name.startswith("Diffrax") else "o-"
            panel.loglog(errors, 1e3 * times, style, label=name, markersize=4)
        panel.set(title=title, xlabel="gradient error", ylabel="value and gradient, ms")
        panel.legend(fontsize="small")
    if len(sys.argv) > 1:
        figure.savefig(sys.argv[1])


if __name__ == "__main__":
    main()
