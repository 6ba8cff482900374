"""What a solve leaves behind."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._compile.logs import only_rows
from .._compile.trees import put, rows_like, take
from .._core.tolerance import Tolerance
from .._core.vectors import Count, Flag
from .problem import Decision, Node, Problem
from .segment import Segment
from .tape import Tape


class Stats(eqx.Module):
    """What happened in a solve. `full_steps` counts those that were not held far below
    what the tolerance allows, and `reached` the outputs that it gave. Unless
    `doubt` is success no derivative can follow it, and `crossed` is that of `Doubts`."""

    code: Count
    steps: Count
    full_steps: Count
    attempts: Count
    evaluations: Count
    factorisations: Count
    reached: Count
    firings: Count
    ended_by: Count
    flips: Count
    doubt: Count
    crossed: Array | None = None

    @classmethod
    def start(cls, code: Count) -> "Stats":
        zero = jnp.int32(0)
        return cls(
            code, zero, zero, zero, zero + 1, zero, zero, zero, zero - 1, zero, zero
        )


class History(eqx.Module):
    """What a derivative needs to retrace the steps. Only a first derivative in reverse
    mode needs the `tape`. A `Clock` has made so many `rows`, even if a step failed."""

    decisions: Decision
    tape: Tape | None
    rows: Count | None = None

    @classmethod
    def empty(cls, problem: Problem, node: Node, tape: Tape | None) -> "History":
        rows = rows_like(problem.undecided(node), problem.max_steps + 1)
        return cls(rows, tape).up_to(problem, jnp.int32(0))

    def up_to(self, problem: Problem, steps: Count) -> "History":
        """Itself, where only the decisions of so many `steps` cost any work. A dense
        solution keeps its history, so all of that is filled."""
        if problem.dense:
            return self
        decisions = only_rows(self.decisions, jnp.maximum(self.known(steps), 1))
        return History(decisions, self.tape, self.rows)

    def known(self, steps: Count) -> Count:
        """How many decisions may be read, in a solve of so many `steps`."""
        return steps if self.rows is None else self.rows

    def record(self, i: Count, node: Node, decision: Decision, wanted: Flag) -> "History":
        """A rejected step's row is overwritten, or lies beyond the last."""
        row = jnp.where(wanted, i, len(self.decisions.t1) - 1)
        tape = self.tape and self.tape.record(i, node, wanted)
        return History(put(self.decisions, row, decision), tape)


def decision_at(decisions: Decision, i: Count, steps: Count) -> Decision:
    """That of step `i`. A member of a batch that has fewer `steps` gets its last."""
    return take(decisions, jnp.maximum(jnp.minimum(i, steps - 1), 0))


class Trajectory(eqx.Module):
    """A solve's outputs `ys`, its last node and, if it is dense, its stacked segments.
    Its `tolerance` is in the units that it found."""

    ys: Float[Array, "times n"]
    last: Node
    segments: Segment | None
    stats: Stats
    tolerance: Tolerance
    history: History | None
