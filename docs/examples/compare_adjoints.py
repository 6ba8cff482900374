"""Compare the ODE adjoints on a non-stiff and on a stiff problem.

Give a folder as the argument to save the plots there (the `plot` extra).
"""

import pathlib
import sys

import jax
import jax.numpy as jnp

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

ADJOINTS = {
    "discrete": iad.DiscreteAdjoint(),
    "backsolve": iad.BacksolveAdjoint(),
    "interpolating": iad.InterpolatingAdjoint(),
}


def predator_prey(t, y, k):
    return y * jnp.stack([k[0] - k[1] * y[1], k[2] * y[0] - 3])


def robertson(t, y, k):
    slow, fast = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
    return jnp.stack([-slow, slow - fast, fast])


def compare(field, stepper, y0, end, rates):
    def loss(logs, adjoint, rtol=1e-6):
        options = {"solver": stepper(rtol, 1e-4 * rtol), "adjoint": adjoint}
        return iad.odeint(field, jnp.array(y0), [0, end], jnp.exp(logs), **options).value[
            -1, 0
        ]

    logs = jnp.log(jnp.array(rates))
    reference = jax.grad(loss)(logs, None, 1e-11)
    return iad.compare_adjoints(loss, logs, ADJOINTS, reference=reference)


def main():
    problems = {
        "non-stiff": (predator_prey, iad.Tsit5, [1.0, 1.0], 10, [1.5, 1.0, 1.0]),
        "stiff": (robertson, iad.Rodas5P, [1.0, 0, 0], 1e5, [0.04, 3e7, 1e4]),
    }
    for name, problem in problems.items():
        comparison = compare(*problem)
        print(f"{name}\n{comparison}\n")
        if len(sys.argv) > 1:
            comparison.plot().savefig(pathlib.Path(sys.argv[1], f"adjoints_{name}.png"))


if __name__ == "__main__":
    main()
