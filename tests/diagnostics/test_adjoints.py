import jax.numpy as jnp
import numpy as np

import implicit_ad as iad


def test_a_failing_adjoint_is_a_row_with_its_reason():
    def loss(k, adjoint):
        field, solver = lambda t, y, k: -k * (y - jnp.cos(t)), iad.Tsit5()
        return iad.odeint(field, 0.0, [0, 1], k, solver=solver, adjoint=adjoint).value[-1]

    adjoints = [iad.InterpolatingAdjoint(), iad.BacksolveAdjoint(), iad.ImplicitAdjoint()]
    comparison = iad.compare_adjoints(loss, 60.0, adjoints)
    good, lost, misplaced = comparison.rows
    assert good.error < 1e-4 and min(good.time, good.compile_time, good.memory) > 0
    assert "lost the forward trajectory" in lost.reason and len(lost.reason) < 300
    assert "ODE adjoint" in misplaced.reason
    assert "BacksolveAdjoint" in str(comparison) and len(comparison.plot().axes) == 4


def test_a_truncated_series_has_the_error_that_theory_gives():
    def loss(p, adjoint):
        return iad.fixed_point(lambda y, p: y / 2 + p, 0.0, p, adjoint=adjoint).value

    adjoints = {"short": iad.NeumannAdjoint(3), "long": iad.NeumannAdjoint(6)}
    short, long = iad.compare_adjoints(loss, 1.0, adjoints, reference=2.0).rows
    np.testing.assert_allclose(short.error / long.error, 2**3)
