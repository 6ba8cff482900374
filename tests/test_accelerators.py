"""What a CPU can show of a program for a GPU or a TPU: its text, and its rounding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import implicit_ad as iad
from implicit_ad._compile import calls, memory
from implicit_ad._compile.jaxprs import equations
from implicit_ad._linear import dense
from implicit_ad._linear.iterations import conjugate_residuals
from implicit_ad._ode.mass import invert

RANDOM = np.random.default_rng(0)
MASS = np.eye(12) + np.eye(12, k=1) / 2


def layer(y):
    weights = np.cos(np.arange(y.size**2)).reshape(y.size, -1) / y.size
    return jnp.tanh(y @ weights.astype(y.dtype))


def ones(n, p):
    return jnp.ones(n, p.dtype)


def root(n):
    return lambda p: iad.root_find(lambda y, p: y - layer(y) - p, ones(n, p), p, **QUIET)


def ode(**options):
    field = lambda t, y, p: p * layer(y)
    return lambda p: iad.odeint(field, ones(12, p), [0, 1], p, **QUIET, **options)


QUIET = {"throw": False}
OFFSET = lambda y, p: y - layer(y) - p
SOLVES = {
    "dense": root(12),
    "krylov": root(300),
    "anderson": lambda p: iad.fixed_point(
        lambda y, p: p * layer(y), ones(300, p), p, **QUIET
    ),
    "fit": lambda p: iad.least_squares(OFFSET, ones(12, p), p, **QUIET),
    "constrained": lambda p: iad.least_squares(
        OFFSET, ones(12, p), p, inequalities=lambda y, p: layer(y), **QUIET
    ),
    "explicit": ode(solver=iad.Tsit5()),
    "mass": ode(mass=MASS),
    "delays": lambda p: iad.ddeint(
        lambda t, y, past, _: layer(past[0]), ones(12, p), [0, 3], delays=[p], **QUIET
    ),
    "backsolve": ode(solver=iad.Tsit5(), adjoint=iad.BacksolveAdjoint()),
}


def text_for(platform, solve, dtype):
    gradient = jax.jit(jax.grad(lambda p: solve(p).value.sum()))
    traced = gradient.trace(jnp.ones((), dtype))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def rounded_products(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    return [line for line in products if "HIGHEST" not in line]


@pytest.mark.parametrize("name", SOLVES)
def test_a_tpu_gets_full_products_and_no_float64_lu(name):
    text = text_for("tpu", SOLVES[name], np.float64)
    assert not rounded_products(text)
    assert "LuDecomposition" not in text and "callback" not in text


@pytest.mark.parametrize(("gigabytes", "at_once"), [(160, True), (16, False)])
def test_a_batchs_groups_are_sized_by_the_devices_memory(gigabytes, at_once, monkeypatch):
    monkeypatch.setattr(memory, "_device_bytes", lambda: gigabytes * 2**30)
    decay, options = lambda t, y, k: -k * y, {"solver": iad.Tsit5(), **QUIET}
    final = lambda k: iad.odeint(decay, 1.0, [0, 1], k, **options).value[-1]
    traced = jax.jit(jax.vmap(jax.grad(final))).trace(np.ones(100_000))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    sizes = {int(x) for x in re.findall(r"tensor<(\d+)x16385xf64>", text)}
    assert (max(sizes) == 100_000) == at_once
    assert gigabytes / 32 < max(sizes) * 16385 * 8 / 2**30 <= gigabytes / 4


def robertson(logs):
    def field(t, y, k):
        flows = k * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
        return jnp.stack([flows[2] - flows[0], flows[0] - flows[1] - flows[2], flows[1]])

    options = {"solver": iad.AutoSwitch(1e-6, 1e-10), **QUIET}
    sol = iad.odeint(field, jnp.eye(3)[0], [0, 1e5], jnp.exp(logs), **options)
    return jnp.log(sol.value[-1, 0])


def test_a_batch_of_stiff_gradients_waits_once_for_each_step(monkeypatch):
    monkeypatch.setattr(memory, "_device_bytes", lambda: 60 * 2**30)
    traced = jax.jit(jax.vmap(jax.value_and_grad(robertson))).trace(np.ones((1000, 3)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    # The steps, those taken back, the rounds of those, and three that split steps.
    assert text.count("stablehlo.while") == 6
    assert "stablehlo.case" not in text and "stablehlo.if" not in text


def bouncing(p):
    bounce = iad.Event(
        lambda t, y, p: y[0], reset=lambda t, y, p: y * jnp.array([1, -0.5])
    )
    options = {"solver": iad.Tsit5(), "events": bounce, "max_steps": 64, **QUIET}
    fall = lambda t, y, p: jnp.stack([y[1], -p])
    return iad.odeint(fall, jnp.array([1.0, 0]), [0, 1.2], p, **options).value[-1, 0]


def bounced(p):
    since = 1.2 - (2 / p) ** 0.5
    return jnp.where(since < 0, 1 - 0.72 * p, (p / 2) ** 0.5 * since - p * since**2 / 2)


def relaxing(p):
    sol = iad.odeint(lambda t, y, p: 1 - p**4 * y, 0.0, [0, 1], p, **QUIET)
    return sol.value[-1]


@pytest.mark.parametrize(
    ("solve", "exact", "most"),
    [(bouncing, bounced, 4), (relaxing, lambda p: -jnp.expm1(-(p**4)) / p**4, 20)],
    ids=["events", "stiff or not"],
)
def test_a_batch_with_no_branches_is_right(solve, exact, most, monkeypatch):
    monkeypatch.setattr(calls, "lowering_target", lambda _: (("cuda",), True, False))
    monkeypatch.setattr(calls, "has_kernels", lambda _: False)
    p = np.linspace(1, most, 64)
    both = lambda fn: jax.jit(jax.vmap(jax.value_and_grad(fn)))(p)
    np.testing.assert_allclose(both(solve), both(exact), rtol=1e-6)


def test_a_program_without_x64_has_no_float64():
    with jax.enable_x64(False):
        for name in ("dense", "mass"):
            assert "f64" not in text_for("cuda", SOLVES[name], np.float32)


def test_a_users_choice_of_precision_stands():
    with jax.default_matmul_precision("bfloat16"):
        assert rounded_products(text_for("cuda", SOLVES["dense"], np.float32))


@pytest.fixture
def _bfloat16_products(monkeypatch):
    """A float32 product with no stated precision rounds its inputs, as a TPU's does."""
    bind = jax.lax.dot_general_p.bind

    def rounding(*xs, **params):
        if params["precision"] is None and xs[0].dtype == np.float32:
            xs = [jax.lax.reduce_precision(x, 8, 7) for x in xs]
        return bind(*xs, **params)

    monkeypatch.setattr(jax.lax.dot_general_p, "bind", rounding)
    jax.clear_caches()
    assert (np.float32([[1.001]]) @ jnp.ones((1, 1), np.float32)) == 1


@pytest.mark.usefixtures("_bfloat16_products")
def test_rounded_products_do_not_reach_a_solve():
    w = RANDOM.normal(size=(64, 64)).astype(np.float32) / 16
    y0, field = np.ones((2, 64), np.float32), lambda t, y, k: k * y @ w
    solver = iad.Tsit5(1e-5, 1e-6)
    end = lambda k: iad.odeint(field, y0, [0, 1], k, solver=solver).value[-1, 0].sum()
    exact = (y0[0] @ w.astype(float) @ scipy.linalg.expm(w.astype(float))).sum()
    np.testing.assert_allclose(jax.grad(end)(np.float32(1)), exact, rtol=2e-5)
    found = iad.root_find(lambda y, _: y - y @ w - 1, y0[0]).value
    np.testing.assert_allclose(found, np.linalg.solve(np.eye(64) - w.T, y0[0]), atol=2e-5)
    mass = RANDOM.normal(size=(6, 4)) @ RANDOM.normal(size=(4, 6))
    assert not invert(jnp.float32(mass))[1]


def test_a_krylov_step_has_no_loop_of_unknown_length(monkeypatch):
    matrix, b = np.eye(100) + RANDOM.normal(size=(100, 100)) / 11, np.ones(100)
    solve = lambda b: conjugate_residuals(lambda v: matrix @ v, b, 1e-12, 100, 100).x
    names = [eqn.primitive.name for eqn in equations(jax.make_jaxpr(solve)(b).jaxpr)]
    assert names.count("while") == 1
    text = jax.jit(solve).trace(b).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.while") == 1
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    np.testing.assert_allclose(matrix @ solve(b), b, atol=1e-11)


@pytest.mark.parametrize("whole_basis", [False, True])
def test_a_krylov_cycle_ends_where_its_space_is_invariant(whole_basis, monkeypatch):
    if whole_basis:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    solve = jax.jit(lambda m, b: conjugate_residuals(m.__matmul__, b, 1e-12, 60, 60).x)
    random = np.random.default_rng(0)
    for size in range(2, 30):
        block = np.eye(size, k=1) + np.eye(size, k=1 - size)
        block += random.normal(size=(size, size)) / (5 * size**0.5)
        matrix = scipy.linalg.block_diag(block, np.eye(60 - size))
        b = random.normal(size=60) * (np.arange(60) < size)
        np.testing.assert_allclose(matrix @ solve(matrix, b), b, atol=1e-11)


def test_the_lu_for_a_tpu_is_lapacks():
    matrix = RANDOM.normal(size=(12, 12))
    lu, order = dense._plain_lu(jnp.asarray(matrix))
    np.testing.assert_allclose(lu, scipy.linalg.lu_factor(matrix)[0], atol=1e-12)
    np.testing.assert_allclose(
        (np.tril(lu, -1) + np.eye(12)) @ np.triu(lu), matrix[order]
    )
