"""Every import from an unstable or private part of JAX and Equinox."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from equinox.internal import unvmap_any, unvmap_max
from jax._src import core as _core
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    Literal,
    Primitive,
    Var,
    jaxprs_in_params,
    set_current_trace,
    take_current_trace,
)
from jax.extend.core.primitives import convert_element_type_p
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxlib.xla_client import make_cpu_client

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "Var",
    "ad",
    "batching",
    "eval_context",
    "eval_jaxpr",
    "make_cpu_client",
    "lowering_target",
    "jaxprs_in_params",
    "mlir",
    "new_jaxpr",
    "pruned",
    "old_core_names",
    "set_current_trace",
    "set_xla_metadata",
    "take_current_trace",
    "unvmap_any",
    "unvmap_max",
    "varying_axes",
    "weak_float",
    "with_inputs",
    "with_varying_axes",
]


@contextlib.contextmanager
def old_core_names() -> Iterator[None]:
    """Lends JAX 0.12 the private name that asdex 0.5 imports from it."""
    if hasattr(_core, "ClosedJaxpr"):
        yield
        return
    vars(_core)["ClosedJaxpr"] = ClosedJaxpr
    try:
        yield
    finally:
        vars(_core).pop("ClosedJaxpr", None)


def with_inputs(jaxpr: Jaxpr, invars: list, eqns: list | None = None) -> Jaxpr:
    """`jaxpr` with no constants and just these inputs, and perhaps other equations."""
    eqns = jaxpr.eqns if eqns is None else eqns
    names = jaxpr.debug_info.with_unknown_names()
    return Jaxpr((), invars, jaxpr.outvars, eqns, jaxpr.effects, names)


def new_jaxpr(invars: list, outvars: list, eqns: list) -> Jaxpr:
    """A jaxpr with no constants and no effects."""
    names = _core.DebugInfo("kernel", "kernel", None, None)
    return Jaxpr((), invars, outvars, eqns, debug_info=names)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` without the equations that no output needs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def lowering_target(ctx: Any) -> tuple[tuple[str, ...], bool, bool]:
    """A lowering's platforms, whether it is for one device, and whether for export."""
    module = ctx.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    return tuple(module.platforms), alone, module.lowering_parameters.for_export


def varying_axes(x: Any) -> frozenset:
    """The axes of a `shard_map` over which an array, or one of this type, varies."""
    aval = x if isinstance(x, ShapedArray) else jax.typeof(x)
    return frozenset(aval.manual_axis_type.varying)


def with_varying_axes(aval: Any, axes: frozenset) -> ShapedArray:
    """That type, but varying over `axes`."""
    mesh = jax.sharding.get_abstract_mesh()
    if aval.sharding.mesh.empty:
        aval = aval.update(sharding=aval.sharding.update(mesh=mesh))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def weak_float(x: Any) -> Any:
    """`x` in the default float type, but weakly typed, as Python's floats are."""
    return convert_element_type_p.bind(
        x, new_dtype=jax.dtypes.canonicalize_dtype(float), weak_type=True, sharding=None
    )
