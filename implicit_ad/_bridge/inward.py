"""From a framework's function on pytrees to a JAX function."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compile.context import quiet
from .._compile.devices import varying_alike
from .._compile.trees import is_tracer
from .._compile.unstable import eval_context
from .cache import Cache
from .flatten import Outline, Spec, flatten, is_array, spec_of
from .foreign import Foreign
from .framework import Framework, Native
from .primitive import foreign_p


class Imported:
    """A framework's function as a JAX function: jit, vmap and every derivative work.

    Arrays and Python floats among the arguments reach `fn` as tensors, and other leaves
    as they are. The function must be pure: JAX may repeat, reorder or drop its calls.

    Args:
        fn: The function, on pytrees of tensors.
        framework: How to run and differentiate it.
        result_shape: A pytree like the result, of objects with `shape` and `dtype`, or
            a function of the arguments that returns one. By default `fn` is called once
            for each structure of the arguments, on stand-ins for those that are traced.
    """

    def __init__(
        self, fn: Callable[..., Any], framework: Framework, result_shape: Any = None
    ) -> None:
        self._fn = fn
        self._framework = framework
        self._result_shape = result_shape
        self._functions: Cache[tuple[Foreign, Outline]] = Cache()

    @staticmethod
    def arguments(args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], Outline]:
        """The arrays that reach the function as tensors, and the outline of the rest."""
        leaves, outline = flatten(
            (args, kwargs), lambda x: is_array(x) or type(x) in (float, complex)
        )
        return [jnp.asarray(x) for x in leaves], outline

    def check(self, outputs: Sequence[Any], found: Outline, arguments: Any) -> None:
        """Raise unless the function may return `outputs` for `(args, kwargs)`."""
        _check_leaves(found, self._framework)
        if self._result_shape is not None:
            declared = _declared(self._result_shape, arguments)
            self._compare(outputs, found, *declared, "result_shape says")

    def _compare(
        self,
        outputs: Sequence[Any],
        found: Outline,
        expected: list[Spec],
        result: Outline,
        source: str,
    ) -> None:
        specs = [self._framework.describe(y) for y in outputs]
        places = lambda outline: [leaf is None for leaf in outline.static]
        if specs != expected or places(found) != places(result):
            raise ValueError(
                f"The {self._framework.name} function returned {_show(found, specs)}, "
                f"but {source} {_show(result, expected)}."
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays, outline = self.arguments(args, kwargs)
        context = bool(jax.enable_x64.value), quiet.value
        key = (outline.key(), *map(spec_of, arrays), context)
        function, result = self._functions.get(
            key, lambda: self._specialise(outline.frozen(), arrays)
        )
        outputs = foreign_p.bind(*varying_alike(arrays), function=function, depth=0)
        return result.unflatten(outputs)

    def _specialise(self, outline: Outline, arrays: list[Any]) -> tuple[Foreign, Outline]:
        fn, framework = self._fn, self._framework
        hushed = quiet.value

        def call(tensors: Sequence[Any]) -> tuple[list[Any], Outline]:
            args, kwargs = outline.unflatten(tensors)
            with quiet(hushed):  # for a solve inside `fn`, on the callback's thread
                result = fn(*args, **kwargs)
            return flatten(result, lambda x: framework.describe(x) is not None)

        if self._result_shape is None:
            expected, result = _probe(call, framework, arrays)
            source = "an earlier call returned"
        else:
            expected, result = _declared(self._result_shape, outline.unflatten(arrays))
            source = "result_shape says"
        out_specs = tuple(_canonical(spec, framework) for spec in expected)

        def native(tensors: Sequence[Any]) -> list[Any]:
            outputs, found = call(tensors)
            self._compare(outputs, found, expected, result, source)
            return outputs

        specs = tuple(map(spec_of, arrays))
        return Foreign(framework, native, specs, out_specs), result


def _show(outline: Outline, specs: Sequence[Any]) -> str:
    return repr(outline.unflatten(map(str, specs))).replace("'", "")


def _declared(result_shape: Any, arguments: Any) -> tuple[list[Spec], Outline]:
    if callable(result_shape):
        args, kwargs = arguments
        result_shape = result_shape(*args, **kwargs)
    structs, outline = flatten(
        result_shape, lambda x: hasattr(x, "shape") and hasattr(x, "dtype")
    )
    if not structs or any(leaf is not None for leaf in outline.static):
        raise TypeError(
            "result_shape must be a jax.ShapeDtypeStruct or a pytree of them, but is "
            f"{result_shape!r}."
        )
    return [spec_of(struct) for struct in structs], outline


def _canonical(spec: Spec, framework: Framework) -> Spec:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(spec.dtype))
    if dtype != spec.dtype and spec.inexact:
        warnings.warn(
            f"The {framework.name} function returns {spec.dtype}, which JAX rounds to "
            f'{dtype}. To keep it: jax.config.update("jax_enable_x64", True).',
            stacklevel=2,
        )
    return Spec(spec.shape, dtype)


def _stand_in(spec: Spec) -> np.ndarray:
    """Values in most functions' domains: in (0, 1), and positive definite if square."""
    if not spec.inexact:
        return np.zeros(spec.shape, spec.dtype)
    values = np.array(np.random.default_rng(0).uniform(0.25, 0.75, spec.shape))
    if values.ndim >= 2 and (n := spec.shape[-1]) == spec.shape[-2]:
        values = (values + values.swapaxes(-1, -2)) / (8 * n) + np.eye(n) / 2
    return values.astype(spec.dtype)


def known_values(arrays: Sequence[Any]) -> list[np.ndarray]:
    """Copies of `arrays`, with stand-ins for those that are traced."""
    return [_stand_in(spec_of(x)) if is_tracer(x) else np.array(x) for x in arrays]


def _probe(
    call: Callable[[Sequence[Any]], tuple[list[Any], Outline]],
    framework: Framework,
    arrays: list[Any],
) -> tuple[list[Any], Outline]:
    """The specs and outline of a function's result, from one call of it."""
    found: list[tuple[list[Any], Outline]] = []

    def record(tensors: Sequence[Any]) -> list[Any]:
        outputs, outline = call(tensors)
        found.append(([framework.describe(y) for y in outputs], outline))
        return []

    with eval_context():  # the function may itself call JAX, outside of this trace
        try:
            framework.run(record, known_values(arrays))
        except Exception as error:
            if not any(map(is_tracer, arrays)):
                raise
            if not _try_abstract(framework, record, list(map(spec_of, arrays))):
                error.add_note(
                    "This call was on stand-in values, to find the result's shape. If "
                    "they are outside the function's domain, pass result_shape."
                )
                raise
    specs, outline = found[0]
    _check_leaves(outline, framework)
    return specs, outline


def _check_leaves(outline: Outline, framework: Framework) -> None:
    for leaf in outline.static:
        # A number would be frozen at whatever the stand-ins gave.
        if is_array(leaf) or type(leaf) in (float, complex):
            raise TypeError(
                f"The {framework.name} function must return tensors, but returned a "
                f"{type(leaf).__name__}."
            )


def _try_abstract(framework: Framework, fn: Native, specs: list[Spec]) -> bool:
    try:
        framework.abstract(fn, specs)
    except Exception:
        return False
    return True
