"""The mode that JAX lacks: forward for a reverse rule, and reverse for a `while_loop`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._compile.jaxprs import as_function, calling, equations, rewrite, with_code
from .._compile.tracing import Program, Traced
from .._compile.trees import floats, partial_jvp, replace, stop_gradient, with_floats
from .derivatives import Derivatives, Slot, attach
from .failure import OnFailure
from .layout import Layout
from .vectors import noise

_ENTERED = "closed_call", "cond", "jit", "remat2", "scan"


def with_forward_mode(fn: Traced) -> Traced:
    """`fn`, where each `jax.custom_vjp` call has derivatives of every mode."""
    jaxpr = fn.program.jaxpr
    reverse_only = lambda eqn: eqn.primitive.name == "custom_vjp_call"
    if not any(map(reverse_only, equations(jaxpr))):
        return fn
    rule = lambda eqn: _with_rules(eqn, _ByReverseMode) if reverse_only(eqn) else eqn
    return _with_jaxpr(fn, rewrite(jaxpr, rule))


def with_reverse_mode(fn: Traced) -> Traced:
    """`fn`, where each `while_loop` has a gradient, by a tangent for each input of it."""
    if not _has_loop(fn.program.jaxpr):
        return fn
    return _with_jaxpr(fn, _reversible(fn.program.jaxpr))


def with_every_mode(fn: Traced) -> Traced:
    return with_forward_mode(with_reverse_mode(fn))


def _with_jaxpr(fn: Traced, jaxpr: Any) -> Traced:
    old = fn.program
    program = Program(jaxpr, old.shape, old.rest, old.numbers)
    program.key, program.written = old.key, old.written
    return Traced(program, fn.consts)


def _has_loop(code: Any) -> bool:
    """One inside a custom rule or a solve does not count, since it is not entered."""
    if isinstance(code, tuple | list):
        return any(map(_has_loop, code))
    inside = lambda eqn: eqn.primitive.name in _ENTERED and [*eqn.params.values()]
    eqns = getattr(code, "eqns", ())
    return any(eqn.primitive.name == "while" or _has_loop(inside(eqn)) for eqn in eqns)


def _reversible(jaxpr: Any) -> Any:
    def rule(eqn: Any) -> Any:
        if eqn.primitive.name == "while":
            return _with_rules(eqn, _ByForwardMode)
        return with_code(eqn, _reversible) if eqn.primitive.name in _ENTERED else eqn

    return jaxpr.replace(eqns=list(map(rule, jaxpr.eqns)))


def _with_rules(eqn: Any, kind: type["_ByOneMode"]) -> Any:
    run = as_function(eqn)

    def call(inputs: list) -> list:
        outputs = run(stop_gradient(inputs))
        rules = kind(OnFailure.FLAG, run, inputs)
        return with_floats(outputs, attach(rules, floats(inputs), floats(outputs)))

    return calling(eqn, call)


class _ByOneMode(Derivatives):
    run: Callable = eqx.field(static=True)
    inputs: list[Array]

    def _outputs(self, point: list[Array]) -> list[Array]:
        return floats(self.run(with_floats(self.inputs, point)))


class _ByForwardMode(_ByOneMode):
    def _along(self, directions: list[Slot], point: list[Array]) -> list[Array]:
        if not directions:
            return self._outputs(point)
        earlier = functools.partial(self._along, directions[:-1])
        return partial_jvp(earlier, point, directions[-1])[1]

    def forward(self, point: list[Array], directions: list[Slot]) -> tuple:
        return self._along(directions, point), jnp.int32(0)

    def reverse(
        self, point: list, directions: list, cotangent: Slot, wanted: Any
    ) -> tuple:
        layout = Layout.of([point[i] for i in wanted])

        def coefficient(k: Array) -> Array:
            unit = layout.unflatten(jnp.zeros(layout.size, layout.dtype).at[k].set(1))
            direction = replace([None] * len(point), wanted, unit)
            return _inner(cotangent, self._along([*directions, direction], point))

        flat = jax.lax.map(coefficient, jnp.arange(layout.size)).astype(layout.dtype)
        return [jnp.conj(x) for x in layout.unflatten(flat)], jnp.int32(0)


class _ByReverseMode(_ByOneMode):
    def _form(self, directions: list[Slot], cotangent: Slot) -> Callable:
        """`point -> cotangent . D^k f(point)[directions]`."""
        if not directions:
            return lambda point: _inner(cotangent, self._outputs(point))
        last, form = directions[-1], self._form(directions[:-1], cotangent)
        moved = [i for i, t in enumerate(last) if t is not None]
        return lambda x: _inner([last[i] for i in moved], _gradient(form, x, moved))

    def reverse(
        self, point: list, directions: list, cotangent: Slot, wanted: Any
    ) -> tuple:
        return _gradient(self._form(directions, cotangent), point, wanted), jnp.int32(0)

    def forward(self, point: list[Array], directions: list[Slot]) -> tuple:
        # The form is linear in the cotangent, and its coefficients are the derivative.
        layout = Layout.of(jax.eval_shape(self._outputs, point))
        form = lambda c: self._form(directions, layout.unflatten(c))(point)
        zero = jnp.zeros(layout.size, layout.dtype)
        try:
            # A rule may treat a cotangent of zero apart, or clip a large one.
            flat = jax.grad(form)(layout.eps**0.5 * noise(zero, 0))
        except (NotImplementedError, RuntimeError, ValueError):
            # The rule itself has no derivative, so each coefficient takes a call.
            flat = jax.lax.map(lambda i: form(zero.at[i].set(1)), jnp.arange(zero.size))
        return [jnp.conj(x) for x in layout.unflatten(flat)], jnp.int32(0)


def _gradient(fn: Callable, point: list[Array], wanted: Any) -> list[Array]:
    chosen = [point[i] for i in wanted]
    return jax.grad(lambda chosen: fn(replace(point, wanted, chosen)))(chosen)


def _inner(weights: Slot, values: list[Array]) -> Array:
    pairs = zip(weights, values, strict=True)
    return sum(jnp.sum(w * x).real.astype(float) for w, x in pairs if w is not None)  # type: ignore[return-value]
