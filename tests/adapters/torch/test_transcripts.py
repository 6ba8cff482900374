"""A call that repeats an earlier one needs no tape, and no other is taken for one."""

import collections
import random
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from implicit_ad.adapters.torch import to_torch
from implicit_ad.adapters.torch._recorder import Unrecordable, record, recording
from implicit_ad.adapters.torch._recorder.tape import Tape

Y = torch.tensor([[0.3, -0.7, 1.1], [0.2, 0.4, -0.6]], dtype=torch.float64)
REPLAY = to_torch(lambda fn, y: fn(y))


@pytest.fixture
def tapes(monkeypatch):
    """A list that gains an entry for each call on a tape."""
    made = []
    monkeypatch.setattr(recording, "Tape", lambda *args: made.append(0) or Tape(*args))
    return made


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    """The same for all code, so that every call tries to follow an earlier one."""
    shared = collections.deque()
    monkeypatch.setattr(recording._Recorder, "_scripts", lambda _: shared)
    return shared


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("gate", torch.tensor(1.0))
        self.scale, self.calls, self.last = 2.0, 0, torch.tanh
        self.double().eval()

    def forward(self, y):
        self.calls += 1
        y = self.norm(self.linear(y)) * self.linear.bias.exp()
        return self.last(self.scale * (y if self.gate.item() > 0 else -y))


class Smooth(Model):
    def forward(self, y):
        self.calls += 1
        return self.last(self.norm(self.linear(y)) * self.linear.bias.exp() * self.scale)


def assert_recorded(fn, weights=()):
    def derivatives(fn):
        y = Y.clone().requires_grad_()
        out = fn(y)
        return out, torch.autograd.grad(out.sin().sum(), [y, *weights])

    function = record(fn, (torch.ones_like(Y),)).replayed()
    assert_close(derivatives(lambda y: REPLAY(function, y)), derivatives(fn))


def test_new_weights_and_counts_need_no_tape(tapes):
    assert_recorded(Smooth())
    tapes.clear()
    model = Smooth()
    assert_recorded(model, list(model.parameters()))
    record(model, (Y,)).count(5)
    assert not tapes and model.calls == 6


def scripted():
    """It differs from `tanh` only by an operation that no Torch function shows."""
    shift = torch.jit.trace(lambda y: y.add_(1), Y.clone())
    return lambda y: (shift(y), torch.tanh(y))[1]


CHANGES = {
    "a number": lambda m: setattr(m, "scale", 3.0),
    "a function": lambda m: setattr(m, "last", torch.sin),
    "one more call": lambda m: setattr(m, "last", lambda y: y.tanh().sin()),
    "another result": lambda m: setattr(m, "last", lambda y: (torch.tanh(y), y)[1]),
    "a frozen weight": lambda m: m.linear.bias.requires_grad_(False),
    "a shape": lambda m: setattr(m.linear, "bias", nn.Parameter(Y[0, :1].clone())),
    "a value that is read": lambda m: m.gate.neg_(),
    "TorchScript": lambda m: setattr(m, "last", scripted()),
    "no_grad": lambda m: setattr(m, "last", lambda y: torch.no_grad()(torch.tanh)(y) + y),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_takes_effect(name):
    model = Model() if "value" in name else Smooth()
    record(model, (Y,))
    CHANGES[name](model)
    assert_recorded(model, [model.linear.weight])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


REFUSALS = {
    "did not create": lambda m: m.train(),
    "has hooks": lambda m: m.linear.register_forward_hook(lambda *_: None),
    "ReversedBackward": lambda m: setattr(m.extra, "fn", Reversed.apply),
    "draws on": lambda m: setattr(m.extra, "fn", lambda y: (random.random(), y)[1]),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_change_that_cannot_be_recorded_is_refused_and_leaves_no_trace(reason, scripts):
    model = Smooth()
    model.extra = types.SimpleNamespace(fn=lambda y: y)
    fn = lambda y: model.extra.fn(model(y))
    record(fn, (Y,))
    REFUSALS[reason](model)
    before = [x.clone() for x in model.buffers()], random.getstate()
    with pytest.raises(Unrecordable, match=reason):
        record(fn, (Y,))
    assert scripts and model.calls == 0
    assert_close(list(model.buffers()), before[0])
    assert random.getstate() == before[1]


def test_an_integer_that_torch_reads_unseen_takes_effect():
    place = torch.tensor([1])
    fn = lambda y: torch.cat(y.tensor_split(place, 1)[::-1], 1)
    assert_recorded(fn)
    place += 1
    assert_recorded(fn)
