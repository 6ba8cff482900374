"""A framework's function, its derivatives, and how they run on the host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .cache import Cache
from .flatten import Spec
from .framework import Framework, Native
from .program import Indices


class Foreign:
    """A native function with fixed specs, or a derivative of one.

    A derivative takes its parent's inputs, and then the tangents of `wrt` (`"jvp"`) or
    the cotangents of `used` (`"vjp"`). It returns the other of the two.
    """

    def __init__(
        self,
        framework: Framework,
        fn: Native,
        specs: tuple[Spec, ...],
        out_specs: tuple[Spec, ...],
        parent: "Foreign | None" = None,
        mode: str = "call",
        wrt: Indices = (),
        used: Indices = (),
    ) -> None:
        self.framework, self.fn = framework, fn
        self.specs, self.out_specs = specs, out_specs
        self.parent, self.mode, self.wrt, self.used = parent, mode, wrt, used
        # How many inputs, at the front, it is not known to be linear in.
        self.n_primals = len(specs if parent is None else parent.specs)
        self._derived: Cache[Foreign] = Cache()

    def __repr__(self) -> str:
        return f"{self.mode}({self.parent or self.framework.name})"

    def derive(self, mode: str, wrt: Indices, used: Indices) -> "Foreign":
        """The `"jvp"` or `"vjp"` between the inputs `wrt` and the outputs `used`."""

        def build() -> Foreign:
            takes = tuple(self.specs[i] for i in wrt)
            gives = tuple(self.out_specs[i] for i in used)
            if mode == "vjp":
                takes, gives = gives, takes
            specs = self.specs + takes
            return Foreign(self.framework, self.fn, specs, gives, self, mode, wrt, used)

        return self._derived.get((mode, wrt, used), build)

    def __call__(self, arrays: Sequence[Any], depth: int) -> list[np.ndarray]:
        """Run on arrays with `depth` leading batch axes, which broadcast."""
        if depth == 0:
            copies = [np.array(x) for x in arrays]
            outputs = self.framework.run(self._native(self.fn, False), copies)
        else:
            outputs = self._run_batch([np.asarray(x) for x in arrays], depth)
        pairs = zip(outputs, self.out_specs, strict=True)
        return [_cast(output, spec.dtype) for output, spec in pairs]

    def _linear(self, fn: Native, primals: Sequence[Any], again: bool) -> Native:
        assert self.parent is not None
        framework = self.framework
        rule = framework.pushforward if self.mode == "jvp" else framework.pullback
        return rule(self.parent._native(fn, True), primals, self.wrt, self.used, again)

    def _native(self, fn: Native, again: bool) -> Native:
        """This derivative of `fn`, which is `self.fn` or a map of it."""
        if self.parent is None:
            return fn
        n = self.n_primals
        return lambda inputs: self._linear(fn, inputs[:n], again)(inputs[n:])

    def _run_batch(self, arrays: list[np.ndarray], depth: int) -> list[np.ndarray]:
        batch = np.broadcast_shapes(*[x.shape[:depth] for x in arrays])
        if 0 in batch:
            return [np.zeros(batch + spec.shape, spec.dtype) for spec in self.out_specs]
        # Axes along which the point moves, and axes of directions at one point, such as
        # a Jacobian's columns. The function is evaluated once for all of the latter.
        n = self.n_primals
        points = np.broadcast_shapes(*[x.shape[:depth] for x in arrays[:n]])
        order = sorted(range(depth), key=lambda axis: points[axis] == 1)
        n_points = math.prod(points)
        n_directions = math.prod(batch) // n_points

        def gather(x: np.ndarray, shape: tuple[int, ...], *size: int) -> np.ndarray:
            x = np.broadcast_to(x, shape + x.shape[depth:])
            x = x.transpose(*order, *range(depth, x.ndim))
            return x.reshape(size + x.shape[depth:])

        def scatter(y: np.ndarray) -> np.ndarray:
            y = y.reshape(tuple(batch[axis] for axis in order) + y.shape[2:])
            return np.moveaxis(y, range(depth), order)

        moves = [math.prod(x.shape[:depth]) > 1 for x in arrays[:n]]
        primals = [gather(x, points, n_points) for x in arrays[:n]]
        linear = [gather(x, batch, n_points, n_directions) for x in arrays[n:]]
        if n_points > 1 and self.framework.vectorised:
            outputs = self._run_points(primals, moves, linear, n_directions)
        else:
            members = [
                self._run_directions(
                    self.fn,
                    [x[i] for x in primals],
                    [x[i] for x in linear],
                    n_directions,
                )
                for i in range(n_points)
            ]
            outputs = [np.stack(ys) for ys in zip(*members, strict=True)]
        return [scatter(y) for y in outputs]

    def _run_points(
        self,
        primals: list[np.ndarray],
        moves: list[bool],
        linear: list[np.ndarray],
        n_directions: int,
    ) -> list[np.ndarray]:
        """Differentiate the mapped function: frameworks map derivatives less well."""
        # Each member has its own derivative, even in an input that they share.
        base, varied = self, set[int]()
        while base.parent is not None:
            varied.update(base.wrt)
            base = base.parent
        n = len(base.specs)
        mapped = [moves[i] or i in varied or i >= n for i in range(len(primals))]
        if not any(mapped[:n]):
            mapped[0] = True
        outputs = self._run_directions(
            self.framework.vmap(self.fn, tuple(mapped[:n])),
            [x if flag else x[0] for x, flag in zip(primals, mapped, strict=True)],
            [x.swapaxes(0, 1) for x in linear],
            n_directions,
        )
        return [y.swapaxes(0, 1) for y in outputs]

    def _run_directions(
        self, fn: Native, primals: list[Any], linear: list[Any], n_directions: int
    ) -> list[np.ndarray]:
        """Run at one point. `linear` and the results have a leading axis."""
        framework, n = self.framework, len(primals)
        if n_directions == 1:
            arrays = [np.array(x) for x in primals + [x[0] for x in linear]]
            return [y[None] for y in framework.run(self._native(fn, False), arrays)]

        def native(inputs: Sequence[Any]) -> list[Any]:
            apply = self._linear(fn, inputs[:n], False)
            return framework.vmap(apply, (True,) * len(linear))(inputs[n:])

        return framework.run(native, [np.array(x) for x in primals + linear])


def _cast(array: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype == dtype:
        return array
    result = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(result, array):
        raise OverflowError(
            f"The function returned an {array.dtype} that does not fit {dtype}. "
            'Turn on JAX\'s 64-bit types: jax.config.update("jax_enable_x64", True).'
        )
    return result
