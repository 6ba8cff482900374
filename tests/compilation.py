"""The suite's time is nearly all compilation, so it asks XLA for the quickest kind.

Set IMPLICIT_AD_TEST_OPTIMISED to test the code that users get instead.
"""

import gc
import os
from unittest import mock

import jax
import jaxlib.version


def quick_environment(tensorflow=False):
    """Variables for a new process. TensorFlow's own XLA must not see JAX's flags."""
    if os.environ.get("IMPLICIT_AD_TEST_OPTIMISED"):
        return {}
    variables = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    if jaxlib.version.__version__.startswith("0.10.") and not tensorflow:
        flags = os.environ.get("XLA_FLAGS", "")
        variables["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false".strip()
    return variables


def compile_quickly():
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    if variables := quick_environment():
        jax.config.update("jax_disable_most_optimizations", True)
        with mock.patch.dict(os.environ, variables):
            jax.jit(lambda x: x + 1)(1)  # JAX reads the flags once, now.
