"""Scalar formulas mean as a graph what they mean to JAX, in every mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from implicit_ad._analysis.formulas.reading import Jacobian, with_formulas
from implicit_ad._compile import kernels
from implicit_ad._compile.jaxprs import equations
from implicit_ad._compile.tracing import trace

POINTS = jnp.array([[0.5, 1.25, -2.5, 3.0], [2.0, 2.0, 0.0, 0.5]])


def arithmetic(x):
    a, b, c, d = (x[i] for i in range(4))
    unary = "exp expm1 log log1p sqrt sin cos tanh square sign negative"
    return jnp.stack(
        [
            *(getattr(jnp, name)(a) * b for name in unary.split()),
            *(f(a, b) for f in (jnp.maximum, jnp.minimum, jnp.power, jnp.divide)),
            *(
                abs(c) * d,
                lax.logistic(c),
                a**3 - b**-2 * a**2.0,
                lax.stop_gradient(a) * a,
            ),
            jnp.where((a < b) & ~(c >= 0) | (d == 0.5), a * d, -b),
            jnp.where((a <= b) ^ (c > d) ^ (a != 2), 1.0, c * c),
            *(jnp.clip(c, 0, d), (a > 1) * d, 2.0, x[2]),
        ]
    )


def moves(x):
    """Indexing, and operations outside the graph between two of its stages."""
    head, tail = jnp.split(x, 2)
    out = (
        jnp.zeros(6).at[1].set(head[0] * tail[-1]).at[1].add(x[1]).at[-1].add(x[2] / x[3])
    )
    table = jnp.interp(x[0] * x[1], jnp.arange(5.0), jnp.arange(5.0) ** 2)
    square = x.reshape(2, 2).T.reshape(4, 1).reshape(2, 2)
    a, b, c, d = x
    out = out.at[3].set(table * square[1, 0] + jnp.arctan(a * b) * (c - d) ** 2)
    return jnp.concatenate([out[::-1] * a, out[np.array([5, 1])], jnp.array([a * c, d])])


def gathered(fn):
    return with_formulas(trace(lambda _, x: fn(x), None, POINTS[0]))


@pytest.fixture(params=["kernel", "xla"])
def _form(request, monkeypatch):
    monkeypatch.setattr(kernels, "ENABLED", request.param == "kernel")
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("_form")
@pytest.mark.parametrize("fn", [arithmetic, moves])
def test_values_and_two_derivatives_agree_with_jax(fn):
    def everything(fn):
        first = jax.jacrev(fn)
        return jax.jit(jax.vmap(lambda x: (fn(x), first(x), jax.jacfwd(first)(x))))(
            POINTS
        )

    names = {e.primitive.name for e in equations(jax.make_jaxpr(gathered(fn))(POINTS[0]))}
    assert "implicit_ad_formulas" in names
    for found, expected in zip(everything(gathered(fn)), everything(fn), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    "order",
    [range(16), range(15, -1, -1), range(2, 16), [*range(15), 0]],
    ids=["whole", "reversed", "part", "repeated"],
)
@pytest.mark.parametrize("width", [1, 2])
def test_an_array_that_is_cut_up_and_joined_keeps_its_order(order, width):
    def fn(_, x):
        pieces = jnp.split(jnp.sin(x), 16)
        return jnp.concatenate([pieces[i] for i in order])

    x = np.arange(16.0 * width)
    joined = with_formulas(trace(fn, None, x))
    expected = np.sin(x).reshape(16, width)[list(order)].ravel()
    np.testing.assert_allclose(joined(x), expected)
    names = {e.primitive.name for e in equations(jax.make_jaxpr(joined)(x))}
    assert (names == {"jit", "sin"}) == (order == range(16))


def test_a_literal_zero_does_not_hide_a_nan():
    fn = gathered(lambda x: arithmetic(x).at[0].set(0 * jnp.log(x[0] - 1)))
    assert np.isnan(fn(POINTS[0])[0]) and fn(POINTS[1])[0] == 0


def test_the_branch_that_is_not_taken_leaves_no_nan_in_a_tangent():
    fn = gathered(
        lambda x: arithmetic(x).at[0].set(jnp.where(x[2] > 0, jnp.log(x[2]), 0))
    )
    assert np.isfinite(jax.jvp(fn, (POINTS[0],), (jnp.ones(4),))[1]).all()


def test_a_jacobian_has_just_the_entries_that_its_formulas_read():
    fn = lambda x: jnp.stack([x[0] * x[3], jnp.sin(x[1]), 1.0, x[2] * jnp.arctan(2.0)])
    jacobian, where = Jacobian(fn, POINTS[0]), [(0, 0), (0, 3), (1, 1), (3, 2)]
    assert sorted(jacobian.entries) == where
    expected = jax.jacfwd(fn)(POINTS[0])[tuple(np.transpose(where))]
    np.testing.assert_allclose(jacobian.values(where), expected)
    assert Jacobian(moves, POINTS[0]).entries is None


def test_effects_run_in_order():
    seen = []

    def fn(x):
        out = arithmetic(x)
        jax.debug.callback(lambda v: seen.append(float(v)), out[-1] * 2, ordered=True)
        jax.debug.callback(lambda v: seen.append(float(v)), x[0], ordered=True)
        return out

    gathered(fn)(POINTS[0]).block_until_ready()
    jax.effects_barrier()
    assert seen == [-5, 0.5]
