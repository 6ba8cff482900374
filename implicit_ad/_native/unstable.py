"""What this package takes from unstable or private parts of JAX and Equinox."""

# ruff: noqa: F401
import inspect
from collections.abc import Callable
from typing import Any

import equinox._config
import equinox._jit
import jax
from jax._src import compilation_cache
from jax._src.interpreters.mlir import _lowerings
from jax.core import ShapedArray, eval_context, eval_jaxpr
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir

# Equinox can be set to give NaN, or to stop in a debugger, in place of raising.
EQUINOX_RAISES = equinox._config.EQX_ON_ERROR == "raise"


def as_equinox_error(message: str) -> str:
    """The text of an error that `equinox.filter_jit` shows as `message` alone."""
    equinox._jit.last_error_info = message, []
    return f"_EquinoxRuntimeError: {message}\n{'-' * 20}\n"


def persistent_cache() -> Any:
    """JAX's, with `get` and `put`, or `None` if it is off."""
    if not compilation_cache.is_persistent_cache_enabled():
        return None
    return compilation_cache._get_cache(jax.local_devices(backend="cpu")[0].client)


def definition_in_jax(primitive: Primitive) -> Callable | None:
    """The function of arrays as which `primitive` is lowered, if there is one."""
    if primitive.name == "call_hi_primitive":
        return primitive.to_lojax  # type: ignore[attr-defined]
    rule = getattr(_lowerings.get(primitive), "rule", None)
    if getattr(rule, "__name__", None) != "f_lowered":
        return None
    return inspect.getclosurevars(rule).nonlocals.get("fun")  # type: ignore[arg-type]
