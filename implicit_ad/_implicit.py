"""The implicit function theorem. Every nonlinear solve and implicit stage uses it."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ._compile.calls import one_kernel, sealed
from ._compile.context import cannot_tighten
from ._compile.custom_jvp import fixed_custom_jvp
from ._compile.sharding import on_any_mesh
from ._compile.tracing import Traced, trace
from ._compile.trees import partial_jvp, stop_gradient, without_zeros
from ._core.failure import OnFailure, raise_on
from ._core.layout import Layout, as_arrays
from ._core.masking import differentiate_if
from ._core.modes import with_forward_mode, with_reverse_mode
from ._core.results import Code, first_failure
from ._core.vectors import Count, Flag, Vector, everywhere, maxima
from ._linear.backend import (
    Backend,
    Factors,
    Matvec,
    Operator,
    System,
    differentiable_solve,
    linear_solve,
)
from ._linear.choice import choose
from ._linear.regularity import AtRoot, Evidence


def implicit_jvp(
    fn_primal: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    fn_rewrite: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree],
    args: PyTree,
    closure: PyTree = None,
    *,
    success: Callable[[PyTree], Any] | None = None,
    linear_solver: Any = None,
    throw: bool = True,
) -> tuple[PyTree, PyTree]:
    """Differentiate a solver by the implicit function theorem, in any mode and order.

    With `F = fn_rewrite(root, residual, args, closure)`, the tangent of the root is
    `-(dF/droot)^-1 dF/dargs`. Arrays that `fn_rewrite` closes over count as `args`.

    Args:
        fn_primal: The solver, `(args, closure) -> (root, residual)`. It is never
            differentiated. `residual` holds its by-products, and has no derivative.
        fn_rewrite: The condition that is zero at the root, with as many entries.
        args: What to differentiate in. It may also hold non-arrays.
        closure: What not to differentiate in.
        success: `success(residual)` says whether the solve worked.
        linear_solver: For `dF/droot`. `None` forms it by forward mode and factorises
            it, until its size calls for `SparseLU` or `Krylov`. Any Lineax solver works.
        throw: Whether a failed solve or a singular derivative raises. If not, the
            derivative is NaN, except where it is masked.

    Returns:
        `(root, residual)`.

    Example:
        ```python
        def sqrt(p):
            solve = lambda p, _: (jnp.sqrt(p), None)
            return iad.implicit_jvp(solve, lambda x, _, p, __: x**2 - p, p)[0]

        jax.grad(sqrt)(4.0)  # 0.25
        ```
    """
    if not isinstance(linear_solver, Backend):  # Only our own solves pass a backend.
        cannot_tighten(
            "The solver given to `implicit_jvp` has tolerances of its own. Tighten those "
            "and compare yourself, or check with `root_find` in its place."
        )
    on_failure = OnFailure.of(throw)
    closure = stop_gradient(closure)
    root, residual = _solve_without_derivative(fn_primal, args, closure)
    ok = None if success is None else jnp.all(jnp.asarray(success(residual)))
    fn = eqx.Partial(_condition, fn_rewrite, residual, closure)
    root = _with_derivative(
        fn, as_arrays(root, "root"), args, ok, linear_solver, on_failure
    )
    return root, residual


def _condition(
    fn_rewrite: Callable, residual: PyTree, closure: PyTree, root: PyTree, args: PyTree
) -> PyTree:
    return fn_rewrite(root, residual, args, closure)


@on_any_mesh()
def _with_derivative(
    fn: Callable,
    y0: PyTree,
    args: PyTree,
    ok: Flag | None,
    linear_solver: Any,
    on_failure: OnFailure,
) -> PyTree:
    """`y0`, which is a root of `fn(y, args)` if `ok`, with that root's derivative."""
    layout = Layout.of(y0)
    y = layout.flatten(y0)

    def flat_rewrite(params: tuple, y: Vector) -> Vector:
        out = params[0](layout.unflatten(y), params[1])
        return square_residual(out, layout, "fn_rewrite")

    rewrite = trace(flat_rewrite, (fn, args), y)
    backend = choose(linear_solver, System(rewrite, y, layout, args))
    if not backend.stepper:
        rewrite = with_forward_mode(rewrite)
    attach = lambda inputs: root_of(Rule(inputs[0], on_failure), *inputs[1:])
    if ok is None:
        return layout.unflatten(attach((backend, y, rewrite)))
    code = first_failure((~everywhere(ok), Code.primal_failed))
    if on_failure is OnFailure.RAISE:
        y = attach((backend, raise_on(code, y), rewrite))
    else:
        y = differentiate_if(
            code == Code.success, attach, (backend, y, rewrite), fallback=y
        )
    return layout.unflatten(on_failure.report(code, y))


class Rule(eqx.Module):
    """How to differentiate a root.

    Attributes:
        evidence: What the solve has found out about its root, if anything.
        linearise: `linearise(y)` is the Jacobian, if it has a better form than JAX's.
        hessian: The Jacobian is one, so its entries have the squares of the user's units.
        fit: It is that of a sum of squares.
    """

    backend: Backend
    on_failure: OnFailure = eqx.field(static=True)
    evidence: Evidence | None = None
    linearise: Callable | None = None
    hessian: bool = eqx.field(static=True, default=False)
    fit: bool = eqx.field(static=True, default=False)


@functools.partial(fixed_custom_jvp, nondiff_argnums=(0,))
def root_of(rule: Rule, y: Vector, fn: Traced) -> Vector:
    """`y`, a root of `fn`, as a function of the arrays of `fn`."""
    return y


@functools.partial(root_of.defjvp, symbolic_zeros=True)
def _root_jvp(rule: Rule, primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
    fn, backend = with_reverse_mode(primals[1]), rule.backend
    # Through `root_of` again, so that higher derivatives see how the root moves.
    y = root_of(rule, *primals)
    consts_dot = without_zeros(tangents[1].consts)
    if all(t is None for t in consts_dot):
        return y, jnp.zeros_like(y)
    change = lambda dot: partial_jvp(lambda c: fn.with_consts(c)(y), fn.consts, dot)[1]
    frozen = stop_gradient((fn, y))
    if backend.stepper:
        factors = backend.factorise(Operator.jacobian(*frozen)[1])
        matvec = Operator.jacobian(fn, y)[1].matvec
        return y, linear_solve(backend, factors, matvec, -change(consts_dot))

    attempt: Callable
    if backend.checked:
        facts = rule.evidence, rule.linearise, rule.fit
        at = one_kernel(lambda: AtRoot.of(backend, frozen[0], frozen[1], *facts))
        attempt = functools.partial(at.solve, backend)
    else:
        factors = backend.factorise(Operator.jacobian(*frozen)[1])
        attempt = functools.partial(_untested, backend, factors)

    def solve(matvec: Matvec, b: Vector, transpose: bool) -> Vector:
        x, code = one_kernel(lambda: attempt(matvec, b, transpose))
        if rule.on_failure is OnFailure.RAISE:
            return raise_on(code, x)
        # A cotangent of zero, from a member that is masked, must stay zero.
        unused = transpose and everywhere(b == 0)
        return jnp.where(unused, 0, jnp.where(code == Code.success, x, jnp.nan))

    def tangent(dot: list) -> Vector:
        matvec = sealed(lambda: Operator.jacobian(fn, y)[1].matvec)
        return differentiable_solve(solve, matvec, sealed(lambda: -change(dot)))

    # Tangents in float16 have no range to spare for the scale below.
    narrow = any(t.dtype == jnp.float16 for t in jax.tree.leaves(consts_dot))
    if narrow or not (rule.hessian and backend.checked and y.dtype == jnp.float32):
        return y, tangent(consts_dot)
    # A cotangent is divided by the Hessian on its way, and could underflow unseen. A
    # power of two near the root of its size shares that fall equally with the tangents.
    exponent = jnp.frexp(jnp.maximum(maxima(at.rows)[0], 1))[1]
    scale = jnp.ldexp(jnp.ones((), y.dtype), exponent // 2)
    scaled = jax.tree.map(lambda t: (t / scale).astype(t.dtype), consts_dot)
    return y, scale * tangent(scaled)


def _untested(
    backend: Backend, factors: Factors, matvec: Matvec, b: Vector, transpose: bool
) -> tuple[Vector, Count]:
    x, ok = backend.solve(factors, matvec, b, transpose, None)
    return x, first_failure(
        (factors.singular, Code.singular_derivative), (~ok, Code.unconverged_derivative)
    )


def _solve_without_derivative(
    fn_primal: Callable, args: PyTree, closure: PyTree
) -> tuple[PyTree, PyTree]:
    params = stop_gradient((fn_primal, args, closure))
    try:
        # Tracing lets us stop the derivatives of what the solver closes over too.
        out = stop_gradient(trace(lambda p: p[0](p[1], p[2]), params))()
    except jax.errors.JAXTypeError:
        # It needs concrete values, which it gets outside jit.
        out = stop_gradient(params[0](*params[1:]))
    if not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("`fn_primal` must return a pair, `(root, residual)`.")
    return out[0], out[1]


def square_residual(residual: PyTree, layout: Layout, name: str) -> Vector:
    """`residual` as a flat vector with one equation for each unknown of `layout`."""
    leaves = jax.tree.leaves(residual)
    if not leaves or not all(map(eqx.is_array_like, leaves)):
        raise TypeError(
            f"`{name}` must return an array or a pytree of arrays with the structure "
            f"of the unknowns, {layout.describe()}, but returned {residual!r}."
        )
    residual = as_arrays(residual, name)
    found = Layout.of(residual)
    if (found.treedef, found.shapes) == (layout.treedef, layout.shapes):
        # A real equation for a complex unknown is one equation, not two.
        kinds = [[dtype.kind for dtype in x.dtypes] for x in (found, layout)]
        if kinds[0] == kinds[1]:
            return layout.flatten(residual)
    if found.size != layout.size:
        raise ValueError(
            f"The system is not square: `{name}` returns {found.size} real equations, "
            f"with structure {found.describe()}, for {layout.size} real unknowns, with "
            f"structure {layout.describe()}. Return one for each, or use "
            "`least_squares`."
        )
    return found.flatten(residual).astype(layout.dtype)
