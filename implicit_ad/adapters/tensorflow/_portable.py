"""Putting a program into the graph as StableHLO, which needs no JAX to run."""

import functools
import re
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

from ..._bridge import Cache
from ._call import Call, portable_solves, static_shape
from ._unstable import call_module

_LAPACK = re.compile(r"custom_call @(lapack_\w+)")
_PLATFORMS = ("cpu", "cuda", "tpu")
_SAVED_GRADIENT = "_implicit_ad_saved_gradient"

_modules: weakref.WeakKeyDictionary[Any, Cache[Any]] = weakref.WeakKeyDictionary()


def _export(call: Call) -> jax.export.Exported:
    structs = [spec.struct() for spec in call.specs]
    with portable_solves(), jax.enable_x64(call.program.x64):
        try:
            module = jax.export.export(call.program.fn, platforms=_PLATFORMS)(*structs)
        except NotImplementedError as error:
            # A callback cannot be serialised, nor lowered for several platforms.
            if not re.search("callback|multi-lowering", str(error)):
                raise
            raise ValueError(
                "A portable function cannot call back into Python, as a host solver, "
                "progress=True, from_tf, eqx.error_if and jax.debug.print do."
            ) from None
    if routine := _LAPACK.search(module.mlir_module()):
        raise ValueError(
            f"A portable function cannot use LAPACK, but this one calls {routine[1]}, "
            "probably through jax.numpy.linalg. Write a linear solve as a root_find, "
            "which uses a portable factorisation, or leave portable out."
        )
    return module


def run(call: Call, inputs: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[int]]:
    """The outputs of one `XlaCallModule`, and the positions of the inputs it reads."""
    cache = _modules.setdefault(call.program, Cache())
    module = cache.get(call.specs, lambda: _export(call))
    kept = list(module.module_kept_var_idx)
    outputs = call_module(
        [inputs[i] for i in kept],
        version=module.calling_convention_version,
        module=module.mlir_module_serialized,
        Tout=[tf.as_dtype(spec.dtype) for spec in call.out_specs],
        Sout=list(map(static_shape, call.out_specs)),
        platforms=[platform.upper() for platform in module.platforms],
        use_shardy_partitioner=jax.config.values.get("jax_use_shardy_partitioner", True),
    )
    return list(outputs), kept


def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[[Sequence[tf.Tensor], Sequence[Any]], list[Any]],
) -> list[tf.Tensor]:
    """`outputs`, with the graph gradient `backward(inputs, cotangents)`.

    A SavedModel keeps a gradient only in this form: registered under a name of its own,
    for an `IdentityN` of the outputs and inputs.
    """
    graph, n = tf.compat.v1.get_default_graph(), len(outputs)
    if getattr(graph, _SAVED_GRADIENT, False):
        return list(outputs)  # saving drops a gradient's gradient, and loading warns
    name = f"ImplicitAdPortable{uuid.uuid4().hex}"
    # The registry is never emptied, so the graph owns the rule and its tensors.
    rule = functools.partial(backward, list(inputs))
    setattr(graph, name, rule)
    find = weakref.ref(rule)

    @tf.RegisterGradient(name)
    @tf.autograph.experimental.do_not_convert
    def gradient(op: tf.Operation | None, *cotangents: Any) -> list[Any]:
        if op is None:  # how saving asks
            setattr(tf.compat.v1.get_default_graph(), _SAVED_GRADIENT, True)
            return [None] * n + find()(cotangents[:n])  # type: ignore[misc]
        return [None] * n + backward(op.inputs[n:], cotangents[:n])

    with graph.gradient_override_map({"IdentityN": name}):
        return tf.identity_n([*outputs, *inputs])[:n]
