"""Having Torch use, on CUDA, the operations and the precision that it uses on a CPU.

On CUDA, Torch gives batch normalisation and attention to fused kernels, which draw
attention's dropout where no record can see it. It also rounds the inputs of a float32
convolution, and if asked those of a product, to 11 bits. That moves enough units across
a ReLU's kink for a faithful record to fail its check.

Torch's settings are for the whole process. While a function is being recorded, other
threads therefore get slower kernels too, and none that is less accurate.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._unstable import without_cudnn

_lock = threading.Lock()
_recordings: list[None] = []  # one entry for each that is under way, on any thread
_settings = contextlib.ExitStack()


@contextlib.contextmanager
def plain_kernels(tensors: Sequence[Tensor]) -> Iterator[None]:
    """For recording a function of `tensors`. The last to leave restores the settings."""
    if not any(tensor.is_cuda for tensor in tensors):
        yield
        return
    with _lock:
        if not _recordings:
            _settings.enter_context(without_cudnn())
            _settings.enter_context(sdpa_kernel(SDPBackend.MATH))
            _settings.enter_context(_exact_products())
        _recordings.append(None)
    try:
        yield
    finally:
        with _lock:
            _recordings.pop()
            if not _recordings:
                _settings.close()


@contextlib.contextmanager
def _exact_products() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "tf32"
