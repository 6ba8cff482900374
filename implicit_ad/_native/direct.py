"""Calling a kernel from Python, on NumPy arrays.

XLA takes some 20 µs to dispatch a program, and a few more for each of its arrays. For a
caller that holds no JAX arrays, that may be most of a small solve's time.
"""

import base64
import ctypes
import functools
import importlib.resources
import pickle
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .cache import Kernel
from .machine import Machine, host, llvm

# The event that `jax.monitoring` gets for each kernel that is loaded for such calls.
LOADED = "/implicit_ad/kernel_loaded"

# XLA has the processor take subnormal numbers for zero, and so the results must here.
_MODES = {
    "x86_64": """
define internal i64 @flush() {
  %at = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %at)
  %old = load i32, ptr %at
  %mode = zext i32 %old to i64
  %flushing = or i64 %mode, 32832
  call void @restore(i64 %flushing)
  ret i64 %mode
}
define internal void @restore(i64 %mode) {
  %at = alloca i32
  %new = trunc i64 %mode to i32
  store i32 %new, ptr %at
  call void @llvm.x86.sse.ldmxcsr(ptr %at)
  ret void
}
""",
    "aarch64": """
define internal i64 @flush() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %mode, 16777216
  call void @restore(i64 %flushing)
  ret i64 %mode
}
define internal void @restore(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
""",
}


def _modes(machine: Machine) -> str | None:
    return _MODES.get(machine.triple.partition("-")[0].replace("arm64", "aarch64"))


def can_call_directly() -> bool:
    return _modes(host()) is not None


def direct_source(machine: Machine) -> str:
    text = importlib.resources.files(__package__).joinpath("direct.ll").read_text()
    return f"{text}{_modes(machine)}"


@functools.cache
def _entry() -> tuple[Any, Any]:
    """The function of direct.ll, and the engine that keeps its code."""
    source = direct_source(host())
    for name in re.findall(r"declare \w+ @(\w+)", source):
        function = getattr(ctypes.pythonapi, name)
        llvm().add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    engine = host().load([host().compile(source)])
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_int64, ctypes.py_object
    )
    return signature(engine.get_function_address("implicit_ad_direct")), engine


class Direct:
    """A kernel as a function of arrays, whose types the caller must have checked. Its
    results, of the types `results`, are new NumPy arrays."""

    def __init__(self, kernel: Kernel, results: Sequence[Any]) -> None:
        jax.monitoring.record_event(LOADED)
        name, *objects = kernel.text.split()
        self._enter, self._entry_engine = _entry()
        self._engine = host().load(map(base64.b64decode, objects))
        self._function = ctypes.c_void_p(self._engine.get_function_address(name))
        self._arena = ctypes.c_int64(kernel.arena)
        self._shapes = [x.shape for x in results]
        self._dtypes = [x.dtype for x in results]

    def __call__(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        results = [*map(np.empty, self._shapes, self._dtypes)]
        arrays = [*map(np.ascontiguousarray, inputs), *results]
        failure, code = self._enter(self._function, self._arena, arrays)
        if failure is not None:
            raise RuntimeError(pickle.loads(base64.b64decode(failure))[code])
        return results
