"""Derivatives of a Torch function, for the bridge's inward primitive.

They come from plain autograd. `torch.func` would reject a function that calls
`torch.autograd.grad` itself, or uses an `autograd.Function` of the older form.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._bridge import Framework, Indices, Native, Spec
from ._tensors import describe, from_numpy, to_numpy, torch_dtype
from ._unstable import FakeTensorMode, in_default_modes, run_backward

# How Torch says that one of its own backward kernels has no derivative.
_NO_DOUBLE_BACKWARD = re.compile("derivative for .* is not implemented|double backward")


class Torch(Framework):
    """Torch, as the bridge sees it."""

    name = "Torch"

    def describe(self, leaf: Any) -> Spec | None:
        return describe(leaf)

    def run(self, fn: Native, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return in_default_modes(
            lambda: [to_numpy(y) for y in fn([from_numpy(x) for x in arrays])]
        )

    def abstract(self, fn: Native, specs: Sequence[Spec]) -> None:
        def run() -> None:
            with FakeTensorMode(allow_non_fake_inputs=True):
                fn([torch.empty(s.shape, dtype=torch_dtype(s.dtype)) for s in specs])

        in_default_modes(run)

    def watch(self, inputs: Sequence[Tensor], wrt: Indices) -> list[Tensor]:
        """`inputs`, with autograd following those numbered `wrt`."""
        return [
            x.detach().requires_grad_() if i in wrt and not x.requires_grad else x
            for i, x in enumerate(inputs)
        ]

    def pullback(
        self, fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices, again: bool
    ) -> Native:
        inputs = self.watch(inputs, wrt)
        results = fn(inputs)
        return _transpose([results[i] for i in used], [inputs[i] for i in wrt], again)

    def pushforward(
        self, fn: Native, inputs: Sequence[Any], wrt: Indices, used: Indices, again: bool
    ) -> Native:
        inputs = self.watch(inputs, wrt)
        results = fn(inputs)
        outputs, varied = [results[i] for i in used], [inputs[i] for i in wrt]
        # The backward pass is linear in the cotangents, so its own transpose, taken at
        # any of them, is the Jacobian.
        cotangents = [torch.zeros_like(y, requires_grad=True) for y in outputs]
        try:
            gradients = _transpose(outputs, varied, True)(cotangents)
        except _OnceDifferentiable:
            if again:
                raise
            return _by_rows(outputs, varied)
        transposed = _transpose(gradients, cotangents, again)

        def push(tangents: Sequence[Tensor]) -> list[Tensor]:
            try:
                return transposed(tangents)
            except RuntimeError as error:
                if again or not _NO_DOUBLE_BACKWARD.search(str(error)):
                    raise
            return _by_rows(outputs, varied)(tangents)

        return push

    def vmap(self, fn: Native, mapped: tuple[bool, ...]) -> Native:
        def batched(inputs: Sequence[Tensor]) -> list[Tensor]:
            axes = [0 if flag else None for flag in mapped]
            try:
                return torch.vmap(fn, (axes,))(list(inputs))
            except RuntimeError:
                # Branches on values, NumPy and `requires_grad_` do not vectorise. A true
                # fault recurs in the loop, with its own message.
                pass
            size = len(inputs[mapped.index(True)])
            columns = [
                x.unbind() if flag else [x] * size
                for x, flag in zip(inputs, mapped, strict=True)
            ]
            members = [fn(list(member)) for member in zip(*columns, strict=True)]
            return [torch.stack(ys) for ys in zip(*members, strict=True)]

        return batched


class _OnceDifferentiable(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"This needs a second derivative of the Torch function, but its {name} is "
            "only once differentiable. Write that backward pass in differentiable "
            "operations, without `once_differentiable`. A stiff ODE solver needs one "
            "order more than the derivative that it is asked for."
        )


def nodes(tensors: Sequence[Tensor]) -> Iterator[Any]:
    """Each node of the autograd graph behind `tensors`, once."""
    pending: list[Any] = [t.grad_fn for t in tensors]
    seen: set[Any] = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def _transpose(outputs: list[Tensor], inputs: list[Tensor], again: bool) -> Native:
    """The backward pass from `outputs` to `inputs`, differentiable if `again`."""
    live = [i for i, y in enumerate(outputs) if y.requires_grad]
    sources = [outputs[i] for i in live]
    custom = [
        node
        for node in (nodes(sources) if again else ())
        if isinstance(node, torch.autograd.function.BackwardCFunction)
    ]

    def backward(cotangents: Sequence[Tensor]) -> list[Tensor]:
        if not live:
            return [torch.zeros_like(x) for x in inputs]
        given = [cotangents[i].to(outputs[i]) for i in live]
        if custom:  # so that each backward pass can be seen to extend the graph
            given = [c if c.requires_grad else c.detach().requires_grad_() for c in given]
        hooks = [node.register_hook(_graph_check(node)) for node in custom]
        try:
            gradients = run_backward(sources, inputs, given, again)
        finally:
            for hook in hooks:
                hook.remove()
        pairs = zip(gradients, inputs, strict=True)
        return [torch.zeros_like(x) if g is None else g for g, x in pairs]

    return backward


def _graph_check(node: Any) -> Any:
    """A hook that catches a backward pass leaving the graph, which would read as zero."""
    name = node.name()
    wanted = [parent is not None for parent, _ in node.next_functions]

    def check(gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        if not any(c is not None and c.requires_grad for c in cotangents):
            return
        for gradient, flag in zip(gradients, wanted, strict=True):
            if gradient is None or not flag:
                continue
            marked = gradient.grad_fn and gradient.grad_fn.name().endswith("::Error")
            if marked or not gradient.requires_grad:
                raise _OnceDifferentiable(name)

    return check


def _by_rows(outputs: list[Tensor], inputs: list[Tensor]) -> Native:
    """Forward mode from first-order backward passes, one for each real output."""

    def rows(y: Tensor, unit: complex) -> Tensor:
        backward = _transpose([y], inputs, False)
        basis = unit * torch.eye(y.numel(), dtype=y.dtype).view(y.numel(), *y.shape)
        return torch.stack([_ravel(backward([e])) for e in basis]).conj()

    jacobians = [(rows(y, 1), rows(y, 1j) if y.is_complex() else None) for y in outputs]

    def push(tangents: Sequence[Tensor]) -> list[Tensor]:
        pushed = []
        for y, (real, imaginary) in zip(outputs, jacobians, strict=True):
            tangent = _ravel(tangents).to(real)
            value = (real @ tangent).real
            if imaginary is not None:
                value = value + 1j * (imaginary @ tangent).real
            pushed.append(value.reshape(y.shape).to(y.dtype))
        return pushed

    return push


def _ravel(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.reshape(-1).cpu() for t in tensors])
