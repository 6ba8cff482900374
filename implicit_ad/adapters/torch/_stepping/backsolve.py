"""`odeint_adjoint` in plain Torch: the state is solved backwards beside its adjoint.

The method is that of Chen et al., Neural Ordinary Differential Equations (2018).
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._effects import Change, Moment, Reach, Snapshot, contents
from .._trees import split
from .._unstable import keeps_graph, keeps_statistics
from .adaptive import Control, largest_rms, states_at
from .field import FlatField
from .solves import with_one_draw
from .weights import Weights


def backsolved(
    field: FlatField,
    t: Tensor,
    forward: Control,
    backward: Control,
    chosen: Sequence[Tensor] | None,
) -> Any:
    """The states at `t`. Their gradient reaches `chosen`, or all that the field reads."""
    reach, y0 = Reach(field.func), field.ravel(field.y0)
    weights, before = Weights(field.func, reach, chosen), Snapshot(reach.holders)
    field.func = with_one_draw(weights.watching(field.func), reach, t.device)
    if not reach.can_recognise(y0):  # which torchdiffeq gives to the first evaluation
        field.y0 = field.unravel(y0.detach())
    with torch.no_grad():
        states = states_at(field, t.detach(), forward)
    if not torch.is_grad_enabled():
        return field.unravel(states)
    tensors = weights.settle()
    solve = _Solve(field, weights, reach, before.changes(), forward, backward)
    return field.unravel(_Backsolve.apply(solve, [states], y0, t, *tensors))


class _Solve:
    """What the backward pass needs of a solve that has just ended."""

    def __init__(
        self,
        field: FlatField,
        weights: Weights,
        reach: Reach,
        own: list[Change],
        forward: Control,
        backward: Control,
    ) -> None:
        self._field, self._weights, self._modules = field, weights, reach.modules
        self._moment = Moment(reach, own)
        self._forward, self._backward = forward, backward

    def gradients(
        self, t: Tensor, states: Tensor, cotangents: Tensor, in_time: bool
    ) -> tuple[Tensor | None, ...]:
        """Those of the first state, of the times and of each weight."""
        field, zeros = self._field, map(torch.zeros_like, self._weights.tensors)
        state = (states.new_zeros(()), states[-1], cotangents[-1], *zeros)
        control = self._control()
        t_bar = torch.zeros_like(t)
        with self._as_during_the_solve(), self._weights.apart():
            for i in range(len(t) - 1, 0, -1):
                if in_time:
                    slope = field(field.time(t[i]), states[i])
                    t_bar[i] = moved = (slope.conj() * cotangents[i]).real.sum()
                    state = (state[0] - moved, *state[1:])
                whole = FlatField(self._rates, state, field.watcher, ending="_adjoint")
                ends = states_at(whole, t[i - 1 : i + 1].flip(0), control)
                time, y, adjoint, *rest = whole.unravel(ends[-1])
                self._check_drift(y, states[i - 1], states[i])
                state = (time, states[i - 1], adjoint + cotangents[i - 1], *rest)
        t_bar[0] = state[0].real
        return state[2], t_bar if in_time else None, *self._weights.found(state[3:])

    def _control(self) -> Control:
        """Tolerances for the parts of the state do not fit the parts of this one."""
        method, rtol, atol, options = self._backward
        rtol, atol = _extreme(min, rtol), _extreme(min, atol)
        return Control(method, rtol, atol, options | {"norm": self._norm})

    def _rates(self, t: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        t, y = t.detach().requires_grad_(), state[1].detach().requires_grad_()
        with torch.enable_grad():
            slope = self._field(t.to(y.dtype.to_real()), y)
        t_rate, y_rate, *rest = self._weights.pull_back(slope, -state[2], (t, y))
        return t_rate, slope.detach(), y_rate, *rest

    def _norm(self, state: tuple[Tensor, ...]) -> Any:
        field, (t, y, adjoint, *rest) = self._field, state
        given, own = (x.options.get("norm") for x in (self._backward, self._forward))
        if callable(given):
            parts = split((field.unravel(y), field.unravel(adjoint)))[0]
            return given((t, *parts, *rest))
        others = [t] if given == "seminorm" else [t, *rest]
        if own is None:
            return largest_rms([*others, *field.pieces(y), *field.pieces(adjoint)])
        sizes = [float(own(field.unravel(x))) for x in (y, adjoint)]
        return max(*sizes, largest_rms(others))

    def _check_drift(self, y: Tensor, forward: Tensor, later: Tensor) -> None:
        """As in `BacksolveAdjoint`, half of the digits that were asked may be lost."""
        controls = self._forward, self._backward
        rtol = _extreme(max, [x.rtol for x in controls])
        atol = _extreme(max, [x.atol for x in controls])
        tolerance = atol + rtol * forward.abs().maximum(later.abs())
        drift = largest_rms([(y - forward) / tolerance])
        # An absolute tolerance alone counts as a relative one on a state of order one.
        if not drift * math.sqrt(rtol or atol) <= 1 and not self._is_forced():
            raise RuntimeError(
                "The backward solve lost the forward trajectory, as it does when the "
                "dynamics are stiff or dissipative. Use `odeint`, or more output times."
            )

    def _is_forced(self) -> bool:
        """Whether a solve was told to accept steps that miss the tolerance."""
        return any(x.options.get("min_step") for x in (self._forward, self._backward))

    @contextlib.contextmanager
    def _as_during_the_solve(self) -> Iterator[None]:
        """A normalisation's statistics are not updated a second time."""
        norms = [x for x in self._modules if keeps_statistics(x)]
        with self._moment.revisited():
            buffers = [contents("", b) for x in norms for b in x.buffers(recurse=False)]
            with Snapshot(buffers).undone():
                yield


def _extreme(choose: Callable[[Any], float], tolerance: Any) -> float:
    """The least or the greatest of some tolerances."""
    if isinstance(tolerance, Tensor):
        tolerance = tolerance.tolist()
    if isinstance(tolerance, tuple | list):
        return choose(_extreme(choose, x) for x in tolerance)
    return float(tolerance)


class _Backsolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        solve: _Solve,
        result: list[Tensor],
        y0: Tensor,
        t: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        ctx.solve, states = solve, result.pop()
        ctx.save_for_backward(t, states, *rest)  # so that a change in place is noticed
        return states

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        t, states, *_ = ctx.saved_tensors
        solve = ctx.solve
        if not keeps_graph():  # the field may hold the result, which holds this
            ctx.solve = None
        with torch.no_grad():
            given = t.detach(), states.detach(), cotangents.detach()
            found = solve.gradients(*given, in_time=ctx.needs_input_grad[3])
        if torch.is_grad_enabled():
            last = functools.partial(_LastDerivative.apply, states)
            found = [x if x is None else last(x) for x in found]
        return None, None, *found


class _LastDerivative(torch.autograd.Function):
    """A gradient that depends on `states` in a way that autograd cannot follow."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        raise NotImplementedError(
            "`odeint_adjoint` has first derivatives only. For higher ones, use `odeint`."
        )
