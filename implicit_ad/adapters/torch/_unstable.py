"""Every use of a private or unstable part of Torch."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _autograd, _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensorMode", "pytree"]

_TRACERS = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

# Whether Dynamo can take any object as a constant, which a call in its graph needs.
GRAPHS_HOLD_OBJECTS = torch.__version__ >= "2.13"
# What `Tensor.to` runs when it must copy.
TO_COPY = torch.ops.aten._to_copy.default
# What Torch's own checks of values end in.
IS_ALL_TRUE = torch.ops.aten._is_all_true.default
# What a function mode sees of `no_grad`, `enable_grad` and `set_grad_enabled`.
SET_GRAD_MODE = torch._C._set_grad_enabled
# Whether a `torch.func` transform is running.
transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
# Whether a tensor belongs to a `torch.func` transform.
is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
# Whether a tensor is batched by the older vmap, which `is_grads_batched`, `gradcheck`
# and `torch.autograd.functional` use, and which ignores a function's `vmap` rule.
is_legacy_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor
# During a backward pass, whether it has `retain_graph=True`.
keeps_graph: Callable[[], bool] = _autograd._get_current_graph_task_keep_graph
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
in_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
without_torch_function = torch._C.DisableTorchFunction
without_dispatch_modes = _disable_current_modes
# As that, but quicker, for a block in which every tensor is plain.
below_dispatch_modes = torch._C._DisableTorchDispatch


class DispatchMode(TorchDispatchMode):
    """A mode that sees ATen's operations, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else its first operation imports Dynamo, which takes seconds


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Inside a dispatch mode, have autograd follow the operations of this block."""
    reentrant = torch.overrides.enable_reentrant_dispatch()
    with reentrant, _disable_current_modes(), torch.enable_grad():
        yield


def is_torchs_own(func: Any) -> bool:
    """Whether what a function mode has been given runs none of the user's code."""
    if isinstance(func, types.FunctionType):
        return func.__globals__["__name__"].partition(".")[0] == "torch"
    return not isinstance(func, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """The hooks that a call of `module` runs."""
    everywhere = torch.nn.modules.module
    found = forward_pre_hooks(module)
    found += list(everywhere._global_forward_pre_hooks.values())
    for kind in ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks"):
        found += getattr(module, kind).values()
        found += getattr(everywhere, f"_global{kind}").values()
    return found


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def members_of(module: torch.nn.Module) -> tuple[Any, Any, Any]:
    """The mappings in which `module` keeps its parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def keeps_statistics(module: torch.nn.Module) -> bool:
    """Whether it is a batch or an instance normalisation."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def batching() -> bool:
    """Whether `torch.vmap` is running, so that Python cannot read a tensor's value."""
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


def is_checkpoints_marker(tensor: Tensor) -> bool:
    """Whether it is the empty tensor whose `grad_fn` Torch 2.11's `checkpoint` reads."""
    node = tensor.grad_fn
    return not tensor.numel() and (
        node is None or node.name() == "_NoopSaveInputsBackward"
    )


def users_function(tensor: Tensor) -> str | None:
    """The name of the `autograd.Function` that made it, unless Torch's or ours."""
    function = getattr(tensor.grad_fn, "_forward_cls", None)
    if function is None or function.__module__.split(".")[0] in ("torch", "implicit_ad"):
        return None
    return function.__name__


def nonstrict_trace(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Have Dynamo call `fn` on fake tensors, and not read its bytecode."""
    return torch._dynamo.nonstrict_trace(fn)


def untransformed_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its checks for `torch.func`, which cost microseconds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def run_backward(
    outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor], graph: bool
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` on a retained graph, without its slow checks of arguments."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(cotangents), True, graph, tuple(inputs), True, False
    )


def in_forward_mode() -> bool:
    """Whether dual tensors may exist."""
    return forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    """Whether `tensor` is dual, even where forward mode is switched off."""
    with forward_ad._set_fwd_grad_enabled(True):
        return forward_ad.unpack_dual(tensor).tangent is not None


def default_device() -> torch.device | None:
    """The default device, if a function mode may have changed it on this thread."""
    return torch.get_default_device() if in_function_mode() else None


def intercepting() -> bool:
    """Whether a dispatch mode, such as a tracer, expects to see every operation."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def recording() -> bool:
    """Whether operations are going into a graph that will run later."""
    modes = (torch._C._get_dispatch_mode(key) for key in _TRACERS)
    return any(mode is not None for mode in modes) or torch.jit.is_tracing()


def version(tensor: Tensor) -> int:
    """A count of the changes made to `tensor` in place."""
    return 0 if tensor.is_inference() else tensor._version


def unwrap(tensor: Tensor) -> Tensor:
    """The value under `torch.func`'s wrappers; of a batch, its first member."""
    if not is_wrapped(tensor):
        return tensor
    inner = unwrap(_functorch.get_unwrapped(tensor))
    if _functorch.is_batchedtensor(tensor):
        return inner.select(_functorch.maybe_get_bdim(tensor), 0)
    return inner


def legacy_unbatch(tensor: Tensor, level: int) -> Tensor | None:
    """`tensor` with the batch of `level` as its first axis, if it has that batch."""
    if not is_legacy_batched(tensor):
        return None
    # A tensor without the level is expanded to the size given, here zero.
    result = torch._remove_batch_dim(tensor, level, 0, 0)
    return result if result.shape[0] else None


def legacy_level(tensor: Tensor) -> int:
    """The innermost level at which the older vmap batches `tensor`, or zero."""
    level = 0
    while is_legacy_batched(tensor):
        level += 1
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return level


def legacy_batch(tensor: Tensor, level: int) -> Tensor:
    """The inverse of `legacy_unbatch`."""
    return torch._add_batch_dim(tensor, 0, level)


def has_saved_tensor_hooks() -> bool:
    """Whether autograd hands the tensors that it saves to a hook."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[None]:
    """A context in which autograd saves tensors as they are."""
    hooked = has_saved_tensor_hooks()
    return _popping_saved_tensor_hooks() if hooked else contextlib.nullcontext()


@contextlib.contextmanager
def _popping_saved_tensor_hooks() -> Iterator[None]:
    hooks = []
    while (pair := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(pair)
        _autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            _autograd._push_saved_tensors_default_hooks(*pair)


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    depth = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def in_default_modes(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` as a new thread would, whatever modes this thread is in.

    XLA runs a callback now on the caller's thread and now on one of its own, and the
    result must not depend on which. Backward passes stay on this thread, since a
    device's autograd thread may be the one waiting for the callback.
    """
    unusual: list[Any] = [without_saved_tensor_hooks]
    if torch._C._len_torch_function_stack():
        unusual.append(_without_function_modes)
    if transforming():
        unusual.append(temporarily_clear_interpreter_stack)
    if torch._C._len_torch_dispatch_stack():
        unusual.append(_disable_current_modes)
    if torch.is_inference_mode_enabled():
        unusual.append(lambda: torch.inference_mode(False))
    if any_autocast():
        unusual.append(torch._C._DisableAutocast)
    grad, threads = torch.is_grad_enabled(), torch._C._is_multithreading_enabled()
    try:
        with contextlib.ExitStack() as stack:
            for mode in unusual:
                stack.enter_context(mode())
            torch._C._set_grad_enabled(True)
            torch._C._set_multithreading_enabled(False)
            return fn(*args)
    finally:
        torch._C._set_grad_enabled(grad)
        torch._C._set_multithreading_enabled(threads)


def draws_random_numbers(fn: Callable[[], Any]) -> bool:
    """Whether `fn()` runs an operation that can use a random generator."""
    seen = []

    class Watch(DispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(torch.Tag.nondeterministic_seeded in func.tags)
            return func(*args, **(kwargs or {}))

    with Watch():
        fn()
    return any(seen)


def decomposition_of(op: Any) -> Callable[..., Any]:
    """Torch's own function that computes `op` from simpler operations."""
    return torch._decomp.decomposition_table[op]


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` would also reset every flag that it is not given."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)
