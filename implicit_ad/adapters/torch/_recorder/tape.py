"""Following one call's tensors through views, writes and Torch's autograd."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensors import describe, is_inexact, is_plain
from .._unstable import IS_ALL_TRUE, TO_COPY, above_autograd, users_function
from .graph import Call, Extract, Source, Use, extract
from .record import Unrecordable, leaves, nested
from .sparse import PRODUCT, Product, as_product, is_sparse
from .traits import traits
from .work import Workload

_DETACH = torch.ops.aten.detach.default
_MASKED = torch.ops.aten.native_dropout_backward.default
_NOT = torch.ops.aten.logical_not.default
_CARRIERS = {"clone", "_to_copy", "mul", "neg"}
_INDEXING = {"index", "index_put", "_index_put_impl"}


@dataclasses.dataclass(eq=False, slots=True)
class _Memory:
    """What a tensor and its views share.

    Attributes:
        live: Whether it depends on the function's arguments.
        foreign: Whether it was there before the call.
        version: How often it has been written.
        sources: The program's inputs that lie in it.
        fixed: Whether a write to it must be refused.
    """

    live: bool
    foreign: bool = False
    version: int = 0
    sources: list[Source] = dataclasses.field(default_factory=list)
    fixed: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class _Entry:
    """A tensor: either result `position` of `view` of `parent`, or a memory's owner.

    Attributes:
        use: Its value, as of `version`. It is made when a live operation first needs it.
        untracked: Whether it was made where autograd was off.
        carries: Whether a derivative reaches it for certain. Torch makes some copies
            below autograd, as of a lazy conjugate, and they do not show that.
    """

    tensor: Tensor
    memory: _Memory
    use: Use | None = None
    version: int = 0
    untracked: bool = False
    parent: "_Entry | None" = None
    view: Call | None = None
    position: int = 0
    carries: bool = False

    def is_source(self) -> bool:
        """Whether the program must be given it, and cannot take it as a view, because
        autograd keeps a history of its own for it. Factories return such aliases."""
        if self.memory.live:
            return False
        return self.view is None or self.is_alias() or self.has_own_backward()

    def has_own_backward(self) -> bool:
        """Whether an `autograd.Function` made it, in Python or in C++."""
        node = self.tensor.grad_fn
        unseen = node is not None and self.untracked and not self.memory.version
        return unseen or isinstance(node, torch.autograd.function.BackwardCFunction)

    def is_alias(self) -> bool:
        return self.view is not None and self.view.op is _DETACH

    def is_followed(self) -> bool:
        """Whether autograd follows it, or anything that it is a view of."""
        return self.tensor.requires_grad or bool(
            self.parent and self.parent.is_followed()
        )


class Tape:
    """Runs a call's operations, and notes those that depend on `inputs`.

    The inputs require gradients, so that autograd itself shows where a derivative
    passes. That is how `detach` and `no_grad` keep their meaning.

    If it `assumes`, Python may read a boolean. The record then holds the branch that was
    taken, with the condition that the boolean has the same value.

    Attributes:
        foreign: The tensors from outside that the call has read.
        counted: Those that it has only added a number to, each with that number. The
            addition is not made.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        work: Workload | None = None,
        assumes: bool = False,
    ) -> None:
        self.inputs = inputs
        self.foreign: list[Tensor] = []
        self.counted: list[tuple[Tensor, float]] = []
        self._work, self._assumes = work, assumes
        self._inputs = [Source(tensor) for tensor in inputs]
        self._calls: list[Call] = []
        self._conditions: list[Use] = []
        # An entry holds its tensor, which keeps the id from passing to another.
        self._entries = {
            id(x.tensor): _Entry(x.tensor, _Memory(True), Use(x)) for x in self._inputs
        }
        self._arguments = [entry.memory for entry in self._entries.values()]

    def stand_in(self, tensor: Tensor, original: Tensor) -> None:
        """Have the program read `original` wherever the call reads `tensor`."""
        self.foreign.append(original)
        use = Use(Source(tensor, original))
        self._entries[id(tensor)] = _Entry(tensor, _Memory(True, True), use)

    def is_live(self, tensor: Tensor) -> bool:
        return id(tensor) in self._entries and self._entries[id(tensor)].memory.live

    def has_changed_inputs(self) -> bool:
        return any(memory.version for memory in self._arguments)

    def applied_function(self) -> str | None:
        """The name of a user's `autograd.Function` that the call has applied."""
        made = (x for x in self._entries.values() if x.parent or not x.memory.foreign)
        return next(filter(None, (users_function(x.tensor) for x in made)), None)

    def may_assume(self, tensor: Tensor) -> bool:
        return self._assumes and tensor.dtype is torch.bool

    def forbid_writes(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._entry(tensor).memory.fixed = True

    def finish(self, outputs: Sequence[Tensor]) -> Extract:
        uses = [self._use(y) for y in outputs]
        for counter, _ in self.counted:
            if any(is_plain(x) and _share_memory(x, counter) for x in self.foreign):
                raise Unrecordable("reads a tensor in which it counts its calls")
        return extract(self._inputs, self._calls, uses, self._conditions)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of one operation."""
        name, known, views, _, shape_only, _, writes, _ = traits(op)
        if name == "lift_fresh":  # `torch.tensor` has just made its argument
            self._own(args[0])
            return op(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0].is_meta:
            return op(*args, **kwargs)  # forward mode finds the shape of a zero so
        if name == "add" and writes and not kwargs and self._is_count(*args):
            self.counted.append(args)
            return args[0]
        entries = self._among((*args, *kwargs.values()))
        live = not shape_only and any(e.memory.live for e in entries)
        if name == "_local_scalar_dense" and live:
            return self._assumed(op, args[0])
        if live and name == "native_dropout":
            return self._drop(op, *args)
        if live and (product := as_product(name, args)):
            return self._sparse(op, product, args, kwargs)
        if views and not (live or writes) and is_sparse(args[0]):
            return op(*args, **kwargs)  # which then counts as from outside
        if name == "to":  # a view or a copy, which forward mode leaves undecided
            return self._converted(op, args, kwargs)
        if (live or views) and not known:
            raise Unrecordable(f"uses the operation {op}, which has no translation")
        if views:
            return self._view(op, args, kwargs, bool(writes))
        if name == "native_batch_norm" and args[5] and args[3] is not None:
            writes = ((3, "running_mean"), (4, "running_var"))  # its schema omits them
        targets = self._among(
            [args[i] if i < len(args) else kwargs[k] for i, k in writes]
        )
        for target in targets:
            self._before_writing(target, op)
        if live:
            if self._work is not None:
                self._work.add(name, args)
            return self._compute(op, args, kwargs, targets)
        result = op(*args, **kwargs)
        for tensor in _results(result):
            if isinstance(tensor, Tensor) and id(tensor) not in self._entries:
                self._own(tensor)
        return result

    def _assumed(self, op: Any, flag: Tensor) -> bool:
        if not self.may_assume(flag):
            raise Unrecordable("reads a tensor's value in Python, as `if` or `item` does")
        value = op(flag)
        self.run(IS_ALL_TRUE, (flag if value else self.run(_NOT, (flag,), {}),), {})
        return value

    def _is_count(self, tensor: Tensor, step: Any, *alpha: Any) -> bool:
        """Whether `tensor += step` may be how the function counts its calls."""
        unread = id(tensor) not in self._entries and not tensor.requires_grad
        whole = type(step) in (int, float) and float(step).is_integer() and not alpha
        return unread and whole and is_plain(tensor) and tensor.numel() == 1

    def _compute(
        self, op: Any, args: Any, kwargs: dict[str, Any], targets: list[_Entry]
    ) -> Any:
        if targets and (len(targets) > 1 or targets[0].tensor is not args[0]):
            raise Unrecordable(f"has {op} write to a tensor other than its first")
        use = lambda x: self._use(x) if isinstance(x, Tensor) else x
        given = args
        if traits(op).name in _INDEXING:
            given = (args[0], self._without_masks(args[1]), *args[2:])
        named = {key: nested(use, x) for key, x in kwargs.items()}
        call = Call(op, nested(use, given), named, ())
        if targets:
            self._before_changing_value(targets[0], op)
        result = op(*args, **kwargs)
        call.specs = _specs(result, op)
        self._calls.append(call)
        if targets:
            self._write(targets[0], Use(call))
        elif traits(op).name == "_is_all_true" and result:  # a check that has passed
            self._conditions.append(Use(call))
            self._own(result)
        else:
            self._made(call, result)
        return result

    def _made(self, call: Call, result: Any) -> None:
        """Note the new tensors that a call has returned."""
        untracked = not torch.is_grad_enabled()
        carries = traits(call.op).name in _CARRIERS and any(x.flows for x in call.uses())
        for i, tensor in enumerate(_results(result)):
            if tensor is not None:
                entry = _Entry(tensor, _Memory(True), Use(call, i), 0, untracked)
                entry.carries = carries and is_inexact(tensor)
                self._entries[id(tensor)] = entry

    def _sparse(
        self, op: Any, product: Product, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self._own(product.places)
        self._own(product.entries)
        uses = tuple(self._use(x) if isinstance(x, Tensor) else x for x in product)
        result = op(*args, **kwargs)
        self._calls.append(call := Call(PRODUCT, uses, kwargs, _specs(result, op)))
        self._made(call, result)
        return result

    def _converted(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        result = op(*args, **kwargs)
        if result is args[0] or result.is_meta:
            return result
        return self.run(
            TO_COPY, args[:1], {"dtype": result.dtype, "device": result.device}
        )

    def _drop(self, op: Any, x: Tensor, p: float, train: bool | None) -> Any:
        """CUDA draws dropout's mask and applies it in one kernel. The draw stays with
        Torch, and the record holds the product, which is also the backward kernel."""
        y, mask = op(x, p, train)
        self._own(mask)
        scale = 1.0 if train is False or p == 1 else 1 / (1 - p)
        call = Call(_MASKED, (self._use(x), self._use(mask), scale), {}, _specs(y, op))
        self._calls.append(call)
        self._made(call, y)
        return y, mask

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any], in_place: bool) -> Any:
        parent = self._entry(args[0])
        if in_place:  # such as `squeeze_`: the tensor becomes a view of what it was
            if not parent.memory.live:
                self._before_writing(parent, op)
                if parent.is_source():
                    return op(*args, **kwargs)
            parent.use = self._read(parent)
        _check_backward(parent)
        result = op(*args, **kwargs)
        view = Call(op, nested(lambda x: x, args[1:]), kwargs, _specs(result, op))
        # Autograd makes a detached alias of each tensor that it saves, in any mode.
        untracked = parent.untracked if op is _DETACH else not torch.is_grad_enabled()
        for i, tensor in enumerate(_results(result)):
            entry = _Entry(tensor, parent.memory, None, 0, untracked, parent, view, i)
            entry.carries = op is not _DETACH and _flows(parent) and is_inexact(tensor)
            self._entries[id(tensor)] = entry
        return result

    def _own(self, tensor: Tensor) -> None:
        self._entries[id(tensor)] = _Entry(tensor, _Memory(False))

    def _entry(self, tensor: Tensor) -> _Entry:
        if id(tensor) not in self._entries:
            self.foreign.append(tensor)
            self._entries[id(tensor)] = _Entry(tensor, _Memory(False, True))
        return self._entries[id(tensor)]

    def _among(self, arguments: Sequence[Any]) -> list[_Entry]:
        return [self._entry(x) for x in leaves(arguments) if isinstance(x, Tensor)]

    def _use(self, tensor: Tensor) -> Use:
        entry = self._entry(tensor)
        _check_backward(entry)
        value = self._read(entry)
        return Use(value.node, value.position, _flows(entry))

    def _read(self, entry: _Entry) -> Use:
        """An entry's present value. A view's is taken again after a write."""
        if entry.use is not None and entry.version == entry.memory.version:
            return entry.use
        if entry.is_source():
            if not is_plain(entry.tensor):
                raise Unrecordable(
                    "reads a sparse, nested, quantised or subclassed tensor"
                )
            entry.memory.sources.append(Source(entry.tensor))
            entry.use = Use(entry.memory.sources[-1])
        else:
            entry.use = Use(self._through_view(entry), entry.position)
        entry.version = entry.memory.version
        return entry.use

    def _through_view(self, entry: _Entry, written: Use | None = None) -> Call:
        parent, view = entry.parent, entry.view
        assert parent is not None and view is not None
        value = self._read(parent)
        whole = Use(value.node, value.position, not _is_new_leaf(parent))
        call = Call(view.op, (whole, *view.args), view.kwargs, view.specs, written)
        call.position = entry.position if written else 0
        self._calls.append(call)
        return call

    def _write(self, entry: _Entry, value: Use) -> None:
        if entry.parent is not None:
            whole = value if entry.is_alias() else Use(self._through_view(entry, value))
            return self._write(entry.parent, whole)
        entry.memory.live = True
        entry.memory.version += 1
        entry.use, entry.version = value, entry.memory.version

    def _before_writing(self, entry: _Entry, op: Any) -> None:
        if entry.memory.foreign:
            raise Unrecordable(f"changes a tensor that it did not create, with {op}")
        if entry.memory.fixed:
            raise Unrecordable(f"indexes a tensor by a value and changes it, with {op}")
        if not entry.memory.live:
            _copy_sources(entry.memory)
            entry.memory.version += 1

    def _before_changing_value(self, entry: _Entry, op: Any) -> None:
        if entry.is_followed() and not _flows(entry):
            raise Unrecordable(f"changes a tensor unseen by autograd, with {op}")
        _copy_sources(entry.memory)

    def _without_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Indices with positions for each mask that is fixed for the whole call."""
        found: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype is not torch.bool or self.is_live(index):
                found.append(index)
                continue
            for positions in index.nonzero(as_tuple=True):
                self._own(positions)
                found.append(positions)
        return found


def _check_backward(entry: _Entry) -> None:
    if entry.memory.live and entry.has_own_backward():
        name = type(entry.tensor.grad_fn).__name__
        raise Unrecordable(f"uses an autograd.Function with its own backward, {name}")


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _copy_sources(memory: _Memory) -> None:
    """Before a write, give the program copies of what it has read."""
    while memory.sources:
        source = memory.sources.pop()
        with above_autograd():
            source.tensor = source.tensor.clone()


def _is_new_leaf(entry: _Entry) -> bool:
    """Whether autograd stops here, as after `detach().requires_grad_()`."""
    given = entry.memory.foreign and entry.parent is None
    return not given and entry.tensor.requires_grad and entry.tensor.grad_fn is None


def _flows(entry: _Entry) -> bool:
    followed = entry.tensor.requires_grad or entry.carries
    return torch.is_grad_enabled() and followed and not _is_new_leaf(entry)


def _results(result: Any) -> Sequence[Any]:
    if isinstance(result, tuple | list):
        return result
    return () if result is None else (result,)


def _specs(result: Any, op: Any) -> tuple[Any, ...]:
    results = _results(result)
    if not all(x is None or (isinstance(x, Tensor) and is_plain(x)) for x in results):
        raise Unrecordable(f"gets something other than a dense tensor from {op}")
    return tuple(map(describe, results))
