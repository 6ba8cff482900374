"""The values of one call, and the record of those that its results need."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._bridge import Spec
from .._tensors import specs_of
from .record import Number, Record, Slot, Step, leaves, nested
from .traits import traits


@dataclasses.dataclass(eq=False, slots=True)
class Source:
    """A value that the program is given: `tensor`, or what that stood for."""

    tensor: Tensor
    original: Tensor | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Use:
    """As a `Slot`, before the entries are numbered."""

    node: "Source | Call"
    position: int = 0
    flows: bool = True


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """As a `Step`, with a `Use` for each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: tuple[Spec | None, ...]
    written: Use | None = None
    position: int = 0

    def uses(self) -> list[Use]:
        found = leaves((*self.args, *self.kwargs.values(), self.written))
        return [x for x in found if type(x) is Use]


class Extract(NamedTuple):
    """A record, with the values that it reads besides its arguments."""

    record: Record
    tensors: list[Tensor]
    numbers: list[Any]


def extract(
    inputs: list[Source], calls: Sequence[Call], outputs: list[Use], conditions: list[Use]
) -> Extract:
    """The record of what `outputs` need, among `calls` in the order of their making."""
    differentiated: dict[Source | Call, bool] = {}

    def need(uses: list[Use], flows: bool) -> None:
        for use in uses:
            reached = flows and use.flows
            differentiated[use.node] = reached or differentiated.get(use.node, False)

    need(outputs, True)
    need(conditions, False)
    for call in reversed(calls):
        if call in differentiated:
            # What a comparison reads moves the time at which an ODE's field switches.
            exact = not any(spec and spec.inexact for spec in call.specs)
            need(call.uses(), differentiated[call] or exact)
    read = [x for x in differentiated if type(x) is Source and x not in inputs]
    kept = [call for call in calls if call in differentiated]
    indices = {node: i for i, node in enumerate([*inputs, *read, *kept])}
    numbers: list[Any] = []

    def freeze(x: Any, counts: bool = False) -> Any:
        if type(x) is Use:
            return Slot(indices[x.node], x.position, x.flows)
        if isinstance(x, float | complex) or (counts and type(x) is int):
            numbers.append(x)
            return Number(len(numbers) - 1)
        return x

    def step(call: Call) -> Step:
        args = [
            nested(functools.partial(freeze, counts=counts), x)
            for x, counts in zip(call.args, traits(call.op).values, strict=False)
        ]
        kwargs = tuple((name, nested(freeze, x)) for name, x in call.kwargs.items())
        written = freeze(call.written)
        return Step(call.op, tuple(args), kwargs, call.specs, written, call.position)

    sources = specs_of([source.tensor for source in (*inputs, *read)])
    steps = tuple(map(step, kept))
    record = Record(
        sources, steps, tuple(map(freeze, outputs)), tuple(map(freeze, conditions))
    )
    # A weight that no derivative reaches gets no gradient, rather than one of zeros.
    held = lambda x: x.tensor.requires_grad and not differentiated[x]
    tensors = [x.tensor.detach() if held(x) else x.tensor for x in read]
    pairs = zip(read, tensors, strict=True)
    tensors = [t if x.original is None else x.original for x, t in pairs]
    return Extract(record, tensors, numbers)
