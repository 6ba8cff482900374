"""Every operation that may go into one kernel compiles there, and means the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from implicit_ad._compile.calls import one_kernel
from implicit_ad._compile.kernel import fits_one_kernel, without_runtime

pytestmark = pytest.mark.optimised


def everything(x):
    z, k = lax.complex(x, x[::-1]), jnp.nan_to_num(x).astype(jnp.int32)
    unary = "abs cos exp expm1 floor log log1p negative sign sin sqrt square tanh"
    unary += " arccos arcsin arcsinh arctan ceil copy cosh cumsum exp2 round sinh tan"
    knots = np.arange(4, dtype=x.dtype)
    return [
        lax.erf(x) + lax.erfc(2 * x) + jnp.prod(x) + jnp.argmin(x).astype(x.dtype),
        jnp.interp(x, knots, knots**2) + jnp.tile(x[:2], 2),
        x.at[k[1]].add(1).at[k[2] + 9].set(2).at[1:3].set(x[0]),
        *(getattr(jnp, name)(x) for name in unary.split()),
        *(
            f(x, x[1])
            for f in (jnp.arctan2, jnp.maximum, jnp.minimum, jnp.power, lax.rem)
        ),
        *(f(x) for f in (lax.rsqrt, lax.logistic, jnp.cumprod, jnp.flip)),
        *(f(x) + x for f in (jnp.max, jnp.min, jnp.sum)),
        *(jnp.abs(w) for w in (jnp.conj(z) / (z + 1), jnp.exp(z), z**2)),
        lax.clamp(x[0] * 0, x, x[1]),
        jnp.pad(x[1:], (1, 0))[k % 4],
        (lax.clz(k) ^ (k << 2) | lax.shift_right_logical(k, k * 0 + 1)).astype(x.dtype),
    ]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_known_operations_agree_with_the_usual_compilation(dtype):
    def loop(x):
        start = jnp.zeros_like(jnp.stack(everything(x)))
        return lax.fori_loop(0, 3, lambda i, s: s + jnp.stack(everything(x + i)), start)

    jaxpr = jax.make_jaxpr(loop)(jnp.ones(4, dtype)).jaxpr
    assert fits_one_kernel(without_runtime(jaxpr))
    fused, plain = jax.jit(lambda x: one_kernel(lambda: loop(x))), jax.jit(loop)
    for x in ([0.5, 1.25, -2.5, 3.0], [0.0, 1.5, np.nan, 2.0]):
        x = jnp.array(x, dtype)
        np.testing.assert_allclose(fused(x), plain(x), rtol=100 * jnp.finfo(dtype).eps)


def test_constant_unused_repeated_and_empty_arguments_are_safe():
    @jax.jit
    def fn(x):
        constant, empty = jnp.ones(3), jnp.zeros(0)
        return one_kernel(lambda: (x * constant + x + empty.sum(), constant * 2, x))[1:]

    np.testing.assert_array_equal(fn(jnp.arange(3.0)), [[2, 2, 2], [0, 1, 2]])


@pytest.mark.parametrize("fn", [jnp.sort, jnp.linalg.inv, lambda x: x @ x, jnp.sum])
def test_operations_that_need_the_runtime_are_left_to_it(fn):
    x = jnp.eye(64) + 1
    np.testing.assert_allclose(jax.jit(lambda x: one_kernel(lambda: fn(x)))(x), fn(x))


@pytest.mark.parametrize("members", [None, 3])
def test_stretches_between_such_operations_agree_with_the_usual_compilation(members):
    def loop(x):
        def step(i, x):
            stretch = lambda x: jnp.tanh(jnp.nan_to_num(jnp.stack(everything(x)))).mean(0)
            return stretch(jnp.sort(stretch(x + i))) + x

        return lax.fori_loop(0, 3, step, x)

    x, runs = (
        jnp.array([0.5, 1.25, -2.5, 3.0]),
        [lambda x: one_kernel(lambda: loop(x)), loop],
    )
    if members:
        x, runs = jnp.outer(jnp.arange(1, members + 1), x), map(jax.vmap, runs)
    np.testing.assert_allclose(*(jax.jit(run)(x) for run in runs), rtol=1e-12)
