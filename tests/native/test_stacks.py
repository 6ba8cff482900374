"""Random stacks of transformations and of solves inside solves, against closed forms.

Each layer takes a positive function of a positive number to another, in two versions:
through the library, and by a formula. `--long` runs many more seeds.
"""

import jax
import jax.numpy as jnp
import numpy as np

import implicit_ad as iad

SEEDS = {"quick": 8, "long": 100}
ONES = np.ones(2)


def by_ode(stepper):
    field = lambda f: lambda t, y, x: -f(x) * y * y
    solve = lambda f, x: (
        iad.odeint(field(f), ONES, [0, 0.5, 1], x, solver=stepper()).value
    )
    return (
        lambda f: lambda x: solve(f, x)[1:].sum(),
        lambda f: lambda x: 2 / (1 + f(x) / 2) + 2 / (1 + f(x)),
    )


SOLVES = {
    "root": (
        lambda f: lambda x: iad.root_find(lambda y, x: y * y - f(x), ONES, x).value.sum(),
        lambda f: lambda x: 2 * jnp.sqrt(f(x)),
    ),
    "fixed point": (
        lambda f: (
            lambda x: iad.fixed_point(lambda y, x: (y + f(x) / y) / 2, 1.0, x).value
        ),
        lambda f: lambda x: jnp.sqrt(f(x)),
    ),
    "minimum": (
        lambda f: (
            lambda x: iad.minimise(lambda y, x: jnp.exp(y) - (1 + f(x)) * y, 0.0, x).value
        ),
        lambda f: lambda x: jnp.log1p(f(x)),
    ),
    "fit": (
        lambda f: (
            lambda x: (
                iad.least_squares(lambda y, x: jnp.stack([y - f(x), x * y]), 1.0, x).value
            )
        ),
        lambda f: lambda x: f(x) / (1 + x * x),
    ),
    "explicit": by_ode(iad.Tsit5),
    "stiff": by_ode(iad.Rodas5P),
}


def batch(count):
    return lambda f: lambda x: jax.vmap(f)(x * np.linspace(1, 1.5, count)).mean()


def jacobian(mode, count):
    """With several tangents or cotangents at once."""
    weights = np.linspace(1, 2, count)
    several = lambda f: lambda xs: f(weights @ xs / weights.sum()) * weights
    return lambda f: (
        lambda x: 1 + mode(several(f))(x * np.ones(count)).sum() ** 2 / count**2
    )


DERIVATIVES = {
    "jvp": lambda f: lambda x: 1 + jax.jvp(f, (x,), (jnp.ones_like(x),))[1] ** 2,
    "vjp": lambda f: lambda x: 1 + jax.grad(f)(x) ** 2,
    "jacfwd of 3": jacobian(jax.jacfwd, 3),
    "jacfwd of 17": jacobian(jax.jacfwd, 17),
    "jacrev of 2": jacobian(jax.jacrev, 2),
}
OTHERS = {
    "jit": jax.jit,
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "map": lambda f: lambda x: jax.lax.map(f, jnp.stack([x, 2 * x])).mean(),
    **{f"vmap of {count}": batch(count) for count in (1, 3, 11, 70)},
}


def stack(seed):
    """The names of the layers, from the inside out."""
    rng = np.random.default_rng(seed)
    solves = 1 + (seed % 4 == 3)
    layers = [
        *rng.choice(list(SOLVES), solves),
        *rng.choice(list(DERIVATIVES), 1 + (seed % 4 == 1)),
        *rng.choice(list(OTHERS), rng.integers(1, 3)),
    ]
    return [layers[0], *rng.permutation(layers[1:])]


def test_a_random_stack(seed):
    found = exact = lambda x: x + jnp.sin(x) ** 2
    for name in (names := stack(seed)):
        ours, formula = SOLVES.get(name) or [(DERIVATIVES | OTHERS)[name]] * 2
        found, exact = ours(found), formula(exact)
    x = jnp.asarray(0.7)
    np.testing.assert_allclose(
        jax.jit(found)(x), jax.jit(exact)(x), rtol=1e-6, err_msg=str(names)
    )
