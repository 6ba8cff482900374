"""A solve leaves alone what another thread does to its model meanwhile."""

import concurrent.futures
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from implicit_ad.adapters.torch import odeint

TIMES = torch.linspace(0, 1, 20)
HIDDEN = threading.local()


def interrupt():
    HIDDEN.interrupt()


# As a library's, its code is not read, and so hides what the other thread does.
interrupt = types.FunctionType(
    interrupt.__code__, {"__name__": "threading", "HIDDEN": HIDDEN}
)


class Interrupted(nn.Module):
    """Another thread runs in the middle of its next call."""

    def __init__(self):
        super().__init__()
        self.k, self.beta, self.global_step = nn.Parameter(torch.ones(())), 0.0, 0

    def forward(self, t, y):
        interrupt()
        return -self.k * y


def solve(model):
    return odeint(model, torch.ones(()), TIMES, method="rk4", compiled=True)[-1]


def solve_during(model, work):
    waiting = [work]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        HIDDEN.interrupt = lambda: waiting and pool.submit(waiting.pop()).result()
        return solve(model)


@pytest.fixture
def model():
    return Interrupted()


def test_its_changes_to_the_model_stay(model):
    new = nn.Parameter(2 * torch.ones(()))

    def work():
        model.eval()
        model.k, model.beta = new, 0.5
        model.global_step += 1

    assert_close(solve_during(model, work), torch.tensor(-2.0).exp())
    assert model.k is new and not model.training
    assert (model.beta, model.global_step) == (0.5, 1)


def test_its_draws_are_not_repeated(model):
    drawn = []
    solve_during(model, lambda: drawn.append(np.random.rand()))
    assert drawn != [np.random.rand()]


def test_its_recording_is_no_hook_of_this_model(model):
    recording, done = threading.Event(), threading.Event()

    def other():
        HIDDEN.interrupt = lambda: recording.set() or done.wait()
        return solve(Interrupted())

    class Nested(nn.Module):
        def forward(self, t, y):
            return nn.Identity()(-y)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(other)
        recording.wait()
        try:
            assert_close(solve(Nested()), torch.tensor(-1.0).exp())
        finally:
            done.set()
        assert_close(result.result(), torch.tensor(-1.0).exp())
