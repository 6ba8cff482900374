"""An explicit Runge-Kutta method."""

from ..._core.vectors import Scalar, Vector
from ..equation import Equation, later
from .base import AbstractStepper, DenseWeights, Polynomial, Step, combine
from .tableaus import TSIT5

_DENSE = DenseWeights.from_powers(TSIT5.a[-1], TSIT5.dense)


class Tsit5(AbstractStepper):
    """Tsitouras's explicit Runge-Kutta pair of order 5(4), for non-stiff problems.

    It takes a regular mass matrix, but no DAE. The options are `AbstractStepper`'s.
    Source: Tsitouras, Comput. Math. Appl. 62, 770 (2011).
    """

    order = 5

    def init(self, equation: Equation, t: Scalar, y: Vector) -> Vector:
        return equation.field(t, y)

    def step(
        self, equation: Equation, t: Scalar, y: Vector, dt: Scalar, state: Vector
    ) -> Step:
        slopes = [state]
        for row in TSIT5.a[1:]:
            stage = y + dt * combine(row, slopes)
            slopes.append(equation.field(later(t, min(float(row.sum()), 1) * dt), stage))
        return Step(
            y=stage,
            error=dt * combine(TSIT5.error, slopes),
            interpolant=Polynomial(y, slopes, _DENSE, dt),
            state=slopes[-1],
            evaluations=len(slopes) - 1,
        )
