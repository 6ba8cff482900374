"""Timing several programs side by side."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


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


def race(runs: dict[str, Callable[[], Any]], rounds: int = 15) -> dict[str, Timing]:
    """Time each of `runs` in turn, so that noise falls on all of them alike."""
    first = {name: once(run) for name, run in runs.items()}
    warm: dict[str, list[float]] = {name: [] for name in runs}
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
