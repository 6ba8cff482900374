"""A convolution in a solve is rewritten for the CPU alone, and means the same."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import implicit_ad as iad
from implicit_ad._compile.convolutions import with_fast_convolutions

CHANNELS_LAST = "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
rng = np.random.default_rng(0)
KERNEL, IMAGE = 0.1 * rng.normal(size=(4, 4, 3, 3)), rng.normal(size=(2, 4, 3, 3))


def generated(seed, inputs, outputs, feature_groups, batch_groups):
    """A convolution with so many channels in each group, and its operands."""
    rng, n = np.random.default_rng(seed), 1 + seed % 3
    draw = lambda low, high: tuple(map(int, rng.integers(low, high + 1, n)))
    specs = [tuple(map(int, rng.permutation(n + 2))) for _ in range(3)]
    image = 2 * batch_groups, inputs * feature_groups, *draw(7, 8)
    kernel = outputs * feature_groups * batch_groups, inputs, *draw(1, 3)
    arrays = [
        np.moveaxis(rng.normal(size=shape), range(n + 2), spec)
        for shape, spec in zip((image, kernel), specs, strict=False)
    ]
    padding = list(zip(draw(-1, 2), draw(-1, 2), strict=True))
    settings = (
        draw(1, 2),
        padding,
        draw(1, 2),
        draw(1, 2),
        lax.ConvDimensionNumbers(*specs),
    )
    groups = feature_groups, batch_groups
    return lambda x, w: lax.conv_general_dilated(x, w, *settings, *groups), arrays


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "channels", [(3, 4, 1, 1), (2, 3, 2, 1), (3, 2, 1, 2), (1, 1, 1, 1), (1, 1, 3, 1)]
)
def test_a_rewritten_convolution_and_its_gradients_equal_the_native(seed, channels):
    convolve, arrays = generated(seed + 3 * sum(channels), *channels)

    def everything(arrays):
        value, pull = jax.vjp(convolve, *arrays)
        return [value, *pull(jnp.sin(value))]

    found, exact = (
        jax.jit(f)(arrays) for f in (with_fast_convolutions(everything), everything)
    )
    for x, y in zip(found, exact, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-10)


@pytest.mark.parametrize("channels", [1, 4])
def test_precision_and_the_type_of_the_result_are_kept(channels):
    x, w = (a[:channels, :channels].astype(jnp.bfloat16) for a in (KERNEL, KERNEL))
    options = {"precision": "highest", "preferred_element_type": jnp.float32}
    convolve = lambda xs: [lax.conv(*xs, (1, 1), "SAME", **options)]
    fast = jax.jit(with_fast_convolutions(convolve))
    ((found,), (exact,)) = fast([x, w]), convolve([x, w])
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, exact, atol=1e-6)
    assert channels == 1 or "HIGHEST" in fast.lower([x, w]).as_text()


def layer(y, w):
    return lax.conv(y, w, (1, 1), "SAME")


def flow(w):
    field, solver = lambda t, y, w: layer(y, w), iad.Tsit5(1e-9, 1e-9)
    return (
        iad.odeint(field, IMAGE, [0.0, 1.0], w, solver=solver, throw=False)
        .value[-1]
        .sum()
    )


def equilibrium(w):
    fn = lambda y, w: layer(y, w) + IMAGE
    solver = iad.Anderson(linear_solver=iad.Krylov())
    return iad.fixed_point(fn, 0 * IMAGE, w, solver=solver, throw=False).value.sum()


def matrix(w):
    """That of `layer` for one image, from NumPy alone."""
    shift = lambda i: np.eye(3, k=i - 1)
    return sum(
        np.kron(w[..., i, j], np.kron(shift(i), shift(j))) for i, j in np.ndindex(3, 3)
    )


@pytest.mark.parametrize(
    ("loss", "solution"),
    [
        (flow, scipy.linalg.expm),
        (equilibrium, lambda a: np.linalg.inv(np.eye(len(a)) - a)),
    ],
)
def test_the_gradient_through_a_solve_is_that_of_the_closed_form(loss, solution):
    exact = lambda w: (solution(matrix(w)) @ IMAGE.reshape(2, -1).T).sum()
    steps = 1e-6 * np.eye(KERNEL.size).reshape(-1, *KERNEL.shape)
    differences = [(exact(KERNEL + h) - exact(KERNEL - h)) / 2e-6 for h in steps]
    gradient = jax.jit(jax.grad(loss))(KERNEL)
    np.testing.assert_allclose(gradient.ravel(), differences, atol=1e-6)


def test_only_the_cpu_has_its_convolutions_rewritten():
    gradients = jax.jit(jax.vmap(jax.grad(flow)))

    def layouts(platform):
        exported = jax.export.export(gradients, platforms=[platform])(KERNEL[None])
        return re.findall(
            r"dim_numbers = (\[b.*?|\[f.*?), window", exported.mlir_module()
        )

    cuda, cpu = layouts("cuda"), layouts("cpu")
    assert cuda
    assert CHANNELS_LAST not in cuda
    assert set(cpu) == {CHANNELS_LAST}
