"""Which of the host's methods a pattern gets. `benchmarks/thresholds.py` times them."""

import dataclasses

from .factorisations import MAX_BAND
from .multigrid import has_pyamg
from .pattern import Pattern

# A sparse Jacobian takes few products to find.
MAX_PRODUCTS = 64
# Its factors have a dense block as large as the separator, and multigrid has none.
MAX_FACTORISED, _MAX_SEPARATOR, _MIN_MULTIGRID_SEPARATOR = 300_000, 1500, 300
# A graph that is few separators long, such as a random one, has no sparse coarse levels.
_MIN_MULTIGRID_LENGTH = 10
# The stages of a control problem with some twenty states give a band this wide. A
# program holds several copies of it, so its entries are limited too.
_MAX_COMPILED_BAND, _MAX_COMPILED_ENTRIES = 128, 2**23


@dataclasses.dataclass(frozen=True)
class Policy:
    """The user's choice of a method or, if it is `automatic`, ours for each pattern.

    Attributes:
        stepper: The matrix changes at every step, and serves many solves.
        multigrid: The user chose it.
        rtol: The tightest of its solves, which take at most `max_steps` cycles.
    """

    stepper: bool
    automatic: bool
    multigrid: bool
    rtol: float
    max_steps: int

    def factorises(self, pattern: Pattern) -> bool:
        if not self.automatic:
            return not self.multigrid
        widest = _MAX_SEPARATOR if pattern.size <= MAX_FACTORISED else MAX_BAND
        return pattern.separator <= widest

    def suits_multigrid(self, pattern: Pattern) -> bool:
        if not self.automatic:
            return self.multigrid
        widest = pattern.size / _MIN_MULTIGRID_LENGTH
        return (
            not self.stepper and _MIN_MULTIGRID_SEPARATOR <= pattern.separator <= widest
        )

    def cycles(self, pattern: Pattern) -> bool:
        """Whether multigrid comes first."""
        return self.suits_multigrid(pattern) and has_pyamg()

    def compiles(self, pattern: Pattern) -> bool:
        """Whether a `BandLU` in the program is to serve in place of the host."""
        width = pattern.band.lower + pattern.band.upper
        fits = width <= min(_MAX_COMPILED_BAND, _MAX_COMPILED_ENTRIES / pattern.size)
        return self.automatic and fits

    def takes(self, pattern: Pattern) -> bool:
        """Whether it has a method that is worth the call of the host."""
        if not self.automatic:
            return True
        return is_sparse(pattern) and (self.factorises(pattern) or self.cycles(pattern))


def is_sparse(pattern: Pattern) -> bool:
    few = pattern.matrix.nnz <= MAX_PRODUCTS * pattern.size
    return few and pattern.products <= MAX_PRODUCTS
