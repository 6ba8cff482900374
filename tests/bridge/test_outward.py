import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_ad as iad
from implicit_ad._bridge import Cache, Exported, Program, Weights, linearize, spec_of
from implicit_ad._bridge.program import quick_options


def call(exported, *args, **kwargs):
    bound, arrays = exported.bind(args, kwargs)
    return bound.outline.unflatten(bound.program(*arrays))


def export(fn):
    return Exported(fn, lambda leaf: None, np.asarray)


def test_cache_drops_the_least_recently_used():
    cache = Cache(2)
    for key in "abac":
        cache.get(key, lambda: "old")
    assert len(cache) == 2
    assert [cache.get(key, lambda: "new") for key in "ab"] == ["old", "new"]


def test_derived_programs_compose():
    program = Program(lambda x, n: [x**4 * n, n + 1], True)
    x, n, one = np.array(2.0), np.array(3), np.array(1.0)
    assert program.jvp((0,))(x, n, one) == [96]
    second = program.vjp((0,), (0,)).jvp((0,))
    assert second(x, n, one, one) == [144]
    mapped = second.vmap((0, None, None, None))
    np.testing.assert_array_equal(mapped(np.array([1.0, 2.0]), n, one, one), [[36, 144]])
    assert program.jvp((0,)) is program.jvp((0,))


def test_a_direct_call_takes_any_layout_and_flushes_subnormal_numbers_as_xla_does():
    program = Program(lambda x, z, b: [x * 1e-10, z * x.sum(), ~b], True)
    x = np.array([[1e-300, 2.0], [3.0, 4.0]]).T
    inputs = [x, np.broadcast_to(np.array(1 + 2j), (3,)), np.array(True)]
    found = program.direct(inputs)(inputs)
    jax.tree.map(np.testing.assert_array_equal, found, program(*inputs))
    assert found[0][0, 0] == 0 < x[0, 0] * 1e-10


def test_a_direct_call_solves_or_raises_with_the_solvers_message():
    program = Program(
        lambda p: [iad.root_find(lambda y, p: y * y - p, 1.0, p).value], True
    )
    kernel = program.direct([np.array(4.0)])
    with pytest.raises(RuntimeError) as expected:
        program(np.array(-1.0))
    with pytest.raises(RuntimeError) as found:
        kernel([np.array(-1.0)])
    assert str(found.value) == str(expected.value)
    np.testing.assert_allclose(kernel([np.array(4.0)]), [2])


def test_large_arrays_other_loops_and_debugging_stay_with_xla():
    x, sine = np.ones(4), Program(lambda x: [jnp.sin(x)], True)
    loop = Program(lambda x: [jax.lax.fori_loop(0, 9, lambda _, x: x * x, x)], True)
    assert sine.direct([x]) and not sine.direct([np.ones(9999)]) and not loop.direct([x])
    assert not Program(sine.fn, x64=False).direct([x])
    with jax.debug_nans(True):
        assert not sine.direct([x])


def test_gradients_follow_the_frameworks_complex_convention():
    program = Program(lambda z: [jnp.abs(z) ** 2], True)
    z, one = np.array(3 + 4j), np.array(1.0)
    np.testing.assert_allclose(program.vjp((0,), (0,))(z, one), [6 + 8j])


def test_two_passes_skip_unused_outputs_and_keep_random_keys():
    def fn(x, seed):
        key = jax.random.wrap_key_data(seed)
        noisy = jax.checkpoint(lambda x: x * x * jax.random.normal(key))
        return [noisy(x + 1), jnp.sqrt(x)]

    inputs = np.array(0.0), np.array([0, 7], np.uint32)
    passes = linearize(Program(fn, True), tuple(map(spec_of, inputs)), (0,))
    results = passes.forward(*inputs)
    saved = [inputs[i] for i in passes.kept] + results[passes.n_outputs :]
    (gradient,) = passes.backward((0,))(*map(np.asarray, saved), np.array(1.0))
    np.testing.assert_allclose(gradient, 2 * jax.random.normal(jax.random.key(7)))


def test_static_arguments_are_told_apart():
    @dataclasses.dataclass
    class Settings:
        power: int

    settings = Settings(2)
    fn = export(lambda x, flag, s: (x**s.power, type(flag).__name__))
    assert call(fn, np.array(3.0), 1, settings) == (9, "int")
    settings.power = 3
    assert call(fn, np.array(3.0), True, settings) == (27, "bool")
    assert call(fn, np.array(3.0), 1, settings) == (27, "int")


def test_a_changing_float_is_traced_unless_its_value_is_needed():
    traces = []

    def scale(x, rate):
        traces.append(rate)
        return rate * x

    scaled, branched = export(scale), export(lambda x, a: x if a > 2 else -x)
    x = np.array(1, np.float32)
    for rate in map(float, range(6)):
        y = call(scaled, x, rate)
        assert y == rate and y.dtype == np.float32
        assert call(branched, x, rate) == (1 if rate > 2 else -1)
    assert len(traces) == 2


def test_precision_follows_the_arguments():
    fn = export(lambda x, i: (x * jnp.ones(()), i + 1))
    with jax.enable_x64(False):
        x, i = call(fn, np.array(1 + 1e-10), np.array(2**32 + 4))
        single, _ = call(fn, np.array(1, np.float32), np.array(0))
    assert (float(x), int(i)) == (1 + 1e-10, 2**32 + 5)
    assert single.dtype == np.float32


def test_a_failed_check_raises_its_own_message_alone(caplog):
    program = Program(lambda x: [eqx.error_if(x, x < 0, "Negative.\nTry more.")], True)
    for _ in range(2):
        with pytest.raises(RuntimeError) as caught:
            program(np.array(-1.0))
        assert str(caught.value) == "Negative.\nTry more."
        assert program(np.array(1.0)) == [1]
    assert not caplog.records


class Layer(eqx.Module):
    fn: eqx.nn.Linear
    buffers: dict
    key: jax.Array


def test_weights_are_named_and_put_back():
    key = jax.random.key(0)
    layer = Layer(eqx.nn.Linear(2, 2, key=key), {"mass": jnp.eye(2)}, key)
    weights, arrays = Weights.split(layer)
    assert weights.paths == [("fn", "weight"), ("fn", "bias"), ("mass",), ("key",)]
    assert weights.trainable == [True, True, False, False]
    assert eqx.tree_equal(pickle.loads(pickle.dumps(weights)).combine(arrays), layer)


def test_the_default_device_decides_how_a_program_that_runs_once_is_compiled(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(None):
        assert not quick_options()
    with jax.default_device("cpu"):
        assert quick_options()
