"""Checking a function's derivatives against its values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._compile.errors import guarded
from .._compile.trees import floats, with_floats
from .._core.display import subplots, table
from .._core.layout import Layout
from .points import as_point

_STEPS = 0.1 * 0.5 ** np.arange(22)
# What JAX and our restricted adjoints raise for a mode that a function lacks.
_NO_SUCH_MODE = (NotImplementedError, TypeError, ValueError)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """One derivative along the line, by one mode, against another estimate of it."""

    name: str
    value: float
    against: float
    allowed: float

    @property
    def ok(self) -> bool:
        return bool(abs(self.value - self.against) <= self.allowed)


@dataclasses.dataclass(frozen=True, repr=False)
class DerivativeCheck:
    """What `check_derivatives` found. It prints as a table.

    Attributes:
        steps: The step sizes `h`.
        remainders: For each degree from 0, the Taylor remainder at each step.
        orders: The observed order of each. It is one more than the degree if the
            derivatives are right, and infinite if the remainder is only noise.
        comparisons: Each mode against finite differences, and forward against reverse.
        missing: The modes that the function does not have.
    """

    steps: np.ndarray
    remainders: np.ndarray
    orders: tuple[float, ...]
    comparisons: tuple[Comparison, ...]
    missing: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether every comparison holds."""
        return all(comparison.ok for comparison in self.comparisons)

    def __repr__(self) -> str:
        orders = [
            (f"degree {k}", str(k + 1), f"{order:.2f}" if order < np.inf else "exact")
            for k, order in enumerate(self.orders)
        ]
        rows: list[tuple] = [
            (c.name, f"{c.value:.8g}", f"{c.against:.8g}", "ok" if c.ok else "WRONG")
            for c in self.comparisons
        ]
        rows += [(name, "not available") for name in self.missing]
        return "\n\n".join([
            table(("Taylor remainder", "expected order", "observed order"), orders),
            table(("Derivative", "value", "against", "verdict"), rows),
        ])  # fmt: skip

    def plot(self) -> Any:
        """A Matplotlib figure of the remainders against the step (the `plot` extra)."""
        figure, axes = subplots(1, 5.5, 4)
        for k, order in enumerate(self.orders):
            remainder = np.where(self.remainders[k] > 0, self.remainders[k], np.nan)
            label = f"degree {k}: order {order:.2f}, expected {k + 1}"
            axes.plot(self.steps, remainder, "o-", markersize=3, label=label)
        axes.set(xscale="log", yscale="log", xlabel="step", ylabel="Taylor remainder")
        axes.set_title("The derivatives are " + ("right" if self.ok else "wrong"))
        axes.legend()
        return figure


def check_derivatives(
    fn: Callable[[PyTree], PyTree],
    x: PyTree,
    *,
    order: int = 2,
    rtol: float | None = None,
) -> DerivativeCheck:
    """Check the derivatives of `fn` at `x`, along a fixed pseudo-random line.

    Each mode that `fn` has is compared with extrapolated finite differences, and forward
    mode with reverse mode. The Taylor remainders show the same thing as a slope. Each
    entry of `x` moves in proportion to its size, so check one that is far smaller than
    its natural scale by itself.

    Args:
        fn: A function from a pytree to a pytree, real or complex.
        x: The point. Its leaves that are not floats stay fixed.
        order: The highest derivative to check, 1 or 2.
        rtol: The relative disagreement that is allowed, beside the error of the
            differences. `None` is 1e-5 in float64 and 1e-2 in float32. Raise it for a
            solve with loose tolerances.

    Returns:
        A result with `.ok`, `.orders` and `.plot()`, which prints as a table.

    Example:
        ```python
        check = iad.check_derivatives(jnp.sin, jnp.arange(3.0))
        assert check.ok
        ```
    """
    if order not in (1, 2):
        raise ValueError(f"`order` must be 1 or 2, not {order!r}.")
    line, zero, eps = _along_a_line(fn, as_point(x))
    if rtol is None:
        rtol = 1e-5 if eps < 1e-10 else 1e-2
    coefficients, comparisons, missing = [float(line(zero))], [], []
    lower, values, scale = line, _sample(line, zero), 0.0
    ahead, noise = values[0], eps * max(abs(coefficients[0]), 1)
    for degree in range(1, order + 1):
        name = ("first", "second")[degree - 1]
        modes, lacking = _modes(name, line, degree, zero)
        missing += lacking
        if not modes:
            break
        difference, error = _differentiate(values, noise)
        scale = max(scale, abs(difference))
        allowed = rtol * scale + 10 * error
        comparisons += _compare(
            name, {m: v for m, (_, v) in modes.items()}, difference, allowed
        )
        lower, derivative = next(iter(modes.values()))
        coefficients.append(derivative / degree)
        if degree < order:
            values, noise = _sample(lower, zero), eps * max(scale, 1)
    remainders, orders = _remainders(ahead, coefficients, eps, rtol)
    return DerivativeCheck(_STEPS, remainders, orders, tuple(comparisons), tuple(missing))


def _along_a_line(fn: Callable, x: PyTree) -> tuple[Callable, Array, float]:
    """A scalar function of a scalar that every input moves and every output weighs on,
    with its origin and its precision."""
    inputs, random = Layout.of(floats(x)), np.random.default_rng(0)
    point = inputs.flatten(floats(x))
    draw = lambda n: random.choice([-1, 1], n) * random.uniform(0.5, 1.5, n)
    direction = (draw(point.size) * np.where(point == 0, 1, abs(point))).astype(
        point.dtype
    )
    moved = lambda s: floats(fn(with_floats(x, inputs.unflatten(point + s * direction))))
    zero = jnp.zeros((), point.dtype)
    base = guarded(lambda: jax.block_until_ready(moved(zero)))
    if not base:
        raise TypeError("`fn` returns no floating-point arrays to differentiate.")
    outputs = Layout.of(base)
    sizes = outputs.spread([np.abs(y).max(initial=0) or 1.0 for y in base], "fn(x)")
    weights = draw(outputs.size).astype(outputs.dtype) / (sizes * outputs.size**0.5)
    line = lambda s: jnp.sum(weights * outputs.flatten(moved(s)))
    return line, zero, max(inputs.eps, outputs.eps)


def _modes(name: str, line: Callable, degree: int, zero: Array) -> tuple[dict, list[str]]:
    """The derivative as a function and at zero, by each mode, and the modes that fail."""
    forward = lambda f: lambda s: jax.jvp(f, (s,), (jnp.ones_like(s),))[1]
    found, lacking, errors = {}, [], []
    for mode, derive in (("forward", forward), ("reverse", jax.grad)):
        derivative = derive(line) if degree == 1 else derive(derive(line))
        try:
            found[mode] = derivative, guarded(lambda f: float(f(zero)), derivative)
        except _NO_SUCH_MODE as error:
            lacking.append(f"{name}, {mode}")
            errors.append(error)
    if degree == 1 and not found:
        raise errors[-1]
    return found, lacking


def _sample(fn: Callable, zero: Array) -> np.ndarray:
    """`fn` at each step ahead and behind. It is NaN where a solve fails."""

    def at(step: float) -> float:
        try:
            return guarded(lambda: float(fn(zero + step)))
        except RuntimeError:
            return np.nan

    return np.array([[at(float(side * h)) for h in _STEPS] for side in (1, -1)])


def _differentiate(values: np.ndarray, noise: float) -> tuple[float, float]:
    """The best of the central differences after Richardson's extrapolation, with an
    estimate of its error. NaN if they agree on nothing."""
    central = (values[0] - values[1]) / (2 * _STEPS)
    better = central[1:] + np.diff(central) / 3
    change = np.abs(np.diff(better))
    errors = np.maximum(change[:-1], change[1:]) + noise / _STEPS[2:-1]
    if np.isnan(errors).all():
        return np.nan, np.nan
    # Long steps may agree only because they all clear a narrow feature.
    estimates = better[1:-1]
    sharp = errors < 0.01 * np.abs(estimates)
    differs = np.abs(estimates[:, None] - estimates) > 0.1 * np.abs(estimates)
    overruled = np.triu(sharp & differs).any(axis=1)
    best = np.nanargmin(np.where(overruled, np.nan, errors))
    return float(estimates[best]), float(errors[best])


def _compare(
    name: str, modes: dict[str, float], difference: float, allowed: float
) -> list[Comparison]:
    rows = [
        Comparison(f"{name}, {mode} / differences", value, difference, allowed)
        for mode, value in modes.items()
    ]
    if len(modes) == 2:
        pair = modes["forward"], modes["reverse"]
        rows.append(Comparison(f"{name}, forward / reverse", *pair, allowed))
    return rows


def _remainders(
    values: np.ndarray, coefficients: list[float], eps: float, rtol: float
) -> tuple[np.ndarray, tuple[float, ...]]:
    terms = np.array([c * _STEPS**k for k, c in enumerate(coefficients)])
    remainders = np.abs(values - np.cumsum(terms, axis=0))
    # Below this a remainder shows rounding, or the error that `rtol` allows.
    floor = 30 * eps * max(abs(coefficients[0]), 1) + 0.01 * rtol * abs(terms[1])
    return remainders, tuple(_observed_order(r, floor) for r in remainders)


def _observed_order(remainder: np.ndarray, floor: np.ndarray) -> float:
    """The slope at the smallest steps for which it is steady."""
    if np.isnan(remainder).all():
        return np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        slopes = -np.diff(np.log2(np.where(remainder > floor, remainder, np.nan)))
    steady = slopes[1:][np.abs(np.diff(slopes)) < 0.1]
    usable = steady if steady.size else slopes[np.isfinite(slopes)][:1]
    return float(usable[-1]) if usable.size else np.inf
