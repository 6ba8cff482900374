"""Timing several programs side by side."""

import contextlib
import dataclasses
import fcntl
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

# The environment variable that names a file descriptor, with a shared lock on it, in each
# of several scripts that run at once.
LOCK = "IMPLICIT_AD_BENCHMARK_LOCK"
READY = "Compiled, and waiting for the other scripts."


@dataclasses.dataclass
class Timing:
    """Seconds for the first call and for the median warm call, and the result."""

    first: float
    warm: float
    result: Any


def once(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Scripts may compile side by side, but one is timed only while the others wait."""
    if LOCK not in os.environ:
        yield
        return
    print(READY, flush=True)
    lock = int(os.environ[LOCK])
    fcntl.flock(lock, fcntl.LOCK_UN)
    fcntl.flock(lock, fcntl.LOCK_EX)
    yield
    fcntl.flock(lock, fcntl.LOCK_SH)


def race(runs: dict[str, Callable[[], Any]], rounds: int = 15) -> dict[str, Timing]:
    """Time each of `runs` in turn, so that noise falls on all of them alike."""
    first = {name: once(run) for name, run in runs.items()}
    warm: dict[str, list[float]] = {name: [] for name in runs}
    with _alone():
        for _ in range(rounds):
            for name, run in runs.items():
                warm[name].append(once(run)[0])
    return {
        name: Timing(seconds, statistics.median(warm[name]), result)
        for name, (seconds, result) in first.items()
    }


def print_table(rows: list[dict[str, str]]) -> None:
    """Print rows that share their keys, as Markdown."""
    for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print("| " + " | ".join(cells) + " |", flush=True)
