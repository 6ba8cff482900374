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


def test_it_is_recovered_whatever_pyadjoint_calls_its_locals(monkeypatch):
    def __array_ufunc__(self, ufunc, method, *renamed):
        return ufunc(*(float(x) if x is self else x for x in renamed))

    monkeypatch.setattr(AdjFloat, "__array_ufunc__", __array_ufunc__)
    k = AdjFloat(2.0)
    assert np.multiply(k, Witness())[0] is k


def test_one_that_cannot_be_recovered_is_refused(monkeypatch):
    def __array_ufunc__(self, ufunc, method, left, right):
        return ufunc(float(left), right)

    monkeypatch.setattr(AdjFloat, "__array_ufunc__", __array_ufunc__)
    with pytest.raises(TypeError, match="drops the derivative"):
        np.multiply(AdjFloat(2.0), Witness())
