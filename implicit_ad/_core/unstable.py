"""Every import from an unstable or private part of JAX and Equinox."""

from equinox.internal import unvmap_any, unvmap_max
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive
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
    "mlir",
    "unvmap_any",
    "unvmap_max",
    "with_inputs",
]


def with_inputs(jaxpr: Jaxpr, invars: list) -> Jaxpr:
    """`jaxpr` with no constants and just these inputs."""
    names = jaxpr.debug_info.with_unknown_names()
    return Jaxpr((), invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
