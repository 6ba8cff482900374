"""torchdiffeq's own ways of stepping: fixed grids, and steps that Python steers.

With no step size to choose, a fixed grid is a short loop that JAX or Torch differentiates
as it stands. An adaptive solve comes here only if Python must steer or watch each step.
"""

from .adaptive import STEERING
from .field import CALLBACKS, FlatField
from .formulas import FORMULAS, FixedStepper, is_cubic
from .solves import on_grid, steered

__all__ = [
    "CALLBACKS",
    "FORMULAS",
    "STEERING",
    "FixedStepper",
    "FlatField",
    "is_cubic",
    "on_grid",
    "steered",
]
