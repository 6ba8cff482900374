"""Kernels by their content: in memory, and in JAX's persistent cache if that is on."""

import functools
import hashlib
import pathlib
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .ffi import as_text
from .machine import host, llvm
from .program import Block
from .pruning import without_dead_code
from .units import unit
from .unstable import persistent_cache

# The event that `jax.monitoring` gets for each kernel that is not found on disk.
GENERATED = "/implicit_ad/kernel_generated"


class Kernel(NamedTuple):
    arena: int
    text: str


def kernel(block: Block) -> Kernel:
    block = without_dead_code(block)
    if (cache := persistent_cache()) is None:
        return _generated(block)
    key = f"implicit_ad_kernel-{block.digest}-{_generator()}"
    if (found := _tolerating(lambda: _unpacked(cache.get(key)))) is None:
        found = _generated(block)
        _tolerating(
            lambda: cache.put(
                key, zlib.compress(b"%d %s" % (found.arena, found.text.encode()))
            )
        )
    return found


def _generated(block: Block) -> Kernel:
    jax.monitoring.record_event(GENERATED)
    main = unit(host(), block, (1,) * len(block.inputs), False)
    return Kernel(
        main.arena, as_text(main.name, (x.code for x in main.with_callees(set())))
    )


def _unpacked(data: bytes | None) -> Kernel | None:
    """The compression's checksum refuses an entry that is cut short or damaged."""
    if data is None:
        return None
    arena, text = zlib.decompress(data).decode().split(" ", 1)
    return Kernel(int(arena), text)


def _tolerating(use: Callable[[], Any]) -> Any:
    """As in JAX, a cache that cannot be used costs only time."""
    try:
        return use()
    except Exception as error:
        if jax.config.jax_raise_persistent_cache_errors:  # type: ignore[attr-defined]
            raise
        warnings.warn(
            f"Error using the persistent cache for a kernel: {error!r}", stacklevel=2
        )
        return None


@functools.cache
def _generator() -> str:
    """A digest of all but the block on which the machine code depends."""
    digest = hashlib.blake2b(
        repr((host(), llvm().llvm_version_info)).encode(), digest_size=16
    )
    for file in sorted(pathlib.Path(__file__).parent.glob("*.[pl][yl]")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
