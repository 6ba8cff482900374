"""Checkpoints: keeping some states of a loop of unknown length, to recompute the rest."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._compile.trees import put, rows_like, select, take

Index = Int[Array, ""]

# The buffer is allocated before the number of steps is known, and a large one takes
# longer to clear than a short solve takes to run. Recomputing costs about a sixth more.
_BUDGET = 4 * 2**20
_FEW_STATES, _MANY_STATES = 63, 511
_HARD_LIMIT = 256 * 2**20


class Tape(eqx.Module):
    """The states before steps `0, s, 2s, ...`, where the stride `s` doubles as needed.

    State `i` is in slot `i % size`. As `size` is odd and `s` a power of two, those that
    are kept never collide, and each new one overwrites one that has just been dropped.
    One more slot takes the writes that are not wanted. `spare` is how many further
    states the reverse pass may hold; it is `None` if every step fits.
    """

    slots: PyTree
    size: int = eqx.field(static=True)
    spare: int | None = eqx.field(static=True)

    @classmethod
    def empty(cls, state: PyTree, max_steps: int, checkpoints: int | None) -> "Tape":
        if checkpoints is None:
            each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
            limit = max(_HARD_LIMIT // each, 4)
            size = min(max(_BUDGET // each, _FEW_STATES), _MANY_STATES, limit)
        else:
            size = checkpoints if checkpoints >= max_steps else (checkpoints + 1) // 2
            limit = checkpoints - size
        if size >= max_steps:
            return cls(rows_like(state, max_steps + 1), max_steps, None)
        size -= 1 - size % 2
        spare = min(limit, 2 * max_steps // size, 4 * _FEW_STATES + size)
        return cls(rows_like(state, size + 1), size, spare)

    def stride(self, i: Index) -> Index:
        """The least power of two such that `i < size * stride`."""
        return jnp.int32(1) << (32 - jax.lax.clz(jax.lax.div(i, jnp.int32(self.size))))

    def record(self, i: Index, state: PyTree) -> "Tape":
        if self.spare is not None:
            kept = i & (self.stride(i) - 1) == 0
            i = jnp.where(kept, jax.lax.rem(i, jnp.int32(self.size)), self.size)
        return Tape(put(self.slots, i, state), self.size, self.spare)


class Rewind(eqx.Module):
    """A stack of the states recomputed since the last checkpoint, for a reverse pass."""

    states: PyTree
    positions: Int[Array, " spare"]
    depth: Index

    @classmethod
    def empty(cls, tape: Tape) -> "Rewind | None":
        if tape.spare is None:
            return None
        states = rows_like(take(tape.slots, 0), tape.spare + 1)
        return cls(states, jnp.zeros(tape.spare + 1, jnp.int32), jnp.int32(0))


def recall(
    tape: Tape,
    rewind: Rewind | None,
    i: Index,
    steps: Index,
    step: Callable[[PyTree, Index], PyTree],
) -> tuple[PyTree, Rewind | None]:
    """The state before step `i` of `steps`. Call it for each `i` in decreasing order."""
    if rewind is None:
        return take(tape.slots, i), None
    spare = len(rewind.positions) - 1
    top = lambda depth: jnp.maximum(depth - 1, 0)
    depth = jnp.where(take(rewind.positions, top(rewind.depth)) > i, -1, 0) + rewind.depth
    depth = jnp.maximum(depth, 0)
    base = i & -tape.stride(steps)
    position, state = select(
        depth > 0,
        take((rewind.positions, rewind.states), top(depth)),
        (base, take(tape.slots, jax.lax.rem(base, jnp.int32(tape.size)))),
    )

    def advance(carry: tuple) -> tuple:
        position, target, state, stack = carry
        target = jnp.where(
            position == target,
            position + _leap(i - position, spare - stack.depth),
            target,
        )
        position, state = position + 1, step(state, position)
        states, positions = put(
            (stack.states, stack.positions), stack.depth, (state, position)
        )
        keep = (position == target) & (stack.depth < spare)
        return (
            position,
            target,
            state,
            Rewind(states, positions, jnp.where(keep, 1, 0) + stack.depth),
        )

    start = position, position, state, Rewind(rewind.states, rewind.positions, depth)
    _, _, state, rewind = jax.lax.while_loop(lambda c: c[0] < i, advance, start)
    return state, rewind


def _leap(distance: Index, free: Index) -> Index:
    """How far to go before keeping a state, by Griewank's binomial rule (1992)."""
    repeats = jnp.arange(1, 17, dtype=jnp.float32)
    slots, steps = (free + 1).astype(jnp.float32), distance.astype(jnp.float32)
    reach = jnp.cumprod((slots + repeats) / repeats)
    r = 1 + jnp.sum(reach <= steps, dtype=jnp.float32)
    return jnp.clip((steps * r / (slots + r)).astype(jnp.int32), 1, distance)
