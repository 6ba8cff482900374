"""From a JAX function on pytrees to a program on arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compile.context import quiet
from .._compile.trees import is_key, replace, weak_float
from .cache import Cache
from .flatten import Outline, Spec, flatten, is_array, spec_of
from .program import Indices, Program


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
    """The calls that differ only in their Python floats."""

    def __init__(self, floats: list[float], bound: Bound) -> None:
        self.floats = floats
        self.bound = bound
        self.varying: Indices = ()
        self.variants: Cache[Any] = Cache()


class Exported:
    """A JAX function, to be called on pytrees that hold a framework's tensors.

    Tensors and NumPy and JAX arrays are traced, and every other leaf is static. A
    Python float is static until it changes. From then on it is traced, if `fn` allows,
    so that a schedule does not compile at every step.

    The function runs with 64-bit types if JAX's x64 is on or an array has such a type.

    Args:
        fn: The JAX function.
        describe: Gives a tensor's spec, and `None` for any other leaf. It raises for a
            tensor that cannot cross. For an unknown size it may give a stand-in, since
            the program serves every shape.
        constant: Makes a tensor of a NumPy or JAX array.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        describe: Callable[[Any], Spec | None],
        constant: Callable[[Any], Any],
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a JAX function, but got a {type(fn).__name__}.")
        self._fn = fn
        self._describe = describe
        self._constant = constant
        self._families: Cache[_Family] = Cache()

    def bind(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Bound, list[Any]]:
        """The function for these arguments, and the tensors to run its program on."""
        leaves, treedef = jax.tree_util.tree_flatten((args, kwargs))
        tensors: list[Any] = []
        specs, keys, floats = [], [], []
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
            elif type(leaf) is float:
                floats.append(leaf)
                masked.append(float)
            else:
                masked.append(leaf)
        x64 = bool(jax.enable_x64.value)

        def trace(varying: Indices = ()) -> Bound:
            pairs = zip(masked, leaves, strict=True)
            static = tuple(None if mask is None else leaf for mask, leaf in pairs)
            outline = Outline(treedef, static).frozen()
            return _trace(self._fn, outline, tuple(specs), dict(keys), varying, x64)

        key = (Outline(treedef, tuple(masked)).key(), *specs, *keys, x64, quiet.value)
        family = self._families.get(key, lambda: _Family(floats, trace()))
        if not floats:
            return family.bound, tensors
        bound, varying = _choose_variant(family, floats, trace)
        scalars = zip(varying, bound.specs[len(tensors) :], strict=True)
        tensors += [self._constant(np.array(floats[i], s.dtype)) for i, s in scalars]
        return bound, tensors


def _choose_variant(
    family: _Family, floats: list[float], trace: Callable[[Indices], Bound]
) -> tuple[Bound, Indices]:
    """The function for these floats, and which of them it takes as arrays."""
    values = [x.hex() for x in floats]
    changed = {i for i, x in enumerate(family.floats) if x.hex() != values[i]}
    if not changed:
        return family.bound, ()
    varying = family.varying = tuple(sorted(changed.union(family.varying)))

    def trace_floats() -> Bound | None:
        try:
            bound = trace(varying)
        except Exception:  # `fn` needs the number; a true fault recurs in `trace(())`
            return None
        first = family.bound
        same = bound.out_specs == first.out_specs
        return bound if same and bound.outline.key() == first.outline.key() else None

    others = tuple(None if i in varying else x for i, x in enumerate(values))
    if bound := family.variants.get(others, trace_floats):
        return bound, varying
    return family.variants.get(tuple(values), lambda: trace(())), ()


def _trace(
    fn: Callable[..., Any],
    outline: Outline,
    specs: tuple[Spec, ...],
    keys: dict[int, Any],
    varying: Indices,
    x64: bool,
) -> Bound:
    """Trace `fn` on arrays of `specs`, followed by the floats numbered `varying`."""
    wide = x64 or any(spec.wide for spec in specs)
    # Integer labels turn x64 on, but must not make a float32 model's results float64.
    inexact = [spec for spec in specs if spec.inexact]
    narrow = wide and not x64 and inexact and not any(spec.wide for spec in inexact)
    floats = [i for i, leaf in enumerate(outline.static) if type(leaf) is float]
    slots = tuple(floats[i] for i in varying)
    n = len(specs)
    outlines: dict[str, Outline] = {}
    hushed = quiet.value  # derivatives are traced later, outside of the caller's context

    def flat(*arrays: Any) -> list[Any]:
        inputs = list(arrays[:n])
        for i, impl in keys.items():
            inputs[i] = jax.random.wrap_key_data(inputs[i], impl=impl)
        scalars = [weak_float(x) for x in arrays[n:]]
        static = tuple(replace(outline.static, slots, scalars))
        args, kwargs = Outline(outline.treedef, static).unflatten(inputs)
        with quiet(hushed or quiet.value):
            outputs, outlines["result"] = flatten(fn(*args, **kwargs))
        outputs = [jax.random.key_data(y) if is_key(y) else y for y in outputs]
        return [_narrow(y) if narrow else jnp.asarray(y) for y in outputs]

    program = Program(flat, wide)
    specs += (Spec((), np.dtype(np.float64 if wide else np.float32)),) * len(varying)
    out_specs = program.out_specs(specs)
    return Bound(program, specs, out_specs, outlines["result"])


def _narrow(array: Any) -> jax.Array:
    dtype = {"float64": np.float32, "complex128": np.complex64}.get(array.dtype.name)
    return jnp.asarray(array, dtype)
