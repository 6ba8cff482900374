"""A NumPy array whose operations are recorded on the tape."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pyadjoint import annotate_tape, get_working_tape

from ..._bridge import spec_of
from ..._compile.trees import is_tracer
from ._block import record
from ._operation import Operations
from ._overloaded import OverloadedArray, is_overloaded, plain, scalar
from ._unstable import has_schedule, original_operands

Shape = tuple[int, ...]

_operations = Operations(jit=True, size=1024)
_in_numpy = Operations(jit=False, size=1024)

# Methods that only move entries about.
_MOVES = "copy diagonal flatten ravel repeat reshape squeeze swapaxes take transpose"
# Methods that are the NumPy function of the same name.
_FUNCTIONS = "clip cumprod cumsum dot max mean min prod round std sum trace var"
_FUNCTIONS += " argmax argmin argpartition argsort nonzero searchsorted"
# NumPy functions that write to their first argument, and that read only its shape.
_WRITERS = {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_SHAPED_LIKE = {"empty_like", "ones_like", "zeros_like"}


class array(OverloadedArray):
    """A NumPy array of reals that pyadjoint can differentiate.

    Operators, indexing, assignment, and the NumPy functions and methods that
    `jax.numpy` also has are taped. Results are copies and never views, and a scalar
    result is an `AdjFloat`. It serves as a `Control` and as a functional.

    Args:
        values: Anything that `numpy.array` takes; it is copied. Integers become
            float64. `AdjFloat`s and `array`s in it stay connected to the tape.
        dtype: A real floating type.

    Example:
        ```python
        a = array([1.0, 2.0])
        loss = np.sum(np.sin(a) * a[0])
        ReducedFunctional(loss, Control(a)).derivative()
        ```
    """

    def __new__(cls, values: Any, dtype: Any = None) -> "array":
        data = np.array(_plain(values), dtype=dtype)
        if dtype is None and data.dtype.kind in "biu":
            data = data.astype(float)
        if data.dtype.kind != "f":
            raise TypeError(
                f"An array on the tape holds real numbers, but got dtype {data.dtype}."
            )
        self: Any = data.view(cls)
        if annotate_tape() and _holds_overloaded(values):
            self._become(_tape(jnp.array, "array", values, dtype=data.dtype))
        return self

    def __repr__(self) -> str:
        return repr(plain(self))

    def __str__(self) -> str:
        return str(plain(self))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any
    ) -> Any:
        inputs = original_operands(inputs)
        if any(map(is_tracer, inputs)):
            return getattr(jnp, ufunc.__name__)(*_plain(inputs), **kwargs)
        if method == "at":
            return _write_untaped(ufunc.at, f"{ufunc.__name__}.at", *inputs)
        inputs = tuple(_operand(x) for x in inputs)
        if method == "__call__":
            return _apply(ufunc, ufunc.__name__, inputs, kwargs)
        name = f"{ufunc.__name__}.{method}"
        return _apply(getattr(ufunc, method), name, inputs, kwargs)

    def __array_function__(self, fn: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{fn.__module__}.{fn.__name__}".removeprefix("numpy.")
        if name in _WRITERS:
            return _write_untaped(fn, name, *args, **kwargs)
        if name in _SHAPED_LIKE:
            return _wrap(fn(*_plain(args), **_plain(kwargs)))
        return _apply(fn, name, args, dict(kwargs))

    def __getitem__(self, key: Any) -> Any:
        return self._move("__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not annotate_tape():
            self._leave_tape()
            plain(self)[_plain(key)] = _plain(value)
            return
        value = _operand(value)
        sources = _integers(_written, "setitem", self.shape, key, np.shape(value))
        self._become(_tape(_scatter, "setitem", self, value, sources))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    @property
    def T(self) -> Any:
        """The transpose."""
        return self.transpose()

    @property
    def mT(self) -> Any:
        """The transpose of the last two axes."""
        return self.swapaxes(-1, -2)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """A copy of another type, which is taped if that is a real type."""
        if np.dtype(dtype).kind == "f":
            return array(self, dtype)
        if np.dtype(dtype).kind in "biu" and annotate_tape():
            return _integers(np.asarray, "astype", self, np.dtype(dtype))
        return plain(self).astype(dtype, *args, **kwargs)

    def fill(self, value: Any) -> None:
        """Set every entry to `value`."""
        self[...] = value

    def sort(self, axis: Any = -1) -> None:  # type: ignore[override]
        """Sort in place."""
        self[...] = np.sort(self, axis)

    def _move(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Apply a method that only moves entries, as a gather of their numbers.

        So NumPy's own rules and errors hold, and one compilation serves every index.
        """
        if not annotate_tape():
            moved = getattr(plain(self), method)(*_plain(args), **_plain(kwargs))
            return _wrap(np.array(moved)[()])
        name = method.strip("_")
        sources = _integers(_moved, name, self.shape, method, *args, **kwargs)
        return _tape(_gather_flat, name, self, sources)

    def _become(self, result: Any) -> None:
        """Take the values of a block's `result`, and its place on the tape."""
        self.block_variable.save_output(overwrite=False)
        self._leave_copy()
        plain(self)[...] = plain(result)
        if is_overloaded(result):
            self.block_variable = variable = result.block_variable
            variable.output = self

    def _leave_tape(self) -> None:
        """Before an untaped change: the tape's copy will no longer be this array."""
        if self._leave_copy() or self.block_variable.checkpoint is not None:
            self.clear_block_variable()

    def _leave_copy(self) -> bool:
        """Before any change, if a schedule may free the tape's copy and read `output`."""
        tape, variable = get_working_tape(), self.block_variable
        needed = tape is not None and has_schedule(tape) and variable.last_use >= 0
        if needed:
            variable.output = self._ad_copy()
        return needed


def _gather_flat(x: Any, sources: Any) -> Any:
    return x.ravel()[sources]


def _scatter(x: Any, value: Any, sources: Any) -> Any:
    return jnp.concatenate([x.ravel(), jnp.ravel(value).astype(x.dtype)])[sources]


def _numbering(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _moved(shape: Shape, method: str, /, *args: Any, **kwargs: Any) -> np.ndarray:
    """The source of each entry that such a method gives."""
    return np.array(getattr(_numbering(shape), method)(*args, **kwargs))


def _written(shape: Shape, key: Any, value_shape: Shape) -> np.ndarray:
    """Each entry's source, among the old entries followed by those of the value."""
    sources = _numbering(shape)
    sources[key] = sources.size + _numbering(value_shape)
    return sources


class _Slice(NamedTuple):
    """A slice as a pytree, since its ends may be on the tape."""

    start: Any
    stop: Any
    step: Any


def _integers(fn: Callable, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The integers or booleans that NumPy's `fn` gives, which a replay finds again."""
    opened = lambda x: _Slice(x.start, x.stop, x.step) if type(x) is slice else x
    if not _holds_overloaded(tree := jax.tree.map(opened, (args, kwargs))):
        return fn(*args, **kwargs)
    operation, leaves = _in_numpy.find(_OnHost(fn), *tree)
    return record(operation, leaves, array, name, frozen=range(len(leaves)))


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """A NumPy function, for JAX arrays and `_Slice`s."""

    fn: Callable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, (args, kwargs)
        )
        is_slice = lambda x: type(x) is _Slice
        closed = lambda x: slice(*x) if is_slice(x) else x
        args, kwargs = jax.tree.map(closed, (args, kwargs), is_leaf=is_slice)
        return self.fn(*args, **kwargs)


def _holds_overloaded(tree: Any) -> bool:
    return any(map(is_overloaded, jax.tree.leaves(tree)))


def _plain(tree: Any) -> Any:
    return jax.tree.map(plain, tree)


def _operand(x: Any) -> Any:
    """`x`, as an array if it is a list, which JAX does not take."""
    if not isinstance(x, list | tuple):
        return x
    return array(x) if _holds_overloaded(x) else np.array(x)


def _lists_to_arrays(x: Any) -> Any:
    """`x`, with arrays for the lists of numbers in it."""
    if isinstance(x, list | tuple) and any(isinstance(y, np.ndarray) for y in x):
        return [_operand(y) for y in x]
    return _operand(x) if isinstance(x, list) else x


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fc"


def _is_integral(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biu"


def _wrap(leaf: Any) -> Any:
    """A fresh NumPy result, as the type that a taped one would have."""
    if not _is_real(leaf) or leaf.dtype.kind == "c":
        return leaf
    return leaf.view(array) if isinstance(leaf, np.ndarray) else scalar(leaf)


def _tape(fn: Callable, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return record(*_operations.find(fn, args, kwargs), array, name)


def _not_taped(name: str) -> TypeError:
    return TypeError(
        f"numpy.{name} cannot be taped. Write the step in JAX and use to_pyadjoint, or "
        "leave the tape with numpy.asarray."
    )


def _write_untaped(fn: Callable, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0], array):
        if annotate_tape():
            raise _not_taped(name)
        args[0]._leave_tape()
    return fn(*_plain(args), **_plain(kwargs))


def _apply(fn: Callable, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the NumPy function `fn`, and tape its namesake in JAX if the tape records."""
    out = kwargs.pop("out", None)
    targets = out if isinstance(out, tuple) else () if out is None else (out,)
    if targets and not annotate_tape():
        for target in targets:
            if isinstance(target, array):
                target._leave_tape()
        fn(*_plain(args), out=_plain(out), **_plain(kwargs))
        return targets[0] if len(targets) == 1 else targets
    result = fn(*_plain(args), **_plain(kwargs))
    if not annotate_tape():
        fresh = lambda y: y.copy() if _is_real(y) and y.base is not None else y
        given = {id(x) for x in jax.tree.leaves(args)}
        return jax.tree.map(lambda y: y if id(y) in given else _wrap(fresh(y)), result)
    real = any(map(_is_real, jax.tree.leaves(result)))
    counterpart: Any = jnp
    for attribute in name.split("."):
        counterpart = getattr(counterpart, attribute, None)
    if real and counterpart is None:
        raise _not_taped(name)
    if real:
        options = {k: v for k, v in kwargs.items() if k != "subok"}
        namesake = _Namesake(name, counterpart)
        try:
            result = _tape(namesake, name, *args, **options)
        except TypeError:  # JAX takes a list as a shape, but not as an operand
            result = _tape(namesake, name, *map(_lists_to_arrays, args), **options)
    elif (leaves := jax.tree.leaves(result)) and all(map(_is_integral, leaves)):
        result = _integers(fn, name, *args, **kwargs)
    if not targets:
        return result
    if len(targets) > 1 or (real and not isinstance(targets[0], array)):
        raise TypeError(
            f"The result of numpy.{name} is taped, so it cannot be written into a plain "
            "NumPy array. Write `x = x + y` for `x += y`, or make `x` an `array`."
        )
    (target,) = targets
    if real and isinstance(result, array) and spec_of(result) == spec_of(target):
        target._become(result)
    else:
        target[...] = result
    return target


class _Namesake:
    """A `jax.numpy` function, equal to others of its name: bound methods are not."""

    def __init__(self, name: str, fn: Any) -> None:
        self._name, self._fn = name, fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fn(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Namesake) and self._name == other._name


def _function(name: str) -> Callable:
    return lambda self, *args, **kwargs: getattr(np, name)(self, *args, **kwargs)


def _add_methods() -> None:
    for name in _MOVES.split():
        setattr(array, name, functools.partialmethod(array._move, name))
    for name in _FUNCTIONS.split():
        setattr(array, name, _function(name))


_add_methods()
