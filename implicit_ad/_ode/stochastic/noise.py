"""The user's diffusion in flat vectors, and what its sparsity says of the noise."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._analysis.formulas.reading import with_formulas
from ..._compile.context import quiet
from ..._compile.jaxprs import sliced
from ..._compile.tracing import Traced, trace
from ..._core.layout import Layout, as_arrays, promote
from ..._core.mistakes import calling
from ..._core.modes import with_every_mode
from ..._core.vectors import Scalar, Vector
from ..._linear.backend import System
from ..._linear.sparse.detection import Limit, Undetectable, detector_for
from ..setup import Setup, as_numbers, as_written, weak_time
from ..steppers.base import AbstractStepper
from ..terms import Diffusion

# The search for a diagonal pattern gives up at so many entries in each row of any array.
_WIDEST = 256


def widened(y0: PyTree, diffusion: Callable, t0: Array, args: PyTree) -> PyTree:
    with quiet(True), calling(diffusion, "diffusion", "t", "y", "args"):
        field = lambda y: as_numbers(diffusion(weak_time(t0), y, args))
        return promote(as_arrays(y0, "y0"), field, to_complex=True)


class Noise(eqx.Module):
    """A diffusion `fn` of this `kind`, for a path of `size` entries. The noise `commutes`
    if no iterated integral of two different entries is needed for strong order one."""

    fn: Traced
    kind: str = eqx.field(static=True)
    size: int = eqx.field(static=True)
    commutes: bool = eqx.field(static=True)

    @classmethod
    def of(cls, diffusion: Callable, kind: str, setup: Setup) -> "Noise":
        layout = setup.layout
        if any(dtype.kind == "c" for dtype in layout.dtypes):
            raise TypeError(
                "`sdeint` takes a real state. Make the real and imaginary parts leaves "
                "of their own, which says how the noise drives each."
            )

        def flat(params: tuple, t: Scalar, y: Vector) -> Vector:
            out = params[0](weak_time(t), layout.unflatten(y), params[1])
            _check_shapes(out, layout, kind)
            leaves = [jnp.ravel(jnp.asarray(x, y.dtype)) for x in jax.tree.leaves(out)]
            return jnp.concatenate(leaves)

        with quiet(True), calling(diffusion, "diffusion", "t", "y", "args"):
            traced = trace(flat, (diffusion, setup.args), setup.t0, setup.y0)
            fn = with_formulas(with_every_mode(traced.pinned()))
        if kind == "diagonal":
            return cls(fn, kind, layout.size, _is_diagonal(fn, setup))
        size = fn.program.shape.size // layout.size
        return cls(fn, kind, size, kind == "scalar" or _is_additive(fn))

    def require_served_by(self, stepper: AbstractStepper, default: bool) -> None:
        if stepper.commuting_noise and not self.commutes:
            name = f"`{type(stepper).__name__}`"
            fault = "an entry's diffusion may depend on another entry of the state"
            fault = "it is general, and not additive" if self.kind == "general" else fault
            raise ValueError(
                f"{f'The default stepper, {name},' if default else name} does not serve "
                f"this noise: {fault}. Pass `solver=iad.EulerMaruyama(dt=...)` or "
                "`iad.ReversibleHeun(dt=...)`, which serve any."
            )

    def beside(self, drift: Traced, t: Scalar, y: Vector) -> Traced:
        """A function like `drift` that has the switches and the inputs of both. Each
        entry's own drift and diffusion trail that in its result."""

        def both(fns: tuple[Traced, Traced], t: Scalar, y: Vector) -> Vector:
            slope, spread = (as_written(fn, t, y) for fn in fns)
            columns = spread.reshape(y.size, -1)
            # Irrational weights, so that no two jumps cancel.
            weights = jnp.sqrt(jnp.arange(columns.shape[1], dtype=y.dtype) + jnp.pi)
            mixed = slope + (columns * weights[None]).sum(axis=1)
            return jnp.append(mixed, jnp.concatenate([slope[:, None], columns], axis=1))

        return trace(both, (drift, self.fn), t, y)

    def converted(
        self, drift: Traced, diffusion: Diffusion, calculus: str, t: Scalar, y: Vector
    ) -> Traced:
        """`drift`, which is that of `calculus`, in the other one."""
        sign = -1 if calculus == "ito" else 1

        def other(terms: tuple[Traced, Diffusion], t: Scalar, y: Vector) -> Vector:
            return terms[0](t, y) + sign * terms[1].correction(t, y, self.commutes)

        return drift if _is_additive(self.fn) else trace(other, (drift, diffusion), t, y)

    def shaped(self, path: Array, layout: Layout) -> PyTree:
        if self.kind == "diagonal":
            return layout.unflatten(path)
        return path[:, 0] if self.kind == "scalar" else path


def _check_shapes(out: PyTree, layout: Layout, kind: str) -> None:
    shapes = tuple(map(jnp.shape, jax.tree.leaves(out)))
    last = shapes[0][-1:] if shapes and kind == "general" else ()
    wanted = tuple(shape + last for shape in layout.shapes)
    fits = jax.tree.structure(out) == layout.treedef and shapes == wanted
    if not fits or (kind == "general" and last in ((), (0,))):
        more = ", each with one more, last axis of one length" * (kind == "general")
        raise ValueError(
            f"With `noise={kind!r}`, `diffusion` must return the structure and shapes of "
            f"`y0`, {layout.describe()}{more}, but returns {eqx.tree_pformat(out)}."
        )


def _is_additive(fn: Traced) -> bool:
    jaxpr = sliced(fn.program.written)
    read = [*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.invars)]
    return not any(v is jaxpr.invars[-1] for v in read)


def _is_diagonal(fn: Traced, setup: Setup) -> bool:
    size = setup.y0.size
    if size == 1 or _is_additive(fn):
        return True
    system = System(lambda y: fn(setup.t0, y), setup.y0, setup.layout)
    try:
        detector, indices = detector_for(system, Limit(_WIDEST * size))
        return not detector.late and detector.pattern(indices).matrix.nnz == size
    except Undetectable:
        return False
