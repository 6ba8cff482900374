"""The rounding error of each node of a graph, for `_analysis/rounding.py`."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from .graph import Builder


@dataclasses.dataclass(frozen=True)
class Errors:
    """The last `count` inputs of a graph are relative errors, which its nodes take in
    turn. A power or an exponential that has underflowed counts as the size given."""

    count: int
    least_power: float
    least_exponential: float

    def of_nodes(self, f: Builder, inputs: Sequence[int]) -> Callable[[int], int]:
        """From the place of a node that is in `f` now to that of its error."""
        relative, bases = itertools.cycle(inputs[-self.count :]), _bases(f)

        def error(place: int) -> int:
            name, size = f.nodes[place][0], place
            if name in ("exp", "logistic"):
                size = f("select_n", place, f.number(self.least_exponential), place)
            elif bases[place] != place:
                least = f("select_n", bases[place], f.zero, f.number(self.least_power))
                size = f("select_n", place, least, place)
            return f("mul", size, next(relative))

        return error


def _bases(f: Builder) -> list[int]:
    """The node of which each is a power, or itself. A whole power is products."""
    bases: list[int] = []
    for place, (name, *operands) in enumerate(f.nodes):
        if name == "pow":
            place = operands[0]
        elif name == "mul" and bases[operands[0]] == bases[operands[1]]:
            place = bases[operands[0]]
        bases.append(place)
    return bases
