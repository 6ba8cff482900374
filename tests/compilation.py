"""The suite's time is nearly all compilation, so it asks XLA for the quickest kind.

A module that is marked `optimised` gets the code that users get instead, as does every
test if IMPLICIT_AD_TEST_OPTIMISED is set.
"""

import contextlib
import gc
import os
from unittest import mock

import jax
import jaxlib.version
from jax._src import compiler

ALWAYS_OPTIMISED = bool(os.environ.get("IMPLICIT_AD_TEST_OPTIMISED"))
HAS_OLD_EMITTERS = jaxlib.version.__version__.startswith("0.10.")


def quick_environment(tensorflow=False):
    """Variables for a new process. TensorFlow's own XLA must not see JAX's flags."""
    if ALWAYS_OPTIMISED:
        return {}
    variables = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    if HAS_OLD_EMITTERS and not tensorflow:
        flags = os.environ.get("XLA_FLAGS", "")
        variables["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false".strip()
    return variables


def collect_garbage_rarely():
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@contextlib.contextmanager
def compiling_quickly():
    usual = compiler.get_compile_options

    def quick(*args, **kwargs):
        options = usual(*args, **kwargs)
        if HAS_OLD_EMITTERS:
            options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
        return options

    jax.config.update("jax_disable_most_optimizations", True)
    with mock.patch.object(compiler, "get_compile_options", quick):
        yield
    jax.config.update("jax_disable_most_optimizations", False)


@contextlib.contextmanager
def counting_compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
