"""One step of a stepper, on the user's pytrees."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from .._compile.trees import stop_gradient
from .._core.failure import OnFailure
from .._core.layout import Layout
from .._core.masking import differentiate_if
from .._core.results import Code, Result, first_failure
from .._core.solution import Label, Solution
from .._core.vectors import Scalar, Vector, all_finite
from .odeint import as_times, report
from .problem import take_step
from .setup import Setup
from .steppers.base import AbstractStepper, Step


class _Unflattened(eqx.Module):
    interpolant: Callable[[Scalar], Vector]
    layout: Layout = eqx.field(static=True)

    def __call__(self, theta: Scalar) -> PyTree:
        return self.layout.unflatten(self.interpolant(theta))


@dataclasses.dataclass(frozen=True)
class SingleStep:
    """A stepper at one time and state, to be used with no controller."""

    setup: Setup

    @classmethod
    def of(
        cls,
        field: Callable,
        t: ArrayLike,
        y: PyTree,
        args: PyTree,
        solver: AbstractStepper | None,
        mass: PyTree,
    ) -> "SingleStep":
        t = as_times(t, "t", ndim=0)
        return cls(Setup.of(field, t, y, args, solver, mass, controlled=False))

    def init(self) -> PyTree:
        setup = self.setup
        return setup.stepper.init(setup.equation, setup.t0, setup.y0)

    def step(self, dt: ArrayLike, state: PyTree, on_failure: OnFailure) -> Step:
        """The step, in pytrees. If it is not to raise, a failure can be masked."""
        setup, unflatten = self.setup, self.setup.layout.unflatten
        dt = as_times(dt, "dt", ndim=0).astype(setup.y0.dtype)
        inputs = setup.stepper, setup.equation, setup.t0, setup.y0, dt, state
        step = _flat_step(inputs, setup.code, on_failure is not OnFailure.RAISE)
        return dataclasses.replace(
            step,
            y=unflatten(step.y),
            error=None if step.error is None else unflatten(step.error),
            interpolant=_Unflattened(step.interpolant, setup.layout),
        )

    def solve(self, dt: ArrayLike, on_failure: OnFailure) -> Solution:
        step, setup = self.step(dt, self.init(), on_failure), self.setup
        code = first_failure(
            (setup.code != Code.success, setup.code), (~step.ok, Code.fixed_step_failed)
        )
        backend = setup.equation.backend
        stats = {
            "steps": jnp.int32(1),
            "evaluations": step.evaluations,
            "factorisations": step.factorisations,
            "linear_solver": Label("none" if backend is None else backend.name),
        }
        return report(on_failure, Solution(step.y, step.ok, Result(code), stats))


@eqx.filter_jit
def _flat_step(inputs: tuple, code: Array, maskable: bool) -> Step:
    step = take_step(*(stop_gradient(inputs) if maskable else inputs))
    ok = step.ok & all_finite(step.y) & (code == Code.success)
    if maskable:
        step = differentiate_if(ok, lambda inputs: take_step(*inputs), inputs, step)
    return dataclasses.replace(step, y=step.y + jnp.where(ok, 0.0, jnp.nan), ok=ok)
