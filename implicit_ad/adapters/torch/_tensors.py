"""Turning tensors into arrays and back: dtypes, devices and who owns the memory."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ..._bridge import Spec, in_callback

# Below this many bytes, copying a CPU array is quicker than DLPack's handshake.
LARGE = 2**17
# XLA refuses an argument on a GPU whose address is not a multiple of this many bytes.
_ALIGNMENT = 16
CPU = torch.device("cpu")
HALF = (torch.float16, torch.bfloat16)

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "bfloat16 float16 float32 float64 complex64 complex128"
)
_TO_NUMPY = {getattr(torch, name): jnp.dtype(name) for name in _NAMES.split()}
_TO_TORCH = {numpy: native for native, numpy in _TO_NUMPY.items()}
_BFLOAT16 = _TO_NUMPY[torch.bfloat16]
_STRIDED = torch.strided


def describe(leaf: Any) -> Spec | None:
    """A tensor's spec, or `None` for any other leaf."""
    if not isinstance(leaf, Tensor):
        return None
    if leaf.layout is not _STRIDED or leaf.is_nested:
        kind = "nested" if leaf.is_nested else f"sparse ({leaf.layout})"
        raise TypeError(
            f"A {kind} tensor cannot cross to JAX. Pass a dense one, from "
            f"{'to_padded_tensor' if leaf.is_nested else 'to_dense'}(), or its parts."
        )
    dtype = _TO_NUMPY.get(leaf.dtype)
    if dtype is None:
        raise TypeError(
            f"A tensor of dtype {leaf.dtype} cannot cross to JAX. Convert it to one of "
            f"the supported dtypes: {_NAMES.replace(' ', ', ')}."
        )
    # `int` pins a symbolic size, since a program is compiled for each shape.
    return Spec(tuple(map(int, leaf.shape)), dtype)


def specs_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The spec of each tensor."""
    return tuple(map(describe, tensors))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Torch's name for a NumPy dtype."""
    if dtype not in _TO_TORCH:
        raise TypeError(f"An array of dtype {dtype} cannot cross to Torch.")
    return _TO_TORCH[dtype]


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """NumPy's name for one of Torch's dtypes."""
    return _TO_NUMPY[dtype]


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is a dense array of numbers that JAX has, and no more."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is _STRIDED
        and tensor.dtype in _TO_NUMPY
        and not (tensor.is_nested or tensor.is_meta)
    )


def is_inexact(tensor: Tensor) -> bool:
    """Whether `tensor` can carry a derivative."""
    return tensor.is_floating_point() or tensor.is_complex()


def to_numpy(tensor: Tensor) -> np.ndarray:
    """The values of `tensor` on the host, in its own memory where possible."""
    if tensor.dtype is torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16)
        return bits.numpy(force=True).view(_BFLOAT16)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor in the memory of `array`, which must be writable."""
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except TypeError:
        torch_dtype(array.dtype)
        raise


def constant(array: Any) -> Tensor:
    """A copy of a NumPy or JAX array, as a tensor that follows the others' device."""
    tensor = from_numpy(np.array(array, order="C"))
    tensor.__dict__["_follows_device"] = True
    return tensor


def nearby(point: Sequence[Tensor]) -> list[Tensor]:
    """Another point, with the same signs, so that most functions have a value there."""
    move = lambda x: x * (1 + noise(x) / 4) + (x == 0) * noise(x) / 100
    return [move(x) if is_inexact(x) else x for x in point]


def noise(like: Tensor) -> Tensor:
    """Numbers between 1/4 and 1, the same each time, from no generator of the user's."""
    values = np.random.default_rng(like.numel()).uniform(0.25, 1, tuple(like.shape))
    return torch.tensor(values, device="cpu").to(like)


def common_device(tensors: Sequence[Tensor]) -> torch.device:
    """Where `tensors` are. As in Torch, a CPU scalar may be mixed with any device."""
    devices = {
        t.device
        for t in tensors
        if not (t.is_cpu and (t.ndim == 0 or hasattr(t, "_follows_device")))
    }
    if len(devices) > 1:
        raise ValueError(
            "Expected all tensors to be on the same device, but found mixed devices: "
            f"{' and '.join(sorted(map(str, devices)))}. Move them with `.to(device)`."
        )
    return devices.pop() if devices else CPU


def prepare(tensors: list[Tensor]) -> list[Tensor]:
    """Bring an operation's inputs to one device."""
    for tensor in tensors:
        if not tensor.is_cpu:
            device = common_device(tensors)
            return [t.to(device) for t in tensors]
    return tensors


def widen(leaf: Any) -> Any:
    """Half precision as float32, as autocast treats Torch's own solvers."""
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALF else leaf


@functools.cache
def jax_device(device: torch.device) -> Any:
    """JAX's handle on `device`. Without one it warns, once, and gives the host's."""
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    try:
        found = jax.local_devices(backend="gpu") if device.type == "cuda" else []
    except RuntimeError:
        found = []
    for candidate in found:
        if candidate.local_hardware_id == (device.index or 0):
            return candidate
    warnings.warn(
        f"JAX has no backend for {device}, so its tensors are copied to the host and "
        "back at every call. Install JAX's plugin for that device to avoid this.",
        stacklevel=2,
    )
    return jax_device(CPU)


def to_jax(tensor: Tensor, x64: bool) -> Any:
    """An argument for a program. It may share memory with `tensor`."""
    if tensor.is_cpu:
        # DLPack labels pinned memory as CUDA's, which JAX then takes it for.
        through_numpy = tensor.nbytes < LARGE or tensor.is_pinned()
    else:
        through_numpy = jax_device(tensor.device).platform == "cpu"
    if through_numpy or in_callback():
        return to_numpy(tensor)
    # Torch exports only from its current CUDA device.
    on_cuda = tensor.device.type == "cuda"
    current = torch.cuda.device(tensor.device) if on_cuda else contextlib.nullcontext()
    # DLPack knows nothing of Torch's lazy conjugation and negation.
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if on_cuda and tensor.data_ptr() % _ALIGNMENT:  # a view, such as `data[1]`
        tensor = tensor.clone()
    with current, jax.enable_x64(x64):
        return jax.dlpack.from_dlpack(tensor)


def from_jax(array: jax.Array | np.ndarray, device: torch.device) -> Tensor:
    """A program's result as a tensor. On a CPU a large one takes over its memory.

    On CUDA it is copied. Torch drops a tensor while kernels that read it are still
    queued, and JAX would at once use the memory again.
    """
    if isinstance(array, np.ndarray):  # from a direct call, and nothing else holds it
        return torch.from_numpy(array)
    if device == CPU and (view := np.asarray(array)).nbytes < LARGE:
        return from_numpy(view.copy())
    torch_dtype(array.dtype)  # for its error
    shared = torch.from_dlpack(array)
    if not shared.is_cuda:
        return shared.to(device)
    tensor = shared.to(device, copy=True)
    torch.cuda.current_stream(shared.device).synchronize()
    return tensor
