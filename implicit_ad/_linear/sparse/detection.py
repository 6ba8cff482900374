"""Finding the sparsity of a Jacobian with asdex, once for each function."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ..._compile.tracing import Program, Traced, trace
from ..._compile.trees import is_inexact, is_tracer
from ..._compile.unstable import eval_context
from ..backend import System
from .pattern import Pattern, import_asdex
from .skeleton import Skeleton, Undetectable

# What Python's sets take.
_BYTES_PER_SET, _BYTES_PER_MEMBER = 220, 50


class Limits(NamedTuple):
    """When to give up on detection.

    Attributes:
        memory: The bytes that it may take.
        paths: The mean number of ways in which the unknowns reach one equation.
        inner_product: The length of the rows in a matrix product.
    """

    memory: float
    paths: float = np.inf
    inner_product: float = np.inf


@functools.lru_cache(maxsize=16)
def _indices_read(program: Program, readable: tuple[bool, ...]) -> set[int]:
    """Which of a program's arrays are known to serve as indices. Detection adds to it."""
    return set()


@functools.lru_cache(maxsize=32)
def _outcome(program: Program, *conditions: Any) -> list[Pattern | str]:
    """A place for the pattern, or for the reason that there is none."""
    return []


def detect(system: System, limits: Limits) -> Pattern:
    """The pattern of the Jacobian of `system.fn` at any point, with any coefficients."""
    fn = trace(lambda _, y: system.fn(y), None, system.y)
    # Only indices are read: a coefficient that is zero now need not stay so.
    readable = tuple(not (is_tracer(x) or is_inexact(x)) for x in fn.consts)
    indices = _indices_read(fn.program, readable)

    def read(i: int) -> Any:
        indices.add(i)
        return fn.consts[i]

    def place() -> list[Pattern | str]:
        values = [(i, _digest(fn.consts[i])) for i in sorted(indices)]
        return _outcome(fn.program, readable, limits, *values)

    outcome: Pattern | str
    if known := place():
        outcome = known[0]
    else:
        thunks = [
            functools.partial(read, i) if r else None for i, r in enumerate(readable)
        ]
        try:
            outcome = _detect(fn, system.y, thunks, limits)
        except Undetectable as error:
            outcome = str(error)
        place().append(outcome)
    if isinstance(outcome, str):
        raise Undetectable(outcome)
    return outcome


def _digest(x: Any) -> bytes:
    return hashlib.sha256(np.asarray(x).tobytes()).digest()


def _detect(fn: Traced, y: Any, known: list, limits: Limits) -> Pattern:
    tangent = lambda consts, y, v: jax.jvp(fn.with_consts(consts), (y,), (v,))[1]
    closed = jax.make_jaxpr(tangent)(fn.consts, y, y)
    skeleton = lambda: Skeleton(closed, [*known, None])
    with eval_context():
        ones = np.ones(y.size, np.float32)
        try:
            _check_cost(skeleton, ones, limits)
            found = import_asdex().jacobian_sparsity(lambda v: skeleton()(v), ones)
        except (Undetectable, ModuleNotFoundError):
            raise
        except Exception as error:
            # That includes a release of asdex which cannot be imported with this JAX.
            raise Undetectable(f"asdex failed ({error!r})") from error
    entries = np.ones(len(found.rows), bool), (found.rows, found.cols)
    return Pattern.of(scipy.sparse.coo_array(entries, (y.size, y.size)), given=False)


def _check_cost(skeleton: Callable[[], Skeleton], ones: Any, limits: Limits) -> None:
    def count(ones: Any) -> tuple:
        counter = skeleton()
        paths = counter(ones)
        if counter.widest > limits.inner_product:
            raise Undetectable("it multiplies by a dense matrix")
        # The input, the output and the lists of the output's entries are held too.
        arrays = [ones, paths, paths, *counter.sums]
        members = sum(jnp.minimum(x, ones.size).sum() for x in arrays)
        return paths.mean(), members, float(sum(x.size for x in arrays))

    paths, members, sets = map(float, jax.jit(count)(ones))
    memory = _BYTES_PER_SET * sets + _BYTES_PER_MEMBER * members
    if not (paths <= limits.paths and memory <= limits.memory):
        raise Undetectable(
            f"it is too large or too dense, and this could take {memory / 1e9:,.0f} GB"
        )
