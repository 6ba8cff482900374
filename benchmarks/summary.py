"""The table of every race, which `all.py` gathers from the scripts that it runs."""

import json
import os

from timing import Timing

# The environment variable that names the file of rows.
ROWS = "IMPLICIT_AD_BENCHMARK_ROWS"


def record(problem: str, timings: dict[str, Timing]) -> None:
    """Add a row for each rival of `timings["ours"]`, if `all.py` is gathering them."""
    if ROWS not in os.environ:
        return
    ours = timings["ours"]
    with open(os.environ[ROWS], "a") as file:
        for i, name in enumerate(name for name in timings if name != "ours"):
            rival = timings[name]
            row = {
                "Problem": "" if i else problem,
                "Ours": "" if i else _times(ours),
                "Beside": name,
                "Its time": _times(rival),
                "Over ours": _figure(rival.warm / ours.warm),
            }
            print(json.dumps(row), file=file)


def _times(timing: Timing) -> str:
    first = f" ({_figure(timing.first)} s)" if timing.first >= 0.5 + timing.warm else ""
    return f"{_figure(1e3 * timing.warm)} ms{first}"


def _figure(x: float) -> str:
    """Two significant digits."""
    return f"{float(f'{x:.2g}'):,g}"
