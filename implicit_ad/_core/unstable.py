"""Every import from an unstable or private part of JAX and Equinox."""

from equinox.internal import unvmap_any, unvmap_max
from jax.core import ShapedArray, Tracer, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive
from jax.interpreters import ad, batching, mlir

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "eval_jaxpr",
    "mlir",
    "unvmap_any",
    "unvmap_max",
]
