"""One call of a Torch function, recorded and checked against Torch."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from ...._bridge import Cache, Outline, flatten
from ...._compile.context import quiet
from .. import _unstable
from .._random import Draw
from .._swap import Surroundings, Swap
from .._tensors import common_device, is_inexact, is_plain, specs_of
from .._trees import plain_containers, split
from .checking import check, nearby
from .graph import Extract
from .kernels import plain_kernels
from .record import Record, Unrecordable
from .replay import replay
from .tape import Tape
from .watching import Watch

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
    """

    extract: Extract
    inputs: list[Tensor]
    outputs: list[Tensor]
    outline: Outline
    foreign: list[Tensor]
    draw: Draw

    def result_shape(self) -> Any:
        """The function's result, with a `jax.ShapeDtypeStruct` for each tensor."""
        return self.outline.unflatten(spec.struct() for spec in specs_of(self.outputs))

    def replayed(self) -> Replayed:
        record, tensors, numbers = self.extract
        device = common_device(self.inputs)
        tensors = [t if t.device == device else t.to(device) for t in tensors]
        wide = np.int64(0) if record.wide else None
        return Replayed(tensors, numbers, self.result_shape(), wide, record)


def record(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Recording:
    """Record `fn(*inputs)`, a function on pytrees of tensors.

    The first time that a record is seen, `fn` is called again at another point, where
    the record must give its value and its gradient.

    Raises:
        Unrecordable: If the record might not be `fn`. What `fn` raises is raised too.
    """
    tensors, outline = split(inputs)
    if not all(map(is_plain, tensors)):
        raise Unrecordable("is given a subclass of Tensor")
    surroundings = Surroundings()
    call = lambda *tensors: fn(*outline.unflatten(tensors))

    def checked() -> Recording:
        point = [surroundings.plain(t).detach() for t in tensors]
        first = _call(call, point, surroundings)

        def compare() -> Record:
            with first.draw.repeated():
                try:
                    second = _call(call, nearby(point), surroundings)
                except Unrecordable:
                    raise
                except Exception:  # outside of the function's domain
                    second = first
            record, read, numbers = first.extract
            plain = [surroundings.plain(t) for t in read]
            check(record, plain, numbers, second.inputs, second.outputs)
            return record

        with first.draw.undone_by_failure():
            # One object for equal records, so that later comparisons are quick.
            record = _checked.get(first.extract.record, compare)
        first.extract = first.extract._replace(record=record)
        return first

    with plain_kernels(tensors):
        return _unstable.in_default_modes(checked)


def _call(
    fn: Callable[..., Any], point: Sequence[Tensor], surroundings: Surroundings
) -> Recording:
    # The function may change its arguments in place, and so gets copies of these.
    inputs = [t.detach().requires_grad_(is_inexact(t)) for t in point]
    device = common_device(inputs)
    copies = [t.to(device, copy=True) for t in inputs]
    watch = Watch(Tape(copies))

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
        with quiet(True), surroundings.device(), watch.active():
            with swap or contextlib.nullcontext():
                outputs, outline = split(plain_containers(fn(*copies)))
            outputs = swap.swap(outputs) if swap else outputs
        extract = watch.tape.finish(outputs)
    return Recording(extract, inputs, outputs, outline, watch.tape.foreign, watch.draw)
