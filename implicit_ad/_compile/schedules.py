"""How a call is compiled, once its batch and its device are known."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence

import jax

from .jaxprs import equations
from .kernel import fits_one_kernel, in_one_kernel, without_runtime
from .mapping import Levels, batch_shape, grouped, looped, mapped
from .memory import working_bytes
from .unstable import Jaxpr, eval_jaxpr, pruned

# From this many members on, a pass over a batch of small arrays pays for its dispatch.
MANY = 64
# A group of this many members fills the vector registers, and stays in the first cache.
_GROUP = 32
# The members that run together work on at most this much: on a CPU, what its
# last cache holds.
_GROUP_BYTES = {True: 16 * 2**20, False: 1024 * 2**20}
# A product with a matrix of more entries gains from being made for many members at once.
_SHARED_MATRIX = 64 * 64


class Schedule(enum.Enum):
    """Where a call cannot be compiled so, it is inlined."""

    INLINE = enum.auto()
    IN_TURN = enum.auto()
    IN_TURN_ON_ONE_CPU = enum.auto()
    KERNEL = enum.auto()
    IN_GROUPS = enum.auto()
    SOLVE = enum.auto()
    SMALL_SOLVE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Job:
    """A `jaxpr` under `levels` of `vmap`. Its members differ in the `own` inputs."""

    jaxpr: Jaxpr
    own: tuple[int, ...]
    levels: Levels

    def member(self, inputs: list) -> list:
        return eval_jaxpr(self.jaxpr, (), *inputs)

    def plain(self, schedule: Schedule) -> Callable[[list], list]:
        if schedule is Schedule.IN_TURN:
            return looped(self.member, self.levels, self.own)
        return mapped(self.member, self.levels)

    def members(self, inputs: Sequence) -> int:
        sizes = zip(batch_shape(inputs, self.levels), self.levels, strict=True)
        return math.prod(n for n, level in sizes if any(level[i] for i in self.own))


def on_one_device(
    job: Job, schedule: Schedule, inputs: Sequence, cpu: bool
) -> Callable[[list], list]:
    """The way to run `job` on arrays of the types `inputs`."""
    if schedule is Schedule.IN_TURN_ON_ONE_CPU and cpu:
        return job.plain(Schedule.IN_TURN)
    if schedule.value <= Schedule.IN_TURN_ON_ONE_CPU.value:
        return job.plain(schedule)
    job = dataclasses.replace(job, jaxpr=pruned(job.jaxpr))
    most = max(_GROUP_BYTES[cpu] // working_bytes(job.jaxpr), 1)
    together = grouped(job.member, job.levels, job.own, most)
    if not cpu:
        return together
    small = dataclasses.replace(job, jaxpr=without_runtime(job.jaxpr))
    fits = fits_one_kernel(small.jaxpr)
    if schedule is Schedule.IN_GROUPS:
        together = grouped(small.member, job.levels, job.own, _GROUP)
    elif _goes_in_turn(job, schedule, inputs, fits):
        return looped(job.member, job.levels, job.own, _compiled)
    return _compiled(together) if job.levels else in_one_kernel(small.jaxpr, [])


def _compiled(fn: Callable[[list], list]) -> Callable[[list], list]:
    def run(inputs: list) -> list:
        closed = jax.make_jaxpr(fn)(inputs)
        return in_one_kernel(without_runtime(closed.jaxpr), closed.consts)(inputs)

    return run


def _goes_in_turn(job: Job, schedule: Schedule, inputs: Sequence, fits: bool) -> bool:
    """Whether members are better solved one by one, so that none waits for another.

    They are not if they share a matrix product or a call to the host, nor if they are
    many and small and each operation has to be dispatched.
    """
    if schedule is Schedule.KERNEL or not job.levels:
        return False
    if fits:
        return True
    parts = equations(job.jaxpr)
    names = {eqn.primitive.name for eqn in parts}
    shared = [x for i, x in enumerate(inputs) if not any(own[i] for own in job.levels)]
    matrices = any(x.ndim > 1 and x.size > _SHARED_MATRIX for x in shared)
    products = matrices and not names.isdisjoint(("dot_general", "conv_general_dilated"))
    if products or job.jaxpr.effects or "foreign" in names:
        return False
    solves = Schedule.SOLVE, Schedule.SMALL_SOLVE
    nested = any(eqn.params.get("schedule") in solves for eqn in parts)
    return nested or schedule is Schedule.SOLVE or job.members(inputs) < MANY
