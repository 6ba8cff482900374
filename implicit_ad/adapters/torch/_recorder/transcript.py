"""The calls that a function makes to Torch, which show whether a recording still holds.

The tape sees each ATen operation, and that is most of a small solve's time. But the
operations follow from the Torch functions called, their Python arguments, and their
tensors' shapes, types and layouts. So a call with an earlier one's transcript has its
record. The function's Python still runs, and whatever it reads still takes effect.

A call has a transcript only while that argument holds. It has none once an operation runs
outside of any Torch function, as in TorchScript, or may depend on a value or a mode.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ...._bridge import Outline
from .._tensors import is_inexact, is_plain
from .._unstable import (
    DispatchMode,
    any_autocast,
    below_dispatch_modes,
    is_torchs_own,
    transforming,
)
from .graph import Extract

_AS_THEY_ARE: set[type] = {type(None), type(...), int, str, torch.dtype, torch.device}
_AS_THEY_ARE |= {torch.layout, torch.memory_format}
_SEQUENCES = (tuple, list, torch.Size)


class Diverged(BaseException):
    """A call is not an earlier one. The function's `except Exception` lets it pass."""


class Transcript:
    """The lines of one call, in which each tensor is a number.

    Attributes:
        lines: One for each tensor when it first appears, each call, and each result.
        tensors: By number. Holding each keeps its id from passing to another.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.lines: list[Any] = []
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self._encoded(tuple(inputs))

    def note_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled() or transforming() or any_autocast():
            raise Diverged
        named = kwargs and self._encoded(tuple(kwargs.items()))
        self.lines.append((func, self._encoded(args), named))

    def note_result(self, result: Any) -> None:
        """What Python gets matters only by way of the later calls, but for a tensor."""
        if isinstance(result, Tensor):
            self.lines.append(self._encoded(result))
        elif isinstance(result, tuple | list):
            self.lines.append(self._encoded([x for x in result if isinstance(x, Tensor)]))

    def note_end(self, outputs: Sequence[Tensor], outline: Outline) -> None:
        """An `autograd.Function` may give a tensor its backward with no operation."""
        own = [isinstance(x.grad_fn, BackwardCFunction) for x in self.tensors]
        self.lines.append((self._encoded(tuple(outputs)), outline.key(), own))

    def numbers(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        if not all(id(x) in self._numbers for x in tensors):
            raise Diverged  # one was made inside a Torch function, where no call sees it
        return tuple(self._numbers[id(x)] for x in tensors)

    def _encoded(self, x: Any) -> Any:
        """Equal only for the same argument: 1 is not 1.0 or `True`, nor 0.0 -0.0."""
        kind = type(x)
        if isinstance(x, Tensor):
            return Tensor, self._number(x)
        if kind in _SEQUENCES:
            return kind, *map(self._encoded, x)
        if kind in _AS_THEY_ARE:
            return x
        if kind in (float, bool, complex):
            return kind, repr(x)
        if kind is slice:
            return kind, self._encoded((x.start, x.stop, x.step))
        raise Diverged

    def _number(self, x: Tensor) -> int:
        if id(x) not in self._numbers:
            if not is_plain(x):
                raise Diverged
            self._numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)
            layout = x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()
            self.lines.append((x.dtype, x.device, x.requires_grad, layout))
        return self._numbers[id(x)]


@dataclasses.dataclass(eq=False)
class Script:
    """A transcript's lines and their recording, with a number in place of each tensor.

    Attributes:
        extract: The recording's, without its tensors.
        read: Those tensors.
        foreign: All that the call read from outside.
    """

    lines: list[Any]
    extract: Extract
    read: tuple[int, ...]
    foreign: tuple[int, ...]


class Scribe:
    """Keeps the transcript of a call that is being recorded, for as long as it can."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._transcript: Transcript | None = Transcript(inputs)
        self._in_call = False

    def give_up(self) -> None:
        self._transcript = None

    def call(self, run: Callable[[], Any], func: Any, args: Any, kwargs: Any) -> Any:
        """The result of `run()`, which stands for a call of `func`."""
        if not is_torchs_own(func) or func is torch.autograd.grad:  # which runs hooks
            self.give_up()
        self._note(Transcript.note_call, func, args, kwargs)
        self._in_call = True
        try:
            result = run()
        except BaseException:  # which the function may catch
            self.give_up()
            raise
        finally:
            self._in_call = False
        self._note(Transcript.note_result, result)
        return result

    def operation(self, result: Any) -> None:
        """Note an ATen operation. One that returns a Python number has read a value."""
        if not self._in_call or isinstance(result, int | float | complex):
            self.give_up()

    def script(
        self,
        extract: Extract,
        foreign: Sequence[Tensor],
        outputs: Sequence[Tensor],
        outline: Outline,
        is_live: Callable[[Tensor], bool],
    ) -> Script | None:
        self._note(Transcript.note_end, outputs, outline)
        if (transcript := self._transcript) is None:
            return None
        # A Torch function may read fixed integers or masks unseen, as sizes or places.
        if not all(is_inexact(x) or is_live(x) for x in transcript.tensors):
            return None
        try:
            return Script(
                transcript.lines,
                extract._replace(tensors=[]),
                read=transcript.numbers(extract.tensors),
                foreign=transcript.numbers(foreign),
            )
        except Diverged:
            return None

    def _note(self, method: Callable[..., None], *args: Any) -> None:
        if self._transcript is not None:
            try:
                method(self._transcript, *args)
            except Diverged:
                self.give_up()


class Follower(TorchFunctionMode):
    """While `active`, stops a call before it does what none of `scripts` did. So it
    cannot write or draw where the tape would have refused, or put things back."""

    def __init__(self, scripts: Sequence[Script], inputs: Sequence[Tensor]) -> None:
        self._scripts, self._transcript = scripts, Transcript(inputs)
        self._compared = 0
        self._compare()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self, _Tripwire(self):
            yield

    def stop(self, reason: str = "") -> Diverged:
        """An error to raise. It is raised again at the end, in case it is caught."""
        self._scripts = ()
        return Diverged(reason)

    def finish(
        self, outputs: Sequence[Tensor], outline: Outline
    ) -> tuple[Extract, list[Tensor]]:
        """The extract of the call that has ended, and the tensors that were foreign."""
        self._transcript.note_end(outputs, outline)
        self._compare()
        script, tensors = self._scripts[0], self._transcript.tensors
        extract = script.extract._replace(tensors=[tensors[i] for i in script.read])
        return extract, [tensors[i] for i in script.foreign]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            self._transcript.note_call(func, args, kwargs or {})
            self._compare()
            with below_dispatch_modes():
                result = func(*args, **(kwargs or {}))
            self._transcript.note_result(result)
        except (Diverged, Exception):
            raise self.stop() from None
        return result

    def _compare(self) -> None:
        start, lines = self._compared, self._transcript.lines
        self._compared = end = len(lines)
        self._scripts = [x for x in self._scripts if x.lines[start:end] == lines[start:]]
        if not self._scripts:
            raise Diverged


class _Tripwire(DispatchMode):
    """It sees only what runs outside of any Torch function."""

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise self._follower.stop()
