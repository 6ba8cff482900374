"""The square systems of Moré, Garbow and Hillstrom, "Testing unconstrained optimization
software", ACM TOMS 7 (1981), each with its standard start."""

import jax
import jax.numpy as jnp
import numpy as np

N = 10
INDEX = np.arange(1, N + 1)
H = 1 / (N + 1)
T = H * INDEX
BELOW, ABOVE = np.eye(N, k=-1), np.eye(N, k=1)

SYSTEMS = {}


def starting_at(*x0):
    def register(fn):
        SYSTEMS[fn.__name__] = fn, np.array(x0, float)
        return fn

    return register


@starting_at(-1.2, 1)
def rosenbrock(x):
    return jnp.array([1 - x[0], 10 * (x[1] - x[0] ** 2)])


@starting_at(3, -1, 0, 1)
def powell_singular(x):
    forms = np.array([[1, 10, 0, 0], [0, 0, 1, -1], [0, 1, -2, 0], [1, 0, 0, -1]]) @ x
    return np.sqrt([1, 5, 1, 10]) * jnp.concatenate([forms[:2], forms[2:] ** 2])


@starting_at(0, 1)
def powell_badly_scaled(x):
    return jnp.array([1e4 * x.prod() - 1, jnp.exp(-x).sum() - 1.0001])


@starting_at(-3, -1, -3, -1)
def wood(x):
    odd, even = x[::2], x[1::2]
    valley = np.array([200, 180]) * (even - odd**2)
    coupling = 20.2 * (even - 1) + 19.8 * (even[::-1] - 1)
    return jnp.stack([odd - 1 - odd * valley, valley + coupling], axis=1).ravel()


@starting_at(-1, 0, 0)
def helical_valley(x):
    theta = (jnp.arctan2(x[1], x[0]) / (2 * np.pi) + 0.25) % 1 - 0.25
    return jnp.array([10 * x[2] - 100 * theta, 10 * jnp.linalg.norm(x[:2]) - 10, x[2]])


@starting_at(*np.zeros(6))
@jax.grad
def watson(x):
    t, p = np.arange(1, 30) / 29, x[::-1]
    ode = jnp.polyval(jnp.polyder(p), t) - jnp.polyval(p, t) ** 2 - 1
    return jnp.sum(jnp.append(ode, jnp.array([x[0], x[1] - x[0] ** 2 - 1])) ** 2) / 2


@starting_at(*np.arange(1, 6) / 6)
def chebyquad(x):
    series = [np.polynomial.Chebyshev.basis(k) for k in range(1, 6)]
    powers = [np.polynomial.chebyshev.cheb2poly(p.coef)[::-1] for p in series]
    means = jnp.array([jnp.polyval(p, 2 * x - 1).mean() for p in powers])
    return means - np.array([p.integ(lbnd=-1)(1) / 2 for p in series])


@starting_at(*np.full(N, 0.5))
def brown_almost_linear(x):
    return (x + x.sum() - N - 1).at[-1].set(x.prod() - 1)


@starting_at(*(T**2 - T))
def boundary_value(x):
    return (2 * np.eye(N) - BELOW - ABOVE) @ x + H**2 / 2 * (x + T + 1) ** 3


@starting_at(*(T**2 - T))
def integral_equation(x):
    kernel = np.tril(np.outer(1 - T, T)) + np.triu(np.outer(T, 1 - T), 1)
    return x + H / 2 * kernel @ (x + T + 1) ** 3


@starting_at(*np.full(N, 1 / N))
def trigonometric(x):
    versine = 1 - jnp.cos(x)
    return versine.sum() + INDEX * versine - jnp.sin(x)


@starting_at(*(1 - INDEX / N))
def variably_dimensioned(x):
    moment = INDEX @ (x - 1)
    return x - 1 + INDEX * (moment + 2 * moment**3)


@starting_at(*-np.ones(N))
def broyden_tridiagonal(x):
    return 1 + 3 * x - 2 * x**2 - (BELOW + 2 * ABOVE) @ x


@starting_at(*-np.ones(N))
def broyden_banded(x):
    neighbours = np.tri(N, k=1) - np.tri(N, k=-6) - np.eye(N)
    return 1 + 2 * x + 5 * x**3 - neighbours @ (x + x**2)


def starts(x0):
    """The standard start, and 10 and 100 times it, or times ones if it is zero."""
    return [x0] + [k * (x0 if x0.any() else np.ones_like(x0)) for k in (10, 100)]
