"""Fields with Python state, on each path. test_draws.py has more, drawn by chance."""

import collections
import contextvars
import dataclasses
import functools
import math
import queue
import random
import types
import warnings
import weakref

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import implicit_ad as iad
from implicit_ad.adapters.torch import (
    from_torch,
    odeint,
    odeint_adjoint,
    odeint_event,
    to_torch,
)
from implicit_ad.adapters.torch._recorder import Unrecordable, record
from tests.adapters.torch.test_closure import NEWTON, _nonlinear

pytestmark = pytest.mark.filterwarnings("ignore:The Torch function cannot be compiled")
ONE = torch.tensor(1.0, dtype=torch.float64)
SPAN = torch.tensor([0.0, 1.0], dtype=torch.float64)


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def root_find(fn, y0):
    return _nonlinear._solve(NEWTON, fn, y0, None, None, {}).value


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.unused = nn.Parameter(2 * ONE), nn.Parameter(ONE.clone())
        self.nfe, self.scale = 0, 1.0
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, t, y):
        self.nfe += 1
        self.calls += 1
        return -self.scale * y * self.k


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_value_kept_from_the_first_evaluation_has_its_gradient(method):
    kept, y0 = [], leaf(1.0)

    def field(t, y):
        if not kept:
            kept.append(3 * y)
        return kept[0]

    with pytest.warns(UserWarning, match=r"changes `kept\[0\]`.*plain Torch"):
        y = odeint(field, y0, SPAN, method=method)[-1]
    assert torch.autograd.grad(y, y0)[0].item() == pytest.approx(4)


def test_counters_are_compiled_and_end_at_the_number_of_evaluations():
    field = Decay()
    with torch.no_grad():
        odeint(field, ONE, SPAN, compiled=True)
    solver = iad.Tsit5(1e-7, 1e-9)
    same = iad.odeint(lambda t, y, _: -2 * y, 1.0, [0.0, 1.0], solver=solver)
    assert field.nfe == field.calls == int(same.stats["evaluations"]) > 12
    assert type(field.nfe) is int


@pytest.mark.parametrize(("compiled", "redone"), [(True, 0), (False, 4)])
def test_a_backward_pass_counts_the_evaluations_that_it_makes_in_torch(compiled, redone):
    field = Decay()
    y = odeint_adjoint(field, ONE, SPAN, method="rk4", compiled=compiled)
    assert field.nfe == field.calls == 4
    y[-1].backward()
    assert field.nfe == field.calls == 4 + redone


def test_an_unused_parameter_gets_zeros_from_the_adjoint():
    for compiled in (True, False):
        field = Decay()
        odeint_adjoint(field, ONE, SPAN, compiled=compiled)[-1].backward()
        assert field.unused.grad == 0
        assert field.k.grad.item() == pytest.approx(-math.exp(-2), rel=1e-5)


@pytest.mark.parametrize(("method", "push"), [("rk4", -1), ("dopri5", 1)])
def test_a_change_to_the_state_in_place_moves_it_as_in_torchdiffeq(method, push):
    def solve(odeint):
        y0, t = torch.stack([-ONE, ONE]), torch.linspace(0, 1, 4, dtype=torch.float64)
        return odeint(lambda t, y: y.relu_() + push * t, y0, t, method=method), y0

    with pytest.warns(UserWarning, match="changes its arguments in place"):
        assert_close(solve(odeint), solve(torchdiffeq.odeint))


def test_a_field_that_seeds_a_fork_of_the_generator_leaves_it_alone():
    def field(t, y):
        with torch.random.fork_rng([]):
            torch.manual_seed(3)
            return y * torch.rand(())

    before = torch.get_rng_state()
    for options in {"method": "rk4"}, {"compiled": False}:
        odeint(field, ONE, SPAN, **options)
        assert torch.equal(torch.get_rng_state(), before)


def reseeding():
    generator = torch.Generator().manual_seed(1)
    return lambda y: generator.manual_seed(generator.initial_seed() + 1).initial_seed()


def queueing():
    waiting = queue.SimpleQueue()
    return lambda y: waiting.put(0) or waiting.qsize()


def in_a_context():
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda y: scale.set(scale.get() / 2) and scale.get()


def by_leaves():
    return lambda y: 2 if y.is_leaf else 1


@pytest.mark.parametrize("make", [reseeding, queueing, in_a_context, by_leaves])
def test_an_attempt_to_record_does_not_move_what_a_field_reads(make):
    def solve(odeint):
        factor = make()
        return odeint(lambda t, y: -y * factor(y), leaf(1.0), SPAN, method="rk4")

    assert_close(solve(odeint), solve(torchdiffeq.odeint))


def marked(y0):
    y0.is_start = True
    return lambda y: hasattr(y, "is_start")


RECOGNISERS = {
    "is": lambda y0: lambda y: y is y0,
    "id": lambda y0: lambda y, start=id(y0): id(y) == start,  # noqa: B008
    "set": lambda y0: lambda y, starts={y0}: y in starts,  # noqa: B006
    "weak reference": lambda y0: lambda y, start=weakref.ref(y0): start() is y,  # noqa: B008
    "attribute": marked,
    "type": lambda y0: lambda y: isinstance(y, nn.Parameter),
}


@pytest.mark.parametrize("name", RECOGNISERS)
@pytest.mark.parametrize("solve", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_field_that_recognises_its_start_does_so_as_in_torchdiffeq(name, solve, method):
    def states(odeint):
        y0 = nn.Parameter(ONE.clone())
        is_start = RECOGNISERS[name](y0)
        field = nn.Module()
        field.forward = lambda t, y: -y * (2 if is_start(y) else 1)
        return odeint(field, y0, SPAN, method=method, rtol=1e-3)

    with pytest.warns(UserWarning, match="may tell `y0` from the later states"):
        assert_close(states(globals()[solve]), states(getattr(torchdiffeq, solve)))


def test_a_field_that_only_computes_with_its_start_compiles():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        scale: float | None = None

    y0, settings = leaf(1.0), Settings()
    field = lambda t, y: (y0 + y) * (2 if settings.scale is None else settings.scale)
    assert odeint(field, y0, SPAN, method="euler", compiled=True)[-1] == 5


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_grad_mode_that_a_field_leaves_behind_acts_as_in_torchdiffeq(before, method):
    def field(t, y):
        slope = -k * y
        torch.set_grad_enabled(not before)
        return slope

    def outcome(odeint):
        with torch.set_grad_enabled(before):
            y = odeint(field, ONE, SPAN, method=method)
            after = torch.is_grad_enabled()
        return y, after, y.requires_grad

    k = leaf(2.0)
    with pytest.warns(UserWarning, match="leaves Torch's grad mode changed"):
        assert_close(outcome(odeint), outcome(torchdiffeq.odeint))


def test_a_field_that_switches_gradients_on_for_a_while_compiles_without_them():
    def field(t, y):
        with torch.set_grad_enabled(True):
            y = y.detach().requires_grad_()
            return torch.autograd.grad(y**2, y)[0]

    with torch.no_grad():
        assert odeint(field, ONE, SPAN, method="euler", compiled=True)[-1] == 3


def test_attention_without_dropout_compiles_on_a_fixed_grid():
    y0 = torch.arange(8, dtype=torch.float64).sin().reshape(1, 1, 2, 4)
    field = lambda t, y: nn.functional.scaled_dot_product_attention(y, y, y)
    ours = odeint(field, y0, SPAN, method="euler", compiled=True)
    assert_close(ours, torchdiffeq.odeint(field, y0, SPAN, method="euler"))


def test_a_field_is_told_truly_whether_the_state_requires_a_gradient():
    field = lambda t, y: y * (2 if y.requires_grad else 1)
    with pytest.warns(UserWarning, match="asks whether the state requires a gradient"):
        assert odeint(field, ONE, SPAN, method="euler")[-1] == 2
    assert odeint(field, leaf(1.0), SPAN, method="euler", compiled=True)[-1] == 3


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.01, 0.01)


def test_a_backward_of_the_weights_own_runs_at_each_evaluation():
    k = leaf(2.0)
    with pytest.warns(UserWarning, match="applies Clipped to its weights"):
        y = odeint(lambda t, y: Clipped.apply(k) + 0 * y, ONE, SPAN, method="rk4")
    assert torch.autograd.grad(y[-1], k)[0].item() == pytest.approx(4 * 0.01)


@pytest.mark.filterwarnings("error")
def test_a_short_grid_is_not_recorded(monkeypatch):
    monkeypatch.undo()
    times = []
    field = lambda t, y: times.append(t) or -y
    odeint(field, ONE, torch.linspace(0, 1, 16), method="euler")
    with pytest.warns(UserWarning, match="cannot be compiled"):
        odeint(field, ONE, torch.linspace(0, 1, 17), method="euler")
    with pytest.raises(RuntimeError, match="cannot be compiled"):
        odeint(field, ONE, SPAN, method="euler", compiled=True)


class Tally:
    total = 0

    def __call__(self, y):
        type(self).total += 1
        return y * Tally.total


def hidden_states():
    module, box = (
        types.ModuleType("settings"),
        types.SimpleNamespace(rng=random.Random(0)),
    )
    module.history, recent = [], collections.OrderedDict(a=1, b=2)
    numbers, nested = (x for x in range(9)), {"a": [set()]}
    flags, marked = bytearray(), torch.ones(())
    return [
        (Tally(), "`Tally.total`, and not just to count"),
        (lambda y: module.history.append(1) or y, r"changes `history\[0\]`"),
        (lambda y: y * box.rng.random(), "draws on a generator"),
        (lambda y: y * (flags.append(1) or len(flags)), "changes `flags`"),
        (lambda y: setattr(marked, "last", y) or y, "changes `marked.last`"),
        (lambda y: y * next(numbers), "uses `numbers`"),
        (lambda y: nested["a"][0].add(1) or y, "changes `nested"),
        (lambda y: recent.move_to_end("a") or y * next(iter(recent.values())), "`recent"),
    ]


@pytest.mark.parametrize("i", range(len(hidden_states())))
def test_state_is_found_wherever_it_is_kept(i):
    fn, reason = hidden_states()[i]
    with pytest.raises(Unrecordable, match=reason):
        record(fn, (ONE,))
    assert Tally.total == 0


def test_a_memoised_draw_moves_the_generator_as_in_torchdiffeq():
    def outcome(solve):
        torch.manual_seed(0)
        noise, y0 = functools.cache(torch.rand), leaf(1.0)
        y = solve(lambda t, y: (noise(()) + torch.rand(())) * y, y0, SPAN, method="rk4")
        return y, torch.autograd.grad(y[-1], y0), torch.rand(())

    for solve in (odeint, odeint_adjoint):
        assert_close(outcome(solve), outcome(torchdiffeq.odeint))


def test_a_memoised_draw_beside_a_new_counter_moves_the_generator():
    def next_draw(solve):
        torch.manual_seed(0)
        noise, memoised_calls = functools.cache(torch.rand), 0

        def field(t, y):
            nonlocal memoised_calls
            memoised_calls += 1
            return noise(()) * y

        return solve(field, ONE, SPAN, method="rk4"), torch.rand(())

    assert_close(next_draw(odeint), next_draw(torchdiffeq.odeint))


def test_what_the_code_does_not_name_is_not_searched():
    field = Decay()
    field.loader = iter(range(9))
    assert len(record(field, (ONE, ONE)).counters) == 2 and field.nfe == field.calls == 0


def test_dropout_keeps_one_draw_through_adaptive_steps_in_torch():
    def masks(solve):
        y0 = torch.ones(16, dtype=torch.float64, requires_grad=True)
        y = solve(lambda t, y: torch.dropout(y, 0.5, True), y0, SPAN, compiled=False)[-1]
        assert_close(torch.autograd.grad(y.sum(), y0)[0], y, rtol=1e-5, atol=0)
        return y.log().round()

    torch.manual_seed(0)
    found = masks(odeint), masks(odeint_adjoint), torch.rand(1)
    torch.manual_seed(0)
    draw = lambda: torch.dropout(torch.ones(16).double(), 0.5, True)
    assert_close(found, (draw(), draw(), torch.rand(1)))


def test_a_backsolve_counts_a_weight_and_its_activation_once_each():
    k, ignored = leaf(0.5), leaf(1.0)
    double = 2 * k
    field = lambda t, y: -(double + k if t > -1 else ignored) * y
    y = odeint_adjoint(field, ONE, SPAN)[-1]
    found = torch.autograd.grad(y, (double, k, ignored), allow_unused=True)
    assert_close(found, (-y, -3 * y, None), rtol=1e-5, atol=0)


def test_a_backsolve_reads_the_field_as_it_was_during_the_solve():
    class Model(nn.Module):
        def forward(self):
            return odeint_adjoint(self.field, ONE, SPAN, compiled=False)[-1]

    model, k = Model(), leaf(1.0)
    model.field = Decay()
    y = functional_call(model, {"field.k": k}, ())
    model.field.scale, model.field.nfe = 5.0, 0
    (slope,) = torch.autograd.grad(y, k, create_graph=True)
    assert slope.item() == pytest.approx(-1 / math.e, rel=1e-5)
    assert model.field.scale == 5 and model.field.k == 2 and model.field.nfe > 0
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        (slope + k).backward()


def test_a_backsolve_that_loses_the_trajectory_raises():
    y = odeint_adjoint(lambda t, y: 40 * (t.cos() - y), leaf(1.0), SPAN, compiled=False)
    with pytest.raises(RuntimeError, match="lost the forward trajectory"):
        y[-1].backward()


@pytest.mark.parametrize(
    "settings", [{}, {"method": "rk4", "options": {"step_size": 0.02}}]
)
def test_an_event_of_a_field_with_state_has_torchdiffeqs_effects(settings):
    def landing(solve):
        k, seen = leaf(2.0), []
        field = lambda t, y: seen.append(t.item()) or -k * y
        t, _ = solve(field, ONE, SPAN[0], event_fn=lambda t, y: y - 0.5, **settings)
        return t, k, seen

    t, k, seen = landing(odeint_event)
    assert seen == pytest.approx(landing(torchdiffeq.odeint_event)[2], rel=1e-6)
    (slope,) = torch.autograd.grad(t, k)
    assert [t.item(), slope.item()] == pytest.approx([0.34657, -0.17329], rel=2e-2)


def test_an_event_in_torch_has_second_derivatives():
    k = leaf(2.0)
    settings = {"event_fn": lambda t, y: y - 0.5, "rtol": 1e-10, "compiled": False}
    t, _ = odeint_event(lambda t, y: -k * y, ONE, 0.0, **settings)
    (slope,) = torch.autograd.grad(t, k, create_graph=True)
    assert torch.autograd.grad(slope, k)[0].item() == pytest.approx(math.log(2) / 4, 1e-4)


def test_a_solver_that_calls_back_refuses_state_that_matters():
    kept, terms, calls = {}, [], [0]

    def late(y, _):
        calls[0] += 1
        return y - (2 if calls[0] < 9 else 3)

    refused = {
        r"`kept\[y\]`, and its result depends": lambda y, _: kept.setdefault("y", y) - y,
        "draws on a generator": lambda y, _: y - 1.0 * (random.random() < 1e-9),
        r"`terms\[1\]`, and keeps a tensor": lambda y, _: terms.append(y * y) or y - 2,
        r"`calls\[0\]`, and its result depends": late,
    }
    for reason, fn in refused.items():
        with pytest.raises(RuntimeError, match=reason):
            root_find(fn, ONE)
    with torch.no_grad(), pytest.raises(RuntimeError, match="whether gradients are on"):
        root_find(lambda y, _: y - 2.0 * torch.is_grad_enabled(), ONE)
    with pytest.raises(RuntimeError, match="draws on a generator"):
        to_torch(from_torch(lambda x: x * random.random()))(ONE)


def test_state_that_cannot_matter_is_called_back_and_left_alone_by_the_backward_pass():
    norm, log, p = nn.BatchNorm1d(1, dtype=torch.float64), [], leaf(2.0)

    def fn(y, _):
        log.append(y.detach())
        return y - p + 0 * norm(torch.stack([y, 2 * y])[:, None]).sum()

    y = root_find(fn, ONE)
    before = len(log), [x.clone() for x in norm.buffers()]
    assert torch.autograd.grad(y, p)[0] == 1 and len(log) == norm.num_batches_tracked > 1
    assert_close((len(log), list(norm.buffers())), before)


def test_shapes_that_keep_changing_go_on_in_torch_with_one_warning(
    monkeypatch, compilations
):
    monkeypatch.setattr("implicit_ad.adapters.torch._functions._MOST_PROGRAMS", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (1, 2, 3, 1, 4):
            rates = torch.ones(n).double()
            y = odeint(lambda t, y, k=rates: -k.mul(y).sum(), ONE, SPAN, method="euler")
            assert y[-1] == 1 - n and (len(caught) == 0 or not compilations)
            compilations.clear()
    assert len(caught) == 1 and "keeps changing its shapes" in str(caught[0].message)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(256, 256), (64, 256)), (nn.Conv1d(32, 32, 5, 1, 2), (8, 32, 32))],
)
def test_heavy_products_stay_with_torchs_kernels(layer, shape, compilations):
    problem = lambda t, y: layer(y).tanh(), torch.ones(shape), SPAN.float()
    with pytest.warns(UserWarning, match="own kernels do faster"):
        found = odeint(*problem, rtol=1e-3)
    assert_close(found, torchdiffeq.odeint(*problem, rtol=1e-3), rtol=1e-4, atol=1e-4)
    assert not compilations
