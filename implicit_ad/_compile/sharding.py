"""Running a solve on a mesh: across the boundary that `devices` describes, and back."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .context import full_precision, quiet, spanned
from .devices import Boundary, Explicit, Manual, retype
from .interpreter import builds_programs
from .jaxprs import equations
from .mesh_rewriting import run_plain, without_sums
from .tracing import Traced, is_staging, trace
from .trees import is_inexact, is_tracer, weakly
from .unstable import eval_jaxpr, set_current_trace, take_current_trace, varying_axes

F = TypeVar("F", bound=Callable)

_COLLECTIVES = "psum", "pmax", "pmin", "ppermute", "all_", "reduce_scatter", "ragged_all_"
# The fields of events and solvers that hold a user's function, and where `args` is
# among its arguments.
_IN_TIME = {"condition": 2, "reset": 2, "on_jump": 3, "save": 2, "diffusion": 2}
_FUNCTIONS = _IN_TIME | {"equalities": 1, "inequalities": 1, "preconditioner": 0}
_FUNCTIONS |= {"conditions": 2, "guess": 0}


def on_any_mesh(*, time: bool = False, objective: bool = False) -> Callable[[F], F]:
    """Lets `solve(fn, y0, ..., args, ...)` run under `shard_map` and on explicit meshes,
    and at full precision on any device.

    With `time`, `fn` takes a time first. With `objective`, it returns one to minimise.
    """

    def decorate(solve: Callable) -> Any:
        signature = inspect.signature(solve)

        @builds_programs
        @functools.wraps(solve)
        def wrapper(*positional: Any, **keywords: Any) -> Any:
            with full_precision():
                return placed(*positional, **keywords)

        def placed(*positional: Any, **keywords: Any) -> Any:
            if spanned.value is not None or not _may_be_on_mesh((positional, keywords)):
                return solve(*positional, **keywords)
            inputs = signature.bind(*positional, **keywords).arguments
            boundary = _find_boundary(inputs, time)
            if boundary is None:
                return solve(*positional, **keywords)
            run = lambda: _cross(solve, inputs, boundary, time, objective)
            if isinstance(boundary, Manual):
                return run()
            # An abstract mesh names no devices, so it serves only inside a program.
            return run() if is_staging() else trace(lambda _: run(), None)()

        return wrapper

    return decorate


def _is_jax_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def _mesh_of(tree: PyTree) -> Any:
    arrays = filter(_is_jax_array, jax.tree.leaves(tree))
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    context = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in [context, *meshes] if not mesh.empty), context)


def _may_be_on_mesh(inputs: PyTree) -> bool:
    # With several devices, an array that a function closes over may be the only sign.
    return jax.device_count() > 1 or not _mesh_of(inputs).empty


def _find_boundary(inputs: dict[str, Any], time: bool) -> Boundary | None:
    fn, args = next(iter(inputs.values())), inputs.get("args")
    mesh = _mesh_of(inputs)
    if not (mesh.empty or mesh.manual_axes or mesh.explicit_axes) or not callable(fn):
        return None
    if not all(map(eqx.is_array_like, jax.tree.leaves(inputs["y0"]))):
        return None  # The solve says what is wrong with it.
    number = lambda x: x if is_inexact(x) else weakly(x)
    y0 = jax.tree.map(lambda x: number(jnp.asarray(x)), inputs["y0"])
    lead = (jnp.zeros(()),) * time
    with quiet(True):
        fns = [fn, *filter(callable, map(inputs.get, ("equalities", "inequalities")))]
        if callable(conditions := inputs.get("conditions")):
            fns.append(eqx.Partial(_at_both_ends, conditions))
        traced = trace(lambda p: [f(*p[1:]) for f in p[0]], (fns, *lead, y0, args))
    outputs = [v.aval for v in traced.program.jaxpr.outvars]
    if mesh.manual_axes:
        others = [v for k, v in list(inputs.items())[1:] if k != "args"]
        outputs += _results_in_time(inputs, y0) if time else []
        return _manual(traced, outputs, others, mesh)
    mesh = _mesh_of((inputs, traced.consts))
    if mesh.empty or not mesh.explicit_axes:
        return None
    # A guess is often made whole, and only `fn` shows how it is to be split.
    guess = [jax.typeof(x) for x in jax.tree.leaves(y0)]
    like = [x for x in guess + outputs if x.shape in {y.shape for y in guess}]
    split = [(x.shape, x.sharding.spec) for x in like if any(x.sharding.spec)]
    variables = [v for eqn in equations(traced.program.jaxpr) for v in eqn.outvars]
    types = [*like, *(v.aval for v in [*traced.program.jaxpr.invars, *variables])]
    whole = not any(any(x.sharding.spec) for x in types if hasattr(x, "sharding"))
    return Explicit(mesh, tuple(split), whole)


def _results_in_time(inputs: dict[str, Any], y0: PyTree) -> list:
    """The types that a dose, an event, the noise and `save` give. Any of them may be all
    that differs between the devices."""
    found = jax.tree.leaves_with_path(inputs, _holds_function, is_leaf_takes_path=True)
    types, at = [], (jnp.zeros(()), y0, inputs.get("args"))
    for path, fn in found:
        if _holds_function(path, fn) and _name(path) in _IN_TIME:
            lead = (jnp.int32(0),) * (_name(path) == "on_jump")
            with quiet(True):
                traced = trace(lambda p: p[0](*p[1:]), (fn, *lead, *at))
            types += [v.aval for v in traced.program.jaxpr.outvars]
    return types


def _at_both_ends(conditions: Callable, _: Array, y: PyTree, args: PyTree) -> PyTree:
    return conditions(y, y, args)


def _manual(traced: Traced, outputs: list, others: PyTree, mesh: Any) -> Manual:
    """The collectives in `fn` tell one solve across devices from one on each."""
    arrays = [*filter(_is_jax_array, jax.tree.leaves(others)), *outputs]
    varying = frozenset().union(*map(varying_axes, arrays))
    coupled: set = set()
    for eqn in equations(traced.program.jaxpr):
        if eqn.primitive.name.startswith(_COLLECTIVES):
            axes = eqn.params.get("axes", eqn.params.get("axis_name"))
            coupled.update(axes if isinstance(axes, tuple) else [axes])
    checked = varying_axes(jax.lax.axis_index(mesh.manual_axes))
    candidates = varying if checked else mesh.manual_axes
    span = tuple(axis for axis in mesh.axis_names if axis in coupled & {*candidates})
    return Manual(varying, span)


def _cross(solve: Any, inputs: dict, boundary: Any, time: bool, objective: bool) -> Any:
    if getattr(inputs.get("adjoint"), "unrolls", False) and getattr(boundary, "span", ()):
        raise ValueError(
            "A solve whose unknowns span the devices of a `shard_map` cannot be "
            "unrolled. Use the default `adjoint`, or `jit` with a `NamedSharding`."
        )
    with take_current_trace() as outer:
        crossing = _Crossing(boundary, outer, _types(boundary, inputs.get("args")))

    def wrap(path: tuple, x: Any) -> Any:
        if not _holds_function(path, x):
            return x
        position = _FUNCTIONS[_name(path)] or 1 + time
        return _Typed(x, crossing, _types(boundary, x), position)

    (name, fn), *rest = inputs.items()
    rest = jax.tree.map_with_path(
        wrap, dict(rest), is_leaf=_holds_function, is_leaf_takes_path=True
    ).items()
    fn = _Typed(fn, crossing, _types(boundary, fn), 1 + time, objective)
    inputs = _map_arrays(boundary.to_plain, dict([(name, fn), *rest]))
    with boundary.context(plain=True):
        solution = solve(**inputs)
    return _map_arrays(boundary.to_typed, solution)


def _holds_function(path: tuple, x: Any) -> bool:
    return bool(path) and _name(path) in _FUNCTIONS and callable(x)


def _name(path: tuple) -> Any:
    """That of a keyword, or of a field within one."""
    return getattr(path[-1], "key" if len(path) == 1 else "name", None)


def _map_arrays(fn: Callable, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: fn(x) if _is_jax_array(x) else x, tree)


def _types(boundary: Boundary, tree: PyTree) -> tuple:
    leaves = jax.tree.leaves(tree)
    return tuple(boundary.type_of(x) if _is_jax_array(x) else None for x in leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class _Crossing:
    """One solve's boundary, the trace in which it was called, and the types of `args`."""

    boundary: Boundary
    outer: Any
    args: tuple

    def restore(self, tree: PyTree, types: tuple) -> PyTree:
        """`tree` with its old types. What was not a JAX array has none."""
        leaves, treedef = jax.tree.flatten(tree)
        pairs = zip(leaves, types, strict=True)
        restore = lambda x, like: x if like is None else self.boundary.to_typed(x, like)
        return jax.tree.unflatten(treedef, [restore(*pair) for pair in pairs])

    def capture(self, x: Array) -> Array:
        """A plain version of an array that a function closes over."""
        with set_current_trace(self.outer), self.boundary.context(plain=False):
            return self.boundary.to_plain(x)


class _Typed(eqx.Module):
    """A user's function, which takes and returns plain arrays but sees typed ones."""

    fn: Any
    crossing: _Crossing = eqx.field(static=True)
    types: tuple = eqx.field(static=True)
    args_position: int | None = eqx.field(static=True)
    objective: bool = eqx.field(static=True, default=False)

    def __call__(self, *inputs: Any) -> PyTree:
        crossing, boundary = self.crossing, self.crossing.boundary
        if isinstance(boundary, Explicit) and boundary.whole:
            return self._call_plain(boundary, inputs)
        typed = [
            crossing.restore(x, crossing.args)
            if i == self.args_position
            else _map_arrays(boundary.to_typed, x)
            for i, x in enumerate(inputs)
        ]
        params = crossing.restore(self.fn, self.types), *typed
        with boundary.context(plain=False):
            traced = trace(lambda p: _closure_converted(p[0](*p[1:]), typed), params)
            out = self._evaluate(traced, {id(x) for x in jax.tree.leaves(params)})
        linear = isinstance(out, _Linear)
        types = _types(boundary, out)
        out = _map_arrays(boundary.to_plain, out)
        if linear:
            return _Typed(out, crossing, types, None)
        if self.objective and isinstance(boundary, Manual):
            pair = isinstance(out, tuple | list)
            return (boundary.merge(out[0]), *out[1:]) if pair else boundary.merge(out)
        return out

    def _call_plain(self, boundary: Explicit, inputs: tuple) -> PyTree:
        call = lambda p: _closure_converted(p[0](*p[1:]), p[1:])
        # This fails if the function closes over an array with an explicit type.
        with contextlib.suppress(ValueError, TypeError):
            traced = trace(call, (self.fn, *inputs))
            if not any(jax.typeof(x).sharding.mesh.explicit_axes for x in traced.consts):
                return traced()
        plain = self.fn, *inputs
        typed = _map_arrays(boundary.to_typed, plain)
        with boundary.context(plain=False):
            traced = trace(call, typed)
        pairs = zip(jax.tree.leaves(typed), jax.tree.leaves(plain), strict=True)
        passed = {id(x): original for x, original in pairs}
        fetch = lambda x: self.crossing.capture(x) if _is_jax_array(x) else x
        consts = [passed[id(x)] if id(x) in passed else fetch(x) for x in traced.consts]
        out = traced.program.assemble(run_plain(traced.program.jaxpr, boundary, *consts))
        return _Typed(out, self.crossing, (), None) if isinstance(out, _Linear) else out

    def _evaluate(self, traced: Traced, passed: set[int]) -> PyTree:
        """`traced()`, where what it closes over has been across the boundary."""
        boundary, consts, shared = self.crossing.boundary, [], frozenset[Any]()
        for x in traced.consts:
            if _is_jax_array(x) and id(x) not in passed:
                like: Any = boundary.type_of(x)
                plain = self.crossing.capture(x)
                if not isinstance(boundary, Manual):
                    x = boundary.to_typed(plain, like)
                elif is_tracer(x):
                    partly = boundary.varying - like if is_inexact(x) else frozenset()
                    shared |= partly - set(boundary.span)
                    span = tuple(axis for axis in boundary.span if axis in partly)
                    x = retype(Manual(boundary.varying, span).merge(plain), like)
            consts.append(x)
        jaxpr = traced.program.jaxpr
        jaxpr = without_sums(jaxpr, shared) if shared else jaxpr
        outputs = eval_jaxpr(jaxpr, (), *consts)
        # Nor may an output that depends only on shared arrays sum their cotangents.
        if shared:
            outputs = [retype(x, varying_axes(x) | shared) for x in outputs]
        return traced.program.assemble(outputs)


class _Linear(eqx.Module):
    """The function that a preconditioner returns, with its arrays as leaves."""

    traced: Traced

    def __call__(self, v: PyTree) -> PyTree:
        return self.traced(*jax.tree.leaves(v))


def _closure_converted(out: Any, inputs: Any) -> Any:
    if not inspect.isfunction(out):
        return out
    leaves, treedef = jax.tree.flatten(inputs[len(inputs) > 2])
    apply = lambda _, *v: out(jax.tree.unflatten(treedef, v))
    return _Linear(trace(apply, None, *leaves))
