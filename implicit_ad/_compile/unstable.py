"""Every import from an unstable or private part of JAX and Equinox."""

# ruff: noqa: F401
import importlib
import sys
from typing import Any

import jax
from equinox.internal import unvmap_any, unvmap_max
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var
from jax.extend.core.primitives import convert_element_type_p, stop_gradient_p
from jax.interpreters import ad, batching, mlir, partial_eval


class _Missing:
    """Stands for a function that this JAX lacks. It is false, and raises if called."""

    def __init__(self, path: str, feature: str) -> None:
        self._message = (
            f"{feature} needs `{path}`, which JAX {jax.__version__} does not have. "
            "Upgrade implicit_ad, or install an earlier JAX."
        )

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(self._message)


def _optional(path: str, feature: str) -> Any:
    """The function at `path`, which only `feature` needs."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return _Missing(path, feature)


backends_are_initialized = _optional(
    "jax._src.xla_bridge.backends_are_initialized", "Detecting a fork"
)
make_cpu_client = _optional(
    "jaxlib.xla_client.make_cpu_client",
    "Calling JAX from a Torch or TensorFlow function that JAX is calling back",
)
set_current_trace = _optional("jax.extend.core.set_current_trace", "A solve on a mesh")
take_current_trace = _optional("jax.extend.core.take_current_trace", "A solve on a mesh")


def primitive(name: str, run: Any, types: Any, *rules: Any, many: bool = True) -> Any:
    """A primitive that lowers as `run`. Its `rules` are for jvp, transpose and vmap."""
    new = Primitive(f"implicit_ad_{name}")
    new.multiple_results = many
    new.def_impl(run)
    new.def_abstract_eval(types)
    mlir.register_lowering(new, mlir.lower_fun(run, multiple_results=many))
    tables: Any = ad.primitive_jvps, ad.primitive_transposes, batching.primitive_batchers
    for table, rule in zip(tables, rules, strict=False):
        if rule is not None:
            table[new] = rule
    return new


def with_inputs(jaxpr: Jaxpr, invars: list, eqns: list, outvars: Any = None) -> Jaxpr:
    """`jaxpr` with no constants, these inputs and equations, and any `outvars`."""
    effects = jaxpr.effects if outvars is None or any(e.effects for e in eqns) else set()
    names = jaxpr.debug_info.with_unknown_names()
    return Jaxpr((), invars, outvars or jaxpr.outvars, eqns, effects, names)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` without the equations that no output needs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def sparse_definition(name: str) -> Any:
    """The definition in plain JAX of the primitive `name`, if it is a sparse array's."""
    module = sys.modules.get(f"jax.experimental.sparse.{name.split('_')[0]}")
    return getattr(module, f"_{name}_impl", None)


def lowering_target(ctx: Any) -> tuple[tuple[str, ...], bool, bool]:
    """A lowering's platforms, whether it is for one device, and whether for export."""
    module = ctx.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    return tuple(module.platforms), alone, module.lowering_parameters.for_export


def on_one_cpu(ctx: Any) -> bool:
    """Whether a lowering is for one CPU device, in this process."""
    return lowering_target(ctx) == (("cpu",), True, False)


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
