"""What rounds: elementary functions, factorisations and complex numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax import lax

from tests.native.running import in_kernel, in_lanes

EDGES = [
    0.0,
    -0.0,
    1,
    -1,
    2,
    -2,
    0.5,
    np.inf,
    -np.inf,
    np.nan,
    88.7,
    709.7,
    710,
    -87,
    -708,
    1e30,
]
VECTORISED = "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"
OTHERS = {
    **{
        name: getattr(np, name)
        for name in ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt"]
    },
    **{name: getattr(np, name) for name in ["cosh", "sinh", "tan", "exp2", "sqrt"]},
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "logistic": scipy.special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def sample(dtype, count=20_000):
    rng = np.random.default_rng(0)
    sizes = np.concatenate([10 ** rng.uniform(-30, 12, count), rng.uniform(0, 3, count)])
    near = np.pi / 2 * np.arange(1, 200), 1 + rng.normal(size=200) * 1e-6
    return np.concatenate([EDGES, sizes * rng.choice([-1, 1], 2 * count), *near]).astype(
        dtype
    )


def assert_within_ulps(found, exact, ulps):
    """XLA takes subnormal numbers for zero."""
    info = np.finfo(found.dtype)
    with np.errstate(over="ignore"):
        exact = np.asarray(exact, found.dtype)
    np.testing.assert_allclose(found, exact, rtol=ulps * info.eps, atol=2 * info.tiny)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", VECTORISED)
def test_a_vector_function_is_within_a_few_ulps(name, dtype):
    x = sample(dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
    found = np.asarray(in_kernel(getattr(lax, name))(x))
    assert_within_ulps(found, exact, 3)
    np.testing.assert_array_equal(np.signbit(found[:2]), np.signbit(exact[:2]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_vector_power_is_within_a_few_ulps(dtype):
    x, rng = sample(dtype), np.random.default_rng(1)
    y = np.where(
        rng.random(x.size) < 0.2, rng.integers(-5, 6, x.size), rng.normal(0, 4, x.size)
    )
    grid = np.meshgrid(EDGES, EDGES)
    x, y = (np.append(a, b).astype(dtype) for a, b in zip((x, y), grid, strict=True))
    with np.errstate(all="ignore"):
        exact = x.astype(np.longdouble) ** y.astype(np.longdouble)
    assert_within_ulps(np.asarray(in_kernel(lax.pow)(x, y)), exact, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_other_functions_alone_and_in_vectors(dtype):
    x = sample(dtype, 20)[:56]
    every = lambda x: [getattr(lax, name)(x) for name in (*OTHERS, *VECTORISED)]
    with np.errstate(all="ignore"):
        exact = [
            fn(x.astype(float))
            for fn in (*OTHERS.values(), *map(np.__dict__.get, VECTORISED))
        ]
    for run in (in_kernel(every), in_kernel(lambda x: lax.map(every, x))):
        for found, expected in zip(run(x), exact, strict=True):
            assert_within_ulps(np.asarray(found), expected, 8)


def test_operations_on_bits_and_pairs_agree_with_xla():
    x, y = (a.ravel() for a in np.meshgrid(EDGES, EDGES))
    bits = lambda x: lax.bitcast_convert_type(x, np.int64)
    fn = lambda x, y: (
        bits(x),
        lax.nextafter(x + 3, y),
        lax.atan2(x, y),
        lax.lgamma(abs(x)),
        x / y,
        *lax.top_k(x[:32] + y[32:64] % 3, 5)[:1],
    )
    for found, expected in zip(in_kernel(fn)(x, y), jax.jit(fn)(x, y), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-14, atol=1e-15)


def alone_and_in_lanes(fn, *batches):
    alone = in_kernel(fn)
    each = [alone(*member) for member in zip(*batches, strict=True)]
    yield jax.tree.map(lambda *xs: np.stack(xs), *each)
    yield in_lanes(fn, [True] * len(batches))(*batches)
    yield in_kernel(jax.vmap(fn))(*batches)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (5, 3), (3, 7), (21, 21)])
def test_lu_is_lapacks(shape):
    matrices = np.random.default_rng(0).normal(size=(5, *shape))
    matrices[1, :, 0] = 0
    expected = jax.vmap(lax.linalg.lu)(matrices)
    for found in alone_and_in_lanes(lax.linalg.lu, matrices):
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-12)


@pytest.mark.parametrize("n", [1, 3, 21])
def test_cholesky_is_lapacks_or_nan(n):
    roots = np.random.default_rng(0).normal(size=(5, n, n + 2))
    matrices = roots @ roots.mT
    expected = np.linalg.cholesky(matrices)
    matrices[1, -1, -1], expected[1] = -1, np.tril(np.full((n, n), np.nan))
    for found in alone_and_in_lanes(lax.linalg.cholesky, matrices):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("n, columns", [(1, 1), (3, 1), (19, 1), (3, 2), (19, 11)])
def test_every_triangular_solve(n, columns):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, n, n)) / n + np.eye(n), rng.normal(size=(3, n, columns))
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    options = [
        dict(zip(names, map(bool, bits), strict=True)) for bits in np.ndindex(2, 2, 2, 2)
    ]
    solve = lambda a, b, o: lax.linalg.triangular_solve(
        a, b if o["left_side"] else b.T, **o
    )
    every = lambda a, b: [solve(a, b, option) for option in options]
    expected = jax.jit(jax.vmap(every))(a, b)
    for found in alone_and_in_lanes(every, a, b):
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-12)


@pytest.mark.parametrize(
    "m, k, n", [(1, 70, 1), (33, 17, 1), (1, 17, 33), (9, 40, 21), (64, 3, 64)]
)
def test_products_in_every_layout(m, k, n):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, m, k)), rng.normal(size=(3, k, n))
    every = lambda a, b, at, bt: jnp.stack([a @ b, at.T @ b, a @ bt.T, at.T @ bt.T])
    for found in alone_and_in_lanes(every, a, b, a.mT, b.mT):
        np.testing.assert_allclose(found, np.stack([a @ b] * 4, axis=1), atol=1e-12)


def test_complex_arithmetic():
    rng = np.random.default_rng(0)
    z, w = rng.normal(size=(2, 3, 20)) + 1j * rng.normal(size=(2, 3, 20))
    w[0, :2] *= 1e200, 1e-200
    every = lambda lib: (
        lambda z, w: [z / w, lib.exp(z), abs(w), z**-2, z.conj() * w, lib.cumsum(z, -1)]
    )
    for found in alone_and_in_lanes(every(jnp), z, w):
        for x, y in zip(found, every(np)(z, w), strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-13)


_MATRIX = lambda x: jnp.eye(4) + jnp.outer(x, x)
EVERYDAY = {
    "tables": lambda x: (
        jnp.interp(3 * x, np.arange(4.0), x) + x[jnp.searchsorted(x, 0.5)]
    ),
    "linear algebra": lambda x: (
        jnp.linalg.solve(_MATRIX(x), x) * jnp.linalg.slogdet(_MATRIX(x))[1]
    ),
    "activations": lambda x: (
        jax.nn.softmax(jax.nn.gelu(x, False) + jax.nn.softplus(x)) * jax.nn.elu(x)
    ),
    "statistics": lambda x: jnp.median(x) * jnp.var(x) + jax.scipy.stats.norm.cdf(x),
    "formulas": lambda x: (
        jnp.polyval(x, x) + jnp.sinc(x) * jnp.hypot(x, x % 0.3) + jnp.log10(x) ** 2
    ),
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_functions_and_their_gradients_fit_a_kernel(name):
    both, x = (
        jax.value_and_grad(lambda x: EVERYDAY[name](x).sum()),
        np.array([0.1, 0.35, 0.65, 0.8]),
    )
    for found, expected in zip(in_kernel(both)(x), jax.jit(both)(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("n", [3, 100])
def test_the_start_of_a_reduction_counts_once(n):
    x, add, larger = (
        -np.arange(1.0, n + 1),
        lambda a, b: a + b,
        lambda a, b: jnp.maximum(a, b),
    )
    found = in_kernel(lambda x: [lax.reduce(x, 5.0, f, (0,)) for f in (add, larger)])(x)
    np.testing.assert_array_equal(found, [5 + x.sum(), 5])


def test_each_lane_slices_a_range_at_its_own_place():
    part = lambda i: lax.dynamic_slice(jnp.arange(100), [i], [20])
    starts = np.array([3, 50, 99])
    np.testing.assert_array_equal(
        in_lanes(part, [True])(starts), [[3], [50], [80]] + np.arange(20)
    )


def test_a_carry_that_copies_another_keeps_its_own_start():
    def fn(x, y, n):
        return lax.fori_loop(0, n, lambda i, c: [c[1].at[i].add(1)] * 2, [x + 1, y + 2])

    x, y = np.zeros(20), np.ones(20)
    np.testing.assert_array_equal(in_kernel(fn)(x, y, 0), [x + 1, y + 2])
