"""A program with the shapes of its inputs and outputs, which may be partly unknown."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import tensorflow as tf

from ..._bridge import Bound, Exported, Indices, Outline, Program, Spec
from ..._compile import context
from ._tensors import constant, densify, describe

_SYMBOLS = jax.export.SymbolicScope()
# Sizes to try for an unknown one, if the function cannot be traced on a symbol.
_TRIAL_SIZES = (2, 12, 3, 4, 5, 6, 7, 8, 1)


class Call(NamedTuple):
    """What one TensorFlow operation computes.

    A size in a spec is an integer, a symbolic dimension of JAX's, or `None`. Only a
    call that is not `portable` has `None`.
    """

    program: Program
    specs: tuple[Spec, ...]
    out_specs: tuple[Spec, ...]
    portable: bool

    def jvp(self, wrt: Indices) -> "Call":
        """As `Program.jvp`."""
        specs = self.specs + tuple(self.specs[i] for i in wrt)
        out_specs = tuple(spec for spec in self.out_specs if spec.inexact)
        return Call(self.program.jvp(wrt), specs, out_specs, self.portable)

    def vjp(self, wrt: Indices, used: Indices) -> "Call":
        """As `Program.vjp`."""
        specs = self.specs + tuple(self.out_specs[i] for i in used)
        out_specs = tuple(self.specs[i] for i in wrt)
        return Call(self.program.vjp(wrt, used), specs, out_specs, self.portable)

    def vmap(self, stacked: Sequence[bool], size: int | None) -> "Call":
        """The map over a leading axis of the `stacked` inputs."""
        # Each level of mapping adds an axis, so the ranks tell their symbols apart.
        depth = sum(len(spec.shape) for spec in self.specs)
        batch = _symbol(f"batch{depth}") if size is None else size
        grow = lambda spec: Spec((batch, *spec.shape), spec.dtype)
        return Call(
            self.program.vmap(tuple(0 if flag else None for flag in stacked)),
            tuple(grow(s) if f else s for s, f in zip(self.specs, stacked, strict=True)),
            tuple(map(grow, self.out_specs)),
            self.portable,
        )


def static_shape(spec: Spec) -> tf.TensorShape:
    """What TensorFlow can know of a shape before it runs."""
    return tf.TensorShape([n if isinstance(n, int) else None for n in spec.shape])


@contextlib.contextmanager
def portable_solves() -> Iterator[None]:
    """Make the solves traced within use neither a host callback nor LAPACK."""
    with context.quiet(True), context.portable(True):
        yield


class _StandIn:
    """A tensor, with sizes in place of its unknown ones. It is not a pytree."""

    def __init__(self, tensor: tf.Tensor, spec: Spec) -> None:
        self.tensor, self.spec = tensor, spec


def _describe(leaf: Any) -> Spec | None:
    return leaf.spec if isinstance(leaf, _StandIn) else describe(leaf)


def _symbol(name: str) -> Any:
    return jax.export.symbolic_shape(name, scope=_SYMBOLS)[0]


class Binder:
    """Finds the `Call` of a JAX function for given TensorFlow arguments."""

    def __init__(self, fn: Callable[..., Any], portable: bool) -> None:
        self._exported = Exported(fn, _describe, constant)
        self._portable = portable

    def bind(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, list[tf.Tensor], Outline]:
        """The call, its input tensors, and the outline of its result."""
        tree = densify((args, kwargs))
        with portable_solves() if self._portable else contextlib.nullcontext():
            if tf.executing_eagerly() or not any(map(_is_vague, jax.tree.leaves(tree))):
                bound, tensors = self._exported.bind(*tree)
            else:
                bound, tensors = self._bind_unknown(tree)
        call = Call(bound.program, bound.specs, bound.out_specs, self._portable)
        return call, tensors, bound.outline

    def _bind_sized(
        self, tree: Any, size: Callable[[int], Any]
    ) -> tuple[Bound, list[tf.Tensor]]:
        """Bind with `size(axis)` in place of each unknown size."""

        def stand_in(leaf: Any) -> Any:
            if (spec := describe(leaf)) is None:
                return leaf
            shape = [size(axis) if n is None else n for axis, n in enumerate(spec.shape)]
            return _StandIn(leaf, Spec(tuple(shape), spec.dtype))

        bound, leaves = self._exported.bind(*jax.tree.map(stand_in, tree))
        return bound, [x.tensor if isinstance(x, _StandIn) else x for x in leaves]

    def _bind_unknown(self, tree: Any) -> tuple[Bound, list[tf.Tensor]]:
        # The unknown sizes are unrelated, or equal along each axis, or all equal.
        counter = itertools.count()
        namings = [lambda axis: next(counter), lambda axis: axis, lambda axis: 0]
        for naming in namings:
            try:
                return self._bind_sized(tree, lambda axis: _symbol(f"n{naming(axis)}"))  # noqa: B023
            except Exception as error:
                failure = error
        found, failure_at_a_size = self._try_sizes(tree)
        if not found:
            raise failure_at_a_size
        if self._portable:
            raise ValueError(
                "With portable=True, a size can be unknown only if the function never "
                "needs its value, as with a batch under jax.vmap. Fix the size in the "
                f"input_signature. Tracing said: {str(failure).splitlines()[0]}"
            ) from failure
        (bound, tensors), (other, _) = found[0], found[-1]

        def agreed(a: Spec, b: Spec) -> Spec:
            pairs = zip(a.shape, b.shape, strict=True)
            shape: Any = [m if m == n and len(found) > 1 else None for m, n in pairs]
            return Spec(tuple(shape), a.dtype)

        specs = tuple(spec for x in tensors if (spec := describe(x)))
        out_specs = tuple(map(agreed, bound.out_specs, other.out_specs))
        return bound._replace(specs=specs, out_specs=out_specs), tensors

    def _try_sizes(self, tree: Any) -> tuple[list[Any], Exception]:
        """Up to two bindings with a number for the unknown sizes, and the first error."""
        shapes = [spec.shape for x in jax.tree.leaves(tree) if (spec := describe(x))]
        known = [n for shape in shapes for n in shape if n]
        found: list[Any] = []
        failures = []
        for size in dict.fromkeys([*_TRIAL_SIZES, *known]):
            try:
                found.append(self._bind_sized(tree, lambda axis: size))  # noqa: B023
            except Exception as error:
                error.add_note(f"The function was traced with {size} for unknown sizes.")
                failures.append(error)
            if len(found) == 2:
                break
        return found, next(iter(failures), Exception())


def _is_vague(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and not leaf.shape.is_fully_defined()
