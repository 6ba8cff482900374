"""How a call and its batch are run, once the batch and the device are known."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _native as native
from .jaxprs import equations
from .mapping import Levels, batch_shape, grouped, looped, mapped, with_lazy_branches
from .memory import group_bytes, working_bytes
from .straightening import straightened
from .unstable import Jaxpr, eval_jaxpr, pruned

Function = Callable[[list], list]

# From this many members on, a batch of small solves gains from running them at once.
MANY = 64
# A product with a matrix of more entries gains from being made for many members at once.
_SHARED_MATRIX = 64 * 64
# XLA takes longer to dispatch an operation on so few entries than to make them.
_SMALL = 1024


class Schedule(enum.Enum):
    INLINE = enum.auto()
    IN_TURN = enum.auto()
    IN_TURN_ON_ONE_CPU = enum.auto()
    # Its members take as long as each other.
    EVEN = enum.auto()
    SOLVE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Job:
    """A `jaxpr` under `levels` of `vmap`. Its members differ in the `own` inputs, and at
    any other level they are the tangents of one member."""

    jaxpr: Jaxpr
    own: tuple[int, ...]
    levels: Levels

    def member(self, inputs: list) -> list:
        return eval_jaxpr(self.jaxpr, (), *inputs)

    def plain(self, schedule: Schedule) -> Function:
        if schedule is Schedule.IN_TURN:
            return looped(self.member, self.levels, self.own)
        return mapped(self.at_once(schedule).member, self.levels)

    def at_once(self, schedule: Schedule) -> "Job":
        """Itself, for members that run under `vmap`."""
        if schedule not in (Schedule.EVEN, Schedule.SOLVE) or not any(self.apart):
            return self
        return dataclasses.replace(self, jaxpr=with_lazy_branches(self.jaxpr))

    @property
    def apart(self) -> list[bool]:
        """Whether each level is one of members."""
        return [any(level[i] for i in self.own) for level in self.levels]

    def members(self, inputs: Sequence) -> int:
        return math.prod(itertools.compress(batch_shape(inputs, self.levels), self.apart))


def in_kernel(job: Job, schedule: Schedule, inputs: list) -> list:
    """`job` in the terms of a kernel. It raises `Unsupported` if none can hold it."""
    if not job.levels:
        return native.run(
            native.read(job.jaxpr), inputs, [v.aval for v in job.jaxpr.outvars]
        )
    if schedule is Schedule.INLINE:
        return job.plain(schedule)(inputs)
    block, many = native.read(job.jaxpr), job.members(inputs) >= MANY
    # The members' levels go first, for the lanes and the threads.
    order = np.argsort(np.logical_not(job.apart), kind="stable").tolist()
    levels = [job.levels[k] for k in order]
    outer, inner = levels[: sum(job.apart)], tuple(levels[sum(job.apart) :])
    flags = lambda levels: list(zip(*levels, strict=True))

    def tangents(xs: list) -> list:
        """Those that share a grid must run at once: in the lanes, if those are free."""
        few = math.prod(batch_shape(xs, inner)) <= native.MAX_TOGETHER
        if not few or many or "together" in block.names:
            return mapped(job.member, inner)(xs)
        return native.each(
            job.jaxpr, xs, flags(inner), together="shared_max" in block.names
        )

    def reordered(x: jax.Array, batched: Sequence[bool]) -> jax.Array:
        axes = np.argsort(np.argsort([k for k in order if batched[k]])).tolist()
        return x.transpose(*axes, *range(len(axes), x.ndim))

    inputs = list(map(reordered, inputs, flags(job.levels)))
    if not outer:
        return tangents(inputs)
    jaxpr: Any = job.jaxpr
    if inner:
        one = lambda x, own: jax.ShapeDtypeStruct(
            x.shape[sum(own) :], x.dtype, weak_type=x.weak_type
        )
        jaxpr = jax.make_jaxpr(tangents)(list(map(one, inputs, flags(outer))))
    outputs = native.each(
        jaxpr, inputs, flags(outer), threads="while" in block.names or many
    )
    back = np.argsort(order).tolist()
    return [x.transpose(*back, *range(len(back), x.ndim)) for x in outputs]


def by_xla(job: Job, schedule: Schedule, inputs: Sequence, cpu: bool) -> Function:
    """The way for XLA to run `job` on one device, on arrays of the types `inputs`."""
    if schedule is Schedule.IN_TURN_ON_ONE_CPU and cpu:
        return job.plain(Schedule.IN_TURN)
    if schedule not in (Schedule.EVEN, Schedule.SOLVE):
        return job.plain(schedule)
    job = dataclasses.replace(job, jaxpr=pruned(job.jaxpr))
    if cpu and schedule is Schedule.SOLVE and not _shares_work(job, inputs):
        return looped(job.member, job.levels, job.own)
    most = max(group_bytes(cpu) // working_bytes(job.jaxpr), 1)
    if not cpu and (together := min(job.members(inputs), most)) >= MANY:
        job = dataclasses.replace(job, jaxpr=straightened(job.jaxpr, together))
    return grouped(job.at_once(schedule).member, job.levels, job.own, most)


def _shares_work(job: Job, inputs: Sequence) -> bool:
    """Whether members share a matrix product or a call to the host, or else the dispatch
    of operations that are small. If not, each is solved alone, and waits for no other."""
    parts = equations(job.jaxpr)
    names = {eqn.primitive.name for eqn in parts}
    shared = [x for i, x in enumerate(inputs) if not any(own[i] for own in job.levels)]
    matrices = any(x.ndim > 1 and x.size > _SHARED_MATRIX for x in shared)
    products = matrices and not names.isdisjoint(("dot_general", "conv_general_dilated"))
    if products or job.jaxpr.effects or "foreign" in names:
        return True
    nested = any(eqn.params.get("schedule") is Schedule.SOLVE for eqn in parts)
    # Logs are large in any solve, but no arithmetic is done on them.
    terms = (eqn.outvars[0].aval.size for eqn in parts if eqn.primitive.name == "mul")
    return max(terms, default=0) <= _SMALL and not nested and job.members(inputs) >= MANY
