"""A stepper's sparse LU as a graph of scalar operations, which stays in the program.

The pivots are the diagonal, in Markowitz's (1957) order, as in KPP's integrators (Sandu
& Sander, Atmos. Chem. Phys. 6, 187, 2006). That suits `1 - shift * J` under error control
alone: a step that a poor pivot spoils is rejected, and a shorter one has better pivots.
"""

import dataclasses
import functools
import heapq
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._analysis.formulas.call import evaluate
from ..._analysis.formulas.graph import Builder, Graph
from ..._analysis.formulas.reading import Jacobian
from ..._core.vectors import Vector
from ..backend import Backend, Factors, Matvec, Operator
from .pattern import Pattern

# A pivot, the rows below it and the columns beside it.
Pivot = tuple[int, list[int], list[int]]

# A larger graph takes seconds to build, and the host's factorisation is quicker.
_MAX_PRODUCTS = 100_000


@dataclasses.dataclass(frozen=True)
class Plan:
    """The graphs for matrices of one `pattern`, whose entries are in its order."""

    pattern: Pattern
    pivots: list[Pivot] = dataclasses.field(compare=False, repr=False)

    @functools.cached_property
    def where(self) -> list[tuple[int, int]]:
        rows, columns = self.pattern.rows, self.pattern.matrix.indices
        return list(zip(rows.tolist(), columns.tolist(), strict=True))

    @functools.cached_property
    def filled(self) -> list[tuple[int, int]]:
        """Where the factors have entries."""
        return [
            entry
            for k, rows, columns in self.pivots
            for entry in ((k, k), *((i, k) for i in rows), *((k, j) for j in columns))
        ]

    @functools.cached_property
    def factorisation(self) -> Graph:
        """The factors hold each pivot's reciprocal."""
        f = Builder()
        a = {entry: f.input(i) for i, entry in enumerate(self.where)}
        for k, rows, columns in self.pivots:
            a[k, k] = f("div", f.one, a[k, k])
            for i in rows:
                a[i, k] = f("mul", a[i, k], a[k, k])
                for j in columns:
                    a[i, j] = f("sub", a.get((i, j), f.zero), f("mul", a[i, k], a[k, j]))
        return f.graph([a[entry] for entry in self.filled])

    @functools.cached_property
    def substitutions(self) -> tuple[Graph, Graph]:
        """From a vector and the factors to the solution, and to that of the transpose."""
        return self._substitution(False), self._substitution(True)

    def _substitution(self, transpose: bool) -> Graph:
        f, n = Builder(), self.pattern.size
        x = [f.input(i) for i in range(n)]
        a = {entry: f.input(n + i) for i, entry in enumerate(self.filled)}

        def subtract(i: int, j: int) -> None:
            x[i] = f("sub", x[i], f("mul", a[(j, i) if transpose else (i, j)], x[j]))

        for k, rows, columns in self.pivots:
            x[k] = f("mul", x[k], a[k, k] if transpose else f.one)
            for i in columns if transpose else rows:
                subtract(i, k)
        turn = {k: i for i, (k, _, _) in enumerate(self.pivots)}
        for k, rows, columns in reversed(self.pivots):
            # What was found last is used last, so that no operation waits for long.
            for j in sorted(rows if transpose else columns, key=lambda j: -turn[j]):
                subtract(k, j)
            x[k] = f("mul", x[k], f.one if transpose else a[k, k])
        return f.graph(x)

    @functools.cached_property
    def product(self) -> Graph:
        """From a vector and the entries."""
        f, n = Builder(), self.pattern.size
        out = [f.zero] * n
        for k, (i, j) in enumerate(self.where):
            out[i] = f("add", out[i], f("mul", f.input(n + k), f.input(j)))
        return f.graph(out)


@functools.lru_cache(maxsize=8)
def plan_for(pattern: Pattern) -> Plan | None:
    """`None` if the factorisation is too much work."""
    split = lambda m: [set(x.tolist()) for x in np.split(m.indices, m.indptr[1:-1])]
    rows, columns = split(pattern.matrix), split(pattern.matrix.tocsc())
    cost = lambda k: (len(rows[k]) - 1) * (len(columns[k]) - 1)
    queue = sorted((cost(k), k) for k in range(pattern.size))
    pivots, work = list[Pivot](), 0
    while queue:
        known, k = heapq.heappop(queue)
        if k not in rows[k] or known != cost(k):
            continue
        rows[k].remove(k)
        below, beside = columns[k] - {k}, rows[k]
        pivots.append((k, sorted(below), sorted(beside)))
        if (work := work + (len(below) + 1) * (len(beside) + 1)) > _MAX_PRODUCTS:
            return None
        for lines, these, those in ((rows, below, beside), (columns, beside, below)):
            for i in these:
                lines[i] = (lines[i] | those) - {k}
        for i in below | beside:
            heapq.heappush(queue, (cost(i), i))
    return Plan(pattern, pivots)


class SymbolicLU(Backend):
    """It factorises an `Operator` that has its `entries`."""

    name: str = eqx.field(static=True)  # type: ignore[misc]
    plan: Plan = eqx.field(static=True)

    def jacobian(self, fn: Matvec, y: Vector) -> Array:
        """The entries of that of `fn`."""
        if (formulas := Jacobian(fn, y)).entries is not None:
            return formulas.values(self.plan.where)
        pattern = self.plan.pattern
        products = pattern.compress(Operator.jacobian(fn, y)[1])
        return products.ravel()[pattern.sources.astype(np.int32)]

    def linearised(self, fn: Matvec, y: Vector) -> Callable[[Vector], Vector]:
        """Products with that Jacobian, which share its entries if they are formulas."""
        if (formulas := Jacobian(fn, y)).entries is None:
            return lambda v: jax.jvp(fn, (y,), (v,))[1]
        entries = formulas.values(self.plan.where)
        return lambda v: evaluate(self.plan.product, [v, entries], v.shape)[0]

    def shifted(self, entries: Array, shift: Array) -> Array:
        """The entries of `1 - shift * J`, from those of `J`."""
        identity = np.array([i == j for i, j in self.plan.where], shift.dtype)
        return identity - shift * entries.astype(shift.dtype)

    def factorise(self, operator: Operator) -> Factors:
        assert operator.entries is not None
        shape = (len(self.plan.filled),)
        (factors,) = evaluate(self.plan.factorisation, [operator.entries], shape)
        return Factors(factors, jnp.array(False))

    def solve(self, factors: Factors, _: Any, b: Vector, transpose: bool, __: Any) -> Any:
        graph = self.plan.substitutions[transpose]
        return evaluate(graph, [b, factors.data], b.shape)[0], jnp.array(True)
