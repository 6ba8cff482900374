"""How well the data determine the unknowns of a fit."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PyTree

from .._compile.calls import in_turn
from .._compile.context import quiet
from .._compile.tracing import Traced
from .._compile.trees import is_tracer
from .._core.display import subplots, table
from .._core.layout import Layout, as_arrays
from .._core.solution import Solution
from .._core.vectors import Flag, Vector, all_finite, dot, length, matmul, nonzero_or_one
from .._linear.backend import map_products
from .._nonlinear.flatten import flatten, output_and_aux
from .._nonlinear.problem import Fit

_BAD_SIGMA = (
    "`sigma` must be positive and finite: it is the standard deviation of the data."
)
_NOT_FINITE = (
    "The residuals or their Jacobian are not finite at `y`, so it has no errors. "
    "Pass the `value` of a fit that is `ok`. A solve inside `fn` that fails gives NaN."
)


class Uncertainty(eqx.Module):
    """What `uncertainty` found. It prints as a table.

    Attributes:
        value: The fit.
        standard_errors: Like `value`. Those of a complex unknown's two parts are the two
            parts of one number.
        covariance: Over the raveled leaves in turn, a complex leaf's real parts first.
            The row and the column of an unknown that is not determined are infinite.
    """

    value: PyTree
    standard_errors: PyTree
    covariance: Float[Array, "n n"]
    _squares: Float[Array, ""]
    _freedom: int = eqx.field(static=True)

    def __repr__(self) -> str:
        if is_tracer(self.covariance) or np.ndim(self.covariance) != 2:
            return eqx.tree_pformat(self, short_arrays=False)
        rows = [
            (name, _rounded(value, error), f"{error:.4e}", _percent(share))
            for name, value, error, share in zip(*self._columns(), strict=True)
        ]
        body = table(("Unknown", "value", "standard error", "relative"), rows)
        fit = f"{self._squares:.5g}, with {self._freedom} degrees of freedom"
        return f"{body}\nsum of squares: {fit}"

    def plot(self) -> Any:
        """A Matplotlib figure of relative errors and correlations (the `plot` extra)."""
        if np.ndim(self.covariance) != 2:
            raise ValueError("`plot` shows one fit. Take a member of the batch first.")
        names, _, errors, shares = self._columns()
        places, shown = np.arange(len(names)), np.isfinite(shares) & (shares > 0)
        height = min(2.5 + 0.2 * len(names), 12)
        figure, (bars, grid) = subplots(2, 5 + height, height, sharey=True)
        bars.barh(places[shown], shares[shown], log=shown.any())
        bars.set(title="standard error / |value|", yticks=places, yticklabels=names)
        for place in places[~shown]:
            text = (
                f"± {errors[place]:.2g}" if errors[place] < np.inf else "not determined"
            )
            bars.text(
                0.02, place, text, va="center", transform=bars.get_yaxis_transform()
            )
        with np.errstate(invalid="ignore"):
            correlation = np.asarray(self.covariance) / np.outer(errors, errors)
        image = grid.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        grid.set(title="correlation", facecolor="0.7")
        grid.set_xticks(places, names, rotation=90)
        figure.colorbar(image)
        return figure

    def _columns(self) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
        names = []
        for path, leaf in jax.tree.leaves_with_path(self.value):
            for part in (".real", ".imag") if jnp.iscomplexobj(leaf) else ("",):
                indices = (str(list(i)) if i else "" for i in np.ndindex(leaf.shape))
                names += [f"y{jax.tree_util.keystr(path)}{i}{part}" for i in indices]
        values = np.asarray(Layout.of(self.value).flatten(self.value))
        errors = np.sqrt(np.diagonal(self.covariance))
        with np.errstate(divide="ignore", invalid="ignore"):
            return names, values, errors, errors / np.abs(values)


def _rounded(value: float, error: float) -> str:
    """With six digits, or as many more as reach the second of the error."""
    resolved = np.log10(abs(value) / error) if 0 < error < abs(value) < np.inf else 0
    return f"{value:.{int(np.clip(resolved + 2, 5, 16))}e}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if np.isfinite(share) else "-"


def uncertainty(
    fn: Callable,
    y: PyTree,
    args: PyTree = None,
    *,
    sigma: PyTree = None,
    has_aux: bool = False,
) -> Uncertainty:
    """The covariance and the standard errors of a least-squares fit.

    For `m` residuals with Jacobian `J` in `n` unknowns, the covariance is `s² (JᵀJ)⁻¹`,
    where `s²` is their sum of squares over `m - n`. That holds for independent noise, and
    as far as the model is linear over the errors. It knows no bounds. An unknown that
    can change, with others, and leave the residuals as they are has an infinite error.
    It is differentiable, and works under `jit` and `vmap`.

    Args:
        fn: The residuals, as for `least_squares`.
        y: The fit, such as `sol.value`.
        args: Any pytree.
        sigma: The standard deviation of the data, if it is known: a scalar or a pytree
            like the residuals. It divides them, and then `s` is 1.
        has_aux: `fn` returns a pair, whose second item is ignored.

    Returns:
        A result with `.covariance`, `.standard_errors` and `.plot()`, which prints as a
        table.

    Example:
        ```python
        t, data = jnp.arange(4.0), jnp.array([0.1, 1.9, 4.1, 5.9])
        misfit = lambda b, data: b[0] + b[1] * t - data
        fit = iad.least_squares(misfit, jnp.zeros(2), data).value
        iad.uncertainty(misfit, fit, data).standard_errors  # 0.106, 0.057
        ```
    """
    if isinstance(y, Solution):
        raise TypeError("`y` must be the fitted unknowns: pass `sol.value`, not `sol`.")
    y = as_arrays(y, "y")
    misfit, point, layout = flatten(Fit, fn, y, args, has_aux)
    m, n = misfit.program.shape[0].size, layout.size
    if m < (needed := n + (sigma is None)):
        raise ValueError(
            f"Too few data: the errors of {n} unknowns need at least {needed} residuals"
            f"{' without `sigma`' if sigma is None else ''}, but `fn` returns {m}. Add "
            "data, or hold some unknowns fixed."
        )
    if sigma is not None:
        with quiet(True):
            out = eqx.filter_eval_shape(lambda: fn(y, args))
        residuals = jax.eval_shape(
            lambda out: as_arrays(out, "fn"), output_and_aux(out)[0] if has_aux else out
        )
        sigma = Layout.of(residuals).spread(sigma, "sigma", "the residuals")
        sigma = sigma.astype(point.dtype)
        sigma = _unless(~((sigma > 0) & (sigma < jnp.inf)).all(), _BAD_SIGMA, sigma)
    *found, finite = _estimate(misfit, point, sigma, layout.eps)
    covariance, errors, squares = _unless(~finite, _NOT_FINITE, found)
    value, errors = layout.unflatten(point), layout.unflatten(errors)
    return Uncertainty(value, errors, covariance, squares, m - n)


def _unless(bad: Flag, message: str, tree: PyTree) -> PyTree:
    """`tree`, or an error. At an outer solver's trial point it is NaN instead."""
    if quiet.value:
        return jax.tree.map(lambda x: jnp.where(bad, jnp.nan, x), tree)
    if is_tracer(bad):
        return eqx.error_if(tree, bad, message)
    if bad:
        raise ValueError(message)
    return tree


@eqx.filter_jit
def _estimate(misfit: Traced, y: Vector, sigma: Vector | None, eps: float) -> tuple:
    """The covariance, the errors, the sum of squares, and whether these have meaning."""
    weighted = lambda y: misfit(y)[0] if sigma is None else misfit(y)[0] / sigma
    residuals, linear = jax.linearize(weighted, y)
    columns = map_products(linear, jnp.eye(y.size, dtype=y.dtype))
    finite = all_finite(residuals) & all_finite(columns)
    # The answer does not depend on the scales, so they need no derivative.
    scale = nonzero_or_one(jax.vmap(length)(jax.lax.stop_gradient(columns)))
    scaled = jnp.where(finite, columns.T / scale[None], 0)
    inverse, unknown = in_turn(lambda matrix: _gram_inverse(matrix, eps), scaled)
    unit, squares = 1 / scale, dot(residuals, residuals)
    if sigma is None:
        unit *= jnp.sqrt(squares / (residuals.size - y.size))
    covariance = unit[:, None] * inverse * unit[None]
    return (
        jnp.where(unknown[:, None] | unknown[None], jnp.inf, covariance),
        jnp.where(unknown, jnp.inf, unit * jnp.sqrt(jnp.diagonal(inverse))),
        squares,
        finite,
    )


def _gram_inverse(matrix: Array, eps: float) -> tuple[Array, Bool[Array, " n"]]:
    """A generalised inverse of `matrix.T @ matrix`, and the unknowns in its null space.

    All such inverses agree on the other unknowns. This one comes from a QR factorisation,
    whose derivative, unlike an SVD's, exists where singular values coincide.
    """
    m, n = matrix.shape
    frozen = jax.lax.stop_gradient(matrix)
    _, values, vectors = jnp.linalg.svd(frozen, full_matrices=False)
    rounding = 4 * m**0.5 * eps * values[0]
    null = jnp.where(values[:, None] > rounding, 0, vectors)
    # Rounding turns the null space by at most its size over the gap (Wedin, 1972).
    gap = jnp.where(values > rounding, values, jnp.inf).min()
    unknown = jnp.linalg.norm(null, axis=0) > jnp.minimum(rounding / gap, 0.5 / n**0.5)
    _, upper = jnp.linalg.qr(jnp.concatenate([matrix, null]))
    root = solve_triangular(upper, jnp.eye(n, dtype=matrix.dtype))
    return matmul(root, root.T), unknown
