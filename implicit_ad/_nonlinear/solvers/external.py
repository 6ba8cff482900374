"""Solvers from outside: they give the answer, and we check and differentiate it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..._compile.callback import pure_callback
from ..._compile.context import cannot_tighten, portable, quiet
from ..._compile.tracing import trace
from ..._compile.trees import is_key, is_tracer, stop_gradient
from ..._core.layout import Layout, as_arrays
from ..._core.mistakes import wrong_kind
from ..._core.results import Code, first_failure
from ..._core.vectors import Flag, Vector, all_finite
from ..problem import Problem
from .base import AbstractNonlinearSolver

_logger = logging.getLogger("implicit_ad")


class External(eqx.Module):
    """Makes any solver differentiable, in every mode and under `jit` and `vmap`.

    The solver is never differentiated. Its answer is checked like any other, and the
    derivative comes from `fn`.

    Args:
        solve: `solve(y0, args)` returns the solution, like `y0`.
        host: Whether it runs outside JAX, on NumPy arrays, as SciPy or a C library
            does. It then gets one member of a batch at a time, and what it needs must
            come through `args`. If it raises, the solve fails.
        rtol: The relative error that the check allows. In float64 `None` is 1e-5, or
            1e-4 for minima and fits; in float32 it is 1e-3.
        atol: The absolute error that it allows. `None` follows the size of `y0`.
        linear_solver: For the check and the derivative.

    Example:
        ```python
        def solve(y0, p):
            return scipy.optimize.brentq(lambda y: y**3 + y - p, 0, 10)

        solver = iad.External(solve, host=True)
        iad.root_find(lambda y, p: y**3 + y - p, 1.0, 10.0, solver=solver)
        ```
    """

    solve: Callable[[PyTree, PyTree], PyTree]
    host: bool = eqx.field(static=True, default=False)
    _: dataclasses.KW_ONLY
    rtol: Any = None
    atol: PyTree = None
    linear_solver: Any = None

    def __check_init__(self) -> None:
        if not callable(self.solve):
            raise wrong_kind("solve", "a function `solve(y0, args)`", self.solve)


class Answer(AbstractNonlinearSolver):
    """What an `External` solver returned, offered to the loop as one step."""

    y: Vector = eqx.field(kw_only=True)
    raised: Flag = eqx.field(kw_only=True)
    _zero = 1.0

    @classmethod
    def of(cls, external: Any, y0: Vector, layout: Layout, args: Any, throw: bool) -> Any:
        cannot_tighten(
            "An `External` solver has tolerances of its own. Tighten those and compare "
            "yourself, or check with a solver such as `iad.Newton()` in its place."
        )
        solve, y0, args = stop_gradient((external.solve, y0, args))
        if external.host:
            y, raised = _on_host(solve, y0, layout, args, throw)
        else:
            y, raised = _in_jax(solve, y0, layout, args), jnp.array(False)
        settings = external.rtol, external.atol, external.linear_solver
        return cls(*settings, y=y, raised=raised)

    def _default_rtol(self, minimises: bool, size: int) -> dict[str, float]:
        return {"float64": 1e-4 if minimises else 1e-5, "float32": 1e-3}

    def init(self, problem: Problem, y: Vector) -> Int[Array, ""]:
        return jnp.int32(0)

    def step(self, problem: Problem, y: Vector, state: Any) -> tuple[Vector, Any, Flag]:
        code = first_failure(
            (self.raised, Code.external_raised),
            (~all_finite(self.y), Code.diverged),
            (True, Code.not_a_solution),
        )
        return self.y, code, jnp.array(True)

    def _failure(self, state: Array) -> Array:
        # The code counts only if the check fails, and says that no more steps will come.
        return state


def _in_jax(solve: Callable, y0: Vector, layout: Layout, args: PyTree) -> Vector:
    def flat_solve(params: tuple, y0: Vector) -> Vector:
        answer = as_arrays(params[0](layout.unflatten(y0), params[1]), "solve(y0, args)")
        return layout.flatten(_like_y0(answer, layout))

    try:
        with quiet(True):
            # Tracing lets us stop the derivatives of what the solver closes over too.
            return stop_gradient(trace(flat_solve, (solve, args), y0))(y0)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "The `External` solver cannot be traced by JAX. If it uses NumPy, SciPy or "
            "Python's control flow, pass `host=True`."
        ) from error


def _like_y0(answer: PyTree, layout: Layout) -> PyTree:
    """`answer`, after checking that it could be the solution."""
    leaves, treedef = jax.tree.flatten(answer)
    if treedef != layout.treedef or not all(
        # Many solvers take only vectors, and return one.
        x.shape in (shape, (int(np.prod(shape)),))
        and (x.dtype.kind in "fiu" or x.dtype.kind == dtype.kind)
        for x, shape, dtype in zip(leaves, layout.shapes, layout.dtypes, strict=True)
    ):
        raise ValueError(
            "The `External` solver must return the solution with the structure, shapes "
            f"and type of `y0`, {layout.describe()}, but returned "
            f"{eqx.tree_pformat(answer)}."
        )
    return answer


def _on_host(solve: Callable, y0: Vector, layout: Layout, args: Any, throw: bool) -> Any:
    if portable.value:
        raise ValueError("A portable program cannot hold `External(..., host=True)`.")
    arrays, rest = eqx.partition((solve, layout.unflatten(y0), args), _is_plain_array)
    leaves, treedef = jax.tree.flatten(arrays)
    leaves = [jax.random.key_data(x) if is_key(x) else x for x in leaves]

    def run(*leaves: Any) -> tuple[np.ndarray, np.ndarray]:
        copies = map(np.array, leaves)  # The solver is free to overwrite them.
        solve, y0, args = eqx.combine(jax.tree.unflatten(treedef, copies), rest)
        y, raised = _attempt(functools.partial(solve, y0, args), layout, throw)
        return y, np.array(raised)

    if any(map(is_tracer, leaves)):
        return pure_callback(run, [y0, np.False_], *leaves)
    return map(jnp.asarray, run(*leaves))


def _attempt(call: Callable, layout: Layout, throw: bool) -> tuple[np.ndarray, bool]:
    """The flat answer of a host solver, and whether it raised instead."""
    try:
        answer = call()
        if layout.treedef.num_nodes == 1 and isinstance(answer, list):
            answer = np.asarray(answer)
        answer = _like_y0(jax.tree.map(np.asarray, answer), layout)
    except Exception as error:
        if throw:
            message = f"{Code.external_raised.message} The error: {error!r}"
            raise eqx.EquinoxRuntimeError(message) from error
        _logger.warning("The `External` solver failed: %r", error)
        return np.full(layout.size, np.nan, layout.dtype), True
    parts = []
    for x, dtype in zip(jax.tree.leaves(answer), layout.dtypes, strict=True):
        parts += [x.real.ravel(), x.imag.ravel()] if dtype.kind == "c" else [x.ravel()]
    return np.concatenate(parts).astype(layout.dtype), False


def _is_plain_array(x: Any) -> bool:
    """JAX's numbers. NumPy's arrays, and keys that are not traced, go as they are."""
    return isinstance(x, jax.Array) and (is_tracer(x) or not is_key(x))
