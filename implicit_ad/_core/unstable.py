"""Every import from an unstable or private part of JAX and Equinox."""

from typing import Any

from equinox.internal import unvmap_any, unvmap_max
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jaxlib.xla_client import make_cpu_client

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "eval_context",
    "eval_jaxpr",
    "make_cpu_client",
    "lowering_target",
    "jaxprs_in_params",
    "mlir",
    "set_xla_metadata",
    "unvmap_any",
    "unvmap_max",
    "with_inputs",
]


def with_inputs(jaxpr: Jaxpr, invars: list) -> Jaxpr:
    """`jaxpr` with no constants and just these inputs."""
    names = jaxpr.debug_info.with_unknown_names()
    return Jaxpr((), invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)


def lowering_target(ctx: Any) -> tuple[tuple[str, ...], bool, bool]:
    """A lowering's platforms, whether it is for one device, and whether for export."""
    module = ctx.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    return tuple(module.platforms), alone, module.lowering_parameters.for_export
