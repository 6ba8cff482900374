"""Compiled functions from arrays to arrays, closed under differentiation."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._compile.calls import one_kernel, sealed
from .._compile.context import default_platform
from .._compile.convolutions import has_convolution
from .._compile.direct import direct_kernel
from .._compile.errors import guarded
from .._compile.trees import replace
from .cache import Cache
from .flatten import Spec, spec_of
from .nesting import in_callback, refuse_after_fork, run_nested

Indices = tuple[int, ...]
T = TypeVar("T")

_TYPE = operator.attrgetter("shape", "dtype")

# Together they compile a program of many small operations several times as quickly.
_QUICK: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
}


def quick_options() -> dict[str, Any]:
    """XLA's options for a program that runs once, on the default device."""
    return _known_options() if default_platform() == "cpu" else {}


@functools.cache
def _known_options() -> dict[str, Any]:
    """A version of XLA may lack any of them."""
    lowered = jax.jit(lambda: None).lower()

    def is_known(name: str) -> bool:
        try:
            lowered.compile({name: _QUICK[name]})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: x for name, x in _QUICK.items() if is_known(name)}


def conjugate(arrays: Sequence[Any]) -> list[Any]:
    """Convert cotangents between JAX's complex convention and the frameworks'."""
    return [jnp.conj(x) if jnp.iscomplexobj(x) else x for x in arrays]


def _outermost(fn: Any, kernels: bool, *arrays: Any) -> Any:
    """`fn`, where no derivative is still to come. A sealed call rewrites convolutions."""
    if kernels:
        return one_kernel(lambda: fn(*arrays))
    if has_convolution(fn.trace(*arrays).jaxpr):
        return sealed(lambda: fn(*arrays))
    return fn(*arrays)


class Program:
    """A jitted function `fn(*arrays) -> sequence of arrays`, at a fixed precision.

    It serves any shapes, compiling once for each. Derived programs are cached, so a
    rule may ask for one at every call. Their `wrt` (inputs) and `used` (outputs) are
    increasing tuples of positions of floating-point or complex arrays. What they leave
    out is a symbolic zero: it costs nothing, and cannot turn an infinity into NaN.

    One that will run only `once` is compiled for the least wait, not the fastest code.

    Attributes:
        fn: The jitted function, for use inside other JAX code.
        x64: Whether it is traced and run with 64-bit types, whatever JAX's setting.
        kernels: Whether it and its derivatives go into CPU kernels, as a solve does. That
            suits a loop of small operations which JAX differentiates as it stands.
    """

    def __init__(
        self,
        fn: Callable[..., Sequence[Any]],
        x64: bool,
        once: bool = False,
        kernels: bool = False,
    ) -> None:
        self.fn = jax.jit(fn)
        self._alone = jax.jit(
            functools.partial(_outermost, self.fn, kernels),
            compiler_options=quick_options() if once else None,
        )
        self.x64, self.kernels = x64, kernels
        self._cache: Cache[Any] = Cache()
        self._kernels: Cache[Any] = Cache()
        self._latest: tuple[Any, Any] = None, None  # it takes less time than the cache

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        """Run on NumPy or JAX arrays, wait for the results, and shorten any error.

        NumPy views of the results are read-only: copy one before handing it out.
        """
        refuse_after_fork()
        return guarded(self._run, arrays)

    def direct(self, arrays: Sequence[Any]) -> Callable[[Sequence[Any]], list] | None:
        """A quicker way to run on the CPU, for NumPy arrays like these, if there is one.

        It takes their list. Its results are NumPy arrays, which the caller owns.
        """
        if jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return None  # JAX has been asked to look at each program as it runs
        types = tuple(map(_TYPE, arrays))
        latest, kernel = self._latest
        if types != latest:
            kernel = self._kernels.get(types, functools.partial(self._direct, types))
            self._latest = types, kernel
        return kernel

    def _direct(self, types: Sequence[Any]) -> Any:
        structs = [jax.ShapeDtypeStruct(*pair) for pair in types]
        with jax.enable_x64(self.x64):
            if any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in structs):
                return None  # JAX would narrow it
            closed = self.fn.trace(*structs).jaxpr
            return direct_kernel(closed, loops=self.kernels)

    def _run(self, arrays: Sequence[Any]) -> list[jax.Array]:
        with jax.enable_x64(self.x64):
            fn = self._alone
            outputs = run_nested(fn, arrays) if in_callback() else fn(*arrays)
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

        return self.cached(("specs", specs), build)

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value of `build()`, kept with this program under `key`."""
        return self._cache.get(key, build)

    def like(self, fn: Callable[..., Sequence[Any]]) -> "Program":
        """The program for `fn`, with this one's settings."""
        return Program(fn, self.x64, kernels=self.kernels)

    def derive(self, key: Hashable, fn: Callable[..., Sequence[Any]]) -> "Program":
        """The program for `fn`, a function built on `self.fn`, cached under `key`."""
        return self.cached(key, lambda: self.like(fn))

    def jvp(self, wrt: Indices) -> "Program":
        """`(*inputs, *tangents of wrt) -> tangents of the inexact outputs`."""
        fn = self.fn

        def jvp(*arrays: Any) -> list[Any]:
            n = len(arrays) - len(wrt)
            inputs, tangents = arrays[:n], arrays[n:]

            def inexact_outputs(*varied: Any) -> list[Any]:
                outputs = fn(*replace(inputs, wrt, varied))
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
                outputs = fn(*replace(inputs, wrt, varied))
                return [outputs[i] for i in used]

            _, pullback = jax.vjp(used_outputs, *[inputs[i] for i in wrt])
            return conjugate(pullback(conjugate(cotangents)))

        return self.derive(("vjp", wrt, used), vjp)

    def vmap(self, axes: tuple[int | None, ...]) -> "Program":
        """The map over `axes` of the inputs. Every output gains a leading axis."""
        fn = self.fn
        return self.derive(("vmap", axes), lambda *xs: jax.vmap(fn, axes)(*xs))
