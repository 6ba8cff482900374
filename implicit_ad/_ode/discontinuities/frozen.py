"""Running a field with the modes of its switches frozen, so that it is smooth."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._analysis.formulas.reading import with_formulas
from ..._analysis.operations import CUSTOM, PARTIAL
from ..._analysis.switches.finding import Findings, Path, Site
from ..._analysis.switches.kinds import NORM
from ..._analysis.switches.spelling import bodies
from ..._compile.jaxprs import as_function, interpret, scan_counts, sliced
from ..._compile.tracing import Program, Traced, trace
from ..._core.modes import with_every_mode
from ..._core.vectors import Flag, Scalar, Vector
from ..norms import LARGE
from .search import Values

Modes = Int[Array, " switches"]

# Each cut costs a step. Error control takes fewer to pass more kinks than this.
_FEW_KINKS = 32


class Reading(eqx.Module):
    """Each switch's argument, the mode that it calls for and its distance from the
    boundary. `used` is the mode that the field was given."""

    argument: Values
    mode: Modes
    distance: Values
    used: Modes


class Keep(NamedTuple):
    """A switch keeps its mode only if its argument is within `margin` of `argument`."""

    argument: Values
    margin: Values


@dataclasses.dataclass(frozen=True)
class Switches:
    """Some `sites` of a field's `program`. Their switches are laid end to end."""

    program: Program
    sites: tuple[Site, ...]
    findings: Findings = dataclasses.field(compare=False, repr=False)

    @property
    def size(self) -> int:
        return sum(site.size for site in self.sites)

    @property
    def dtype(self) -> Any:
        counts = any(site.kind.counts for site in self.sites)
        return jax.dtypes.canonicalize_dtype(int) if counts else jnp.int8

    @property
    def released(self) -> Array:
        """The mode of a switch that is not frozen."""
        return jnp.array(np.iinfo(self.dtype).min, self.dtype)

    def each(self, fact: Callable[[Site], Any]) -> np.ndarray:
        """For each switch, a fact about its site."""
        return np.repeat(list(map(fact, self.sites)), [site.size for site in self.sites])

    def only(self, keep: Callable[[Site], bool]) -> "Switches | None":
        """These, and the equalities beside them."""
        paths = {site.path for site in self.sites if site.beside is None and keep(site)}
        sites = tuple(site for site in self.sites if (site.beside or site.path) in paths)
        return dataclasses.replace(self, sites=sites) if sites else None

    def for_order(self, order: int) -> "Switches | None":
        """Those at which the steps of a derivative of this order end: every jump, the
        kinks of inputs, and those of the smallest other arrays. A kink is a jump from the
        second order on, but a network's many are left to JAX's convention, in which they
        have no curvature."""
        kinks = [x for x in self.sites if not x.jump and x.beside is None]
        # The norm of a state is common, as in an orbit, and almost never has its kink.
        norm = lambda x: x.kind is NORM and "y" in x.reads
        kinks = [x for x in kinks if order > 1 or not norm(x)]
        # Those of an input in time may be all that shows a pulse.
        inputs = {x.path for x in kinks if x.reads.isdisjoint(("y", "product"))}
        kinks = [x for x in kinks if x.path not in inputs]
        kinks.sort(key=lambda site: ("y" in site.reads, site.size))
        totals = itertools.accumulate(site.size for site in kinks)
        most = lambda x: _FEW_KINKS if order < 2 and "y" in x.reads else LARGE
        few = {x.path for x, total in zip(kinks, totals, strict=True) if total <= most(x)}
        return self.only(lambda site: site.jump or site.path in few | inputs)

    def field(self, fn: Traced, t: Scalar, y: Vector, modes: Modes) -> Vector:
        return _slope(self, fn.consts, t, y, modes)

    def read(
        self, fn: Traced, t: Scalar, y: Vector, modes: Modes, keep: Keep | None = None
    ) -> Reading:
        return _reading(self, fn.consts, t, y, modes, keep)

    @functools.cached_property
    def partial(self) -> tuple[Path, ...]:
        """The operations that a frozen switch may carry out of their domain."""
        variables = {name for site in self.sites for name in "ty" if name in site.reads}
        return tuple(path for path, reads in self.findings.partial if reads & variables)


def _staged(fn: Callable, inputs: tuple, silent: bool = False) -> Any:
    """If `silent`, it does nothing that its results do not need, not even print."""
    traced = trace(lambda xs: fn(*xs), inputs)
    if silent:
        old = traced.program
        traced = Traced(Program(sliced(old.jaxpr), old.shape, old.rest), traced.consts)
    return with_formulas(with_every_mode(traced))()  # type: ignore[call-arg]


@functools.partial(jax.jit, static_argnums=0)
def _slope(switches: Switches, *inputs: Any) -> Vector:
    def slope(consts: list, t: Scalar, y: Vector, modes: Modes) -> Vector:
        past = None
        if switches.partial:
            at = _run(switches, *jax.lax.stop_gradient((consts, t, y)), modes)[1]
            past = ((at.mode != modes) & (modes != switches.released)).any()
        return _run(switches, consts, t, y, modes, past=past)[0]

    return _staged(slope, inputs)


@functools.partial(jax.jit, static_argnums=0)
def _reading(switches: Switches, *inputs: Any) -> Reading:
    return _staged(lambda *xs: _run(switches, *xs)[1], inputs, silent=True)


def _run(
    switches: Switches,
    consts: list,
    t: Scalar,
    y: Vector,
    modes: Modes,
    keep: Keep | None = None,
    past: Flag | None = None,
) -> tuple[Vector, Reading]:
    ends = itertools.accumulate(site.size for site in switches.sites)
    given = {
        site.path: jax.tree.map(lambda x, a=end - site.size, b=end: x[a:b], (modes, keep))
        for site, end in zip(switches.sites, ends, strict=True)
    }
    interpreter = _Interpreter(switches, given, past, t.dtype)
    (slope,), readings = interpreter.call(switches.findings.jaxpr, [*consts, t, y], ())
    ordered = [readings[site.path] for site in switches.sites]
    return slope, jax.tree.map(lambda *xs: jnp.concatenate(xs), *ordered)


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    """Each site is `given` its modes, and a `Keep` or `None`. If the field is `past` some
    boundary, the step will be cut before it gets there, and need only be finite."""

    switches: Switches
    given: dict[Path, tuple]
    past: Flag | None
    dtype: Any

    @functools.cached_property
    def _entered(self) -> set[Path]:
        paths = [*self.given, *(() if self.past is None else self.switches.partial)]
        return {path[:k] for path in paths for k in range(1, len(path) + 1)}

    def call(self, closed: Any, inputs: list, path: Path) -> tuple[list, dict]:
        readings: dict = {}

        def apply(i: int, eqn: Any, inputs: list) -> list:
            with eqn.ctx.manager:
                outputs, more = self._apply(eqn, inputs, (*path, i))
            readings.update(more)
            return outputs

        return interpret(closed, inputs, apply), readings

    def _apply(self, eqn: Any, inputs: list, path: Path) -> tuple[list, dict]:
        name = eqn.primitive.name
        if path not in self._entered:
            return as_function(eqn)(inputs), {}
        if path in self.given:
            return self._switch(eqn, inputs, path)
        if name in PARTIAL:
            return self._extended(eqn, inputs), {}
        if name in ("cond", "scan"):
            return getattr(self, f"_{name}")(eqn, inputs, path)
        if name in CUSTOM:
            return self._custom(eqn, inputs, path)
        return self.call(bodies(eqn)[0], inputs, (*path, 0))

    def _within(self, path: Path) -> dict[Path, tuple]:
        return {key: x for key, x in self.given.items() if key[: len(path)] == path}

    def _site(self, path: Path) -> Site:
        return next(site for site in self.switches.sites if site.path == path)

    def _cond(self, eqn: Any, inputs: list, path: Path) -> tuple[list, dict]:
        def idle(modes: Modes, _: Any) -> Reading:
            """A switch in a branch that is not taken stays as it is."""
            far = jnp.full(modes.shape, jnp.inf, self.dtype)
            return Reading(far, modes, far, modes)

        def branch(k: int, body: Any) -> tuple[list, dict]:
            outputs, readings = self.call(body, inputs[1:], (*path, k))
            return outputs, {
                p: idle(*x) for p, x in self._within(path).items()
            } | readings

        branches = [functools.partial(branch, *pair) for pair in enumerate(bodies(eqn))]
        return jax.lax.switch(inputs[0], branches)

    def _scan(self, eqn: Any, inputs: list, path: Path) -> tuple[list, dict]:
        (shared, carried), length = scan_counts(eqn), eqn.params["length"]
        consts, rest = inputs[:shared], inputs[shared:]

        def trip(carry: list, row: tuple) -> tuple[list, tuple]:
            inner = dataclasses.replace(self, given=row[1])
            xs = [*consts, *carry, *row[0]]
            results, readings = inner.call(eqn.params["jaxpr"], xs, (*path, 0))
            return results[:carried], (results[carried:], readings)

        given = jax.tree.map(lambda x: x.reshape(length, -1), self._within(path))
        carry, (rows, readings) = jax.lax.scan(
            trip, rest[:carried], (rest[carried:], given), length, eqn.params["reverse"]
        )
        return carry + rows, jax.tree.map(jnp.ravel, readings)

    def _custom(self, eqn: Any, inputs: list, path: Path) -> tuple[list, dict]:
        """The rule still says what the slope is exactly on a kink."""
        if not self._within(path):
            return as_function(eqn)(inputs), {}
        outputs, readings = self.call(bodies(eqn)[0], inputs, (*path, 0))
        out, sites = outputs[0], [self._site(key) for key in readings]
        entrywise = all(x.used.size == jnp.size(out) for x in readings.values())
        if len(outputs) == 1 and entrywise and not any(site.jump for site in sites):
            loose = lambda x: (x.used == 0) | (x.used == self.switches.released)
            pairs = zip(sites, readings.values(), strict=True)
            on_kink = [loose(x) for site, x in pairs if site.kind.continuous]
            use_rule = functools.reduce(
                jnp.logical_or, on_kink, jnp.zeros(out.size, bool)
            )
            (ruled,) = as_function(eqn)(inputs)
            outputs = [jnp.where(use_rule.reshape(out.shape), ruled, out)]
        return outputs, readings

    def _extended(self, eqn: Any, inputs: list) -> list:
        """A partial operation, which is constant beyond its domain."""
        k, low, high = PARTIAL[eqn.primitive.name]
        x = jnp.asarray(inputs[k], eqn.invars[k].aval.dtype)
        if eqn.primitive.name == "div":
            outside, edge = x == 0, jnp.ones_like(x)
        else:
            outside, info = (x <= low) | (x >= high), jnp.finfo(x.dtype)
            gap = float(info.eps if low else info.tiny**0.25)
            edge = jnp.clip(jax.lax.stop_gradient(x), low + gap, high - gap)
        if eqn.primitive.name == "pow":  # Whole powers have no such bound.
            outside &= inputs[1] != jnp.round(inputs[1])
        assert self.past is not None
        x = jnp.where(outside & jnp.broadcast_to(self.past, outside.shape), edge, x)
        return as_function(eqn)([*inputs[:k], x, *inputs[k + 1 :]])

    def _switch(self, eqn: Any, inputs: list, path: Path) -> tuple[list, dict]:
        kind, (used, keep) = self._site(path).kind, self.given[path]
        (live,) = as_function(eqn)(inputs)
        inputs = [
            jnp.asarray(x, v.aval.dtype) for x, v in zip(inputs, eqn.invars, strict=True)
        ]
        if kind is not NORM:
            inputs = [jnp.broadcast_to(x, live.shape) for x in inputs]
        argument = kind.argument(*inputs).ravel().astype(self.dtype)
        mode = kind.mode(live, *inputs).ravel().astype(used.dtype)
        free = used == self.switches.released
        if keep is not None:
            same = argument == keep.argument
            kept = (
                abs(jnp.where(same, 0, argument - keep.argument)) <= keep.margin
            ) | free
            used = jnp.where(kept, used, mode)
        if kind.counts:
            free |= ~(abs(argument) < np.iinfo(used.dtype).max / 2)
        frozen = kind.frozen(used.reshape(live.shape), live, *inputs)
        result = jnp.where(free.reshape(live.shape), live, frozen)
        return [result], {path: Reading(argument, mode, kind.distance(argument), used)}
