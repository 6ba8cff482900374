"""A gradient in two passes, of which the first leaves residuals for the second."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .._compile.trees import is_key, is_tracer, replace
from .._compile.unstable import eval_jaxpr
from .cache import Cache
from .flatten import Spec
from .program import Indices, Program, conjugate

# Returning an array from a program takes as long as handling about this many numbers.
_CHEAP = 2048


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
                lambda *varied: fn(*replace(inputs, wrt, varied)), *primals
            )
            traced = jax.make_jaxpr(linear)(*primals)
            kept, residuals, restore = _split_constants(traced.consts, inputs)
            found.update(jaxpr=traced.jaxpr, restore=restore, kept=kept)
            return [*outputs, *residuals]

        # Traced once and for all: a second trace might order the residuals otherwise.
        with jax.enable_x64(program.x64):
            staged = jax.make_jaxpr(forward)(*[spec.struct() for spec in specs])
        self.forward = program.like(
            lambda *inputs: eval_jaxpr(staged.jaxpr, staged.consts, *inputs)
        )
        self.residual_bytes = [
            aval.size * aval.dtype.itemsize for aval in staged.out_avals[self.n_outputs :]
        ]
        self.kept: Indices = found["kept"]
        self._jaxpr, self._restore = found["jaxpr"], found["restore"]
        self._tangents = [specs[i].struct() for i in wrt]
        self._backwards: Cache[Program] = Cache()

    def backward(self, used: Indices) -> Program:
        """`(*kept inputs, *residuals, *cotangents of used) -> gradients of wrt`."""
        return self._backwards.get(used, lambda: self._backward(used))

    def _backward(self, used: Indices) -> Program:
        jaxpr, restore, tangents = self._jaxpr, self._restore, self._tangents

        def backward(*arrays: Any) -> list[Any]:
            n = len(arrays) - len(used)
            constants = restore(arrays[:n])

            def linear(*tangents: Any) -> list[Any]:
                outputs = eval_jaxpr(jaxpr, constants, *tangents)
                return [outputs[i] for i in used]

            transpose = jax.linear_transpose(linear, *tangents)
            return conjugate(transpose(conjugate(arrays[n:])))

        return self.forward.like(backward)


class _Recomputed(Linearized):
    """For a few operations on small arrays, which cost less to redo than to return."""

    def __init__(self, program: Program, specs: tuple[Spec, ...], wrt: Indices) -> None:
        fn = program.fn
        self.forward = program.like(lambda *inputs: fn(*inputs))
        self.n_outputs = len(program.out_specs(specs))
        self.kept, self.residual_bytes = tuple(range(len(specs))), []
        self._wrt, self._backwards = wrt, Cache()

    def _backward(self, used: Indices) -> Program:
        return self.forward.vjp(self._wrt, used)


def linearize(
    program: Program, specs: tuple[Spec, ...], wrt: Indices
) -> Linearized | None:
    """`program.vjp` in two passes, which together run it once unless it is tiny.

    It is `None` for a program with no derivative, which still has a value. Its `vjp`
    raises the reason, if that is ever needed.
    """

    def build() -> Linearized | None:
        try:
            with jax.enable_x64(program.x64):
                traced = program.fn.trace(*[spec.struct() for spec in specs])
            cheap = _arithmetic(traced.jaxpr) <= _CHEAP
            return (_Recomputed if cheap else Linearized)(program, specs, wrt)
        except Exception:
            return None

    return program.cached(("linearize", specs, wrt), build)


class Saved(NamedTuple):
    """What a forward pass left for the gradients of the inputs `wrt`."""

    passes: Linearized
    wrt: Indices
    residuals: list[Any]

    def backward(
        self, inputs: Sequence[Any], used: Indices, cotangents: Sequence[Any]
    ) -> dict[int, Any]:
        """The gradients by position, given that pass's `inputs` again."""
        kept = [inputs[i] for i in self.passes.kept]
        gradients = self.passes.backward(used)(*kept, *self.residuals, *cotangents)
        return dict(zip(self.wrt, gradients, strict=True))


def run_and_save(
    program: Program, inputs: Sequence[Any], wrt: Indices
) -> tuple[list[Any], Saved | None]:
    """The outputs, and residuals unless `wrt` is empty or there is no derivative."""
    if wrt:
        specs = tuple([Spec(x.shape, x.dtype) for x in inputs])
        if passes := linearize(program, specs, wrt):
            results, n = passes.forward(*inputs), passes.n_outputs
            return results[:n], Saved(passes, wrt, results[n:])
    return program(*inputs), None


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
    traced = {id(x): x for x in constants if is_tracer(x)}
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
