"""What the adapter assumes of pyadjoint's internals."""

import numpy as np
import pytest
from pyadjoint import AdjFloat

from implicit_ad.adapters.pyadjoint._unstable import original_operands


class Witness:
    def __array_ufunc__(self, ufunc, method, *inputs):
        return original_operands(inputs)


# An `AdjFloat` has a rule of its own for the first, and none for the second.
@pytest.mark.parametrize("ufunc", [np.multiply, np.logaddexp])
def test_an_adjfloat_on_the_left_of_a_ufunc_is_recovered(ufunc):
    k = AdjFloat(2.0)
    assert ufunc(k, Witness())[0] is k
