"""Derivatives of every mode and order, from one forward and one reverse rule.

Every derivative of a function `f` at `x` is a partial derivative of the multilinear form

    c . D^k f(x)[v_1, ..., v_k].

Leaving out the cotangent `c` gives a directional derivative, and leaving out one of the
directions gives a gradient. One primitive stands for the whole family: its jvp adds a
direction, and its transpose changes which argument is left out. JAX never looks inside
the rules, so they may use loops of any length.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .. import _native as native
from .._compile.context import spanned
from .._compile.devices import sum_over_span
from .._compile.jaxprs import by_value
from .._compile.kernels import has_kernels, lower_plainly, lower_with_kernels
from .._compile.trees import stop_gradient
from .._compile.unstable import ShapedArray, ad, mlir, primitive
from .failure import OnFailure, raise_on
from .results import Code, first_failure
from .vectors import Count, Flag, all_finite

# One entry for each input, or for each output. `None` is zero.
Slot = list[Array | None]


class Derivatives(eqx.Module):
    """The rules for a function from a list of arrays to a list of arrays.

    Each also returns a code. Unless that is success, the derivative raises or is NaN.
    It is zero, whatever the rule gives, if a direction or the cotangent is all zeros.
    """

    on_failure: OnFailure = eqx.field(static=True)

    @abc.abstractmethod
    def forward(self, point: list[Array], directions: list[Slot]) -> tuple[list, Count]:
        """The derivative of every output, along each of `directions` in turn."""

    @abc.abstractmethod
    def reverse(
        self, point: list[Array], directions: list[Slot], cotangent: Slot, wanted: tuple
    ) -> tuple[list, Count]:
        """The gradient of `cotangent . forward(...)` in the `wanted` inputs."""

    def check(self, order: int, reverse: bool) -> None:
        """Raise if the rules do not have this mode."""

    def in_batch(self, members: Any) -> "Derivatives":
        """The rules for one of so many members that differ in the rules' own arrays."""
        return self


def attach(rules: Derivatives, point: list[Array], value: list[Array]) -> list[Array]:
    """`value`, as a function of `point` whose derivatives are given by `rules`."""
    arrays, static = eqx.partition(stop_gradient(rules), eqx.is_array)
    data, treedef = jax.tree.flatten(arrays)
    operands = [
        (_Role(slot, index, ()), x)
        for slot, xs in ((_DATA, data), (_POINT, point), (_VALUE, stop_gradient(value)))
        for index, x in enumerate(xs)
    ]
    outputs = tuple((i, jax.typeof(x)) for i, x in enumerate(value))
    return _bind(_Form(treedef, static, len(value), outputs), operands)


# Slots from zero up are directions.
_DATA, _POINT, _VALUE, _COTANGENT = range(-4, 0)


class _Role(NamedTuple):
    slot: int
    position: int
    batched: tuple[bool, ...]  # By each `vmap`, outermost first. Those axes lead.


@dataclasses.dataclass(frozen=True, eq=False)
class _Form:
    treedef: Any
    static: Derivatives
    output_count: int
    results: tuple[tuple[int, ShapedArray], ...]  # Which outputs, or which gradients.
    roles: tuple[_Role, ...] = ()
    batch: tuple[int, ...] = ()
    span: Any = dataclasses.field(default_factory=lambda: spanned.value)

    def __repr__(self) -> str:
        return type(self.static).__name__


def _bind(form: _Form, operands: Sequence[tuple[_Role, Any]]) -> list[Array]:
    roles, arrays = zip(*operands, strict=True)
    return _form_p.bind(*arrays, form=dataclasses.replace(form, roles=roles))


@dataclasses.dataclass(frozen=True)
class _Member:
    """A form without its batch. Equal ones share a trace, however many places need it."""

    treedef: Any
    static: Derivatives = dataclasses.field(compare=False)
    key: Any
    members: Any
    operands: tuple[tuple[int, int], ...]  # The slot and the position of each.
    output_count: int
    wanted: tuple[int, ...]

    @classmethod
    def of(cls, form: _Form) -> "_Member":
        own = zip(
            *(role.batched for role in form.roles if role.slot == _DATA), strict=True
        )
        return cls(
            treedef=form.treedef,
            static=form.static,
            key=by_value(form.static),
            members=math.prod(itertools.compress(form.batch, map(any, own))),
            operands=tuple((role.slot, role.position) for role in form.roles),
            output_count=form.output_count,
            wanted=tuple(i for i, _ in form.results),
        )


def _evaluate(*arrays: Array, form: _Form) -> list[Array]:
    values = [i for i, role in enumerate(form.roles) if role.slot == _VALUE]
    fn: Any = lambda *arrays: [arrays[i] for i in values]
    if not values:
        fn = functools.partial(_evaluate_member, _Member.of(form))
    for level, size in reversed(list(enumerate(form.batch))):
        axes = tuple(0 if role.batched[level] else None for role in form.roles)
        fn = jax.vmap(fn, axes, axis_size=size)
    with spanned(form.span):
        return fn(*arrays)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_member(form: _Member, *arrays: Array) -> list[Array]:
    slots: dict[int, dict[int, Array]] = {_DATA: {}, _POINT: {}}
    for (slot, position), x in zip(form.operands, arrays, strict=True):
        slots.setdefault(slot, {})[position] = x
    data, point = list(slots.pop(_DATA).values()), list(slots.pop(_POINT).values())
    rules = eqx.combine(jax.tree.unflatten(form.treedef, data), form.static)
    rules = rules.in_batch(form.members)
    used = lambda slot: jnp.stack([(x != 0).any() for x in slot.values()]).sum()
    needed = jnp.stack([sum_over_span(used(slot)) > 0 for slot in slots.values()]).all()
    given = _finite([x for slot in slots.values() for x in slot.values()])

    cotangent = slots.pop(_COTANGENT, None)
    directions = [[slot.get(i) for i in range(len(point))] for slot in slots.values()]
    wanted = form.wanted
    rules.check(len(directions) + (cotangent is not None), cotangent is not None)
    if cotangent is None:
        results, code = rules.forward(point, directions)
        results = [results[i] for i in wanted]
    else:
        padded = [cotangent.get(i) for i in range(form.output_count)]
        results, code = rules.reverse(point, directions, padded, wanted)

    failed = code != Code.success
    results = [jnp.where(needed, jnp.where(failed, jnp.nan, x), 0) for x in results]
    if rules.on_failure is not OnFailure.RAISE:
        return results
    broken = given & ~_finite(results)
    code = first_failure((needed & failed, code), (broken, Code.nonfinite_derivative))
    return raise_on(code, results)


def _finite(arrays: Sequence[Array]) -> Flag:
    return jnp.stack([all_finite(x) for x in arrays]).all()


def _abstract(*_: Any, form: _Form) -> list[ShapedArray]:
    return [ShapedArray(form.batch + a.shape, a.dtype) for _, a in form.results]


def _jvp(primals: Sequence, tangents: Sequence, *, form: _Form) -> tuple[list, list]:
    operands = list(zip(form.roles, primals, strict=True))
    operands = [(role, x) for role, x in operands if role.slot != _VALUE]
    moving: dict[int, list] = {}
    for role, t in zip(form.roles, tangents, strict=True):
        if role.slot not in (_DATA, _VALUE) and not isinstance(t, ad.Zero):
            moving.setdefault(role.slot, []).append((role, t))
    terms = []
    for slot, new in moving.items():
        if slot == _POINT:
            fresh = max(-1, *(role.slot for role in form.roles)) + 1
            term = operands + [(role._replace(slot=fresh), t) for role, t in new]
        else:
            term = [(role, x) for role, x in operands if role.slot != slot] + new
        terms.append(_bind(form, term))
    out = _form_p.bind(*primals, form=form)
    if not terms:
        return out, [ad.Zero(jax.typeof(x)) for x in out]
    return out, [functools.reduce(jnp.add, xs) for xs in zip(*terms, strict=True)]


def _transpose(cotangents: Sequence, *arrays: Any, form: _Form) -> list:
    operands = list(zip(form.roles, arrays, strict=True))
    linear = [(role, x.aval) for role, x in operands if ad.is_undefined_primal(x)]
    (slot,) = {role.slot for role, _ in linear}
    if any(role.slot == _COTANGENT for role in form.roles):
        filled = max(-1, *(role.slot for role in form.roles)) + 1
    else:
        filled = _COTANGENT
    everywhere = (True,) * len(form.batch)
    new = [
        (_Role(filled, i, everywhere), c)
        for (i, _), c in zip(form.results, cotangents, strict=True)
        if not isinstance(c, ad.Zero)
    ]
    if not new:
        return [None] * len(arrays)
    member = lambda role, a: ShapedArray(a.shape[sum(role.batched) :], a.dtype)
    results = tuple((role.position, member(role, a)) for role, a in linear)
    kept = [(role, x) for role, x in operands if role.slot != slot]
    gradients = _bind(dataclasses.replace(form, results=results), kept + new)
    summed = {
        role: x.sum([level for level, own in enumerate(role.batched) if not own])
        for (role, _), x in zip(linear, gradients, strict=True)
    }
    return [summed.get(role) for role in form.roles]


def _batch(arrays: Sequence, axes: Sequence, *, form: _Form) -> tuple[list, list]:
    mapped = lambda role, axis: role._replace(batched=(axis is not None, *role.batched))
    operands = [
        (mapped(role, axis), x if axis is None else jnp.moveaxis(x, axis, 0))
        for role, x, axis in zip(form.roles, arrays, axes, strict=True)
    ]
    size = next(x.shape[0] for role, x in operands if role.batched[0])
    out = _bind(dataclasses.replace(form, batch=(size, *form.batch)), operands)
    return out, [0] * len(out)


def _lower(ctx: Any, *operands: Any, form: _Form) -> Any:
    evaluate = lambda xs: _evaluate(*xs, form=form)
    if has_kernels(ctx):
        return lower_with_kernels(ctx, operands, evaluate, math.prod(form.batch))
    return lower_plainly(ctx, operands, evaluate)


_form_p = primitive("derivative", _evaluate, _abstract, _jvp, _transpose, _batch)
mlir.register_lowering(_form_p, _lower)
native.DEFINITIONS[_form_p.name] = _evaluate
