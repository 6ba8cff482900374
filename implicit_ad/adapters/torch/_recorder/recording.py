"""One call of a Torch function, recorded and checked against Torch."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ...._bridge import Cache, Outline, flatten
from ...._compile.context import quiet
from .. import _unstable
from .._effects import Counter, Reach, Snapshot, Stateful, without_effects
from .._random import Draw, default_generators
from .._swap import Surroundings, Swap
from .._tensors import common_device, is_inexact, is_plain, nearby, specs_of
from .._trees import plain_containers, split
from .checking import check
from .graph import Extract
from .kernels import plain_kernels
from .modes import LeavesMode, modes_kept
from .record import Record, Unrecordable
from .replay import replay
from .tape import Tape
from .traits import traits
from .transcript import Diverged, Follower, Script
from .watching import Watch, refusing_hooks
from .work import Workload

_checked: Cache[Record] = Cache(256)
# For each function's code, the latest scripts: a few shapes, in training and not.
_scripts: Cache[deque[Script]] = Cache()
_MOST_SCRIPTS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Replayed:
    """A recording as a pytree. Once it has crossed, it is a JAX function."""

    tensors: list[Any]
    numbers: list[Any]
    result: Any  # with a `jax.ShapeDtypeStruct` for each tensor
    wide: Any  # a 64-bit scalar, which turns on x64, if the record needs that
    record: Record = dataclasses.field(metadata={"static": True})

    def __call__(self, *inputs: Any) -> Any:
        sources = [*map(jnp.asarray, jax.tree.leaves(inputs)), *self.tensors]
        is_struct = lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct)
        outline = flatten(self.result, is_struct)[1]
        return outline.unflatten(replay(self.record, sources, self.numbers))


@dataclasses.dataclass
class Recording:
    """What one call did.

    Attributes:
        extract: Its record, and the tensors and numbers that the record reads.
        inputs: The tensors that it was given.
        outputs: Those that it returned, in `outline`.
        foreign: Those that it read from outside.
        draw: The random generators that it used, as they were before.
        counters: Those of its calls, which the recording left as they were.
        changes_inputs: Whether it wrote to `inputs`, which are copies.
        reads_requires_grad: Whether it asked that of what depends on `inputs`, which in a
            recording always require gradients.
        switches_grad_mode: Whether it set that mode, if only for a while.
        applies: The name of an `autograd.Function` that it applied to other tensors.
        script: What a later call must do to have the same record, if that can be said.
    """

    extract: Extract
    inputs: list[Tensor]
    outputs: list[Tensor]
    outline: Outline
    foreign: list[Tensor]
    draw: Draw = dataclasses.field(default_factory=lambda: Draw([]))
    counters: list[Counter] = dataclasses.field(default_factory=list)
    changes_inputs: bool = False
    reads_requires_grad: bool = False
    switches_grad_mode: bool = False
    applies: str | None = None
    script: Script | None = None

    def only_computes(self) -> bool:
        """Whether the call did nothing that its extract does not show."""
        effects = self.draw.is_of_any() or self.counters or self.changes_inputs
        autograd = self.reads_requires_grad or self.switches_grad_mode or self.applies
        return not (effects or autograd)

    def count(self, calls: int | Tensor) -> None:
        """Bring the function's counters to where so many calls would have."""
        if self.counters and isinstance(calls, Tensor):  # under `vmap`, one member's
            calls = _unstable.in_default_modes(int, _unstable.unwrap(calls))
        for counter in self.counters:
            counter(int(calls))

    @property
    def may_raise(self) -> bool:
        """Whether Torch would raise for some values, at which the record gives NaN."""
        return any(traits(step.op).may_raise for step in self.extract.record.steps)

    def result_shape(self) -> Any:
        """The function's result, with a `jax.ShapeDtypeStruct` for each tensor."""
        return self.outline.unflatten(spec.struct() for spec in specs_of(self.outputs))

    def replayed(self) -> Replayed:
        record, tensors, numbers = self.extract
        device = common_device(self.inputs)
        tensors = [t if t.device == device else t.to(device) for t in tensors]
        wide = np.int64(0) if record.wide else None
        return Replayed(tensors, numbers, self.result_shape(), wide, record)


def record(
    fn: Callable[..., Any],
    inputs: tuple[Any, ...],
    reach: Reach | None = None,
    *,
    only_light: bool = False,
    assumes: bool = False,
    accept: Callable[[Recording], None] = lambda _: None,
) -> Recording:
    """Record `fn(*inputs)`, a function on pytrees of tensors.

    The first time that a record is seen, `fn` is called again at another point, where
    the record must give its value and its gradient. No call leaves a trace, but for the
    draw of Torch's generators in a recording that succeeds.

    Args:
        reach: The state of `fn`, if that wraps the user's function.
        only_light: Whether to refuse work that Torch's own kernels do faster.
        assumes: Whether to record the branch that Python takes on a boolean tensor. The
            record gives NaN where it would take another, and the caller must see to that.
        accept: May refuse the recording, before anything is compiled for it.

    Raises:
        Unrecordable: If the record might not be `fn`. What `fn` raises is raised too.
    """
    tensors, outline = split(inputs)
    if not all(map(is_plain, tensors)):
        raise Unrecordable("is given a subclass of Tensor")
    state = reach or Reach(fn)
    # A recording needs autograd, to show where derivatives pass.
    if state.reads_grad_mode and not torch.is_grad_enabled():
        raise Unrecordable("asks whether gradients are on, and they are off")
    call = lambda *tensors: fn(*outline.unflatten(tensors))
    recorder = _Recorder(call, tensors, state, only_light, assumes)
    with plain_kernels(tensors):
        return _unstable.in_default_modes(recorder.run, accept)


class _Recorder:
    """The calls that one `record` makes. It is built in its caller's modes."""

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: list[Tensor],
        state: Reach,
        only_light: bool,
        assumes: bool,
    ) -> None:
        self._fn, self._inputs, self._state = fn, inputs, state
        self._only_light, self._assumes = only_light, assumes
        self._surroundings, self._training = Surroundings(), torch.is_grad_enabled()

    def run(self, accept: Callable[[Recording], None]) -> Recording:
        state = self._state
        point = [self._surroundings.plain(t).detach() for t in self._inputs]
        scripts = self._scripts()
        if scripts and (recording := self._followed(point, [*scripts])):
            accept(recording)
            return recording
        draw = Draw([])
        with (
            Draw(
                state.generators
            ).undone_by_failure(),  # which it may seed and not draw on
            draw.undone_by_failure(),
            state.caches_emptied_by_failure(),
        ):
            recording = self._taped(point, draw)
            if recording.switches_grad_mode and not self._training:
                self._refuse_switching_on(recording, point)
            accept(recording)
            # One object for equal records, so that later comparisons are quick.
            made = recording.extract.record
            made = _checked.get(made, lambda: self._compared(recording, point))
        recording.extract = recording.extract._replace(record=made)
        if script := recording.script:
            script.extract = script.extract._replace(record=made)
            scripts.appendleft(script)
        return recording

    def _scripts(self) -> deque[Script]:
        """Those that a call may follow. Other code seldom would, and is not tried."""
        state = self._state
        # A call that is stopped must leave nothing behind, and needs no stand-ins.
        if self._surroundings.unusual or state.generators or state.empty_caches:
            return deque()
        key = *state.code, *map(type, state.modules), self._only_light, self._assumes
        return _scripts.get(key, lambda: deque(maxlen=_MOST_SCRIPTS))

    def _followed(self, point: list[Tensor], scripts: list[Script]) -> Recording | None:
        """A recording without the tape, if the call is an earlier one over again."""

        def once() -> Recording:
            inputs, copies = _arguments(point)
            follower = Follower(scripts, copies)
            with modes_kept(), refusing_hooks(follower.stop), follower.active():
                result = self._fn(*copies)
            outputs, outline = split(plain_containers(result))
            extract, foreign = follower.finish(outputs, outline)
            return Recording(extract, inputs, outputs, outline, foreign)

        try:
            recording, counters = without_effects(once, self._state)
        except (Diverged, Exception):  # the tape will say what, if anything, is wrong
            return None
        recording.counters += counters
        return recording

    def _taped(self, point: list[Tensor], draw: Draw) -> Recording:
        def once() -> Recording:
            # If this is not the first attempt, it must draw what that did.
            draw.rewind()
            self._state.clear_new_caches()
            recording = self._call(point, Workload() if self._only_light else None)
            draw.extend(recording.draw)
            return recording

        try:
            recording, counters = without_effects(once, self._state)
        except Stateful as error:
            raise Unrecordable(str(error)) from None
        recording.counters += counters
        return recording

    def _refuse_switching_on(self, first: Recording, point: list[Tensor]) -> None:
        """A recording has gradients on, so it cannot see a function leave them on."""
        with first.draw.repeated(), Snapshot(self._state.holders).undone():
            try:
                with torch.no_grad():
                    self._call(point)
            except LeavesMode:
                raise
            except Exception:  # it takes a gradient, and has always been let to
                return

    def _compared(self, first: Recording, point: list[Tensor]) -> Record:
        with first.draw.repeated(), Snapshot(self._state.holders).undone():
            try:
                second = self._call(nearby(point))
            except Unrecordable:
                raise
            except Exception:  # outside of the function's domain
                second = first
        record, read, numbers = first.extract
        plain = [self._surroundings.plain(t) for t in read]
        check(record, plain, numbers, second.inputs, second.outputs)
        return record

    def _call(self, point: Sequence[Tensor], work: Workload | None = None) -> Recording:
        """One call on a tape."""
        surroundings, (inputs, copies) = self._surroundings, _arguments(point)
        generators = [*default_generators(common_device(inputs)), *self._state.generators]
        watch = Watch(tape := Tape(copies, work, self._assumes), generators)

        def stand_in(tensor: Tensor) -> Tensor:
            with _unstable.without_dispatch_modes(), _unstable.without_torch_function():
                if _unstable.transforming():
                    raise watch.refuse("uses torch.func, and is itself under a transform")
                plain = surroundings.plain(tensor)
                if plain is tensor and not is_inexact(tensor):
                    return tensor
                copy = plain.detach().requires_grad_(is_inexact(plain)).clone()
                tape.stand_in(copy, tensor)
                return copy

        # Under a transform, Torch's work on a closed-over tensor would go untransformed.
        swap = Swap(stand_in, copies) if surroundings.unusual else None
        with watch.draw.undone_by_failure():
            with modes_kept(), quiet(True), surroundings.device(), watch.active():
                with swap or contextlib.nullcontext():
                    outputs, outline = split(plain_containers(self._fn(*copies)))
                outputs = swap.swap(outputs) if swap else outputs
            extract = tape.finish(outputs)
        recording = Recording(
            extract=extract,
            inputs=inputs,
            outputs=outputs,
            outline=outline,
            foreign=tape.foreign,
            draw=watch.draw,
            counters=[functools.partial(_add, *x) for x in tape.counted],
            changes_inputs=tape.has_changed_inputs(),
            reads_requires_grad=watch.reads_requires_grad,
            switches_grad_mode=watch.switches_grad_mode,
            applies=tape.applied_function(),
        )
        if recording.only_computes():
            recording.script = watch.scribe.script(
                extract, tape.foreign, outputs, outline, tape.is_live
            )
        return recording


def _arguments(point: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Leaves, and copies of them for the function, which may change those in place."""
    inputs = [t.detach().requires_grad_(is_inexact(t)) for t in point]
    device = common_device(inputs)
    return inputs, [t.to(device, copy=True) for t in inputs]


def is_pure(fn: Callable[..., Any], inputs: tuple[Any, ...], reach: Reach) -> bool:
    """Whether a recording shows that no call of `fn` changes more than its counters."""

    def stop(recording: Recording) -> None:
        if recording.draw.is_of_any() and reach.empty_caches:
            raise Unrecordable("may draw more in the call that fills its cache")
        if recording.changes_inputs:
            raise Unrecordable("changes its arguments")
        raise _Pure

    try:
        record(fn, inputs, reach, accept=stop)
    except Exception as error:
        return isinstance(error, _Pure)
    return True


class _Pure(Exception):
    """Ends a recording before anything is compiled, and so undoes its draw."""


def _add(counter: Tensor, step: float, calls: int) -> None:
    _unstable.in_default_modes(counter.add_, step * calls)
