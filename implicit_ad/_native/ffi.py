"""How XLA loads, runs and frees a kernel, through its foreign function interface.

A program holds each kernel's machine code as text. XLA has it loaded when it loads the
program, whether that was just compiled or comes from a cache, and releases it with the
program. Running a kernel calls no Python unless it fails.
"""

import base64
import ctypes
import functools
import importlib.resources
import pickle
import threading
from collections.abc import Iterable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

from .machine import host, llvm
from .unstable import as_equinox_error

TARGET = "implicit_ad_kernel"

# The version of xla/ffi/api/c_api.h whose layouts these are. Later ones only add to them.
_VERSION = 0, 3
_METADATA, _INTERNAL = 1, 13
_ERROR_CREATE, _STATE_SET = 0, 7
_FROM_PYTHON = """PyMem_RawMalloc PyMem_RawFree PyThread_allocate_lock
    PyThread_acquire_lock PyThread_release_lock PyThread_free_lock"""


def _structure(**fields: Any) -> Any:
    """Each of XLA's starts with its size and its extension."""
    pairs = [("size", c_size_t), ("extension", c_void_p), *fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": pairs})


class _Span(ctypes.Structure):
    _fields_ = [("start", c_void_p), ("length", c_size_t)]


class _Extension(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("kind", c_int),
        ("next", c_void_p),
        ("data", c_void_p),
    ]


_Version = _structure(major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("version", _Version),
        ("traits", c_int),
        ("type", c_int64),
    ]


_Api = _structure(version=_Version, internal=c_void_p, functions=c_void_p * 8)
_Buffers = _structure(count=c_int64, types=c_void_p, buffers=c_void_p)
_Attributes = _structure(
    count=c_int64,
    types=c_void_p,
    names=c_void_p,
    values=ctypes.POINTER(ctypes.POINTER(_Span)),
)
_Frame = _structure(
    api=ctypes.POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    inputs=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)
_ErrorArgs = _structure(message=c_char_p, code=c_int)
_StateArgs = _structure(context=c_void_p, stage=c_int, type=c_void_p, state=c_void_p)
_TypeInfo = _structure(deleter=c_void_p)
# Its function, and whether a program still uses it.
_Kernel = c_int64 * 2


def as_text(name: str, objects: Iterable[bytes]) -> str:
    return " ".join([name, *(base64.b64encode(code).decode() for code in objects)])


def runtime_source() -> str:
    return importlib.resources.files(__package__).joinpath("runtime.ll").read_text()


def _forever(x: Any) -> Any:
    """XLA may still use it while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(x))
    return x


class Runtime:
    """The handler, which is registered once. `loaded` has the kernels' engines."""

    def __init__(self) -> None:
        for name in _FROM_PYTHON.split():
            function = getattr(ctypes.pythonapi, name)
            llvm().add_symbol(name, ctypes.cast(function, c_void_p).value)
        engine = self._engine = host().load([host().compile(runtime_source())])
        address = lambda name: engine.get_global_value_address(f"implicit_ad_{name}")
        llvm().add_symbol("implicit_ad_in_parallel", address("in_parallel"))
        self.loaded: list[tuple[Any, Any]] = []
        self._lock = threading.Lock()
        self._type = address("type")
        signature = ctypes.CFUNCTYPE(c_void_p, ctypes.POINTER(_Frame), c_char_p, c_int64)
        self._callback = signature(self._handle)
        c_void_p.from_address(address("python")).value = ctypes.cast(
            self._callback, c_void_p
        ).value
        self._info = _TypeInfo(ctypes.sizeof(_TypeInfo), None, address("release"))
        capsule = lambda pointer: jax.ffi.pycapsule(c_void_p(pointer))
        info, handler = capsule(ctypes.addressof(self._info)), capsule(address("handler"))
        jax.ffi.register_ffi_type(
            TARGET, {"type_id": capsule(self._type), "type_info": info}
        )
        jax.ffi.register_ffi_target(TARGET, {"instantiate": handler, "execute": handler})

    def free_unused(self) -> None:
        """XLA releases a kernel on any thread and at any time, so it only marks it."""
        with self._lock:
            self.loaded = [pair for pair in self.loaded if pair[0][1]]

    def _handle(self, pointer: Any, failure: bytes | None, code: int) -> int | None:
        frame = pointer.contents
        extension = frame.extension and _Extension.from_address(frame.extension)
        try:
            if failure is not None:
                message = as_equinox_error(pickle.loads(base64.b64decode(failure))[code])
            elif extension and extension.kind == _METADATA:
                self._describe(_Metadata.from_address(extension.data))
                return None
            else:
                return self._load(frame)
        except BaseException as error:  # It cannot pass through XLA.
            message = f"A kernel of implicit_ad could not run: {error!r}"
        return _call(
            frame, _ERROR_CREATE, _ErrorArgs(0, None, message.encode(), _INTERNAL)
        )

    def _describe(self, metadata: _Metadata) -> None:
        metadata.version = _Version(ctypes.sizeof(_Version), None, *_VERSION)
        metadata.traits, metadata.type = 0, c_int64.from_address(self._type).value

    def _load(self, frame: Any) -> int | None:
        self.free_unused()
        span = frame.attributes.values[0].contents
        name, *objects = ctypes.string_at(span.start, span.length).split()
        engine = host().load(map(base64.b64decode, objects))
        kernel = _Kernel(engine.get_function_address(name.decode()), 1)
        with self._lock:
            self.loaded.append((kernel, engine))
        state = self._type, ctypes.addressof(kernel)
        return _call(
            frame, _STATE_SET, _StateArgs(0, None, frame.context, frame.stage, *state)
        )


def _call(frame: Any, function: int, args: Any) -> int | None:
    args.size = ctypes.sizeof(args)
    signature = ctypes.CFUNCTYPE(c_void_p, c_void_p)
    return signature(frame.api.contents.functions[function])(ctypes.addressof(args))


_starting = threading.Lock()
_start = functools.cache(lambda: _forever(Runtime()))


def runtime() -> Runtime:
    with _starting:
        return _start()
