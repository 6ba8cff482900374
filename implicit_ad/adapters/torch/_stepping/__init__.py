"""Steps taken in plain Torch, whose autograd differentiates them.

A fixed grid has no step size to choose and no equation to solve. An adaptive solve comes
here only if Python must steer or watch each step.
"""

from .adaptive import STEERING, adaptive_steps
from .field import CALLBACKS, FlatField
from .formulas import FORMULAS, FixedStepper, is_cubic
from .grid import grid_steps
from .outputs import states_at, until_event

__all__ = [
    "CALLBACKS",
    "FORMULAS",
    "STEERING",
    "FixedStepper",
    "FlatField",
    "adaptive_steps",
    "grid_steps",
    "is_cubic",
    "states_at",
    "until_event",
]
