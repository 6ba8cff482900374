"""Compiled functions from arrays to arrays, closed under differentiation."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._core.errors import guarded
from .._core.unstable import Tracer, eval_jaxpr
from .cache import Cache
from .flatten import Spec, is_key, spec_of
from .nesting import in_callback, run_nested

Indices = tuple[int, ...]

# Returning an array from a program takes as long as handling about this many numbers.
_CHEAP = 2048


def substitute(items: Sequence[Any], where: Indices, new: Sequence[Any]) -> list[Any]:
    """`items`, with `new` at the positions `where`."""
    items = list(items)
    for i, item in zip(where, new, strict=True):
        items[i] = item
    return items


def conjugate(arrays: Sequence[Any]) -> list[Any]:
    """Convert cotangents between JAX's complex convention and the frameworks'."""
    return [jnp.conj(x) if jnp.iscomplexobj(x) else x for x in arrays]


class Program:
    """A jitted function `fn(*arrays) -> sequence of arrays`, at a fixed precision.

    It serves any shapes, compiling once for each. Derived programs are cached, so a
    rule may ask for one at every call. Their `wrt` (inputs) and `used` (outputs) are
    increasing tuples of positions of floating-point or complex arrays. What they leave
    out is a symbolic zero: it costs nothing, and cannot turn an infinity into NaN.

    Attributes:
        fn: The jitted function, for use inside other JAX code.
        x64: Whether it is traced and run with 64-bit types, whatever JAX's setting.
    """

    def __init__(self, fn: Callable[..., Sequence[Any]], x64: bool) -> None:
        self.fn = jax.jit(fn)
        self.x64 = x64
        self._cache: Cache[Any] = Cache()

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        """Run on NumPy or JAX arrays, wait for the results, and shorten any error.

        NumPy views of the results are read-only: copy one before handing it out.
        """
        return guarded(self._run, arrays)

    def _run(self, arrays: Sequence[Any]) -> list[jax.Array]:
        with jax.enable_x64(self.x64):
            outputs = run_nested(self.fn, arrays) if in_callback() else self.fn(*arrays)
        # The inputs may be the caller's own memory, which it is then free to change.
        for output in outputs:
            output.block_until_ready()
        return list(outputs)

    def out_specs(self, specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        """The outputs' specs for such inputs. It traces, but does not compile."""

        def build() -> tuple[Spec, ...]:
            with jax.enable_x64(self.x64):
                outputs = self.fn.eval_shape(*[spec.struct() for spec in specs])
            return tuple(map(spec_of, outputs))

        return self._cache.get(("specs", specs), build)

    def derive(self, key: Hashable, fn: Callable[..., Sequence[Any]]) -> "Program":
        """The program for `fn`, a function built on `self.fn`, cached under `key`."""
        return self._cache.get(key, lambda: Program(fn, self.x64))

    def jvp(self, wrt: Indices) -> "Program":
        """`(*inputs, *tangents of wrt) -> tangents of the inexact outputs`."""
        fn = self.fn

        def jvp(*arrays: Any) -> list[Any]:
            n = len(arrays) - len(wrt)
            inputs, tangents = arrays[:n], arrays[n:]

            def inexact_outputs(*varied: Any) -> list[Any]:
                outputs = fn(*substitute(inputs, wrt, varied))
                return [y for y in outputs if spec_of(y).inexact]

            primals = tuple(inputs[i] for i in wrt)
            return jax.jvp(inexact_outputs, primals, tangents)[1]

        return self.derive(("jvp", wrt), jvp)

    def vjp(self, wrt: Indices, used: Indices) -> "Program":
        """`(*inputs, *cotangents of used) -> gradients of wrt`. It runs `fn` again.

        This is the conjugate transpose of `jvp`, as Torch and TensorFlow define it.
        """
        fn = self.fn

        def vjp(*arrays: Any) -> list[Any]:
            n = len(arrays) - len(used)
            inputs, cotangents = arrays[:n], arrays[n:]

            def used_outputs(*varied: Any) -> list[Any]:
                outputs = fn(*substitute(inputs, wrt, varied))
                return [outputs[i] for i in used]

            _, pullback = jax.vjp(used_outputs, *[inputs[i] for i in wrt])
            return conjugate(pullback(conjugate(cotangents)))

        return self.derive(("vjp", wrt, used), vjp)

    def vmap(self, axes: tuple[int | None, ...]) -> "Program":
        """The map over `axes` of the inputs. Every output gains a leading axis."""
        fn = self.fn
        return self.derive(("vmap", axes), lambda *xs: jax.vmap(fn, axes)(*xs))

    def linearize(self, specs: tuple[Spec, ...], wrt: Indices) -> "Linearized":
        """`vjp` in two passes, which together run `fn` once unless it is tiny."""

        def build() -> Linearized:
            with jax.enable_x64(self.x64):
                traced = self.fn.trace(*[spec.struct() for spec in specs])
            cheap = _arithmetic(traced.jaxpr) <= _CHEAP
            return (_Recomputed if cheap else Linearized)(self, specs, wrt)

        return self._cache.get(("linearize", specs, wrt), build)

    def try_linearize(self, specs: tuple[Spec, ...], wrt: Indices) -> "Linearized | None":
        """`linearize`, or `None` if `fn` has no derivative.

        Such a function still has a value. `vjp` raises the reason, if it is ever needed.
        """

        def build() -> Linearized | bool:
            try:
                return self.linearize(specs, wrt)
            except Exception:
                return False

        return self._cache.get(("try", specs, wrt), build) or None


class Linearized:
    """A program's forward and backward passes, for inputs of given specs.

    They give the value of a gradient. The residuals hide how they depend on the
    inputs, so a gradient's own derivatives must come from `Program.vjp`.

    Attributes:
        forward: `(*inputs) -> (*outputs, *residuals)`. Residuals are plain arrays.
        n_outputs: How many of its results are outputs.
        kept: The positions of the inputs that the backward pass reads.
        residual_bytes: The size of each residual.
    """

    def __init__(self, program: Program, specs: tuple[Spec, ...], wrt: Indices) -> None:
        self.n_outputs = len(program.out_specs(specs))
        fn = program.fn
        found: dict[str, Any] = {}

        def forward(*inputs: Any) -> list[Any]:
            primals = [inputs[i] for i in wrt]
            outputs, linear = jax.linearize(
                lambda *varied: fn(*substitute(inputs, wrt, varied)), *primals
            )
            traced = jax.make_jaxpr(linear)(*primals)
            kept, residuals, restore = _split_constants(traced.consts, inputs)
            found.update(jaxpr=traced.jaxpr, restore=restore, kept=kept)
            return [*outputs, *residuals]

        # Traced once and for all: a second trace might order the residuals otherwise.
        with jax.enable_x64(program.x64):
            staged = jax.make_jaxpr(forward)(*[spec.struct() for spec in specs])
        self.forward = Program(
            lambda *inputs: eval_jaxpr(staged.jaxpr, staged.consts, *inputs),
            program.x64,
        )
        self.residual_bytes = [
            aval.size * aval.dtype.itemsize for aval in staged.out_avals[self.n_outputs :]
        ]
        self.kept: Indices = found["kept"]
        self._jaxpr, self._restore = found["jaxpr"], found["restore"]
        self._tangents = [specs[i].struct() for i in wrt]

    def backward(self, used: Indices) -> Program:
        """`(*kept inputs, *residuals, *cotangents of used) -> gradients of wrt`."""
        jaxpr, restore, tangents = self._jaxpr, self._restore, self._tangents

        def backward(*arrays: Any) -> list[Any]:
            n = len(arrays) - len(used)
            constants = restore(arrays[:n])

            def linear(*tangents: Any) -> list[Any]:
                outputs = eval_jaxpr(jaxpr, constants, *tangents)
                return [outputs[i] for i in used]

            transpose = jax.linear_transpose(linear, *tangents)
            return conjugate(transpose(conjugate(arrays[n:])))

        return self.forward.derive(("backward", used), backward)


class _Recomputed(Linearized):
    """For a few operations on small arrays, which cost less to redo than to return."""

    def __init__(self, program: Program, specs: tuple[Spec, ...], wrt: Indices) -> None:
        fn = program.fn
        self.forward = Program(lambda *inputs: fn(*inputs), program.x64)
        self.n_outputs = len(program.out_specs(specs))
        self.kept, self.residual_bytes = tuple(range(len(specs))), []
        self._wrt = wrt

    def backward(self, used: Indices) -> Program:
        return self.forward.vjp(self._wrt, used)


def _arithmetic(closed: Any) -> float:
    """How many numbers a jaxpr handles; infinity if it may loop or call out."""
    total = 0.0
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        name = eqn.primitive.name
        if name == "jit":
            total += _arithmetic(eqn.params["jaxpr"])
        elif name in ("while", "scan", "cond") or not hasattr(jax.lax, f"{name}_p"):
            return math.inf
        else:
            total += sum(v.aval.size for v in (*eqn.invars, *eqn.outvars))
    return total


def _split_constants(
    constants: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Indices, list[Any], Callable[[Sequence[Any]], list[Any]]]:
    """Sort a linear map's constants into inputs, residuals and fixed values.

    Returns the positions of those inputs, the residuals, and a function that restores
    the constants from the two in turn. Inputs are set apart because returning one as a
    residual would copy it.
    """
    traced = {id(x): x for x in constants if isinstance(x, Tracer)}
    kept = tuple(i for i, x in enumerate(inputs) if traced.pop(id(x), None) is not None)
    saved = [*(inputs[i] for i in kept), *traced.values()]
    position = {id(x): i for i, x in enumerate(saved)}
    sources = [position.get(id(x)) for x in constants]
    fixed = [None if id(x) in position else x for x in constants]
    impls = {i: jax.random.key_impl(x) for i, x in enumerate(saved) if is_key(x)}

    def restore(arrays: Sequence[Any]) -> list[Any]:
        arrays = list(arrays)
        for i, impl in impls.items():
            arrays[i] = jax.random.wrap_key_data(arrays[i], impl=impl)
        pairs = zip(sources, fixed, strict=True)
        return [value if i is None else arrays[i] for i, value in pairs]

    residuals = [jax.random.key_data(x) if is_key(x) else x for x in traced.values()]
    return kept, residuals, restore
