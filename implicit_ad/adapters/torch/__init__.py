"""JAX functions as PyTorch operations, and PyTorch functions inside JAX."""

from ..._core.extras import require

require("torch", "torch")

from ._inward import from_torch  # noqa: E402
from ._module import TorchModule  # noqa: E402
from ._nonlinear import root_find  # noqa: E402
from ._outward import to_torch  # noqa: E402

__all__ = [
    "TorchModule",
    "from_torch",
    "root_find",
    "to_torch",
]
