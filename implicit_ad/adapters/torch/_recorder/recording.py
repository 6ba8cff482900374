"""One call of a Torch function, recorded and checked against Torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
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
from .watching import Watch
from .work import Workload

_checked: Cache[Record] = Cache(256)


class Replayed(eqx.Module):
    """A recording as a pytree. Once it has crossed, it is a JAX function."""

    tensors: list[Any]
    numbers: list[Any]
    result: Any  # with a `jax.ShapeDtypeStruct` for each tensor
    wide: Any  # a 64-bit scalar, which turns on x64, if the record needs that
    record: Record = eqx.field(static=True)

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
    """

    extract: Extract
    inputs: list[Tensor]
    outputs: list[Tensor]
    outline: Outline
    foreign: list[Tensor]
    draw: Draw
    counters: list[Counter]
    changes_inputs: bool
    reads_requires_grad: bool
    switches_grad_mode: bool
    applies: str | None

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
    surroundings, state = Surroundings(), reach or Reach(fn)
    # A recording needs autograd, to show where derivatives pass.
    training = torch.is_grad_enabled()
    if state.reads_grad_mode and not training:
        raise Unrecordable("asks whether gradients are on, and they are off")
    call = lambda *tensors: fn(*outline.unflatten(tensors))
    draw = Draw([])
    generators = [*default_generators(common_device(tensors)), *state.generators]

    def once(point: list[Tensor]) -> Recording:
        draw.rewind()  # if this is not the first attempt
        work = Workload() if only_light else None
        recording = _call(call, point, surroundings, generators, work, assumes)
        draw.extend(recording.draw)
        return recording

    def compare(first: Recording, point: list[Tensor]) -> Record:
        with first.draw.repeated(), Snapshot(state.holders).undone():
            try:
                second = _call(
                    call, nearby(point), surroundings, generators, None, assumes
                )
            except Unrecordable:
                raise
            except Exception:  # outside of the function's domain
                second = first
        record, read, numbers = first.extract
        plain = [surroundings.plain(t) for t in read]
        check(record, plain, numbers, second.inputs, second.outputs)
        return record

    def refuse_switching_on(first: Recording, point: list[Tensor]) -> None:
        """A recording has gradients on, so it cannot see a function leave them on."""
        with first.draw.repeated(), Snapshot(state.holders).undone(), torch.no_grad():
            try:
                _call(call, point, surroundings, generators, None, assumes)
            except LeavesMode:
                raise
            except Exception:  # it takes a gradient, and has always been let to
                return

    def checked() -> Recording:
        point = [surroundings.plain(t).detach() for t in tensors]
        try:
            first, counters = without_effects(lambda: once(point), state)
        except Stateful as error:
            raise Unrecordable(str(error)) from None
        first.counters += counters
        if first.switches_grad_mode and not training:
            refuse_switching_on(first, point)
        accept(first)
        # One object for equal records, so that later comparisons are quick.
        record = _checked.get(first.extract.record, lambda: compare(first, point))
        first.extract = first.extract._replace(record=record)
        return first

    with (
        plain_kernels(tensors),
        Draw(state.generators).undone_by_failure(),  # which it may seed and not draw on
        draw.undone_by_failure(),
        state.caches_emptied_by_failure(),
    ):
        return _unstable.in_default_modes(checked)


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


def _call(
    fn: Callable[..., Any],
    point: Sequence[Tensor],
    surroundings: Surroundings,
    generators: list[torch.Generator],
    work: Workload | None,
    assumes: bool,
) -> Recording:
    # The function may change its arguments in place, and so gets copies of these.
    inputs = [t.detach().requires_grad_(is_inexact(t)) for t in point]
    device = common_device(inputs)
    copies = [t.to(device, copy=True) for t in inputs]
    watch = Watch(Tape(copies, work, assumes), generators)

    def stand_in(tensor: Tensor) -> Tensor:
        with _unstable.without_dispatch_modes(), _unstable.without_torch_function():
            if _unstable.transforming():
                raise watch.refuse("uses torch.func, and is itself under a transform")
            plain = surroundings.plain(tensor)
            if plain is tensor and not is_inexact(tensor):
                return tensor
            copy = plain.detach().requires_grad_(is_inexact(plain)).clone()
            watch.tape.stand_in(copy, tensor)
            return copy

    # Under a transform, Torch's own work on a closed-over tensor would go untransformed.
    swap = Swap(stand_in, copies) if surroundings.unusual else None
    with watch.draw.undone_by_failure():
        with modes_kept(), quiet(True), surroundings.device(), watch.active():
            with swap or contextlib.nullcontext():
                outputs, outline = split(plain_containers(fn(*copies)))
            outputs = swap.swap(outputs) if swap else outputs
        extract = watch.tape.finish(outputs)
    counters: list[Counter] = [functools.partial(_add, *x) for x in watch.tape.counted]
    return Recording(
        extract=extract,
        inputs=inputs,
        outputs=outputs,
        outline=outline,
        foreign=watch.tape.foreign,
        draw=watch.draw,
        counters=counters,
        changes_inputs=watch.tape.has_changed_inputs(),
        reads_requires_grad=watch.reads_requires_grad,
        switches_grad_mode=watch.switches_grad_mode,
        applies=watch.tape.applied_function(),
    )


def _add(counter: Tensor, step: float, calls: int) -> None:
    _unstable.in_default_modes(counter.add_, step * calls)
