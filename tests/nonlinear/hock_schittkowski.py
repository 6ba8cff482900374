"""From Hock and Schittkowski, Test Examples for Nonlinear Programming Codes (1981)."""

from typing import Any, NamedTuple

import jax.numpy as jnp


class Problem(NamedTuple):
    """`equalities` are zero, and `inequalities` at most zero."""

    objective: Any
    start: list
    optimum: float
    equalities: Any = lambda *x: []
    inequalities: Any = lambda *x: []
    bounds: Any = None


def _objective_100(a, b, c, d, e, f, g):
    first = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6
    return first + 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g


PROBLEMS = {
    6: Problem(lambda a, b: (1 - a) ** 2, [-1.2, 1], 0, lambda a, b: [10 * (b - a**2)]),
    7: Problem(
        lambda a, b: jnp.log(1 + a**2) - b,
        [2, 2],
        -(3**0.5),
        lambda a, b: [(1 + a**2) ** 2 + b**2 - 4],
    ),
    26: Problem(
        lambda a, b, c: (a - b) ** 2 + (b - c) ** 4,
        [-2.6, 2, 2],
        0,
        lambda a, b, c: [(1 + b**2) * a + c**4 - 3],
    ),
    39: Problem(
        lambda a, b, c, d: -a,
        [2, 2, 2, 2],
        -1,
        lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2],
    ),
    71: Problem(
        lambda a, b, c, d: a * d * (a + b + c) + c,
        [1, 5, 5, 1],
        17.0140173,
        lambda a, b, c, d: [a**2 + b**2 + c**2 + d**2 - 40],
        lambda a, b, c, d: [25 - a * b * c * d],
        (1, 5),
    ),
    100: Problem(
        _objective_100,
        [1, 2, 0, 4, 0, 1, 1],
        680.6300573,
        inequalities=lambda a, b, c, d, e, f, g: [
            2 * a**2 + 3 * b**4 + c + 4 * d**2 + 5 * e - 127,
            7 * a + 3 * b + 10 * c**2 + d - e - 282,
            23 * a + b**2 + 6 * f**2 - 8 * g - 196,
            4 * a**2 + b**2 - 3 * a * b + 2 * c**2 + 5 * f - 11 * g,
        ],
    ),
    # The book's 7049.33 is not quite the least: SciPy's SLSQP finds this too.
    106: Problem(
        lambda a, b, c, *_: a + b + c,
        [5000, 5000, 5000, 200, 350, 150, 225, 425],
        7049.248,
        inequalities=lambda a, b, c, d, e, f, g, h: [
            0.0025 * (d + f) - 1,
            0.0025 * (e + g - d) - 1,
            0.01 * (h - e) - 1,
            833.33252 * d + 100 * a - 83333.333 - a * f,
            1250 * (e - d) + b * d - b * g,
            1250000 + c * e - 2500 * e - c * h,
        ],
        bounds=([100, 1000, 1000] + [10] * 5, [10000] * 3 + [1000] * 5),
    ),
}
