"""One call of a JAX function, as a block on the tape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pyadjoint import Block, annotate_tape, get_working_tape

from ..._bridge import Indices, spec_of
from ..._compile.trees import replace
from ._operation import Backward, Operation, snapshot
from ._overloaded import OverloadedArray, is_overloaded, plain, scalar
from ._unstable import forgets_replays, has_schedule

# Derivatives by position among a program's inputs or outputs. A missing one is zero.
Sparse = dict[int, Any]


def record(
    operation: Operation,
    leaves: list[Any],
    kind: type[OverloadedArray],
    name: str,
    *,
    frozen: Sequence[int] = (),
    checkpoint: bool = True,
    tag: Any = None,
) -> Any:
    """Run `operation` on `leaves`, as one block if the tape is recording.

    Args:
        operation: What to run.
        leaves: Its inputs. Those that are not overloaded are constants.
        kind: The type of the array results.
        name: The block's name.
        frozen: Positions of inputs that get no derivative.
        checkpoint: Whether to run it again for the adjoint, or else to keep residuals.
        tag: pyadjoint's tag for the block.
    """
    arrays = [snapshot(leaf) for leaf in leaves]
    if not annotate_tape():
        outputs = operation.program(*arrays)
        return operation.result.unflatten(_overload(y, kind) for y in outputs)
    tape = get_working_tape()
    if tape is None:
        raise RuntimeError("There is no tape: call `set_working_tape(Tape())` first.")
    # A tape that follows a checkpointing schedule must be able to free what it stores.
    scheduled = tape if has_schedule(tape) else None
    keep = not checkpoint and scheduled is None
    block = JaxBlock(operation, leaves, arrays, frozen, keep, scheduled, name, tag)
    # This comes first, so that a call that fails leaves nothing on the tape.
    results = [_overload(y, kind) for y in block.run(arrays)]
    for leaf in filter(is_overloaded, leaves):
        block.add_dependency(leaf)
    tape.add_block(block)
    block.add_results(results)
    return operation.result.unflatten(results)


def _overload(output: Any, kind: type[OverloadedArray]) -> Any:
    if output.ndim == 0 and spec_of(output).inexact:
        return scalar(output)
    # pyadjoint has no type for an integer or a boolean, and a replay must update those.
    if output.ndim > 0 or annotate_tape():
        return kind._ad_init_object(output)
    return np.asarray(output)[()]


def _export(derivative: Any, variable: Any) -> Any:
    """A derivative as the tape holds it: pyadjoint adds to it in place."""
    if derivative is None:
        return None
    is_scalar = isinstance(variable.output, float)
    return float(derivative) if is_scalar else np.array(derivative)


class JaxBlock(Block):
    """Recomputation, and the adjoint, tangent-linear and Hessian actions.

    Each `prepare_*` finds all the components at once.

    Attributes:
        name: What the block prints as.
    """

    def __init__(
        self,
        operation: Operation,
        leaves: list[Any],
        arrays: list[Any],
        frozen: Sequence[int],
        keep: bool,
        scheduled: Any,
        name: str,
        tag: Any,
    ) -> None:
        super().__init__(ad_block_tag=tag)
        self.name = name
        self._operation, self._keep = operation, keep
        # The tape, if it has a schedule, and whether its replay has changed the inputs.
        self._scheduled, self._moved = scheduled, False
        # Where the dependencies are among the inputs, and the outputs among the results.
        self._slots = tuple(i for i, x in enumerate(leaves) if is_overloaded(x))
        self._out_slots: Indices = ()
        self._specs = {i: spec_of(arrays[i]) for i in self._slots}
        self._out_specs: dict[int, Any] = {}
        self._wrt = tuple(
            i for i in self._slots if self._specs[i].inexact and i not in frozen
        )
        self._constants = replace(arrays, self._slots, [None] * len(self._slots))
        self._linearized: tuple[list[Any], Backward] | None = None

    def __str__(self) -> str:
        return self.name

    def add_results(self, results: list[Any]) -> None:
        """Make outputs of the results that the tape can hold."""
        self._out_slots = tuple(i for i, y in enumerate(results) if is_overloaded(y))
        for i in self._out_slots:
            self.add_output(results[i].create_block_variable())

    def run(self, arrays: list[Any]) -> list[Any]:
        """Evaluate the function, keeping its residuals if asked to."""
        self._linearized = None
        wrt = self._wrt if self._keep else ()
        outputs, backward = self._operation.linearize(arrays, wrt)
        if backward is not None:
            self._linearized = arrays, backward
        self._out_specs = dict(enumerate(map(spec_of, outputs)))
        return outputs

    def _arrays(self, inputs: list[Any]) -> list[Any]:
        values = []
        for i, value in zip(self._slots, inputs, strict=True):
            shape, dtype = self._specs[i]
            if np.shape(value) != shape:
                raise ValueError(
                    f"The block {self.name!r} was recorded with an input of shape "
                    f"{shape}, but is replayed with one of shape {np.shape(value)}. "
                    "If a mask selects another number of entries, use `numpy.where`."
                )
            values.append(np.array(value, dtype))
        return replace(self._constants, self._slots, values)

    def _point(self, inputs: list[Any]) -> list[Any]:
        """The arrays at which to differentiate."""
        if self._moved and forgets_replays(self._scheduled):
            raise RuntimeError(
                "Under this checkpointing schedule, pyadjoint would take the derivative "
                "at new controls from values that it recorded at the old ones. Record a "
                "new tape at these controls, or drop the schedule and use "
                "`to_pyadjoint(fn, checkpoint=True)`."
            )
        return self._arrays(inputs)

    def _tangents(self, values: Sequence[Any]) -> Sparse:
        pairs = zip(self._slots, values, strict=True)
        return _conform({i: x for i, x in pairs if i in self._wrt}, self._specs)

    def _cotangents(self, values: Sequence[Any]) -> Sparse:
        return _conform(dict(zip(self._out_slots, values, strict=True)), self._out_specs)

    def _wanted(self, dependencies: list[tuple[int, Any]]) -> Indices:
        slots = [self._slots[index] for index, _ in dependencies]
        return tuple(i for i in slots if i in self._wrt)

    def _pull_back(self, arrays: list[Any], wrt: Indices, cotangents: Sparse) -> Sparse:
        if not wrt or not cotangents:
            return {}
        used, values = tuple(cotangents), list(cotangents.values())
        if self._linearized is not None:
            # The tape may have changed its values without recomputing this block.
            point, backward = self._linearized
            if all(np.array_equal(point[i], arrays[i]) for i in self._slots):
                return backward(used, values)
        gradients = self._operation.program.vjp(wrt, used)(*arrays, *values)
        return dict(zip(wrt, gradients, strict=True))

    def prepare_recompute_component(self, inputs: list[Any], outputs: Any) -> list[Any]:
        if self._scheduled is not None:
            recorded = [plain(x.output) for x in self.get_dependencies()]
            self._moved = not all(map(np.array_equal, map(plain, inputs), recorded))
        return self.run(self._arrays(inputs))

    def recompute_component(
        self, inputs: Any, variable: Any, index: int, prepared: list[Any]
    ) -> Any:
        return variable.output._ad_init_object(prepared[self._out_slots[index]])

    def prepare_evaluate_adj(
        self, inputs: list[Any], adj_inputs: list[Any], dependencies: Any
    ) -> Sparse:
        wrt, cotangents = self._wanted(dependencies), self._cotangents(adj_inputs)
        return self._pull_back(self._point(inputs), wrt, cotangents)

    def evaluate_adj_component(
        self, inputs: Any, adj_inputs: Any, variable: Any, index: int, prepared: Sparse
    ) -> Any:
        return _export(prepared.get(self._slots[index]), variable)

    def prepare_evaluate_tlm(
        self, inputs: list[Any], tlm_inputs: list[Any], outputs: Any
    ) -> Sparse:
        specs = {i: spec for i, spec in self._out_specs.items() if spec.inexact}
        tangents = self._tangents(tlm_inputs)
        if not tangents:
            return {i: np.zeros(*spec) for i, spec in specs.items()}
        jvp = self._operation.program.jvp(tuple(tangents))
        pushed = jvp(*self._point(inputs), *tangents.values())
        return dict(zip(specs, pushed, strict=True))

    def evaluate_tlm_component(
        self, inputs: Any, tlm_inputs: Any, variable: Any, index: int, prepared: Sparse
    ) -> Any:
        return _export(prepared.get(self._out_slots[index]), variable)

    def prepare_evaluate_hessian(
        self,
        inputs: list[Any],
        hessian_inputs: list[Any],
        adj_inputs: list[Any],
        dependencies: Any,
    ) -> Sparse:
        """The tangent of the adjoint: J' h, plus the tangent of J' at fixed adjoints."""
        arrays, wrt = self._point(inputs), self._wanted(dependencies)
        total = self._pull_back(arrays, wrt, self._cotangents(hessian_inputs))
        adjoints = self._cotangents(adj_inputs)
        tangents = self._tangents([x.tlm_value for x in self.get_dependencies()])
        if wrt and adjoints and tangents:
            vjp = self._operation.program.vjp(wrt, tuple(adjoints))
            curvature = vjp.jvp(tuple(tangents))
            terms = curvature(*arrays, *adjoints.values(), *tangents.values())
            for i, term in zip(wrt, terms, strict=True):
                total[i] = np.add(total.get(i, 0), term)
        return total

    def evaluate_hessian_component(
        self,
        inputs: Any,
        hessian_inputs: Any,
        adj_inputs: Any,
        variable: Any,
        index: int,
        dependencies: Any,
        prepared: Sparse,
    ) -> Any:
        return _export(prepared.get(self._slots[index]), variable)


def _conform(derivatives: Sparse, specs: dict[int, Any]) -> Sparse:
    """The derivatives that exist, each with the shape and dtype of its value."""
    return {
        i: np.broadcast_to(np.asarray(x, specs[i].dtype), specs[i].shape)
        for i, x in derivatives.items()
        if x is not None and specs[i].inexact
    }
