"""Finding the sparsity of a Jacobian from the jaxpr of its product with a vector.

Each array in that jaxpr gets a boolean matrix: which unknowns reach each of its entries.
An operation that only moves entries is run on their numbers, to see where they go.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from scipy import sparse

from ..._analysis.formulas.call import formulas_p
from ..._compile.jaxprs import as_function, has_code, interpret
from ..._compile.mapping import Levels
from ..._compile.tracing import Program, trace
from ..._compile.trees import is_inexact, is_key, is_tracer
from ..._compile.unstable import eval_context, eval_jaxpr, partial_eval, sparse_definition
from ..backend import System
from .pattern import Pattern
from .scans import through_scan

_ENTRYWISE = """add add_any complex conj convert_element_type copy copy_p device_put div
    imag mul name neg real reduce_precision select_n sharding_constraint sub""".split()  # noqa: SIM905
_MOVES = """broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad rev
    scatter slice split stack tile transpose unstack""".split()  # noqa: SIM905
_CALLS = "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"
_TRACED = "it computes indices from the unknowns, or from other numbers that may change"

# What does not depend on the vector is a thunk for its value, or `None` if not known.
_Value: TypeAlias = sparse.csr_array | Callable[[], Any] | None


class Undetectable(Exception):
    """The sparsity cannot be found. The message says why."""


class Limit(NamedTuple):
    """The most entries in any array's pattern, and terms in a matrix product's sums."""

    entries: int
    terms: float = np.inf

    def check(self, entries: Any, terms: int = 0) -> None:
        if entries > self.entries or terms > self.terms:
            raise Undetectable("it is too large or too dense")


@functools.lru_cache(maxsize=32)
def _memo(*key: Any) -> list:
    return []


@dataclasses.dataclass(frozen=True)
class Detector:
    """The pattern of a function's Jacobian at any point, with any coefficients.

    Attributes:
        tangent: The jaxpr of its product, from its arrays, a point and a vector.
        read: Which of those arrays are indices that the pattern depends on.
        late: They are traced, so the pattern is found when the program runs.
    """

    program: Program
    limit: Limit
    read: tuple[int, ...]
    late: bool
    tangent: Any = dataclasses.field(compare=False)
    x64: bool = dataclasses.field(compare=False)

    @property
    def size(self) -> int:
        return self.tangent.in_avals[-1].size

    def pattern(self, indices: Sequence) -> Pattern:
        if not (found := _memo(self, *map(_digest, indices))):
            given = dict(zip(self.read, indices, strict=True))
            try:
                reach = self.reach(lambda i: (lambda: given[i]) if i in given else None)
                found.append(Pattern.of(reach, given=self.late))
            except Undetectable as error:
                found.append(str(error))
        if isinstance(found[0], str):
            raise Undetectable(found[0])
        return found[0]

    def reach(self, known: Callable[[int], _Value]) -> sparse.csr_array:
        identity = sparse.eye_array(self.size, dtype=bool, format="csr")
        inputs = [*map(known, range(len(self.tangent.in_avals) - 2)), None, identity]
        with eval_context(), jax.enable_x64(self.x64):
            (out,) = _run(self.tangent, inputs, self.limit)
        return out if sparse.issparse(out) else identity


def detector_for(system: System, limit: Limit) -> tuple[Detector, list]:
    """That of `system.fn`, and the indices that it reads."""
    fn, y = trace(lambda _, y: system.fn(y), None, system.y), system.y
    traced = tuple(is_tracer(x) and not is_inexact(x) for x in fn.consts)
    if not (found := _memo(fn.program, limit, traced)):
        tangent = lambda consts, y, v: jax.linearize(fn.with_consts(consts), y)[1](v)
        closed = jax.make_jaxpr(tangent)(fn.consts, y, y)
        detector, read = (
            Detector(fn.program, limit, (), False, closed, jax.enable_x64.value),
            set(),
        )

        def index(i: int) -> Any:
            # Zeros for a traced one show any other obstacle.
            read.add(i)
            x = fn.consts[i]
            return np.zeros(x.shape, x.dtype) if traced[i] else x

        # Only indices are read: a coefficient that is zero now need not stay so.
        readable = lambda i: not (is_inexact(fn.consts[i]) or is_key(fn.consts[i]))
        reach = detector.reach(
            lambda i: functools.partial(index, i) if readable(i) else None
        )
        late = any(traced[i] for i in read)
        found.append(dataclasses.replace(detector, read=tuple(sorted(read)), late=late))
        if not late:
            digests = (_digest(fn.consts[i]) for i in found[0].read)
            _memo(found[0], *digests)[:] = [Pattern.of(reach, given=False)]
    return found[0], [fn.consts[i] for i in found[0].read]


def _digest(x: Any) -> bytes:
    return hashlib.sha256(np.asarray(x).tobytes()).digest()


def _run(closed: Any, inputs: list[_Value], limit: Limit) -> list[_Value]:
    constant = lambda x: None if is_tracer(x) else lambda: np.asarray(x)
    return interpret(closed, inputs, lambda _, e, xs: _equation(e, xs, limit), constant)


def _equation(eqn: Any, inputs: list, limit: Limit) -> list[_Value]:
    name = eqn.primitive.name
    linear = [i for i, x in enumerate(inputs) if sparse.issparse(x)]
    if name in _CALLS:
        return _run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs, limit)
    if not linear:
        return _deferred(eqn, inputs)
    if name == "scan":
        return through_scan(
            eqn, inputs, functools.partial(_run, limit=limit), limit.check
        )
    if definition := sparse_definition(name):
        plain = functools.partial(definition, **eqn.params)
        return _run(jax.make_jaxpr(plain)(*(v.aval for v in eqn.invars)), inputs, limit)
    if name == "cond":
        branches = [_run(branch, inputs[1:], limit) for branch in eqn.params["branches"]]
        return [_union(list(results)) for results in zip(*branches, strict=True)]
    if eqn.primitive is formulas_p:
        return _through_formulas(eqn, inputs, limit)
    if (levels := _levels(eqn)) is not None:
        return _within_members(eqn, inputs, levels, limit)
    if name == "custom_linear_solve":
        return _through_solve(eqn, inputs, limit)
    shapes, out = [v.aval.shape for v in eqn.invars], eqn.outvars[0].aval.shape
    # Float32 holds the numbers of this many entries exactly.
    Limit(min(limit.entries, 2**24)).check(max(map(math.prod, [*shapes, out])))
    rows = functools.partial(_rows, limit=limit)
    if name in ("reshape", "squeeze") and eqn.params.get("dimensions") in (None, ()):
        return inputs[:1]
    if name in _ENTRYWISE:
        spread = lambda i: rows(inputs[i], np.broadcast_to(_numbers(shapes[i]), out))
        return [_union([inputs[i] if shapes[i] == out else spread(i) for i in linear])]
    if name in (*_MOVES, "reshape", "squeeze"):
        starts = np.cumsum([0, *(inputs[i].shape[0] for i in linear)])
        numbered = {i: _numbers(shapes[i]) + starts[k] for k, i in enumerate(linear)}
        stacked = sparse.vstack([inputs[i] for i in linear], format="csr")
        return [rows(stacked, x) for x in _apply(eqn, inputs, numbered)]
    return [_union([_summed(eqn, inputs, i, limit) for i in linear])]


def _deferred(eqn: Any, inputs: list) -> list[_Value]:
    """Each output of a loop may be known though the others are not, as its counter is."""

    @functools.cache
    def output(i: int) -> Any:
        if all(map(callable, inputs)) and not has_code(list(eqn.params.values())):
            return as_function(eqn)([x() for x in inputs])[i]
        one = lambda *xs: as_function(eqn)(list(xs))[i]
        closed = jax.make_jaxpr(one)(*(v.aval for v in eqn.invars))
        jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, [True])
        operands = list(itertools.compress(inputs, used))
        if not all(map(callable, operands)):
            raise Undetectable(_TRACED)
        return eval_jaxpr(jaxpr, closed.consts, *(x() for x in operands))[0]

    return [functools.partial(output, i) for i in range(len(eqn.outvars))]


def _through_formulas(eqn: Any, inputs: list, limit: Limit) -> list[_Value]:
    call, width = eqn.params["call"], next(filter(sparse.issparse, inputs)).shape[1]
    if call.levels:
        return _within_members(eqn, inputs, call.levels, limit)
    nothing = lambda v: sparse.csr_array((v.aval.size, width), dtype=bool)
    pairs = zip(inputs, eqn.invars, strict=True)
    rows = sparse.vstack([x if sparse.issparse(x) else nothing(v) for x, v in pairs])
    where = [(i, j) for i, read in enumerate(call.graph.inputs_read()) for j in read]
    reads = np.ones(len(where), bool), np.array(where, np.int32).reshape(-1, 2).T
    reach = sparse.csr_array(reads, (len(call.graph.outputs), call.count)) @ rows.tocsr()
    ends = np.cumsum([0, *(v.aval.size for v in eqn.outvars)])
    return [reach[a:b] for a, b in itertools.pairwise(ends)]


def _levels(eqn: Any) -> Levels | None:
    """Those of an inner solve or its derivative, whose members are independent."""
    if eqn.primitive.name == "implicit_ad_derivative":
        return tuple(zip(*(x.batched for x in eqn.params["form"].roles), strict=True))
    return eqn.params["levels"] if eqn.primitive.name == "implicit_ad_call" else None


def _within_members(eqn: Any, inputs: list, levels: Levels, limit: Limit) -> list[_Value]:
    """Each result of a member of a batch may depend on all of that member's inputs."""
    batch = eqn.outvars[0].aval.shape[: len(levels)]

    def of_members(i: int) -> sparse.csr_array:
        members = _numbers([n if x[i] else 1 for n, x in zip(batch, levels, strict=True)])
        each = inputs[i].shape[0] // members.size
        joined = _collect(inputs[i], np.repeat(members, each), members.size)
        return _rows(joined, np.broadcast_to(members, batch), limit)

    reach = _union([of_members(i) for i, x in enumerate(inputs) if sparse.issparse(x)])
    entries = lambda v: np.repeat(_numbers(batch), v.aval.size // math.prod(batch))
    return [_rows(reach, entries(v), limit) for v in eqn.outvars]


def _through_solve(eqn: Any, inputs: list, limit: Limit) -> list[_Value]:
    """An inverse couples the unknowns that its matrix connects by any path."""
    *known, b = inputs
    if len(eqn.outvars) > 1 or any(map(sparse.issparse, known)):
        raise Undetectable("it solves a linear system that is not one array")
    identity = sparse.eye_array(b.shape[0], dtype=bool, format="csr")
    own = known[: eqn.params["const_lengths"].matvec]
    (matrix,) = _run(eqn.params["jaxprs"].matvec, [*own, identity], limit)
    count, parts = sparse.csgraph.connected_components(_union([matrix, identity]))
    return [_rows(_collect(b, parts + 1, count), parts + 1, limit)]


def _summed(eqn: Any, inputs: list, i: int, limit: Limit) -> _Value:
    """What input `i` gives to an operation that adds entries."""
    name, params, x = eqn.primitive.name, eqn.params, inputs[i]
    numbers, out = _numbers(eqn.invars[i].aval.shape), eqn.outvars[0].aval.shape
    if name == "scatter-add":
        zeros, at, updates = map(_operand, inputs, eqn.invars)
        layout = params["dimension_numbers"]
        add = lambda u: jax.lax.scatter_add(zeros, at, u, layout, mode=params["mode"])
        targets = jax.linear_transpose(add, updates)(np.float32(_numbers(out)))[0]
        return _collect(x, targets, math.prod(out)) if i else x
    if name == "conv_general_dilated" and i == 0:
        shape, axis = eqn.invars[1].aval.shape, params["dimension_numbers"].rhs_spec[0]
        taps = _numbers([*shape[:axis], 1, *shape[axis + 1 :]])
        limit.check(4 * taps.size * math.prod(out))
        kernels = (np.broadcast_to(taps == k, shape) for k in taps.flat)
        shifted = (_apply(eqn, inputs, {0: numbers, 1: k})[0] for k in kernels)
        return _union([_rows(x, where, limit) for where in shifted])
    if name not in ("cumsum", "dot_general", "reduce_sum"):
        raise Undetectable(f"its derivative uses the primitive `{name}`")
    summed, batch = params.get("axes", (params.get("axis"),)), ()
    if name == "dot_general":
        summed, batch = (pair[i] for pair in params["dimension_numbers"])
    totals = _numbers([1 if a in summed else n for a, n in enumerate(numbers.shape)])
    x = _collect(x, np.broadcast_to(totals, numbers.shape), totals.size)
    if name == "dot_general":
        limit.check(0, min(numbers.size // totals.size, math.prod(out)))
        # Its axes are the batch's, then the left operand's own, then the right's.
        members = math.prod(out[: len(batch)])
        totals = np.moveaxis(totals, batch, range(len(batch))).reshape(members, -1)
        totals = np.stack([totals] * (math.prod(out) // totals.size), 2 - i)
    return _rows(x, np.broadcast_to(totals, out) if name == "cumsum" else totals, limit)


def _numbers(shape: Any) -> np.ndarray:
    """Entries are numbered from one. Zero is for those that no unknown reaches."""
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def _rows(reach: Any, numbers: Any, limit: Limit) -> sparse.csr_array:
    numbers = np.asarray(numbers, np.int32).ravel()
    nothing = sparse.csr_array((1, reach.shape[1]), dtype=bool)
    padded = sparse.vstack([nothing, reach], "csr")
    limit.check(np.diff(padded.indptr)[numbers].sum())
    return padded[numbers]


def _collect(reach: Any, targets: Any, size: int) -> sparse.csr_array:
    where = np.asarray(targets, np.int32).ravel(), np.arange(reach.shape[0])
    sums = sparse.csr_array((where[0] > 0, where), (size + 1, reach.shape[0]))
    return sums[1:] @ reach


def _union(values: list) -> _Value:
    matrices = list({id(x): x for x in values if sparse.issparse(x)}.values())
    return sum(matrices[1:], matrices[0]) if matrices else None


def _operand(x: _Value, variable: Any) -> Any:
    if is_inexact(variable.aval):
        return np.zeros(variable.aval.shape, np.float32)
    if not callable(x):
        raise Undetectable(_TRACED)
    return np.asarray(x(), variable.aval.dtype)


def _apply(eqn: Any, inputs: list, given: dict[int, np.ndarray]) -> list:
    """The equation in float32, on the `given` inputs, its own indices, and else zeros."""
    pairs = enumerate(zip(inputs, eqn.invars, strict=True))
    operands = [np.float32(given[i]) if i in given else _operand(*p) for i, p in pairs]
    plain = {"preferred_element_type": None, "fill_value": 0}
    params = {key: plain.get(key, value) for key, value in eqn.params.items()}
    return as_function(eqn.replace(params=params))(operands)
