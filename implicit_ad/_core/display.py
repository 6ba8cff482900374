"""Tables and plots."""

from collections.abc import Sequence
from typing import Any

from .extras import require


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns. The last cell of a short row may run on."""
    lines = [header, *rows]
    full = [line for line in lines if len(line) == len(header)]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    widths[0] = max(len(line[0]) for line in lines)
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def subplots(
    columns: int, width: float, height: float, **options: Any
) -> tuple[Any, Any]:
    pyplot = require("matplotlib.pyplot", "plot")
    size = width, height
    return pyplot.subplots(1, columns, figsize=size, layout="constrained", **options)
