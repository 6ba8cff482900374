"""A program as a node of Torch's autograd, in every mode and to every order.

Each rule applies a derived program through `apply`, so it is differentiable in turn.
"""

import dataclasses
import operator
from collections.abc import Sequence
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from ..._bridge import Indices, Linearized, Program, Spec, linearize
from ..._compile.trees import replace
from . import _unstable
from ._kernel import Hooks, device_of, execute, is_direct, run
from ._tensors import LARGE, from_jax, is_inexact, specs_of

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


@dataclasses.dataclass(slots=True)
class Operation:
    """A program, and perhaps a cheaper way to its values.

    Attributes:
        program: The function. All derivatives are its derivatives.
        hooks: What to call before this or any derived program runs.
        kernel: Computes the same values. It takes `n_read` residuals after the
            function's inputs, and returns any new ones after its `n_outputs` outputs.
        passes: Turns those new residuals into the gradients of the inputs `wrt`.
    """

    program: Program
    hooks: Hooks = ()
    kernel: Program | None = None
    n_read: int = 0
    n_outputs: int | None = None
    passes: Linearized | None = None
    wrt: Indices = ()


def apply(
    program: Program,
    hooks: Hooks,
    tensors: Sequence[Tensor],
    specs: tuple[Spec, ...] | None = None,
) -> Sequence[Tensor]:
    """Run `program` as one differentiable operation. Known `specs` save a look."""
    wrt: Indices = ()
    if torch.is_grad_enabled():
        wrt = tuple(compress(range(len(tensors)), map(_REQUIRES_GRAD, tensors)))
    plain = _is_plain(tensors)
    if plain and not wrt:
        return run(program, hooks, tensors)
    passes = linearize(program, specs or specs_of(tensors), wrt) if wrt else None
    if passes is None:
        return _apply_anywhere(Operation(program, hooks), tensors)
    n = passes.n_outputs
    operation = Operation(program, hooks, passes.forward, 0, n, passes, wrt)
    if plain:
        return _apply_eager(operation, *tensors)
    return _apply_anywhere(operation, tensors)[:n]


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether reverse mode is all that can be going on."""
    if _unstable.transforming() or _unstable.in_forward_mode():
        return False
    for tensor in tensors:
        if _unstable.is_legacy_batched(tensor) or _unstable.is_wrapped(tensor):
            return False
    return is_direct(tensors)


def _apply_anywhere(operation: Operation, tensors: Sequence[Tensor]) -> list[Tensor]:
    level = max(map(_unstable.legacy_level, tensors), default=0)
    if level == 0:
        return list(_General.apply(operation, *tensors))
    batches = [_unstable.legacy_unbatch(tensor, level) for tensor in tensors]
    axes = tuple(None if batch is None else 0 for batch in batches)
    inputs = [t if b is None else b for t, b in zip(tensors, batches, strict=True)]
    return [_unstable.legacy_batch(y, level) for y in _map(operation, axes, inputs)]


def _map(
    operation: Operation, axes: tuple[int | None, ...], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    n = len(axes) - operation.n_read
    program = operation.program.vmap(axes[:n])
    if operation.kernel is None:
        return apply(program, operation.hooks, tensors)
    mapped = Operation(
        program,
        operation.hooks,
        operation.kernel.vmap(axes),
        operation.n_read,
        operation.n_outputs,
    )
    return _apply_anywhere(mapped, tensors)


def _spread(size: int, where: Sequence[int], values: Sequence[Any]) -> tuple[Any, ...]:
    if len(where) == size:
        return tuple(values)
    return tuple(replace([None] * size, where, values))


def _pull_back(
    operation: Operation,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    residuals: Sequence[Any],
    cotangents: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """The backward rule. A residual is a tensor or a JAX array."""
    program, hooks, passes = operation.program, operation.hooks, operation.passes
    wrt = tuple(compress(range(len(inputs)), needed))
    used = tuple([i for i, ct in enumerate(cotangents) if ct is not None])
    given: list[Any] = [*map(cotangents.__getitem__, used)]
    device = device_of(inputs)
    if not used or not wrt:
        return (None,) * len(needed)
    if passes is None or wrt != operation.wrt:
        gradients = apply(program.vjp(wrt, used), hooks, [*inputs, *given])
    elif not torch.is_grad_enabled() and _is_plain(given):
        operands = [*map(inputs.__getitem__, passes.kept), *residuals, *given]
        arrays = execute(passes.backward(used), hooks, operands, device)
        gradients = [*map(from_jax, arrays, repeat(device))]
    else:
        kernel = _from_residuals(passes, len(inputs), used)
        saved = [x if isinstance(x, Tensor) else from_jax(x, device) for x in residuals]
        backward = Operation(program.vjp(wrt, used), hooks, kernel, len(saved))
        gradients = _apply_anywhere(backward, [*inputs, *given, *saved])
    return _spread(len(needed), wrt, gradients)


def _from_residuals(passes: Linearized, n: int, used: Indices) -> Program:
    """The backward pass, taking `(*inputs, *cotangents, *residuals)`."""
    backward, kept, end = passes.backward(used).fn, passes.kept, n + len(used)
    return passes.forward.derive(
        ("from residuals", used),
        lambda *xs: backward(*[xs[i] for i in kept], *xs[end:], *xs[n:end]),
    )


class _Eager(torch.autograd.Function):
    """Reverse mode on plain tensors. It is the common case, and has least overhead."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *tensors: Tensor) -> tuple[Tensor, ...]:
        passes = operation.passes
        assert passes is not None
        device, n = device_of(tensors), passes.n_outputs
        arrays = execute(passes.forward, operation.hooks, tensors, device)
        # Under checkpointing or offloading, large residuals become saved tensors for
        # those to manage. No other is worth converting.
        kept, large = arrays[n:], []
        if kept and _unstable.has_saved_tensor_hooks():
            for i, size in enumerate(passes.residual_bytes):
                if size >= LARGE:
                    large.append(from_jax(kept[i], device))
                    kept[i] = None
        ctx.state = operation, kept
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *large)
        return tuple(map(from_jax, arrays[:n], repeat(device)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        operation, kept = ctx.state
        if not _unstable.keeps_graph():
            ctx.state = None
        n = len(needed)
        if len(saved) > n:
            large = iter(saved[n:])
            kept = [next(large) if array is None else array for array in kept]
        return None, *_pull_back(operation, needed, saved[:n], kept, cotangents)


_apply_eager = _unstable.untransformed_apply(_Eager)


class _General(torch.autograd.Function):
    """The form that `torch.func`, forward mode and tracers need."""

    @staticmethod
    def forward(operation: Operation, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run(operation.kernel or operation.program, operation.hooks, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        operation, *tensors = inputs
        outputs = output[: operation.n_outputs]
        residuals = output[len(outputs) :]
        ctx.operation, ctx.n_results = operation, len(output)
        ctx.n_inputs = len(tensors) - operation.n_read
        ctx.inexact = [i for i, y in enumerate(outputs) if is_inexact(y)]
        ctx.set_materialize_grads(False)
        exact = [y for y in outputs if not is_inexact(y)]
        ctx.mark_non_differentiable(*exact, *residuals)
        # `torch.func` expects the same tensors to be saved for both modes.
        ctx.save_for_backward(*tensors[: ctx.n_inputs], *residuals)
        ctx.save_for_forward(*tensors[: ctx.n_inputs], *residuals)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, n = ctx.saved_tensors, ctx.n_inputs
        given = _spread(ctx.n_results, ctx.inexact, [cotangents[i] for i in ctx.inexact])
        needed = ctx.needs_input_grad[1:]
        return None, *_pull_back(ctx.operation, needed, saved[:n], saved[n:], given)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, operation = ctx.saved_tensors[: ctx.n_inputs], ctx.operation
        given = {
            i: tangent.to(x.dtype)
            for i, (x, tangent) in enumerate(zip(inputs, tangents, strict=False))
            if tangent is not None and is_inexact(x)
        }
        program = operation.program.jvp(tuple(given))
        pushed = apply(program, operation.hooks, [*inputs, *given.values()])
        return _spread(ctx.n_results, ctx.inexact, pushed)

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, operation: Operation, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        return tuple(_map(operation, tuple(in_dims[1:]), tensors)), 0
