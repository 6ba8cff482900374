"""JAX functions as TensorFlow operations, and TensorFlow functions inside JAX."""

from ..._core.mistakes import require

require("tensorflow", "tensorflow")

from ._inward import from_tf  # noqa: E402
from ._keras import KerasLayer  # noqa: E402
from ._outward import to_tf  # noqa: E402

__all__ = ["KerasLayer", "from_tf", "to_tf"]
