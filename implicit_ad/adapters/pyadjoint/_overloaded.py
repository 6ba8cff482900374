"""What pyadjoint asks of a type, for arrays.

The methods named `_ad_*` are its protocol for overloaded types. None of them is taped.
"""

from typing import Any, Self, cast

import numpy as np
from pyadjoint import AdjFloat, OverloadedType


def is_overloaded(leaf: Any) -> bool:
    """Whether `leaf` has a place on the tape."""
    return isinstance(leaf, OverloadedType)


def plain(leaf: Any) -> Any:
    """`leaf` without its place on the tape. An array shares its memory."""
    if not is_overloaded(leaf):
        return leaf
    if isinstance(leaf, np.ndarray):
        return np.asarray(leaf)
    if isinstance(leaf, float):
        return float(leaf)
    raise TypeError(
        f"A {type(leaf).__name__} is on the tape but is neither an AdjFloat nor an "
        "array, so JAX cannot take it. Pass its values through a block of your own."
    )


def scalar(value: Any) -> AdjFloat:
    """An `AdjFloat` with the attributes that NumPy expects of an array's reduction."""
    result = AdjFloat(value)
    result.shape, result.ndim, result.size = (), 0, 1
    return result


class OverloadedArray(OverloadedType, np.ndarray):
    """An array as a vector in pyadjoint, with the Euclidean inner product."""

    block_variable: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `__new__` may already have put it on the tape, which the base would undo.
        pass

    def __array_finalize__(self, source: Any) -> None:
        self.clear_block_variable()

    @classmethod
    def _ad_init_object(cls, values: Any) -> Self:
        return cast(Self, np.array(values).view(cls))

    def _ad_init_zero(self, dual: bool = False) -> Self:
        return self._ad_init_object(np.zeros(self.shape, self.dtype))

    def _ad_convert_riesz(self, value: Any, riesz_map: Any = None) -> Self:
        if riesz_map not in (None, "l2"):
            raise ValueError(f"An array has only the 'l2' Riesz map, not {riesz_map!r}.")
        return self._ad_init_object(value)

    def _ad_copy(self) -> Self:
        return self._ad_init_object(self)

    def _ad_create_checkpoint(self) -> Self:
        return self._ad_copy()

    def _ad_restore_at_checkpoint(self, checkpoint: Any) -> Self:
        # A copy, because pyadjoint scales a restored functional in place.
        return self._ad_init_object(checkpoint)

    def _ad_add(self, other: Any) -> Self:
        return self._ad_init_object(plain(self) + plain(other))

    def _ad_mul(self, other: Any) -> Self:
        return self._ad_init_object(plain(self) * plain(other))

    def _ad_iadd(self, other: Any) -> None:
        np.add(plain(self), plain(other), out=plain(self))

    def _ad_imul(self, other: Any) -> None:
        np.multiply(plain(self), plain(other), out=plain(self))

    def _ad_dot(self, other: Any, options: Any = None) -> float:
        return float(np.vdot(plain(self), plain(other)))

    def _ad_dim(self) -> int:
        return self.size

    @staticmethod
    def _ad_assign_numpy(dst: Any, src: np.ndarray, offset: int) -> tuple[Any, int]:
        end = offset + dst.size
        plain(dst)[...] = np.reshape(src[offset:end], dst.shape)
        return dst, end

    @staticmethod
    def _ad_to_list(values: Any) -> list[float]:
        return np.asarray(values).ravel().tolist()

    @property
    def _ad_str(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
