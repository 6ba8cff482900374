"""A program that cannot fit is made to fit, or refused before it is compiled."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad

CAP = 3 * 10**9


@pytest.fixture(autouse=True)
def _capped(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (CAP, -1))


def root(p):
    fn = lambda y, p: y + jnp.tanh(y.mean()) - p
    return iad.root_find(fn, jnp.zeros(200), p).value.sum()


def lowered(fn, count):
    return jax.jit(fn).lower(jax.ShapeDtypeStruct((count,), float))


def test_a_batch_of_dense_solves_runs_in_groups():
    # Its Jacobians would take 32 GB.
    program = lowered(jax.vmap(root), 100_000).compile()
    assert program.memory_analysis().temp_size_in_bytes < CAP


def test_a_batch_whose_factors_cannot_fit_is_refused_and_the_remedy_fits():
    with pytest.raises(MemoryError, match=r"3\d\.\d GB.* 3\.0 GB.*100,000.*lax\.map"):
        lowered(jax.vmap(jax.grad(root)), 100_000)
    in_pieces = lambda ps: jax.lax.map(jax.grad(root), ps, batch_size=1000)
    assert (
        lowered(in_pieces, 100_000).compile().memory_analysis().temp_size_in_bytes < CAP
    )


def test_an_ode_with_too_many_outputs_is_refused():
    decay = lambda y0: iad.odeint(lambda t, y, _: -y, y0, np.linspace(0, 1, 1000)).value
    with pytest.raises(MemoryError, match=r"GB.*fewer `ts`"):
        lowered(decay, 10**6)
