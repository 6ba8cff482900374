import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad


class Shifted(eqx.Module):
    """`apply(y - weight)`: each kind of layer then solves to `weight`."""

    weight: jax.Array
    apply: object = eqx.field(static=True)

    def __call__(self, y, args):
        return self.apply(y - self.weight, y)


@pytest.mark.parametrize(
    ("layer", "apply"),
    [
        (iad.RootFind, lambda d, y: d + d**3),
        (iad.FixedPoint, lambda d, y: y - jnp.tanh(d) / 2),
        (iad.Minimise, lambda d, y: jnp.sum(jnp.cosh(d))),
        (iad.LeastSquares, lambda d, y: (d, jnp.sinh(d))),
    ],
)
def test_a_nonlinear_layer_trains_its_function(layer, apply):
    model = layer(Shifted(jnp.array([1.0, 2.0]), apply), max_steps=100)
    loss = lambda model: jnp.sum(model(jnp.zeros(2)) ** 2)
    gradient = eqx.filter_jit(eqx.filter_grad(loss))(model)
    np.testing.assert_allclose(gradient.fn.weight, [2, 4], rtol=1e-7)


class Decay(eqx.Module):
    k: jax.Array

    def __call__(self, t, y, args):
        return -self.k * y


def test_an_ode_layer_trains_its_field_and_its_buffers():
    model = iad.ODESolve(Decay(jnp.array(2.0)), solver=iad.Tsit5(), mass=4.0)
    gradient = jax.grad(lambda model: model(1.0, [0, 1])[-1])(model)
    got = gradient.field.k, gradient.buffers["mass"]
    np.testing.assert_allclose(got, np.exp(-0.5) * np.array([-1 / 4, 1 / 8]), rtol=1e-6)


def test_settings_are_in_no_saved_file(tmp_path):
    make = lambda k, **options: iad.ODESolve(Decay(jnp.array(k)), **options)
    saved = make(2.0, solver=iad.Tsit5(jnp.array(1e-3), 1e-3), max_steps=10)
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", saved)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", make(0.0))
    assert jax.tree.leaves(saved) == jax.tree.leaves(loaded) == [2.0]


def test_equal_settings_share_a_compilation_and_others_do_not():
    structure = lambda rtol: jax.tree.structure(
        iad.RootFind(abs, solver=iad.Newton(rtol))
    )
    assert structure(1e-3) == structure(1e-3) != structure(1e-4)


def test_an_unknown_option_is_refused_by_name():
    with pytest.raises(TypeError, match="no option rtol"):
        iad.RootFind(abs, rtol=1e-3)


def test_steps_in_a_scan_have_the_derivatives_of_the_scheme():
    def final(k):
        step = iad.ODEStep(Decay(k), solver=iad.ImplicitEuler())
        advance = lambda y, t: (step(t, y, 0.1), None)
        return jax.lax.scan(advance, 1.0, 0.1 * jnp.arange(10))[0]

    second = lambda fn: jax.grad(jax.grad(fn))(2.0)
    np.testing.assert_allclose(second(final), second(lambda k: (1 + 0.1 * k) ** -10))


def test_the_midpoint_step_conserves_a_quadratic_invariant():
    field = lambda t, y, _: {
        "q": y["p"] * (1 + y["q"] ** 2),
        "p": -y["q"] * (1 + y["q"] ** 2),
    }
    y = iad.ODEStep(field, solver=iad.ImplicitMidpoint())(0, {"q": 0.6, "p": 0.8}, 0.5)
    np.testing.assert_allclose(y["q"] ** 2 + y["p"] ** 2, 1, rtol=1e-14)
    assert y["q"] > 0.9


def test_a_failed_step_raises_or_can_be_masked():
    make = lambda **throw: iad.ODEStep(
        lambda t, y, k: k * y**2, iad.ImplicitEuler(), **throw
    )
    with pytest.raises(RuntimeError, match="did not converge"):
        make()(0, 1.0, 1.0, 1.0)

    def masked(k):
        sol = jax.vmap(lambda dt: make(throw=False).solve(0, 1.0, dt, k))(
            jnp.array([0.1, 1])
        )
        return jnp.where(sol.ok, sol.value, 0).sum()

    exact = lambda k: (1 - jnp.sqrt(1 - 0.4 * k)) / (0.2 * k)
    np.testing.assert_allclose(jax.grad(masked)(1.0), jax.grad(exact)(1.0))


def test_a_steppers_own_state_can_be_carried():
    layer = iad.ODEStep(Decay(jnp.array(1.0)), solver=iad.Tsit5())
    step = layer.step(0, 1.0, 0.1, None, layer.init(0, 1.0))
    got = [step.y, step.interpolant(0.5), -step.state[0]]
    np.testing.assert_allclose(got, np.exp([-0.1, -0.05, -0.1]), rtol=1e-7)
