"""Raising from a compiled program.

Equinox does so from a call of the host, and JAX's persistent cache keeps no program that
has one. A kernel needs none.
"""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .. import _native as native
from .._native.unstable import EQUINOX_RAISES
from .kernels import has_kernels, lower_plainly
from .unstable import ShapedArray, mlir, primitive

_ONE = ShapedArray((), np.dtype(np.float32))


def one_unless(code: Int[Array, ""], messages: Any) -> Array:
    """One if `code` is zero. Otherwise it raises with `messages[code]` or, where Equinox
    is set not to, is NaN. The `messages` must hash and pickle."""
    if not EQUINOX_RAISES:
        return _by_equinox(code, messages=messages)[0]
    return _fail_p.bind(code.astype(np.int32), messages=messages)[0]


def _by_equinox(code: Array, *, messages: Any) -> list[Array]:
    return [eqx.branched_error_if(jnp.float32(1), code != 0, code, messages)]


def _in_kernel(code: Array, *, messages: Any) -> list[Array]:
    return native.run(native.failure_block(messages), [code], [_ONE])


def _lower(ctx: Any, code: Any, *, messages: Any) -> Any:
    run = functools.partial(
        _in_kernel if has_kernels(ctx) else _by_equinox, messages=messages
    )
    return lower_plainly(ctx, [code], lambda xs: run(*xs))


def _batch(codes: Sequence, axes: Sequence, *, messages: Any) -> tuple[list, list]:
    """A batch raises for its highest code. An empty one has none."""
    return _fail_p.bind(codes[0].max(initial=0), messages=messages), [None]


_fail_p = primitive("fail", _by_equinox, lambda *_, messages: [_ONE], None, None, _batch)
mlir.register_lowering(_fail_p, _lower, cacheable=False)
native.DEFINITIONS[_fail_p.name] = _in_kernel
