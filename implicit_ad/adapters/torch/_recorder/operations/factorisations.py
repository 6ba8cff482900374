"""Linear solves, and the factorisations and functions of matrices.

Where Torch raises for a singular or indefinite matrix, the result is not finite. LAPACK's
`info` is not given. Nor are eigenvectors and singular vectors, whose signs differ between
one LAPACK and another, nor the LU factors that a solve or a determinant keeps, which are
those of the matrix or of its transpose, according to its strides.
"""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from ....._compile.devices import varying_alike
from ..record import Unrecordable
from .arguments import Rule, each, exceeds, plain
from .products import matmul

_MOST_SQUARINGS = 32
# Good to float64's rounding up to a norm of 2.1: Higham, SIAM J. Matrix Anal. Appl. 26,
# 1179 (2005).
_PADE_DEGREE = 9


def _adjoint(a: Array) -> Array:
    return a.mT.conj()


def _batched(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    return [jnp.broadcast_to(a, batch + a.shape[-2:]) for a in matrices]


def _with_value(a: Array, value: Array) -> Array:
    """`value`, with the derivative of `a`."""
    return lax.stop_gradient(value) + (a - lax.stop_gradient(a))


def _hermitian(a: Array, upper: bool) -> Array:
    """Torch reads one triangle, but shares the gradient between both."""
    lower = jnp.tri(a.shape[-1], dtype=bool)
    mirrored = jnp.where(lower.T if upper else lower, a, _adjoint(a))
    return _with_value((a + _adjoint(a)) / 2, mirrored)


def _lu_factor(a: Array, pivot: bool = True, check_errors: bool = False) -> Any:
    factors, pivots, _ = lax.linalg.lu(a)
    return (factors, pivots + 1, None) if pivot else (None, None, None)


def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Any:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = jnp.linalg.solve(a if left else a.mT, b[..., None])[..., 0]
    else:
        x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return x, None, None, None


def _lu_solve(
    factors: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(_lu_solve(factors, pivots, _adjoint(b), True, not adjoint))
    solve = lambda a, p, b: jax.scipy.linalg.lu_solve((a, p - 1), b, 2 * adjoint)
    return jnp.vectorize(solve, signature="(n,n),(n),(n,k)->(n,k)")(factors, pivots, b)


def _triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return lax.linalg.triangular_solve(
        *_batched(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


def _triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    return _triangular(a.mT if transpose else a, b, upper != transpose, True, unit), None


def _cholesky(a: Array, upper: bool = False, check_errors: bool = False) -> Any:
    factor = lax.linalg.cholesky(_hermitian(a, upper), symmetrize_input=False)
    return _adjoint(factor) if upper else factor, None


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    """Torch reads one triangle of the factor, but gives all of it a gradient."""
    lower, b = varying_alike(_batched(_adjoint(factor) if upper else factor, b))
    lower = _with_value(lower, jnp.tril(lower))
    product = lambda x: matmul(lower, matmul(_adjoint(lower), x))
    solve = lambda _, b: _triangular(_adjoint(lower), _triangular(lower, b, False), True)
    transposed = lambda _, b: solve(_, b.conj()).conj()
    return lax.custom_linear_solve(product, b, solve, transposed)


def _cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    return _cholesky_solve(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


def _eigh(a: Array, triangle: str = "L", compute_v: bool = True) -> Any:
    a = _hermitian(a, triangle.upper() == "U")
    return jnp.linalg.eigvalsh(a, symmetrize_input=False), None


def _pinv(a: Array, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Array:
    if hermitian:
        raise Unrecordable("takes a pseudoinverse with `hermitian=True`")
    atol = 0.0 if atol is None else atol
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:]))
    return _truncated_inverse(a, jnp.asarray(atol), jnp.asarray(rtol))


@jax.custom_jvp
def _truncated_inverse(a: Array, atol: Array, rtol: Array) -> Array:
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    kept = s > jnp.maximum(atol[..., None], rtol[..., None] * s[..., :1])
    return matmul(_adjoint(vh) * jnp.where(kept, 1 / s, 0)[..., None, :], _adjoint(u))


@_truncated_inverse.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """At a constant rank: Golub & Pereyra, SIAM J. Numer. Anal. 10, 413 (1973)."""
    a, da, x = primals[0], tangents[0], _truncated_inverse(*primals)
    product = lambda *factors: functools.reduce(matmul, factors)
    left, right = (
        product(x, _adjoint(x), _adjoint(da)),
        product(_adjoint(da), _adjoint(x), x),
    )
    beside = left - product(left, a, x) + right - product(x, a, right)
    return x, beside - product(x, da, x)


def _exponential(a: Array) -> Array:
    """Scaling and squaring. JAX's own may scale once too few, which costs float32 half
    of its digits."""
    norm = (
        abs(lax.stop_gradient(a)).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)
    )
    # It is halved until its norm is at most 2, where the approximant is good to rounding
    # in any dtype. An ODE would take the rounding of a logarithm for a switch.
    bounds = 2.0 ** np.arange(1, _MOST_SQUARINGS + 2)
    halved = exceeds(norm, bounds.astype(norm.dtype).reshape(-1, *[1] * norm.ndim))
    scale = jnp.where(halved[:-1], 0.5, 1).astype(norm.dtype).prod(0)

    def square(x: Array, more: Array) -> tuple[Array, None]:
        squared = lambda: jnp.where(more, matmul(x, x), x)
        return lax.cond(more.any(), squared, lambda: x), None

    result = lax.scan(square, _pade(a * scale), halved[:-1])[0]
    return jnp.where(halved[-1], jnp.nan, result)


def _pade(a: Array) -> Array:
    """Of one degree for every norm. An ODE would take a choice of degree for a switch."""
    m, eye = _PADE_DEGREE, jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)
    weights = [math.comb(m, k) / math.perm(2 * m, k) for k in range(m + 1)]
    powers = [eye, matmul(a, a)]
    while len(powers) <= m // 2:
        powers.append(matmul(powers[-1], powers[1]))
    part: Any = lambda k: sum(map(operator.mul, weights[k::2], powers))
    even, odd = part(0), matmul(a, part(1))
    return jnp.linalg.solve(even - odd, even + odd)


_ALGEBRA = {
    "_linalg_check_errors": lambda *args, **kwargs: (),
    "_linalg_solve_ex": _solve,
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_lu_solve": _lu_solve,
    "linalg_inv_ex": lambda a, check_errors=False: (jnp.linalg.inv(a), None),
    "linalg_solve_triangular": _triangular,
    "triangular_solve": _triangular_solve,
    "linalg_cholesky_ex": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "_linalg_det": lambda a: (jnp.linalg.det(a), None, None),
    "_linalg_slogdet": lambda a: (*jnp.linalg.slogdet(a), None, None),
    "_linalg_eigh": _eigh,
    "_linalg_svd": lambda a, *args, **kwargs: (None, jnp.linalg.svdvals(a), None),
    "linalg_matrix_exp": _exponential,
    "linalg_pinv": _pinv,
}
RULES: dict[str, Rule] = each(plain, _ALGEBRA)
