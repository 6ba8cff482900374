"""A forward pass that keeps its residuals on the JAX side, for a backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .flatten import Spec
from .program import Indices, Linearized, Program


class Saved(NamedTuple):
    """What a forward pass left for the gradients of the inputs `wrt`."""

    passes: Linearized
    wrt: Indices
    residuals: list[Any]

    def backward(
        self, inputs: Sequence[Any], used: Indices, cotangents: Sequence[Any]
    ) -> dict[int, Any]:
        """The gradients by position, given that pass's `inputs` again."""
        kept = [inputs[i] for i in self.passes.kept]
        gradients = self.passes.backward(used)(*kept, *self.residuals, *cotangents)
        return dict(zip(self.wrt, gradients, strict=True))


def run_and_save(
    program: Program, inputs: Sequence[Any], wrt: Indices
) -> tuple[list[Any], Saved | None]:
    """The outputs, and residuals unless `wrt` is empty or there is no derivative."""
    if wrt:
        specs = tuple([Spec(x.shape, x.dtype) for x in inputs])
        if passes := program.try_linearize(specs, wrt):
            results, n = passes.forward(*inputs), passes.n_outputs
            return results[:n], Saved(passes, wrt, results[n:])
    return program(*inputs), None
