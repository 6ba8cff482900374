from tests.native.processes import assert_cached

SLOPE = """
import torch
from implicit_ad.adapters.torch import root_find

p = torch.tensor(10.0, dtype=torch.float64, requires_grad=True)
value = root_find(lambda x, p: x**3 + x - p, torch.ones_like(p), p).value
(slope,) = torch.autograd.grad(value, p)
"""


def test_a_second_process_compiles_nothing(tmp_path):
    assert_cached(SLOPE, tmp_path)
