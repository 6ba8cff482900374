"""Running a program on tensors, with no regard to derivatives."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from ..._bridge import Program
from ._tensors import CPU, from_jax, jax_device, specs_of, to_jax, to_numpy, torch_dtype
from ._unstable import intercepting, recording

# Called before each run of a program. See `Closure.refresh`.
Hooks = tuple[Callable[[], None], ...]

_PLAIN = (Tensor, torch.nn.Parameter)
# A graph can name a program only by a number, and may run at any later time. So the
# programs in recorded graphs stay here; the others leave when their call returns.
_programs: dict[int, tuple[Program, Hooks]] = {}
_recorded: dict[tuple[Program, Hooks], int] = {}
_numbers = itertools.count()


def is_direct(tensors: Sequence[Tensor]) -> bool:
    """Whether `tensors` hold values, and nothing is watching Torch's operations."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return False
    return not intercepting()


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The device of an operation's inputs, which all share it."""
    return tensors[0].device if tensors else CPU


@functools.cache
def _is_default(device: torch.device) -> bool:
    return jax_device(device) == jax.local_devices()[0]


def execute(
    program: Program, hooks: Hooks, operands: Sequence[Any], device: torch.device
) -> list[Any]:
    """Run `program` on `device`. The operands are tensors or earlier results."""
    for hook in hooks:
        hook()
    if _is_default(device):
        return _execute(program, operands, device)
    with jax.default_device(jax_device(device)):
        return _execute(program, operands, device)


def _execute(program: Program, operands: Sequence[Any], device: torch.device) -> list:
    if device == CPU:
        views = [to_numpy(x) if isinstance(x, Tensor) else x for x in operands]
        if (kernel := program.direct(views)) is not None:
            return kernel(views)
    x64 = program.x64
    return program(*[to_jax(x, x64) if isinstance(x, Tensor) else x for x in operands])


def run(program: Program, hooks: Hooks, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run `program`, as an operator of Torch's if a tracer needs to see it."""
    if is_direct(tensors):
        return _run_directly(program, hooks, tensors)
    # Inductor's disk cache outlives this process and its numbering, so the graph must
    # itself say what the outputs look like.
    signature = " ".join(map(str, program.out_specs(specs_of(tensors))))
    number = next(_numbers)
    lasting = recording()
    if lasting:
        number = _recorded.setdefault((program, hooks), number)
    _programs[number] = program, hooks
    try:
        return _operator(list(tensors), number, signature)
    finally:
        if not lasting:
            del _programs[number]


def _run_directly(
    program: Program, hooks: Hooks, tensors: Sequence[Tensor]
) -> list[Tensor]:
    device = device_of(tensors)
    return [from_jax(y, device) for y in execute(program, hooks, tensors, device)]


@torch.library.custom_op("implicit_ad::call", mutates_args=())
def _operator(tensors: list[Tensor], number: int, signature: str) -> list[Tensor]:
    return [y.contiguous() for y in _run_directly(*_programs[number], tensors)]


@_operator.register_fake
def _(tensors: list[Tensor], number: int, signature: str) -> list[Tensor]:
    device = device_of(tensors)
    return [
        torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)
        for spec in _programs[number][0].out_specs(specs_of(tensors))
    ]
