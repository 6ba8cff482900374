"""Checking how much of a result survives tighter tolerances."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._compile.context import Tightening, tightening
from .._compile.errors import guarded
from .._compile.trees import floats, is_inexact, is_tracer, with_floats
from .._core.display import table
from .._core.mistakes import calling, wrong_kind
from .points import as_point

_FACTOR = 100
# The steps of a method whose error estimate is of order two, the lowest that there is,
# grow as the square root of the factor.
_MORE_STEPS = 10
# With this much the change is still 95% of the error. The default `rtol` of a nonlinear
# solve in float32 is 21 times its floor.
_LEAST_FACTOR = 20
# A longer array is taken for like things that pass through zero, as in a nonlinear solve.
_MAX_ENTRYWISE = 256
_MAX_ROWS = 10

_NO_SOLVE = (
    "No solve of implicit_ad was seen in `fn`. If it is compiled ahead of time, exported "
    "or behind a callback, pass the Python function, with or without `jit`."
)
_NOT_FINITE = (
    "The value or the derivative is not finite. With `throw=True` a solve that failed "
    "says why. If an event ends a solve, leave out the times after it."
)


@dataclasses.dataclass(frozen=True)
class Entries:
    """The numbers of a value or a derivative, laid end to end, from both runs.

    Attributes:
        leaves: The name and shape of each array that they come from.
        given: With the solves' own tolerances.
        tight: With the tighter ones.
        digits: How many stood. It is NaN for an entry that does not count.
    """

    leaves: tuple[tuple[str, tuple[int, ...]], ...]
    given: np.ndarray
    tight: np.ndarray
    digits: np.ndarray

    def _rows(self, needed: float) -> list[tuple[str, ...]]:
        """The entries with the fewest digits."""
        rows: list[tuple[str, ...]] = []
        for i in np.sort(np.argsort(self.digits, kind="stable")[:_MAX_ROWS]):
            digits, pair = self.digits[i], (self.given[i], self.tight[i])
            verdict = f"{digits:.1f}", "ok" if digits >= needed else "CHANGED"
            verdict = ("", "does not count") if np.isnan(digits) else verdict
            shown = (f"{x if x.imag else x.real:.8g}" for x in pair)
            rows.append((self._name(int(i)), *shown, *verdict))
        rest = self.digits.size - len(rows)
        return rows + [("...", f"and {rest:,} more, none worse")] * (rest > 0)

    def _name(self, i: int) -> str:
        starts = np.cumsum([0, *(np.prod(shape, dtype=int) for _, shape in self.leaves)])
        leaf = int(np.searchsorted(starts, i, side="right")) - 1
        name, shape = self.leaves[leaf]
        index = [int(k) for k in np.unravel_index(i - starts[leaf], shape)]
        return f"{name}{index or ''}"


@dataclasses.dataclass(frozen=True, repr=False)
class ToleranceCheck:
    """What `check_tolerances` found. It prints as a table.

    Attributes:
        value: `.given`, `.tight` and `.digits` for each entry of `fn(x)`, as flat arrays.
            It is `None` if the check did not get so far.
        derivative: The same for each entry of `x`.
        reasons: Why the check cannot vouch for the result, and what to do.
        factor: The least by which a solve was tightened.
        rtol: The relative change that is allowed.
    """

    value: Entries | None
    derivative: Entries | None
    reasons: tuple[str, ...]
    factor: float
    rtol: float

    @property
    def ok(self) -> bool:
        """Whether every solve was tightened, and every entry that counts stood."""
        return not (self.reasons or self._changed)

    @property
    def _needed(self) -> float:
        return float(-np.log10(self.rtol))

    @property
    def _changed(self) -> int:
        parts = filter(None, (self.value, self.derivative))
        return sum(int(np.sum(part.digits < self._needed)) for part in parts)

    def __repr__(self) -> str:
        parts = filter(None, (self.value, self.derivative))
        rows = [row for part in parts for row in part._rows(self._needed)]
        header = "Entry", "as given", "tightened", "digits", "verdict"
        lines = [table(header, rows), ""] if rows else []
        lines += [f"Not ok. {reason}" for reason in self.reasons]
        change = f"{self._needed:.2g} digits with tolerances {self.factor:.0f}x tighter"
        if self._changed:
            lines.append(
                f"Not ok. {self._changed:,} of the entries did not keep {change}. Use "
                "tighter ones and check again. If that does not help, the problem is "
                "chaotic or ill-conditioned: shorten the span, or regularise."
            )
        return "\n".join(lines + [f"Ok. Each entry kept {change}."] * self.ok)


def check_tolerances(
    fn: Callable[[PyTree], PyTree], x: PyTree, *, rtol: float = 1e-4
) -> ToleranceCheck:
    """Run `fn` and its derivative again with every solve inside tightened 100-fold.

    Tolerances are local, so chaos and ill-conditioning amplify them. This shows how many
    digits of each entry stood. An entry that is only noise beside the others does not
    count, and one in an array of more than 256 is judged against their root mean square
    if that is larger. Each check compiles `fn` again.

    It is not `ok` where it cannot tighten, and says why: a tolerance within 20 times of
    rounding, a fixed `dt`, an outside solver, an approximate adjoint of a nonlinear
    solve, a solve that fails when tightened, or no solve at all.

    Args:
        fn: A function from a pytree to a pytree, real or complex, which may be jitted.
            The derivative is its gradient or, if it returns several numbers, that of a
            fixed pseudo-random sum of them. Only reverse mode is used.
        x: The point. Its leaves that are not floats stay fixed.
        rtol: The relative change that is allowed in each entry.

    Returns:
        A result with `.ok`, `.reasons`, `.value.digits` and `.derivative.digits`, which
        prints as a table.

    Example:
        ```python
        final = lambda k: iad.odeint(lambda t, y, k: -k * y, 1.0, [0, 1], k).value[-1]
        assert iad.check_tolerances(final, 2.0).ok
        ```
    """
    if not (isinstance(rtol, numbers.Real) or np.shape(rtol) == () and is_inexact(rtol)):
        raise wrong_kind("rtol", "a number between 0 and 1", rtol)
    if not 0 < rtol < 1:
        raise ValueError(f"`rtol` must be a number between 0 and 1, but is {rtol!r}.")
    x, rtol = as_point(x), float(rtol)
    with calling(fn, "fn", "x"):
        given = _run(None, fn, x)
    if any(map(is_tracer, jax.tree.leaves((x, given)))):
        raise TypeError(
            "`check_tolerances` needs numbers, so call it outside `jit`, `grad` and "
            "`vmap`. Those may be inside `fn`."
        )
    if not any(y.size for y in floats(given)):
        raise TypeError("`fn` returns no floating-point arrays to check.")
    check = Tightening(_FACTOR, _MORE_STEPS)
    value, derivative, failures = _measure(check, fn, x, given, rtol)
    least, floor = min(check.rtols, key=lambda pair: pair[0] / pair[1], default=(1, 0))
    factor = float(np.clip(least / floor, 1, _FACTOR)) if floor else 1.0
    if floor and factor < _LEAST_FACTOR:
        failures.append(
            f"A solve has rtol={least:.2g}, too near the {floor:.2g} that rounding "
            f"allows to be tightened. Check it at {_FACTOR * floor:.0e} or looser, or in "
            "float64 if it is in float32."
        )
    reasons = *sorted(check.obstacles), *failures
    return ToleranceCheck(value, derivative, reasons, factor, rtol)


def _run(check: Tightening | None, fn: Callable, *args: Any) -> PyTree:
    """`fn(*args)`, finished, and with every traced tolerance reported to `check`."""
    with tightening(check):
        out = guarded(lambda: jax.block_until_ready(fn(*args)))
    if check is not None:
        jax.effects_barrier()
    return jax.tree.map(
        lambda y: np.asarray(y) if type(y) in (float, complex) else y, out
    )


def _measure(
    check: Tightening, fn: Callable, x: PyTree, given: PyTree, rtol: float
) -> tuple[Entries | None, Entries | None, list[str]]:
    """The value and the derivative, as far as they can be compared, and why no further.

    A failure with the tolerances as given is the caller's, and raises.
    """
    try:
        tight = _run(check, fn, x)
    except RuntimeError as error:
        return None, None, [_failed(error)]
    if not check.rtols:
        return None, None, [] if check.obstacles else [_NO_SOLVE]
    if [y.shape for y in floats(given)] != [y.shape for y in floats(tight)]:
        return None, None, ["The shape of `fn(x)` changed. Return nothing step by step."]
    noise = _Noise.of(check, (x, given), rtol)
    values = _flat(given), _flat(tight)
    largest = _largest(values[1])
    value = _compare("fn(x)", given, *values, largest, noise)
    weights = _weights(floats(tight), value.digits >= -np.log10(rtol))
    gradients = [_flat(_run(None, _gradient, fn, x, weights))]
    try:
        gradients.append(_flat(_run(check, _gradient, fn, x, weights)))
    except RuntimeError as error:
        return value, None, [_failed(error)]

    # An entry of the gradient is small only if it is so both as it stands and times its
    # entry of `x`. That has the units of the value, whatever those of `x` are.
    sizes, gradient = np.abs(_flat(x)), gradients[1]
    effect = max(_largest(sizes * gradient), _largest(_flat(weights) * values[1]))
    plain = max(_largest(gradient), effect / (_largest(sizes) or 1))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        beside = np.fmin(plain, effect / sizes)
    derivative = _compare("d/dx", x, gradients[0], gradient, beside, noise)
    if values[0].size == 1:
        value = _compare("fn(x)", given, *values, effect, noise)
    finite = np.isfinite(gradients).all() and np.isfinite(values).any()
    return value, derivative, [] if finite else [_NOT_FINITE]


def _failed(error: RuntimeError) -> str:
    return (
        "A solve failed when it was tightened. Give it more `max_steps`, or check at a "
        f"looser tolerance. It said: {error}"
    )


def _gradient(fn: Callable, x: PyTree, weights: list[np.ndarray]) -> list[jax.Array]:
    def outputs(point: list[jax.Array]) -> list[jax.Array]:
        out = fn(with_floats(x, point))
        number = lambda y: is_inexact(y) or type(y) in (float, complex)
        return [jnp.asarray(y) for y in jax.tree.leaves(out) if number(y)]

    out, pull = jax.vjp(outputs, [jnp.asarray(leaf) for leaf in floats(x)])
    return pull([jnp.asarray(w, y.dtype) for w, y in zip(weights, out, strict=True)])[0]


def _weights(outputs: list, stood: np.ndarray) -> list[np.ndarray]:
    """One for a real scalar. Otherwise they make each array count alike, whatever its
    units, unless none of it stood: it may be noise, which must not be magnified."""
    if stood.size == 1 and not any(map(np.iscomplexobj, outputs)):
        return [np.ones(y.shape) for y in outputs]
    random, overall, weights = np.random.default_rng(0), _largest(_flat(outputs)), []
    draw = lambda shape: random.choice([-1, 1], shape) * random.uniform(0.5, 1.5, shape)
    for y, kept in zip(outputs, _split(stood, outputs), strict=True):
        w = draw(y.shape) + (1j * draw(y.shape) if np.iscomplexobj(y) else 0)
        size = _largest(_flat([y])[kept]) or overall or 1
        # So that no weight overflows, and a scalar's is a pure direction.
        size = max(size, float(jnp.finfo(y.dtype).tiny) ** 0.5)
        weights.append(np.asarray(w / (size if stood.size > 1 else abs(w))))
    return weights


class _Noise(NamedTuple):
    """The fractions of the other entries below which one may be a zero in truth.

    Attributes:
        eps: The precision.
        solves: The loosest `rtol` of a solve, as given.
        allowed: The check's own `rtol`, above which nothing is noise.
    """

    eps: float
    solves: float
    allowed: float

    @classmethod
    def of(cls, check: Tightening, arrays: PyTree, rtol: float) -> "_Noise":
        eps = max(float(jnp.finfo(y.dtype).eps) for y in floats(arrays))
        return cls(eps, max(given for given, _ in check.rtols), rtol)

    def explains(self, given: np.ndarray, tight: np.ndarray, beside: Any) -> np.ndarray:
        """A zero holds rounding errors, which add up over the last quarter of the digits,
        or a solve's error, which falls with its tolerance as a real entry does not."""
        given, tight = np.abs(given), np.abs(tight)
        rounding = tight <= self.eps**0.75 * beside
        falls = (tight <= self.solves * beside) & (tight <= given / _FACTOR**0.5)
        return (rounding | falls) & (given <= self.allowed * beside)


def _compare(
    name: str, like: PyTree, given: Any, tight: Any, beside: Any, noise: _Noise
) -> Entries:
    """The digits that stood, where `beside` is the size of the other entries."""
    parts = _split(np.where(np.isfinite(tight), np.abs(tight), 0), floats(like))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        rms = lambda part: np.hypot.reduce(part) / part.size**0.5
        sizes = [np.maximum(p, rms(p)) if p.size > _MAX_ENTRYWISE else p for p in parts]
        digits = np.log10(np.concatenate(sizes) / np.abs(given - tight))
    needed = -np.log10(noise.allowed)
    digits = np.where(given == tight, np.inf, np.fmax(digits, 0))
    # The times after an event that ends a solve hold NaN in both runs.
    absent = np.isnan(given) & np.isnan(tight)
    digits[absent | ((digits < needed) & noise.explains(given, tight, beside))] = np.nan
    paths = jax.tree.leaves_with_path(like)
    leaves = [
        (name + jax.tree_util.keystr(p), y.shape) for p, y in paths if is_inexact(y)
    ]
    return Entries(tuple(leaves), given, tight, digits)


def _flat(tree: PyTree) -> np.ndarray:
    wide = lambda y: np.asarray(y).astype(complex if np.iscomplexobj(y) else float)
    return np.concatenate([wide(y).ravel() for y in floats(tree)])


def _split(flat: np.ndarray, leaves: list) -> list[np.ndarray]:
    return np.split(flat, np.cumsum([y.size for y in leaves])[:-1])


def _largest(entries: np.ndarray) -> float:
    return float(np.abs(entries[np.isfinite(entries)]).max(initial=0))
