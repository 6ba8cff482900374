"""Problems that several of these tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import implicit_ad as iad
from implicit_ad._core.layout import Layout
from implicit_ad._linear.backend import Operator, System
from implicit_ad._linear.choice import choose
from implicit_ad._linear.regularity import AtRoot, Evidence


def laplacian(u):
    """Minus the second differences along each axis, with zeros outside."""
    pad = lambda axis: jnp.pad(u, [(int(i == axis),) * 2 for i in range(u.ndim)])
    return -sum(jnp.diff(pad(axis), 2, axis) for axis in range(u.ndim))


def laplacian_matrix(*shape):
    line = lambda n: scipy.sparse.diags_array(
        [-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)
    )
    return scipy.sparse.kronsum(*map(line, shape[::-1])) if shape[1:] else line(*shape)


def root(fn, y0, args=None, linear_solver=None, **options):
    solver = iad.Newton(linear_solver=linear_solver)
    return iad.root_find(fn, y0, args, solver=solver, **options)


def derivative_only(fn, y, args, linear_solver=None, throw=False):
    """A known root `y` of `fn(y, args)`, with its derivative in `args`."""
    given, condition = lambda *_: (y, None), lambda y, _, args, __: fn(y, args)
    options = {"linear_solver": linear_solver, "throw": throw}
    return iad.implicit_jvp(given, condition, args, **options)[0]


def backend_for(fn, n, linear_solver=None, dtype=np.float64, **options):
    y = jnp.zeros(n, dtype)
    return choose(linear_solver, System(fn, y, Layout.of(y), **options))


def both_solves(linear_solver, n, dtype=np.float64):
    """A compiled `(matrix, b) -> (x, ok), (x, ok)`, with the matrix and its transpose."""

    @jax.jit
    def solves(matrix, b):
        backend = backend_for(lambda v: (matrix @ v).real, n, linear_solver, dtype)
        fn, y, ones = lambda v: matrix @ v, jnp.zeros(n, dtype), jnp.ones(n, dtype)
        sides = (fn, False), (lambda v: v @ matrix, True)
        if jnp.iscomplexobj(matrix):  # Only a stepper's is, whose solves are not tested.
            factors = backend.factorise(Operator(fn, b, (y,)))
            return [backend.solve(factors, f, b, side, None) for f, side in sides]
        at = AtRoot.of(backend, fn, y, Evidence(y, y, ones, ones, linear=True), None)
        found = [at.solve(backend, f, b, side) for f, side in sides]
        return [(x, code == 0) for x, code in found]

    return solves


def matrices(n):
    """Matrices by name. Each is regular, and hard in its own way."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(n, n)) / n**0.5
    easy, poisson = np.eye(n) + noise / 2, laplacian_matrix(n).toarray()
    rotation = np.linalg.qr(noise)[0]
    return {
        "easy": easy,
        "poisson": poisson,
        "negative": -poisson,
        "indefinite": poisson - 0.7 * np.eye(n),
        "rows": 10 ** random.uniform(-9, 9, (n, 1)) * easy,
        "one small row": np.diag([1e-14] + [1.0] * (n - 1)),
        "one small direction": rotation * np.array([1e-6] + [1] * (n - 1)) @ rotation.T,
        "permutation": np.roll(np.eye(n), 1, axis=0),
        "random": noise,
    }


def assert_solves(solves, matrix, rtol):
    """Both solves recover a known solution, whose size suits the matrix's scales."""
    x = np.random.default_rng(1).normal(size=len(matrix)).astype(matrix.dtype)
    (found, ok), _ = solves(matrix, matrix @ x)
    assert ok
    np.testing.assert_allclose(found, x, rtol=0, atol=rtol * np.abs(x).max())
    rows = np.abs(matrix).max(axis=1)
    _, (found, ok) = solves(matrix, (x / rows) @ matrix)
    assert ok
    np.testing.assert_allclose(found * rows, x, rtol=0, atol=rtol * np.abs(x).max())
