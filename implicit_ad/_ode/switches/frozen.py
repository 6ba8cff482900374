"""Running a field with the modes of its switches frozen."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._analysis.formulas.reading import with_formulas
from ..._compile.jaxprs import as_function, interpret
from ..._compile.tracing import Program, Traced, trace
from ..._core.vectors import Scalar, Vector
from ..norms import LARGE
from ..search import Values
from .finding import Site
from .kinds import bodies

Modes = Int[Array, " switches"]


class Reading(eqx.Module):
    """Each switch's argument, the mode that it calls for and its distance from the
    boundary. `used` is the mode that the field was given."""

    argument: Values
    mode: Modes
    distance: Values
    used: Modes


@dataclasses.dataclass(frozen=True)
class Switches:
    """Some `sites` of a field's `program`. Their switches are laid end to end."""

    program: Program
    sites: tuple[Site, ...]

    @property
    def size(self) -> int:
        return sum(site.size for site in self.sites)

    @property
    def dtype(self) -> Any:
        return jnp.int32 if any(site.kind.counts for site in self.sites) else jnp.int8

    def only(self, keep: Callable[[Site], bool]) -> "Switches | None":
        sites = tuple(filter(keep, self.sites))
        return Switches(self.program, sites) if sites else None

    def for_order(self, order: int) -> "Switches | None":
        """Those at which a derivative of this order jumps. A network's many kinks are
        left to JAX's convention, in which they have no curvature."""
        few = sum(site.size for site in self.sites if not site.jump) <= LARGE
        return self.only(lambda site: site.jump or (order > 1 and few))

    def field(self, fn: Traced, t: Scalar, y: Vector, modes: Modes) -> Vector:
        return _slope(self, fn.consts, t, y, modes)

    def read(
        self, fn: Traced, t: Scalar, y: Vector, modes: Modes, margin: Values | None = None
    ) -> Reading:
        """Given a `margin`, a switch that is further from its boundary is not frozen."""
        return _reading(self, fn.consts, t, y, modes, margin)


@functools.partial(jax.jit, static_argnums=0)
def _slope(switches: Switches, *inputs: Any) -> Vector:
    return with_formulas(trace(lambda xs: _run(switches, *xs, None)[0], inputs))()  # type: ignore[call-arg]


@functools.partial(jax.jit, static_argnums=0)
def _reading(switches: Switches, *inputs: Any) -> Reading:
    return with_formulas(trace(lambda xs: _run(switches, *xs)[1], inputs))()


def _run(
    switches: Switches, consts: list, t: Scalar, y: Vector, modes: Modes, margin: Any
) -> tuple[Vector, Reading]:
    ends = list(itertools.accumulate(site.size for site in switches.sites))
    parts = {
        s.path: slice(e - s.size, e) for s, e in zip(switches.sites, ends, strict=True)
    }
    interpreter = _Interpreter(switches.sites, parts, modes, margin, t.dtype)
    (slope,), readings = interpreter.call(switches.program.jaxpr, [*consts, t, y], ())
    ordered = [readings[site.path] for site in switches.sites]
    return slope, jax.tree.map(lambda *xs: jnp.concatenate(xs), *ordered)


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    sites: tuple[Site, ...]
    parts: dict[tuple, slice]
    modes: Modes
    margin: Values | None
    dtype: Any

    def call(self, closed: Any, inputs: list, path: tuple) -> tuple[list, dict]:
        readings: dict = {}

        def apply(i: int, eqn: Any, inputs: list) -> list:
            outputs, more = self._apply(eqn, inputs, (*path, i))
            readings.update(more)
            return outputs

        return interpret(closed, inputs, apply), readings

    def _apply(self, eqn: Any, inputs: list, path: tuple) -> tuple[list, dict]:
        within = [site for site in self.sites if site.path[: len(path)] == path]
        if not within:
            return as_function(eqn)(inputs), {}
        if within[0].path == path:
            return self._switch(within[0], eqn, inputs)
        if eqn.primitive.name != "cond":
            return self.call(bodies(eqn)[0], inputs, (*path, 0))

        def branch(k: int, body: Any) -> tuple[list, dict]:
            outputs, readings = self.call(body, inputs[1:], (*path, k))
            return outputs, {site.path: self._idle(site) for site in within} | readings

        branches = [functools.partial(branch, *pair) for pair in enumerate(bodies(eqn))]
        return jax.lax.switch(inputs[0], branches)

    def _idle(self, site: Site) -> Reading:
        """A switch in a branch that is not taken stays as it is."""
        modes, zero = self.modes[self.parts[site.path]], jnp.zeros(site.size, self.dtype)
        return Reading(zero, modes, zero + jnp.inf, modes)

    def _switch(self, site: Site, eqn: Any, inputs: list) -> tuple[list, dict]:
        kind, part = site.kind, self.parts[site.path]
        (live,) = as_function(eqn)(inputs)
        like = lambda x, v: jnp.broadcast_to(jnp.asarray(x, v.aval.dtype), live.shape)
        inputs = list(map(like, inputs, eqn.invars))
        argument = kind.argument(*inputs).ravel().astype(self.dtype)
        mode = kind.mode(live, *inputs).ravel().astype(self.modes.dtype)
        distance, used = kind.distance(argument), self.modes[part]
        if self.margin is not None:
            used = jnp.where(distance <= self.margin[part], used, mode)
        result = kind.frozen(used.reshape(live.shape), live, *inputs)
        return [result], {site.path: Reading(argument, mode, distance, used)}
