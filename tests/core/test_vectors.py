import jax
import jax.numpy as jnp
import pytest

from implicit_ad._core.vectors import length, max_norm


@pytest.mark.parametrize("shape", [(1, 3), (1, 40_000), (10_000, 4)])
@pytest.mark.parametrize("norm", [length, max_norm])
def test_a_norm_sees_nan_in_an_array_of_any_size(norm, shape):
    assert jnp.isnan(jax.jit(jax.vmap(norm))(jnp.ones(shape).at[0, 1].set(jnp.nan))[0])
