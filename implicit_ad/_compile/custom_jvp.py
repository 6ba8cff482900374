"""`jax.custom_jvp`, with non-differentiable arguments that may hold tracers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax

from .calls import sealed
from .context import spanned
from .trees import is_tracer


class fixed_custom_jvp:
    """`jax.custom_jvp`, except that the non-differentiable arguments may be pytrees
    that mix tracers with arbitrary Python objects. Their tracers get no derivative.

    Args:
        fn: The function to give a rule.
        nondiff_argnums: The positions of its non-differentiable arguments.

    Example:
        ```python
        @functools.partial(iad.fixed_custom_jvp, nondiff_argnums=(0,))
        def scale(settings, x):
            return settings["factor"] * x

        @scale.defjvp
        def scale_jvp(settings, primals, tangents):
            return scale(settings, *primals), settings["factor"] * tangents[0]
        ```
    """

    def __init__(self, fn: Callable, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._nondiff_argnums = tuple(nondiff_argnums)
        self._rule: Callable | None = None
        self._symbolic_zeros = False

    def defjvp(self, rule: Callable, symbolic_zeros: bool = False) -> Callable:
        """Set `rule(*nondiff, primals, tangents) -> (primal_out, tangent_out)`.

        `symbolic_zeros` is as in `jax.custom_jvp.defjvp`.
        """
        self._rule, self._symbolic_zeros = rule, symbolic_zeros
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rule = self._rule
        if rule is None:
            raise AttributeError(f"No rule is defined for {self._fn}: use `.defjvp`.")
        args = _positional(self._fn, args, kwargs)
        if not all(-len(args) <= i < len(args) for i in self._nondiff_argnums):
            raise ValueError(
                f"nondiff_argnums={self._nondiff_argnums} is out of range for a call "
                f"with {len(args)} arguments."
            )
        positions = sorted({i % len(args) for i in self._nondiff_argnums})
        tracers, rest = eqx.partition([args[i] for i in positions], is_tracer)

        # The tracers travel as an ordinary argument: closing over them would leak
        # them into a rule that JAX may trace after their own trace has ended.
        @jax.custom_jvp
        def call(tracers: Any, *primals: Any) -> Any:
            merged = list(primals)
            for i, arg in zip(positions, eqx.combine(tracers, rest), strict=True):
                merged.insert(i, arg)
            return self._fn(*merged)

        span = spanned.value

        def call_jvp(primals: tuple, tangents: tuple) -> Any:
            nondiff = eqx.combine(jax.lax.stop_gradient(primals[0]), rest)
            with spanned(span):
                return rule(*nondiff, primals[1:], tangents[1:])

        call.defjvp(call_jvp, symbolic_zeros=self._symbolic_zeros)
        primals = [arg for i, arg in enumerate(args) if i not in positions]
        return sealed(lambda: call(jax.lax.stop_gradient(tracers), *primals))


def _positional(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """All the arguments by position, defaults included, as the rule receives them."""
    try:
        signature = inspect.signature(fn)
    except ValueError:
        if kwargs:
            raise
        return args
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if kwargs.keys() & bound.kwargs.keys():
        raise TypeError("Keyword-only arguments cannot be passed to a custom rule.")
    return bound.args
