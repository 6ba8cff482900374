"""Tsitouras's method under torchdiffeq's controller, for options that are Python."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...._ode.steppers.tableaus import TSIT5
from .._trees import split
from .field import FlatField, Step

STEERING = ("norm", "min_step", "safety", "ifactor", "dfactor")
_ORDER = 5


def adaptive_steps(
    field: FlatField, t: Tensor, rtol: Any, atol: Any, options: dict[str, Any]
) -> Iterator[Step]:
    """The accepted steps from the first of the times `t` towards the last."""
    start, last, y = t[0].double(), t[-1].double(), field.ravel(field.y0)
    sign = -1 if last < start else 1
    jumps = [x for x in options.get("jumps", t[:0]).double() if sign * (x - start) > 0]
    stops = sorted([last, *jumps], key=lambda x: sign * x.item())
    rtol, atol = (_for_each_entry(field, tolerance) for tolerance in (rtol, atol))
    least = float(options.get("min_step", 0))
    most = float(options.get("max_step", math.inf))

    @torch.no_grad()
    def norm(x: Tensor, size: Tensor) -> float:
        scaled = field.unravel(x / (atol + rtol * size))
        return abs(float(options.get("norm", _largest_rms)(scaled)))

    def attempt(start: Tensor, end: Tensor, y: Tensor, slope: Any) -> tuple[Tensor, ...]:
        rate, h = field.between(start, end) if jumps else field, end - start
        slopes = [rate(start, y) if slope is None else slope]
        for row in TSIT5.a[1:]:
            stage = y + h.to(y.dtype) * _combine(row, slopes)
            slopes.append(rate(start + min(row.sum(), 1) * h, stage))
        return stage, *slopes

    slope: Tensor | None = field(start, y)
    size = float(options.get("first_step") or _first_step(y, slope, norm))
    for _ in range(limit := int(options.get("max_num_steps", 2**31))):
        if start == last:
            return
        size = min(max(size, least), most)
        arrives = size >= abs((stops[0] - start).item())
        end = stops[0] if arrives else start + sign * size
        if not (taken := abs((end - start).item())) > 0:
            raise RuntimeError(f"The step size underflowed at t = {start.item():g}.")
        field.report("step", start, y, end - start)
        y1, *slopes = field.run(attempt, start, end, y, slope)
        error = norm(taken * _combine(TSIT5.error, slopes), y.abs().maximum(y1.abs()))
        accepted = error <= 1 or size <= least
        field.report("accept_step" if accepted else "reject_step", start, y, end - start)
        if accepted:
            if not y1.isfinite().all():
                raise RuntimeError(f"The state is not finite at t = {end.item():g}.")
            within = functools.partial(_interpolate, y, end - start, slopes)
            field.report_backward(("step", "accept_step"), Step(start, end, y1, within))
            yield Step(start, end, y1, within)
            start, y, slope = end, y1, None if arrives else slopes[-1]
            stops = [x for x in stops if sign * (x - start) > 0]
        size = taken * _growth(error, options)
    if start != last:
        raise RuntimeError(f"The solve took more than `max_num_steps`, {limit}.")


def _growth(error: float, options: dict[str, Any]) -> float:
    """Hairer, Norsett & Wanner, Solving ODEs I, (II.4.13). A success never shrinks."""
    most, least = (
        options.get("ifactor", 10),
        1 if error < 1 else options.get("dfactor", 0.2),
    )
    if not 0 < error < math.inf:
        return most if error == 0 else least
    return min(most, max(options.get("safety", 0.9) / error ** (1 / _ORDER), least))


def _first_step(y: Tensor, slope: Any, norm: Any) -> float:
    """The first guess of Solving ODEs I, section II.4."""
    size, speed = norm(y, y.abs()), norm(slope, y.abs())
    return 0.01 * size / speed if min(size, speed) > 1e-5 else 1e-6


def _largest_rms(state: Any) -> Tensor:
    return torch.stack([x.abs().square().mean().sqrt() for x in split(state)[0]]).max()


def _for_each_entry(field: FlatField, tolerance: Any) -> Any:
    """A tolerance that may be given for each part of the state, or for each entry."""
    parts = split(field.y0)[0]
    given = tolerance if isinstance(tolerance, tuple | list) else [tolerance] * len(parts)
    like = lambda x, y: torch.as_tensor(x).to(y.real).expand(y.shape).reshape(-1)
    return torch.cat([like(x, y) for x, y in zip(given, parts, strict=True)])


def _combine(weights: Any, slopes: list[Tensor]) -> Any:
    return sum(w * k for w, k in zip(weights.tolist(), slopes, strict=False) if w)


def _interpolate(y: Tensor, h: Tensor, slopes: list[Tensor], theta: Tensor) -> Tensor:
    terms = enumerate(TSIT5.dense, 1)
    return y + sum((h * theta**m).to(y.dtype) * _combine(w, slopes) for m, w in terms)
