"""Logs: arrays with a row for each step that is allowed, of which few are taken."""

from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from .. import _native as native
from .unstable import primitive


def only_rows(log: PyTree, count: Any) -> PyTree:
    """`log`, with the promise that no row from `count` on is read before it is written.

    A kernel then neither fills nor copies those rows, and they may hold anything.
    """
    if jax.debug_nans.value or jax.debug_infs.value:  # These would read them.
        return log
    return jax.tree.map(lambda x: _only_rows_p.bind(x, count), log)


def _batch(args: Sequence, axes: Sequence) -> tuple:
    return args[0], axes[0]


_first = lambda x, _: x
_only_rows_p = primitive("only_rows", _first, _first, None, None, _batch, many=False)


@native.reader(_only_rows_p.name, blind=True)
def _read(graph: native.Graph, _: Any, x: int, count: int) -> int:
    return graph.one("only_rows", [x, count], graph.types[x])
