import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from benchmarks.stiff_problems import HIRES
from implicit_ad.adapters.diffrax import to_diffrax

TIGHT = diffrax.PIDController(1e-9, 1e-9)


def solve(field, stepper, y0, span, args=None, dt0=None, **options):
    options = {"stepsize_controller": TIGHT} | options
    term, solver = diffrax.ODETerm(field), to_diffrax(stepper)
    return diffrax.diffeqsolve(term, solver, *span, dt0, y0, args, **options)


def test_a_stiff_problem_matches_its_published_solution():
    sol = solve(HIRES.field, iad.Rodas5P(), HIRES.y0, (0, HIRES.end), HIRES.parameters)
    np.testing.assert_allclose(sol.ys[-1], HIRES.reference, rtol=1e-5)


@pytest.mark.parametrize(
    ("stepper", "adjoint", "derive"),
    [
        (iad.Rodas5P(), diffrax.RecursiveCheckpointAdjoint(), jax.grad),
        (iad.Radau5(), diffrax.ForwardMode(), jax.jacfwd),
        (iad.Tsit5(), diffrax.BacksolveAdjoint(), jax.grad),
    ],
)
def test_diffraxs_adjoints_differentiate_our_steps(stepper, adjoint, derive):
    def loss(k):
        field = lambda t, y, k: {"a": -k * t * y["a"]}
        options = {"adjoint": adjoint, "saveat": diffrax.SaveAt(ts=[0.5, 0.0])}
        return solve(field, stepper, {"a": 1.0}, (1.0, 0.0), k, **options).ys["a"].sum()

    exact = lambda k: jnp.exp(3 * k / 8) + jnp.exp(k / 2)
    np.testing.assert_allclose(derive(loss)(2.0), jax.grad(exact)(2.0), rtol=1e-6)


def test_a_trial_step_that_is_nan_does_not_spoil_the_gradient():
    field = lambda t, y, k: -k * y**1.5
    final = lambda k: solve(field, iad.Tsit5(), 1.0, (0, 1), k, dt0=0.5).ys[-1]
    np.testing.assert_allclose(jax.grad(final)(100.0), -(51.0**-3), rtol=1e-4)


def test_dense_output_and_jumps():
    controller = diffrax.ClipStepSizeController(TIGHT, jump_ts=jnp.array([1.0]))
    options = {"saveat": diffrax.SaveAt(dense=True), "stepsize_controller": controller}
    sol = solve(lambda t, y, _: -y + (t < 1), iad.Tsit5(), 0.0, (0, 2), **options)
    np.testing.assert_allclose(sol.evaluate(1.5), (np.e - 1) * np.exp(-1.5), rtol=1e-7)


def test_a_fixed_step_that_fails_is_reported():
    options = {"stepsize_controller": diffrax.ConstantStepSize(), "throw": False}
    sol = solve(
        lambda t, y, _: y**2, iad.ImplicitEuler(), 1.0, (0, 1), dt0=1.0, **options
    )
    assert sol.result == diffrax.RESULTS.nonlinear_divergence


class Noisy(diffrax.ODETerm):
    def contr(self, t0, t1, **kwargs):
        return jnp.sqrt(t1 - t0)


class Decay(diffrax.AbstractTerm):
    def vf(self, t, y, args):
        return -y

    def contr(self, t0, t1, **kwargs):
        return t1 - t0

    def prod(self, vf, control):
        return vf * control


def test_terms_that_are_not_driven_by_time_are_refused():
    path = diffrax.VirtualBrownianTree(0, 1, 0.1, (), jax.random.key(0))
    field = lambda t, y, args: -y
    controlled = diffrax.ControlTerm(field, path)
    langevin = diffrax.MultiTerm(
        diffrax.UnderdampedLangevinDriftTerm(1.0, 1.0, lambda x, args: x),
        diffrax.UnderdampedLangevinDiffusionTerm(1.0, 1.0, path),
    )
    nested = diffrax.MultiTerm(Decay(), diffrax.MultiTerm(controlled))
    cases = (controlled, 1.0), (nested, 1.0), (Noisy(field), 1.0), (langevin, (1.0, 1.0))
    for term, y0 in cases:
        with pytest.raises(TypeError, match="solve ODEs"):
            diffrax.diffeqsolve(term, to_diffrax(iad.Tsit5()), 0, 1, 0.1, y0)


def test_any_terms_that_are_driven_by_time_add_up():
    path = diffrax.LinearInterpolation(jnp.array([0.0, 1.0]), jnp.array([0.0, 3.0]))
    smooth = diffrax.ControlTerm(lambda t, y, args: y, path).to_ode()
    terms = diffrax.MultiTerm(Decay(), smooth)
    sol = diffrax.diffeqsolve(terms, to_diffrax(iad.Tsit5()), 0, 1, 0.05, 1.0)
    np.testing.assert_allclose(sol.ys[-1], np.exp(2), rtol=1e-7)
