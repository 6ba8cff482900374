"""From a JAX function on pytrees to a program on arrays."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compile.context import quiet
from .._compile.jaxprs import equations
from .._compile.trees import is_key, replace, weakly
from .._compile.unstable import Literal
from .cache import Cache
from .flatten import Outline, Spec, flatten, is_array, spec_of
from .nesting import refuse_after_fork
from .program import Indices, Program

_NUMBERS = (float, int)
_LARGEST_INTEGER = 2**30


class Bound(NamedTuple):
    """An exported function, for one structure of its arguments.

    Attributes:
        program: The function, on the arrays that `Exported.bind` returned.
        specs: Those arrays' specs.
        out_specs: The specs of the program's outputs.
        outline: `outline.unflatten(outputs)` is the function's result.
    """

    program: Program
    specs: tuple[Spec, ...]
    out_specs: tuple[Spec, ...]
    outline: Outline


class _Family:
    """The calls that differ only in their Python numbers."""

    def __init__(self, numbers: list[Any], bound: Bound) -> None:
        self.numbers = numbers
        self.bound = bound
        self.varying: Indices = ()
        self.variants: Cache[Any] = Cache()


class Exported:
    """A JAX function, to be called on pytrees that hold a framework's tensors.

    Tensors and NumPy and JAX arrays are traced, and every other leaf is static. A
    Python float or integer is static until it changes. From then on it is traced, if
    `fn` allows, so that a schedule or a counter does not compile at every step.

    The function runs with 64-bit types if JAX's x64 is on or an array has such a type.

    Args:
        fn: The JAX function.
        describe: Gives a tensor's spec, and `None` for any other leaf. It raises for a
            tensor that cannot cross. For an unknown size it may give a stand-in, since
            the program serves every shape.
        constant: Makes a tensor of a NumPy or JAX array.
        kernels: As for a `Program`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        describe: Callable[[Any], Spec | None],
        constant: Callable[[Any], Any],
        kernels: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a JAX function, but got a {type(fn).__name__}.")
        self._fn = fn
        self._describe = describe
        self._constant = constant
        self._kernels = kernels
        self._families: Cache[_Family] = Cache()
        self._flat: Cache[Bound] = Cache()

    def bind(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Bound, list[Any]]:
        """The function for these arguments, and the tensors to run its program on."""
        refuse_after_fork()
        # The commonest call has only tensors, and no structure to look at.
        if not kwargs and all(specs := tuple(map(self._describe, args))):
            key = specs, jax.enable_x64.value, quiet.value
            return self._flat.get(key, lambda: self._bind(args, kwargs)[0]), list(args)
        return self._bind(args, kwargs)

    def _bind(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Bound, list[Any]]:
        leaves, treedef = jax.tree_util.tree_flatten((args, kwargs))
        tensors: list[Any] = []
        specs, keys, numbers = [], [], []
        masked: list[Any] = []
        for leaf in leaves:
            spec = self._describe(leaf)
            if spec is None and is_array(leaf):
                if is_key(leaf):
                    keys.append((len(tensors), jax.random.key_impl(leaf)))
                    leaf = jax.random.key_data(leaf)
                spec, leaf = spec_of(leaf), self._constant(leaf)
            if spec is not None:
                tensors.append(leaf)
                specs.append(spec)
                masked.append(None)
            elif type(leaf) in _NUMBERS:
                numbers.append(leaf)
                masked.append(type(leaf))
            else:
                masked.append(leaf)
        x64 = bool(jax.enable_x64.value)

        def trace(varying: Indices = ()) -> Bound:
            pairs = zip(masked, leaves, strict=True)
            static = tuple(None if mask is None else leaf for mask, leaf in pairs)
            outline = Outline(treedef, static).frozen()
            return _trace(
                self._fn, outline, tuple(specs), dict(keys), varying, x64, self._kernels
            )

        key = (Outline(treedef, tuple(masked)).key(), *specs, *keys, x64, quiet.value)
        family = self._families.get(key, lambda: _Family(numbers, trace()))
        if not numbers:
            return family.bound, tensors
        bound, varying = _choose_variant(family, numbers, trace)
        scalars = zip(varying, bound.specs[len(tensors) :], strict=True)
        tensors += [self._constant(np.array(numbers[i], s.dtype)) for i, s in scalars]
        return bound, tensors


def _choose_variant(
    family: _Family, numbers: list[Any], trace: Callable[[Indices], Bound]
) -> tuple[Bound, Indices]:
    """The function for these numbers, and which of them it takes as arrays."""
    values = list(
        map(repr, numbers)
    )  # NaN must equal itself, and -0.0 must not equal 0.0
    changed = {i for i, x in enumerate(family.numbers) if repr(x) != values[i]}
    if not changed:
        return family.bound, ()
    family.varying = tuple(sorted(changed.union(family.varying)))

    def trace_numbers(varying: Indices) -> tuple[Bound, float] | None:
        try:
            bound = trace(varying)
        except Exception:  # `fn` needs the number; a true fault recurs in `trace(())`
            return None
        first = family.bound
        if (
            bound.out_specs != first.out_specs
            or bound.outline.key() != first.outline.key()
        ):
            return None
        return bound, math.prod((_factors(bound) - _factors(first)).elements())

    # An integer may be a size, which must not keep a changing float from being traced.
    floats = tuple(i for i in family.varying if type(numbers[i]) is float)
    for varying in filter(None, dict.fromkeys([family.varying, floats])):
        others = tuple(None if i in varying else x for i, x in enumerate(values))
        if found := family.variants.get(others, partial(trace_numbers, varying)):
            size = sum(abs(numbers[i]) + 1 for i in varying if i not in floats)
            if not size or size < _LARGEST_INTEGER / found[1]:
                return found[0], varying
    return family.variants.get(tuple(values), lambda: trace(())), ()


def _factors(bound: Bound) -> Counter[float]:
    """By how much each product of scalar integers may grow one. Python's integers
    cannot overflow, so one is traced only while JAX's will not."""
    with jax.enable_x64(bound.program.x64):
        traced = bound.program.fn.trace(*[spec.struct() for spec in bound.specs])
    factors: Counter[float] = Counter()
    for eqn in equations(traced.jaxpr):
        name = eqn.primitive.name
        if name in ("mul", "integer_pow", "shift_left"):
            known = [abs(v.val) for v in eqn.invars if isinstance(v, Literal)]
            if (aval := eqn.outvars[0].aval).dtype.kind == "i" and not aval.shape:
                factors[
                    1.0 + float(known[0]) if known and name == "mul" else math.inf
                ] += 1
    return factors


def _trace(
    fn: Callable[..., Any],
    outline: Outline,
    specs: tuple[Spec, ...],
    keys: dict[int, Any],
    varying: Indices,
    x64: bool,
    kernels: bool,
) -> Bound:
    """Trace `fn` on arrays of `specs`, followed by the Python numbers at `varying`."""
    wide = x64 or any(spec.wide for spec in specs)
    # Integer labels turn x64 on, but must not make a float32 model's results float64.
    inexact = [spec for spec in specs if spec.inexact]
    narrow = wide and not x64 and inexact and not any(spec.wide for spec in inexact)
    numbers = [i for i, leaf in enumerate(outline.static) if type(leaf) in _NUMBERS]
    slots = tuple(numbers[i] for i in varying)
    kinds = [type(outline.static[i]) for i in slots]
    n = len(specs)
    outlines: dict[str, Outline] = {}
    hushed = quiet.value  # derivatives are traced later, outside of the caller's context

    def flat(*arrays: Any) -> list[Any]:
        inputs = list(arrays[:n])
        for i, impl in keys.items():
            inputs[i] = jax.random.wrap_key_data(inputs[i], impl=impl)
        scalars = list(map(weakly, arrays[n:], kinds))
        static = tuple(replace(outline.static, slots, scalars))
        args, kwargs = Outline(outline.treedef, static).unflatten(inputs)
        with quiet(hushed or quiet.value):
            outputs, outlines["result"] = flatten(fn(*args, **kwargs))
        outputs = [jax.random.key_data(y) if is_key(y) else y for y in outputs]
        return [_narrow(y) if narrow else jnp.asarray(y) for y in outputs]

    program = Program(flat, wide, kernels=kernels)
    bits = 64 if wide else 32
    specs += tuple(Spec((), np.dtype(f"{kind.__name__}{bits}")) for kind in kinds)
    out_specs = program.out_specs(specs)
    return Bound(program, specs, out_specs, outlines["result"])


def _narrow(array: Any) -> jax.Array:
    dtype = {"float64": np.float32, "complex128": np.complex64}.get(array.dtype.name)
    return jnp.asarray(array, dtype)
