"""Which inputs and outputs have a leading axis of independent points."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._operation import is_numeric

Flags = bool | Sequence[bool]


def numeric_leaves(tree: Any) -> list[Any]:
    """The arrays and numbers in `tree`: what counts as its inputs or outputs."""
    return list(filter(is_numeric, jax.tree.leaves(tree)))


def any_flag(flags: Flags) -> bool:
    """Whether `flags` marks anything."""
    return bool(np.any(flags))


def spread(flags: Flags, groups: Sequence[Any], keyword: str) -> list[bool]:
    """A flag for each numeric leaf, from one for all, for each group or for each leaf."""
    counts = [len(numeric_leaves(group)) for group in groups]
    given = np.asarray(flags, bool)
    if given.ndim == 0:
        return [bool(given)] * sum(counts)
    if len(given) == len(groups):
        return np.repeat(given, counts).tolist()
    if len(given) == sum(counts):
        return given.tolist()
    kind = "outputs" if keyword == "out_pointwise" else "inputs"
    raise ValueError(
        f"{keyword} has {len(given)} flags, but the function has {sum(counts)} {kind}."
    )


def broadcast_points(args: Any, flags: list[bool]) -> tuple[Any, int]:
    """`args` with every pointwise input at full length, and that length."""
    lengths = []
    for i, (leaf, flag) in enumerate(zip(numeric_leaves(args), flags, strict=True)):
        if flag and np.ndim(leaf) == 0:
            raise ValueError(
                f"Input {i} is pointwise, but is a scalar with no axis of points. Give "
                "pointwise one flag for each input, with False for a shared one."
            )
        if flag:
            lengths.append(len(leaf))
    if len(set(lengths) - {1}) > 1:
        raise ValueError(
            "Pointwise inputs must have the same length (number of points), or length "
            f"1, but have lengths {lengths}."
        )
    (n,) = set(lengths) - {1} or {1}
    remaining = iter(flags)

    def stretch(leaf: Any) -> Any:
        if is_numeric(leaf) and next(remaining):
            return jnp.broadcast_to(leaf, (n, *leaf.shape[1:]))
        return leaf

    return jax.tree.map(stretch, args), n


def output_flags(result: Any, flags: Flags, n: int) -> list[bool]:
    """A flag for each output, checked against the number of points `n`."""
    groups = result if isinstance(result, tuple | list) else [result]
    spread_flags = spread(flags, groups, "out_pointwise")
    for i, leaf in enumerate(numeric_leaves(result)):
        if spread_flags[i] and np.shape(leaf)[:1] != (n,):
            raise ValueError(
                f"Output {i} is pointwise, but its shape {np.shape(leaf)} does not start "
                f"with the {n} points. Mark a shared output False in out_pointwise."
            )
    return spread_flags
