"""Counting what is compiled."""

import contextlib
from unittest import mock

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from implicit_ad._native.direct import LOADED
from implicit_ad._native.ffi import runtime
from implicit_ad._native.machine import Machine
from implicit_ad._native.units import unit


@contextlib.contextmanager
def counting_compilations():
    """A list that gains an entry for each program that is compiled or loaded."""
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    def listen_for_kernels(event, **_):
        if event == LOADED:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.monitoring.register_event_listener(listen_for_kernels)
    yield seen
    jax.monitoring.unregister_event_listener(listen_for_kernels)
    jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def without_persistent_cache():
    """JAX reads the setting again only after a reset."""
    usual = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", usual)
        reset_cache()


@contextlib.contextmanager
def generated_code():
    """A list that gains the LLVM text of each function of a kernel, even a known one."""
    seen, usual = [], Machine.compile
    runtime()
    unit.cache_clear()
    recording = lambda self, text: usual(self, seen.append(text) or text)
    with without_persistent_cache(), mock.patch.object(Machine, "compile", recording):
        yield seen
