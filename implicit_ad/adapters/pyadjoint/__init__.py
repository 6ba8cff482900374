"""JAX functions as blocks on pyadjoint's tape."""

from ..._core.mistakes import require

require("pyadjoint", "pyadjoint")

from ._array import array  # noqa: E402
from ._function import to_pyadjoint  # noqa: E402

__all__ = ["array", "to_pyadjoint"]
