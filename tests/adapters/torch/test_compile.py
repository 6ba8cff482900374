import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import implicit_ad as iad
from implicit_ad.adapters.torch import TorchModule, to_torch
from implicit_ad.adapters.torch._unstable import GRAPHS_HOLD_OBJECTS


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, backend=backend, fullgraph=GRAPHS_HOLD_OBJECTS, **options)


def value_and_gradient(fn, x, *args):
    x = x.clone().requires_grad_()
    value = fn(x, *args)
    return value, torch.autograd.grad(value.sum(), x)[0]


coupled = to_torch(lambda x: jnp.sin(x) * jnp.sum(x * x))
X = torch.linspace(0.1, 1.2, 6, dtype=torch.float64).view(2, 3)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_with_its_gradient(backend):
    found = value_and_gradient(compiled(lambda x: coupled(x.T).T, backend), X)
    assert_close(found, value_and_gradient(lambda x: x.sin() * (x * x).sum(), X))


@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_and_numbers_may_change(dynamic):
    power = to_torch(lambda x, n, scale: scale * jnp.tile(x, n))
    fn = compiled(lambda x, n, scale: power(x, n, scale), dynamic=dynamic)
    for n in (2, 3, 4):
        x = torch.arange(float(n))
        assert_close(fn(x, n, n / 2), n / 2 * x.repeat(n))


def test_arguments_that_are_not_tensors():
    Pair = collections.namedtuple("Pair", "first second")

    @to_torch
    def fn(pair, *, activation, mode, offset, module):
        y = module(activation(pair.first)) + offset
        return {"pair": Pair(y, pair.second), "mode": mode}

    offset, linear = np.ones(3), eqx.nn.Linear(3, 3, key=jax.random.key(0))

    def model(x, activation):
        result = fn(
            Pair(x, None), activation=activation, mode="a", offset=offset, module=linear
        )
        assert result["mode"] == "a" and result["pair"].second is None
        return result["pair"].first

    graph = compiled(model)
    for activation in (jnp.sin, jnp.cos, lambda x: 2 * x, lambda x: 3 * x):
        found = value_and_gradient(graph, X[0], activation)
        assert_close(found, value_and_gradient(model, X[0], activation))


def test_one_graph_is_not_mistaken_for_another_function():
    graph = compiled(lambda fn, x: fn(x))
    for fn, expected in [(jnp.sin, X.sin()), (jnp.cos, X.cos())]:
        assert_close(graph(to_torch(fn), X), expected)


def test_a_solution_is_read_inside_the_graph_and_returned_from_it():
    solve = to_torch(lambda p: iad.root_find(lambda y, p: y**3 + y - p, 1.0, p))

    @compiled
    def model(p):
        solution = solve(p)
        return torch.where(solution.ok, solution.value, 0), solution

    p = torch.tensor(10.0, dtype=torch.float64, requires_grad=True)
    value, solution = model(p)
    value.backward()
    assert p.grad.item() == pytest.approx(1 / 13)
    assert solution.ok and solution.result.name == "success"


def test_modules_are_told_apart_and_their_weights_get_gradients():
    for activation in (jnp.tanh, jnp.sin):
        mlp = eqx.nn.MLP(3, 2, 4, 1, activation, key=jax.random.key(0))
        layer = TorchModule(mlp)
        found, expected = (
            torch.autograd.grad(f(X[0]).square().sum(), list(layer.parameters()))
            for f in (compiled(layer), layer)
        )
        assert_close(found, expected)


@pytest.mark.skipif(not GRAPHS_HOLD_OBJECTS, reason="needs Torch 2.13")
def test_transforms_inside_the_graph():
    fn = torch.func.vmap(torch.func.grad(lambda x: coupled(x).sum()))
    assert_close(compiled(fn)(X), fn(X))


def test_a_failure_in_a_graph_is_short():
    checked = to_torch(lambda x: eqx.error_if(x, x < 0, "negative"))
    fn = compiled(lambda x: 2 * checked(x))
    with pytest.raises(RuntimeError, match="^negative$"):
        fn(torch.tensor(-1.0))
    assert fn(torch.tensor(1.0)) == 2
