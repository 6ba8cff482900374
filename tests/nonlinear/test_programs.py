"""What the compiled programs hold: no callback, and no memory for the iterations."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import implicit_ad as iad
from implicit_ad._compile.context import portable
from implicit_ad._compile.jaxprs import equations
from tests.nonlinear.cubic import POSED, SOLVERS, as_kind

STAGED = SOLVERS | {
    "krylov": (iad.root_find, {"solver": iad.Robust(linear_solver=iad.Krylov())}),
    "bounded": (iad.least_squares, {"bounds": (0, 5)}),
    "external": (iad.root_find, {"solver": iad.External(lambda y0, p: 2 * y0)}),
    # JAX cannot export the QR solve that this uses by default for cuda.
    "levenberg": (
        iad.least_squares,
        {"solver": optx.LevenbergMarquardt(1e-5, 1e-5, linear_solver=lx.SVD())},
    ),
    "lbfgs": (iad.minimise, {"solver": optx.LBFGS(1e-5, 1e-5)}),
    "unrolled": (iad.fixed_point, {"adjoint": iad.UnrolledAdjoint()}),
    "neumann": (iad.fixed_point, {"adjoint": iad.NeumannAdjoint(3)}),
    "phantom": (iad.fixed_point, {"adjoint": iad.PhantomAdjoint(3, 0.5)}),
}


def exported(solve, options, dtype, platforms):
    scalar = isinstance(options.get("solver"), iad.Brent | optx.Bisection)
    y0 = np.ones(() if scalar else 6, dtype)
    fn = (
        POSED[solve] if solve is not iad.minimise else lambda *xs: POSED[solve](*xs).sum()
    )
    loss = lambda p: solve(fn, y0, p, throw=False, **options).value.sum()
    program = jax.jit(jax.value_and_grad(loss))
    return jax.export.export(program, platforms=platforms)(dtype(10))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", STAGED)
def test_a_solve_and_its_gradient_export_for_accelerators(name, dtype):
    program = exported(*STAGED[name], dtype, ["cuda", "tpu"])
    assert "callback" not in program.mlir_module()
    assert [out.dtype for out in program.out_avals] == [dtype, dtype]


@pytest.mark.parametrize("solve", POSED)
def test_a_portable_default_calls_no_library(solve):
    with portable(True):
        assert "custom_call" not in exported(solve, {}, np.float64, ["cpu"]).mlir_module()


def gradient_bytes(solve, n, max_steps):
    fn = lambda y, p: jnp.tanh(0.4 * jnp.roll(y, 1) + 0.1 * y.mean() + p)
    residual = fn if solve is iad.fixed_point else lambda y, p: y - fn(y, p)
    loss = lambda p: solve(residual, 0 * p, p, max_steps=max_steps).value.sum()
    program = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((n,), np.float64))
    return program.compile().memory_analysis().temp_size_in_bytes


def test_the_memory_of_a_roots_gradient_does_not_depend_on_the_steps():
    few, many = (gradient_bytes(iad.root_find, 50, steps) for steps in (10, 100_000))
    assert few == many


def test_the_gradient_of_a_million_unknowns_fits_in_a_gigabyte():
    # The rest of that gigabyte is for JAX itself.
    assert gradient_bytes(iad.fixed_point, 10**6, 100_000) < 0.55e9


# The most copies of `fn` or its linearisations: in the solve, and with its gradient. Most
# are in the test of success, where a kernel shares them and XLA does not.
COPIES = {
    (iad.root_find, 3): (15, 21),
    (iad.root_find, 300): (45, 58),
    (iad.fixed_point, 3): (15, 21),
    (iad.minimise, 3): (34, 45),
    (iad.least_squares, 3): (23, 32),
}


@pytest.mark.parametrize(("solve", "n"), COPIES)
def test_a_program_holds_few_copies_of_fn(solve, n):
    # XLA neither merges nor repeats an FFT, and every derivative of one is one.
    fn = as_kind(solve, lambda y, p: y + jnp.tanh(jnp.fft.fft(p * y).real / n) - p)
    loss = lambda p: solve(fn, np.zeros(n), p).value.sum()
    programs = (jax.jit(f).lower(1.0).compile() for f in (loss, jax.value_and_grad(loss)))
    copies = [program.as_text().count(" fft(") for program in programs]
    assert 0 < copies[0] <= COPIES[solve, n][0] and copies[1] <= COPIES[solve, n][1], (
        copies
    )


@pytest.mark.parametrize("stacks", [True, False])
def test_the_program_of_a_root_does_not_grow_with_its_leaves(stacks):
    def fn(y, p):
        if stacks:
            return list(jnp.stack(y) ** 3 + jnp.roll(jnp.stack(y), 1) - p)
        return [x**3 + y[i - 1] - p for i, x in enumerate(y)]

    def length(n):
        loss = lambda p: iad.root_find(fn, [1.0] * n, p).value[0]
        return len(equations(jax.make_jaxpr(jax.grad(loss))(2.0)))

    # Only the guess and the answer are taken apart.
    assert length(60) - length(40) < 20 * 10
