"""An objective with its constraints, which are numbered as rows.

The rows are the equalities, the inequalities and, if there are bounds, `lower - y` and
then `y - upper`. The first two kinds are the general rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._analysis.degree import degree
from ..._analysis.formulas.reading import with_formulas
from ..._compile.context import quiet
from ..._compile.tracing import Traced, trace
from ..._core.layout import Layout, as_arrays
from ..._core.mistakes import calling, wrong_kind
from ..._core.modes import with_every_mode
from ..._core.solution import Multipliers
from ..._core.vectors import Mask, Scalar, Vector, dot
from ..problem import Fit, Minimum, value_and_gradient

KINDS = "equalities", "inequalities"


@dataclasses.dataclass(frozen=True)
class Rows:
    """The layouts of the equalities and the inequalities, where there are any."""

    layouts: tuple[Layout | None, Layout | None]

    @property
    def sizes(self) -> list[int]:
        return [0 if layout is None else layout.size for layout in self.layouts]

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def names(self) -> tuple[tuple[str, tuple[int, ...], int], ...]:
        """That of each array, with its shape and its number of rows."""
        found = []
        for kind, layout in zip(KINDS, self.layouts, strict=True):
            if layout is not None:
                leaves = jax.tree.unflatten(layout.treedef, range(len(layout.shapes)))
                for path, i in jax.tree.leaves_with_path(leaves):
                    name = f"{kind}(y, args){jax.tree_util.keystr(path)}"
                    found.append((name, layout.shapes[i], layout.sizes[i]))
        return tuple(found)

    def unflatten(self, multipliers: Vector) -> Multipliers:
        def shaped(layout: Layout | None, part: Vector) -> PyTree:
            empty = layout is None or not layout.shapes
            return None if empty else layout.unflatten(part)  # type: ignore[union-attr]

        parts = jnp.split(multipliers, self.sizes[:1])
        return Multipliers(*map(shaped, self.layouts, parts))

    def flatten(self, multipliers: Any, dtype: Any) -> Vector:
        """The user's `multipliers`, for the general rows."""
        if not isinstance(multipliers, Multipliers):
            wanted = "the `sol.multipliers` of an earlier solve"
            raise wrong_kind("multipliers", wanted, multipliers)
        parts = [jnp.zeros(0, dtype)]
        for kind, layout in zip(KINDS, self.layouts, strict=True):
            given = jax.tree.map(jnp.asarray, getattr(multipliers, kind))
            found = Layout.of(given)
            expected = layout if layout is not None and layout.shapes else Layout.of(None)
            if (found.treedef, found.shapes) != (expected.treedef, expected.shapes):
                raise ValueError(
                    f"`multipliers.{kind}` must be like what `{kind}` returns, "
                    f"{expected.describe()}, but is {found.describe()}."
                )
            parts += [expected.flatten(given).astype(dtype)] if expected.shapes else []
        return jnp.concatenate(parts)


class Program(eqx.Module):
    """`constraints(y)` are the general rows.

    Attributes:
        problem: The objective, the bounds and the tolerances.
        linear: The constraints are.
        quadratic: So is the objective's gradient.
    """

    problem: Minimum
    constraints: Traced
    rows: Rows = eqx.field(static=True)
    linear: bool = eqx.field(static=True)
    quadratic: bool = eqx.field(static=True)

    @classmethod
    def of(cls, problem: Minimum, functions: tuple, args: PyTree, y: Vector) -> "Program":
        """`functions` are the equalities and the inequalities, or `None`."""
        layouts: Any = [None, None]

        def general(params: tuple, y: Vector) -> Vector:
            parts = [jnp.zeros(0, y.dtype)]
            for i, fn in enumerate(params[0]):
                if fn is not None:
                    with calling(fn, KINDS[i], "y", "args"):
                        out = fn(problem.layout.unflatten(y), params[1])
                    out = _numbers(out, KINDS[i])
                    layouts[i] = Layout.of(out)
                    parts += [layouts[i].flatten(out)] if layouts[i].shapes else []
            return jnp.concatenate([x.astype(y.dtype) for x in parts])

        # An inner solve that fails at a trial point must only reject that point.
        with quiet(True):
            traced = with_every_mode(trace(general, (functions, args), y).pinned())
        linear = degree(traced) <= 1
        quadratic = linear and degree(problem.fn) <= (
            1 if isinstance(problem, Fit) else 2
        )
        problem = dataclasses.replace(problem, fn=with_formulas(problem.fn))
        rows = Rows(tuple(layouts))
        return cls(problem, with_formulas(traced), rows, linear, quadratic)

    @classmethod
    def of_bounds(cls, problem: Any, y: Vector) -> "Program":
        """For the bounds of a `problem` alone, whose model is taken to be exact unless it
        has an objective to search along."""
        none = trace(lambda _, y: y[:0], None, y)
        exact = not problem.minimises
        return cls(problem, none, Rows((None, None)), linear=True, quadratic=exact)

    @property
    def factored(self) -> bool:
        """Whether it is a fit whose Jacobian is small enough to hold."""
        return isinstance(self.problem, Fit) and self.problem.jacobian_fits

    @property
    def general(self) -> Mask:
        """Which rows are not bounds."""
        bounds = 0 if self.problem.box is None else 2 * self.problem.layout.size
        return jnp.arange(len(self.rows) + bounds) < len(self.rows)

    @property
    def equal(self) -> Mask:
        """Which rows are equalities, as the lower bound of a fixed unknown is."""
        equal = jnp.arange(len(self.rows)) < self.rows.sizes[0]
        if (box := self.problem.box) is None:
            return equal
        fixed = box.lower == box.upper
        return jnp.concatenate([equal, fixed, jnp.zeros_like(fixed)])

    def with_bounds(self, general: Vector, y: Vector) -> Vector:
        """Every row at `y`. One that can never bind is minus infinity."""
        if (box := self.problem.box) is None:
            return general
        above = jnp.where(box.lower == box.upper, -jnp.inf, y - box.upper)
        return jnp.concatenate([general, box.lower - y, above])

    def split(self, rows: Array) -> list[Any]:
        """The general rows, and those of the lower and upper bounds, if any."""
        m = len(self.rows)
        return jnp.split(rows, [m, (m + len(rows)) // 2])

    def values(self, y: Vector, weight: Any = 1) -> tuple[Scalar, Vector]:
        """The objective, times a `weight` of zero or one, and the general rows."""
        return jnp.where(weight > 0, self.problem.merit(y), 0), self.constraints(y)

    def lagrangian(self, multipliers: Vector) -> Callable[[Vector], Vector]:
        """The gradient of the objective plus `multipliers` times the general rows."""

        def value(y: Vector) -> Scalar:
            rows = self.constraints(y)
            terms = dot(multipliers, jnp.where(rows == -jnp.inf, 0, rows))
            return self.problem.merit(y) + terms

        return lambda y: value_and_gradient(value, y)[1]


def _numbers(out: Any, name: str) -> PyTree:
    leaves = jax.tree.leaves(out)
    kinds = {jnp.result_type(x).kind for x in leaves if eqx.is_array_like(x)}
    if "b" in kinds:
        raise TypeError(
            f"`{name}` must return numbers, but returned booleans. Write `a - b` for "
            f"`a {'==' if name == KINDS[0] else '<='} b`."
        )
    if "c" in kinds and name != KINDS[0]:
        raise TypeError(f"`{name}` must be real, but returned complex numbers.")
    if out is None:
        raise TypeError(f"`{name}` must return arrays, but returned None.")
    empty = all(getattr(x, "size", 1) == 0 for x in leaves)
    return out if empty else as_arrays(out, f"{name}(y, args)")
