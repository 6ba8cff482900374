"""Every kind of problem, and solvers and adjoints from outside, in every mode."""

import jax
import jax.numpy as jnp
import pytest

import implicit_ad as iad
from tests.modes import MODES, assert_mode_matches
from tests.nonlinear.cubic import DEFAULTS, POSED, cubic, exact, scipy_root


class Halley(iad.AbstractNonlinearSolver):
    """For one unknown. Its state counts the steps."""

    def init(self, problem, y):
        return jnp.array(0)

    def step(self, problem, y, state):
        f = lambda x: problem.residual(x[None])[0]
        value, slope, bend = f(y[0]), jax.grad(f)(y[0]), jax.hessian(f)(y[0])
        change = -value / (slope - value * bend / (2 * slope))
        return y + change, state + 1, abs(change) <= problem.tolerance(y)[0]


class Polish(iad.AbstractNonlinearAdjoint):
    """Each Newton step from the root doubles the number of exact Taylor terms."""

    def attach(self, problem, y, run):
        for _ in range(2):
            y -= jnp.linalg.solve(jax.jacfwd(problem.residual)(y), problem.residual(y))
        return y


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", DEFAULTS)
def test_each_kind_of_problem(kind, mode):
    solve, _ = DEFAULTS[kind]
    root = lambda p: solve(POSED[solve], 1.0, p).value
    assert_mode_matches(mode, root, exact, 10.0, rtol=1e-8)


@pytest.mark.parametrize("mode", MODES)
def test_a_users_solver_and_adjoint(mode):
    root = lambda p: iad.root_find(cubic, 1.0, p, solver=Halley(), adjoint=Polish()).value
    assert_mode_matches(mode, root, exact, 10.0, rtol=1e-8)


@pytest.mark.parametrize("mode", MODES)
def test_a_solver_on_the_host(mode):
    solver = iad.External(scipy_root, host=True)
    root = lambda p: iad.root_find(cubic, 1.0, p, solver=solver).value
    assert_mode_matches(mode, root, exact, 10.0, rtol=1e-8)
