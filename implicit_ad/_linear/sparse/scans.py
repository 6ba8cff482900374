"""The sparsity of a linear `scan`, in a time that does not grow with its trips.

All the trips are analysed at once, each with a carry of new unknowns. Those are then
eliminated by doubling. A carry that is only written to needs none.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from ..._compile.jaxprs import as_function, interpret, scan_counts

_WRITES = "dynamic_update_slice", "scatter", "scatter-add"


def through_scan(eqn: Any, inputs: list, run: Callable, check: Callable) -> list:
    """Which unknowns reach each output. `run(jaxpr, inputs)` finds that where there is no
    loop, and `check(entries)` refuses a pattern that is too large."""
    scan, width = _Scan(eqn), next(filter(sparse.issparse, inputs)).shape[1]
    sizes = [scan.trips * eqn.outvars[k].aval.size for k in scan.read]
    check(sum(sizes))
    total, ends = width + sum(sizes), np.cumsum([width, *sizes])
    identity = sparse.eye_array(total, dtype=bool, format="csr")
    fresh = [identity[a:b] for a, b in itertools.pairwise(ends)]

    def widened(x: Any, size: int) -> sparse.csr_array:
        x = (
            x.copy()
            if sparse.issparse(x)
            else sparse.csr_array((size, total), dtype=bool)
        )
        x.resize(size, total)
        return x

    pairs = zip(inputs, eqn.invars, strict=True)
    given = [widened(x, v.aval.size) if sparse.issparse(x) else x for x, v in pairs]
    closed = jax.make_jaxpr(scan.at_once)([v.aval for v in eqn.invars], scan.carries)
    typed = zip(run(closed, given + fresh), closed.out_avals, strict=True)
    found = [widened(x, aval.size) for x, aval in typed]
    outputs, carried = found[: len(eqn.outvars)], found[len(eqn.outvars) :]
    if not carried:
        return outputs
    both = sparse.vstack(carried, "csr")
    reach, earlier = both[:, :width], both[:, width:]
    while earlier.nnz:
        check(reach.nnz + np.diff(reach.indptr)[earlier.indices].sum())
        check(np.diff(earlier.indptr)[earlier.indices].sum())
        reach, earlier = reach + earlier @ reach, earlier @ earlier
    return [x[:, :width] + x[:, width:] @ reach for x in outputs]


class _Scan:
    def __init__(self, eqn: Any) -> None:
        self.eqn, self.body, self.trips = eqn, eqn.params["jaxpr"], eqn.params["length"]
        self.jaxpr = getattr(self.body, "jaxpr", self.body)
        self.first, self.count = scan_counts(eqn)
        self.writes = {k: e for k in range(self.count) if (e := self._write(k))}
        self.read = [k for k in range(self.count) if k not in self.writes]
        types = (eqn.outvars[k].aval for k in self.read)
        self.carries = [x.update(shape=(self.trips, *x.shape)) for x in types]

    def _write(self, k: int) -> Any:
        """The equation that updates carry `k`, if nothing else reads it."""
        old, new = self.jaxpr.invars[self.first + k], self.jaxpr.outvars[k]
        users = [e for e in self.jaxpr.eqns for v in e.invars if v is old or v is new]
        alone = len(users) == 1 and sum(v in (old, new) for v in self.jaxpr.outvars) == 1
        if alone and users[0].primitive.name in _WRITES:
            return (
                users[0]
                if users[0].invars[0] is old and new in users[0].outvars
                else None
            )
        return None

    def at_once(self, inputs: list, carries: list) -> list:
        """Its outputs if the trips start from `carries`, and what those should be."""
        last = self.first + self.count
        shared, starts = inputs[: self.first], inputs[self.first : last]

        def trip(carries: list, slices: list) -> tuple[list, dict]:
            written, own = {}, dict(zip(self.read, carries, strict=True))

            def apply(_: int, eqn: Any, operands: list) -> list:
                for k in (k for k, write in self.writes.items() if write is eqn):
                    written[k] = _written(eqn, operands)
                    return operands[:1]
                return as_function(eqn)(operands)

            carry = [own.get(k, start) for k, start in enumerate(starts)]
            outputs = interpret(self.body, [*shared, *carry, *slices], apply)
            return [x for k, x in enumerate(outputs) if k not in self.writes], written

        results, written = jax.vmap(trip, axis_size=self.trips)(carries, inputs[last:])
        order, finals, wanted = -1 if self.eqn.params["reverse"] else 1, {}, []
        for k, ends in zip(self.read, results, strict=False):
            series = jnp.concatenate([starts[k][None], ends[::order]])
            finals[k] = series[-1]
            wanted.append(series[:-1][::order])
        for k, (places, updates) in written.items():
            padded = jnp.pad(starts[k].ravel(), (1, 0)).at[places].add(updates)
            finals[k] = padded[1:].reshape(starts[k].shape)
        return [
            *(finals[k] for k in range(self.count)),
            *results[len(self.read) :],
            *wanted,
        ]


def _written(eqn: Any, operands: list) -> tuple[Any, Any]:
    """The entry that each of an update's goes to, counting from one, and that update."""
    shape = eqn.outvars[0].aval.shape
    numbers = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    if eqn.primitive.name == "dynamic_update_slice":
        _, update, *start = operands
        return jax.lax.dynamic_slice(numbers, start, update.shape).astype(
            np.int32
        ), update
    (_, where, update), layout = operands, eqn.params["dimension_numbers"]
    add = lambda u: jax.lax.scatter_add(
        0 * numbers, where, u, layout, mode=eqn.params["mode"]
    )
    (places,) = jax.linear_transpose(add, np.zeros(update.shape, np.float32))(numbers)
    return places.astype(np.int32), update
