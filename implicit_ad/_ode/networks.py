"""Which of a field's arrays are the parameters of a neural network.

They are like things, however few are in one array. Among hundreds, the gradient of some
unit always happens to cancel, and judged alone it would have every step split.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from .._compile.jaxprs import interpret
from .._compile.tracing import Program
from .norms import LARGE
from .switches.kinds import bodies

_PRODUCTS = "dot_general", "conv_general_dilated"
_REARRANGING = "transpose", "reshape", "squeeze", "convert_element_type"
_SCALING = "mul", "broadcast_in_dim"


@dataclasses.dataclass(frozen=True)
class _Value:
    """It is made from these `arrays`, and `moves` if from the state too. It is `hidden`
    after a product with weights, an `output` straight after a second one, and
    `normalised` from a reciprocal root up to the next sum."""

    arrays: frozenset[int] = frozenset()
    moves: bool = False
    hidden: bool = False
    output: bool = False
    normalised: bool = False


def network_arrays(program: Program, trained: Collection[int]) -> set[int]:
    """Those `trained` constants of `program(*consts, t, y)` that are the weights and
    biases on either side of a wide hidden layer, or of that network's normalisations."""
    found, affine = set[int](), set[int]()

    def apply(_: int, eqn: Any, inputs: list[_Value]) -> list[_Value]:
        name, code = eqn.primitive.name, bodies(eqn)
        if len(code) == 1 and name != "cond":
            return interpret(code[0], inputs, apply, lambda _: _Value())
        if name in _REARRANGING:
            return inputs[:1]
        moves, hidden = any(x.moves for x in inputs), any(x.hidden for x in inputs)
        arrays = frozenset[int]().union(*(x.arrays for x in inputs))
        weighs = moves and any(x.arrays and not x.moves for x in inputs)
        if weighs and name in _PRODUCTS:
            output = hidden and _width(eqn) ** 2 > LARGE
            found.update(arrays if output else ())
            return [_Value(arrays, moves, True, output)]
        normalised = any(x.normalised for x in inputs)
        if weighs and normalised and name in ("add", "mul"):
            affine.update(*(x.arrays for x in inputs if not x.moves))
        normalised = name == "rsqrt" or (normalised and name in _SCALING)
        if moves and not (name == "add" and hidden):
            # A factor, such as a rate constant, is neither a weight nor a bias.
            arrays = frozenset[int]().union(*(x.arrays for x in inputs if x.moves))
        elif weighs and any(x.output for x in inputs):
            found.update(arrays)
        return [_Value(arrays, moves, hidden, False, moves and normalised)] * len(
            eqn.outvars
        )

    count = len(program.jaxpr.invars) - 1
    inputs = [_Value(frozenset({i} & set(trained))) for i in range(count)]
    interpret(program.jaxpr, [*inputs, _Value(moves=True)], apply, lambda _: _Value())
    types: list = [v.aval for v in program.jaxpr.invars]
    wide = {i for i in affine if types[i].size ** 2 > LARGE}
    return found | wide if found else found


def _width(eqn: Any) -> int:
    """How many terms each entry of a product sums."""
    shape, axes = eqn.invars[1].aval.shape, eqn.params["dimension_numbers"]
    summed = axes[0][1] if eqn.primitive.name == "dot_general" else axes.rhs_spec[1:]
    return math.prod(shape[axis] for axis in summed)
