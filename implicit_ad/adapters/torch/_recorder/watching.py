"""Running a function on a tape, and refusing what the tape would not see."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from .._effects import is_reparametrisation
from .._random import Draw, default_generators
from .._unstable import (
    SET_GRAD_MODE,
    DispatchMode,
    hooks_of,
    is_checkpoints_marker,
    without_torch_function,
)
from .record import Unrecordable, is_users, leaves
from .scalars import without_reading
from .tape import Tape
from .traits import traits
from .transcript import Scribe

_SCALARS = "item __bool__ __float__ __int__ __index__ __complex__"
_SCALAR_READS = {getattr(Tensor, x) for x in _SCALARS.split()}
_READS = "numpy tolist data_ptr storage untyped_storage apply_ map_ map2_ "
_READS += f"__array__ __dlpack__ {_SCALARS}"
_HOOKS = "register_hook register_post_accumulate_grad_hook retain_grad backward detach_"
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
# They tell how a tensor was made, and a solver makes each of its states in its own way.
_ORIGIN = "is_leaf grad retains_grad output_nr _base _version"
_ORIGINS = {getattr(Tensor, x).__get__: x for x in _ORIGIN.split()}
_UNSEEN = {
    **{getattr(Tensor, x): f"reads a tensor's value, with `{x}`" for x in _READS.split()},
    **{getattr(Tensor, x): f"calls `{x}` on a tensor" for x in _HOOKS.split()},
    torch.autograd.backward: "calls `backward`",
    _GRAD_FN: "reads a tensor's `grad_fn`",
    Tensor.data.__set__: "assigns to a tensor's `data`",  # type: ignore[attr-defined]
}
# They read the tensors in a list as Python numbers, with the dispatcher switched off.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class _Running(threading.local):
    watch: "Watch | None" = None


_running = _Running()


class Watch:
    """While `active`, operations run on `tape`.

    Attributes:
        scribe: Keeps the call's transcript.
        draw: The random generators that the call used, as they were before.
        reads_requires_grad: Whether the user's code asked that of a live tensor.
        switches_grad_mode: Whether any code set that mode.
    """

    def __init__(self, tape: Tape, generators: Sequence[Generator] = ()) -> None:
        self.tape = tape
        self.scribe = Scribe(tape.inputs)
        self.draw = Draw([])
        self.reads_requires_grad = self.switches_grad_mode = False
        # By its first draw, the call may have seeded `generators`, as inside `fork_rng`.
        self._before = Draw(generators)
        self._refusal: str | None = None

    def note_draw(self, generators: list[Generator]) -> None:
        self.draw.extend(self._before)
        self.draw.include(generators)

    def refuse(self, reason: str) -> Unrecordable:
        """An error to raise. It is raised again at the end, in case it is caught."""
        self._refusal = self._refusal or reason
        return Unrecordable(reason)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _running.watch = _running.watch, self
        try:
            with refusing_hooks(self.refuse), _Functions(self), _Operations(self):
                yield
        except Unrecordable:
            raise
        except Exception:
            if self._refusal is None:
                raise
        finally:
            _running.watch = outer
        if self._refusal is not None:
            raise Unrecordable(self._refusal)


def refusing_hooks(refuse: Callable[[str], BaseException]) -> RemovableHandle:
    """A context in which this thread's call of a module with hooks raises."""
    thread = threading.get_ident()

    def before_module(module: torch.nn.Module, _: Any) -> None:
        hooks = hooks_of(module) if threading.get_ident() == thread else []
        # Each thread that is recording has a hook like this one.
        ours = lambda hook: getattr(hook, "__module__", None) == __name__
        if not all(is_reparametrisation(hook) or ours(hook) for hook in hooks):
            raise refuse(f"calls a {type(module).__name__} that has hooks")

    return torch.nn.modules.module.register_module_forward_pre_hook(before_module)


def refuse_nesting() -> None:
    """A recording hides its operations from any that is under way around it."""
    if _running.watch is not None:
        raise _running.watch.refuse("holds another solve")


class _Functions(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _UNSEEN and not self._is_harmless(func, *args[:1]):
            raise self._watch.refuse(_UNSEEN[func])
        if func == _REQUIRES_GRAD and self._watch.tape.is_live(args[0]):
            self._watch.reads_requires_grad |= _is_asked_by_user()
        if func in _ORIGINS and self._watch.tape.is_live(args[0]) and _is_asked_by_user():
            raise self._watch.refuse(f"reads a tensor's `{_ORIGINS[func]}`")
        self._watch.switches_grad_mode |= func is SET_GRAD_MODE
        if func in _FROM_LISTS:
            given = (*args, *(kwargs or {}).values())
            listed = leaves([x for x in given if isinstance(x, tuple | list)])
            if any(isinstance(x, Tensor) for x in listed):
                raise self._watch.refuse(f"reads tensors' values, with `{func.__name__}`")
        run = lambda: without_reading(self._watch.tape, func, args, kwargs or {})
        return self._watch.scribe.call(run, func, args, kwargs or {})

    def _is_harmless(self, func: Any, tensor: Any = None) -> bool:
        if func in _SCALAR_READS:  # of what stays the same until the next recording
            tape = self._watch.tape
            return not tape.is_live(tensor) or tape.may_assume(tensor)
        return func == _GRAD_FN and is_checkpoints_marker(tensor)


def _is_asked_by_user() -> bool:
    """Whether the user's own code made the call that the modes are handling."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:
        frame = frame.f_back
    return is_users(frame)


class _Operations(DispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        watch, kwargs = self._watch, kwargs or {}
        with without_torch_function():
            if traits(func).random:
                self._note_generators(leaves((*args, *kwargs.values())))
            try:
                result = watch.tape.run(func, args, kwargs)
            except Unrecordable as error:
                raise watch.refuse(str(error)) from None
        watch.scribe.operation(result)
        return result

    def _note_generators(self, given: list[Any]) -> None:
        devices = [x.device if isinstance(x, Tensor) else x for x in given]
        found = [torch.default_generator, *(x for x in given if isinstance(x, Generator))]
        for device in devices:
            found += (
                default_generators(device) if isinstance(device, torch.device) else []
            )
        self._watch.note_draw(found)
