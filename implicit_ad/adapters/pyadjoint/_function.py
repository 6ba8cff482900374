"""`to_pyadjoint`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pyadjoint import stop_annotating

from ..._bridge import Indices, flatten
from ..._compile.tracing import is_staging
from ..._compile.trees import is_tracer, replace
from ._array import array
from ._block import record
from ._jacobian import jacobian
from ._operation import Operations, is_numeric, snapshot
from ._overloaded import is_overloaded, plain
from ._pointwise import (
    Flags,
    any_flag,
    broadcast_points,
    numeric_leaves,
    output_flags,
    spread,
)


def to_pyadjoint(
    fn: Callable[..., Any] | None = None,
    *,
    argnums: int | Sequence[int] | None = None,
    static_argnums: int | Sequence[int] = (),
    jit: bool = True,
    checkpoint: bool = False,
    name: str | None = None,
    pointwise: Flags = False,
    out_pointwise: Flags | None = None,
) -> Any:
    """Make a JAX function record itself as one block on pyadjoint's tape.

    The new function takes pytrees of `AdjFloat`s, `array`s and constants. It returns
    real scalars as `AdjFloat`s and arrays as `array`s. It also takes pyadjoint's
    `annotate` and `ad_block_tag`, and its `.jacobian(*args)` gives Jacobian blocks.
    Called on JAX tracers, it is the plain function. It is also a decorator.

    Args:
        fn: The JAX function. What it closes over is constant.
        argnums: The positional arguments that get derivatives. By default all
            arguments do. The others still follow the tape when it is replayed.
        static_argnums: The positional arguments that reach `fn` as they are. Each new
            value compiles again.
        jit: Whether to compile `fn`. If not, it may branch in Python on values.
        checkpoint: Whether the adjoint runs `fn` again, so that the block need not keep
            the intermediates of the forward pass.
        name: The block's name; by default that of `fn`.
        pointwise: Which inputs have a leading axis of independent points: one flag, or
            one for each input. `fn` receives all the points at once.
        out_pointwise: The same for outputs. By default all are, if any input is.

    Example:
        ```python
        @to_pyadjoint
        def root(p):
            return iad.root_find(lambda x, p: x**3 + x - p, 1.0, p).value


        p = AdjFloat(10.0)
        ReducedFunctional(root(p), Control(p)).derivative()  # 1/13
        ```
    """
    if out_pointwise is None:
        out_pointwise = any_flag(pointwise)
    if any_flag(pointwise) and not any_flag(out_pointwise):
        raise ValueError(
            "A pointwise input needs a pointwise output, but out_pointwise marks none. "
            "For a dense Jacobian, leave pointwise out."
        )
    if any_flag(out_pointwise) and not any_flag(pointwise):
        raise ValueError(
            "A pointwise output needs a pointwise input, but pointwise marks none."
        )
    wrap = lambda fn: TapedFunction(
        fn, argnums, static_argnums, jit, checkpoint, name, pointwise, out_pointwise
    )
    return wrap if fn is None else wrap(fn)


class _Static:
    """Hides a static argument's arrays and numbers from the tape and from tracing."""

    def __init__(self, value: Any) -> None:
        if any(map(is_overloaded, jax.tree.leaves(value))):
            raise TypeError(
                "An argument in static_argnums is on the tape, and a replay would not "
                "update it. Pass a plain value, or leave it out of argnums instead."
            )
        self._outline = flatten(value, lambda leaf: False)[1].frozen()
        self._key = self._outline.key()

    @property
    def value(self) -> Any:
        return self._outline.unflatten(())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def _positions(numbers: int | Sequence[int], count: int, keyword: str) -> Indices:
    """Argument numbers, counted from the front."""
    listed = list(map(operator.index, np.atleast_1d(np.array(numbers, object))))
    for i in listed:
        if not -count <= i < count:
            raise ValueError(
                f"{keyword} has {i}, which is out of range for a call with {count} "
                "positional arguments."
            )
    positions = tuple(i % count for i in listed)
    if len(set(positions)) < len(positions):
        raise ValueError(f"{keyword} names an argument twice: {listed}.")
    return positions


def _under_jax(tree: Any) -> bool:
    """Whether a JAX transformation is tracing this call."""
    return is_staging() or any(map(is_tracer, jax.tree.leaves(tree)))


class TapedFunction:
    """What `to_pyadjoint` returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        argnums: int | Sequence[int] | None,
        static_argnums: int | Sequence[int],
        jit: bool,
        checkpoint: bool,
        name: str | None,
        pointwise: Flags,
        out_pointwise: Flags,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a JAX function, but got a {type(fn).__name__}.")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._checkpoint = fn, checkpoint
        self._name = name or getattr(fn, "__name__", type(fn).__name__)
        self._argnums, self._static_argnums = argnums, static_argnums
        self._pointwise, self._out_pointwise = pointwise, out_pointwise
        self._operations = Operations(jit)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        method = functools.partial(self, instance)
        vars(method)["jacobian"] = functools.partial(self.jacobian, instance)
        return method

    def __call__(
        self,
        /,
        *args: Any,
        annotate: bool = True,
        ad_block_tag: Any = None,
        **kwargs: Any,
    ) -> Any:
        if _under_jax((args, kwargs)):
            args, kwargs = jax.tree.map(plain, (args, kwargs))
            return self._evaluate(*args, **kwargs)
        args, varied = self._mark(args)
        operation, leaves = self._operations.find(self._evaluate, args, kwargs)
        # `leaves` holds those of `args` in order, and then those of `kwargs`.
        taped = [i for i, leaf in enumerate(leaves) if is_overloaded(leaf)]
        owners = [
            position
            for position, group in enumerate([*args, kwargs])
            for leaf in jax.tree.leaves(group)
            if is_overloaded(leaf)
        ]
        pairs = zip(taped, owners, strict=True)
        frozen = [] if self._argnums is None else [i for i, k in pairs if k not in varied]
        with contextlib.nullcontext() if annotate else stop_annotating():
            return record(
                operation,
                leaves,
                array,
                self._name,
                frozen=frozen,
                checkpoint=self._checkpoint,
                tag=ad_block_tag,
            )

    def jacobian(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], ...]:
        """The blocks `J[output][input]`, as NumPy arrays. Nothing is taped.

        The inputs are the arrays and numbers of the arguments in `argnums`, and the
        outputs those of the result. A block has shape `(*out, *in)`. With `n` points it
        is `(n, *out, *in)` for a pointwise output, and `(*out, n, *in)` for a shared
        output and a pointwise input. The block of an integer is `None`.
        """
        if _under_jax((args, kwargs)):
            args, kwargs = jax.tree.map(plain, (args, kwargs))
            return self._blocks(*self._mark(args)[0], **kwargs)[0]
        args, _ = self._mark(args)
        operation, leaves = self._operations.find(self._blocks, args, kwargs)
        outputs = operation.program(*map(snapshot, leaves))
        blocks, coupled = operation.result.unflatten(map(np.array, outputs))
        if coupled:
            raise ValueError(
                f"{self._name} is marked pointwise, but an output at one point depends "
                "on an input at another. For the dense Jacobian, leave pointwise out."
            )
        return blocks

    def _mark(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], Indices]:
        """`args` with the static ones hidden, and the positions that get derivatives."""
        static = _positions(self._static_argnums, len(args), "static_argnums")
        hidden = replace(args, static, [_Static(args[i]) for i in static])
        return tuple(hidden), self._varied(len(args))

    def _varied(self, count: int) -> Indices:
        static = _positions(self._static_argnums, count, "static_argnums")
        if self._argnums is None:
            return tuple(i for i in range(count) if i not in static)
        varied = _positions(self._argnums, count, "argnums")
        if both := sorted(set(varied) & set(static)):
            raise ValueError(f"Arguments {both} are in both argnums and static_argnums.")
        return varied

    def _input_flags(self, args: Sequence[Any]) -> list[bool]:
        """A flag for each input. Flags for static arguments are optional."""
        dynamic = [arg for arg in args if not isinstance(arg, _Static)]
        groups = dynamic if np.size(self._pointwise) == len(dynamic) else args
        return spread(self._pointwise, groups, "pointwise")

    def _evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """`fn`, on all the points."""
        if not any_flag(self._pointwise):
            return self._fn(*map(_reveal, args), **kwargs)
        args, n = broadcast_points(args, self._input_flags(args))
        result = self._fn(*map(_reveal, args), **kwargs)
        output_flags(result, self._out_pointwise, n)
        return result

    def _blocks(self, /, *args: Any, **kwargs: Any) -> Any:
        flags = self._input_flags(args)
        args, n = broadcast_points(args, flags)
        leaves, outline = flatten(args, is_numeric)
        owners = [k for k, arg in enumerate(args) for _ in numeric_leaves(arg)]
        columns = [
            i
            for k in self._varied(len(args))
            for i, owner in enumerate(owners)
            if owner == k
        ]
        wrt = tuple(i for i in columns if _is_real(leaves[i]))
        real: list[bool] = []

        def outputs(*varied: Any) -> tuple[list[Any], list[bool]]:
            inputs = outline.unflatten(replace(leaves, wrt, varied))
            result = self._fn(*map(_reveal, inputs), **kwargs)
            out_flags = output_flags(result, self._out_pointwise, n)
            values = numeric_leaves(result)
            real[:] = map(_is_real, values)
            rows = [i for i, flag in enumerate(real) if flag]
            return [jnp.asarray(values[i]) for i in rows], [out_flags[i] for i in rows]

        if not wrt:
            raise TypeError(
                "A Jacobian needs a floating-point input, in argnums if given."
            )
        primals = [jnp.asarray(leaves[i]) for i in wrt]
        found, coupled = jacobian(outputs, primals, [flags[i] for i in wrt])
        rows = iter([dict(zip(wrt, row, strict=True)) for row in found])
        table = [next(rows) if flag else {} for flag in real]
        return tuple(tuple(map(row.get, columns)) for row in table), coupled


def _reveal(arg: Any) -> Any:
    return arg.value if isinstance(arg, _Static) else arg


def _is_real(leaf: Any) -> bool:
    dtype = jax.typeof(leaf).dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("A Jacobian needs real inputs and outputs, but one is complex.")
    return bool(jnp.issubdtype(dtype, jnp.floating))
