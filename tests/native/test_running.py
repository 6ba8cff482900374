"""Kernels among threads, callbacks, caches, small stacks and other processors."""

import concurrent.futures
import gc
import pickle
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import implicit_ad as iad
from implicit_ad import _native as native
from implicit_ad._native.direct import direct_source
from implicit_ad._native.ffi import runtime, runtime_source
from implicit_ad._native.machine import Machine, llvm
from implicit_ad._native.units import unit
from tests.compilation import without_persistent_cache
from tests.native.processes import assert_cached, cache_in, counted
from tests.native.running import in_kernel

SLOPE = "slope = jax.jit(jax.grad(root))(10.0)"
KS = np.linspace(0.5, 30, 203)


def end(k, **options):
    field = lambda t, y, k: jnp.stack(
        [-k * y[0], jnp.sin(y[0]) - jnp.exp(-t) * y[1] ** 1.5]
    )
    return iad.odeint(field, np.ones(2), [0, 1], k, **options).value[-1, 1]


@pytest.fixture(scope="module")
def slopes():
    return jax.jit(jax.vmap(jax.grad(end)))


def test_a_member_is_the_same_alone_and_wherever_it_is_in_a_batch(slopes):
    found, order = slopes(KS), np.random.default_rng(0).permutation(len(KS))
    np.testing.assert_array_equal(slopes(KS[order]), found[order])
    alone = jax.jit(lambda ks: jax.lax.map(jax.grad(end), ks))(KS)
    np.testing.assert_allclose(found, alone, rtol=1e-9)


def test_many_threads_call_one_kernel_at_once(slopes):
    expected = [np.asarray(slopes(KS + i)) for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda i: np.asarray(slopes(KS + i % 8)), range(64)))
    np.testing.assert_array_equal(found, expected * 8)


def test_many_threads_compile_at_once():
    root = lambda n: iad.root_find(
        lambda y, p: y**3 + y - p, np.zeros(n), 10.0
    ).value.mean()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        np.testing.assert_allclose(list(pool.map(root, [2, 3, 4])), 2)


def test_a_kernel_runs_inside_a_callback(slopes):
    expected = slopes(KS)

    def host(ks):
        with jax.enable_x64(True):
            return np.float32(slopes(KS) * ks)

    ones = np.ones(len(KS), np.float32)
    found = jax.jit(lambda x: jax.pure_callback(host, x, x))(ones)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_kernel_needs_no_large_stack():
    def sweep(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ x.T @ x), x).sum()

    x, found = np.eye(100, 500) / 2, []
    run = in_kernel(lambda x: sweep(x[:, :200])).lower(x).compile()
    usual = threading.stack_size(2**18)
    try:
        thread = threading.Thread(target=lambda: found.append(float(run(x))))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    np.testing.assert_allclose(found, sweep(x[:, :200]))


def test_a_failure_raises_with_its_message_alone():
    failing = jax.vmap(lambda k: end(k, max_steps=3))
    with pytest.raises(
        eqx.EquinoxRuntimeError, match="(?s)^Above is the stack.*max_steps"
    ):
        eqx.filter_jit(failing)(jnp.asarray(KS))
    with pytest.raises(jax.errors.JaxRuntimeError, match="max_steps"):
        jax.jit(failing)(KS).block_until_ready()


def test_kernels_are_freed_with_their_programs():
    def count():
        gc.collect()
        runtime().free_unused()
        return len(runtime().loaded)

    before = count()
    programs = [
        in_kernel(lambda x, i=i: jnp.sin(x) + i).lower(1.0).compile() for i in range(5)
    ]
    assert count() == before + 5
    np.testing.assert_allclose([run(0.0) for run in programs], range(5))
    del programs
    jax.clear_caches()
    assert count() <= before


def test_a_second_process_generates_no_kernel(tmp_path):
    generated = assert_cached(SLOPE, tmp_path)
    for file in tmp_path.glob("implicit_ad_kernel*cache"):
        file.write_bytes(file.read_bytes()[:-9])
    assert counted(SLOPE, **cache_in(tmp_path))[0] == generated


def test_kernels_can_be_turned_off():
    assert counted(SLOPE, IMPLICIT_AD_KERNELS="0")[0] == 0


def test_an_exported_program_holds_no_kernel():
    slope = jax.jit(jax.grad(lambda k: end(k, throw=False, solver=iad.Tsit5())))
    assert (
        "custom_call"
        not in jax.export.export(slope, platforms=["cpu"])(1.0).mlir_module()
    )


@pytest.mark.parametrize(
    "triple, features, start",
    [
        ("x86_64-unknown-linux-gnu", "", b"\x7fELF"),
        ("x86_64-unknown-linux-gnu", "+avx2,+fma", b"\x7fELF"),
        ("x86_64-apple-darwin", "+avx2,+fma", b"\xcf\xfa\xed\xfe"),
        ("x86_64-pc-windows-msvc-elf", "+avx512f,+avx2", b"\x7fELF"),
        ("aarch64-unknown-linux-gnu", "+neon", b"\x7fELF"),
        ("arm64-apple-darwin", "+neon", b"\xcf\xfa\xed\xfe"),
        ("aarch64-pc-windows-msvc-elf", "+neon", b"\x7fELF"),
    ],
)
def test_a_batch_of_gradients_builds_for_other_systems(triple, features, start, slopes):
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    machine, block = Machine(triple, features), native.read(slopes.trace(KS).jaxpr)
    main = unit(machine, native.without_dead_code(block), (1,), False)
    objects = [
        machine.compile(runtime_source()),
        machine.compile(direct_source(machine)),
        *(x.code for x in main.with_callees(set())),
    ]
    assert len(objects) > 5 and all(code.startswith(start) for code in objects)


def test_a_serialised_program_runs_in_a_new_process(slopes, tmp_path):
    # XLA leaves out its own machine code if it serialises a program that it has loaded.
    with without_persistent_cache():
        program = jax.jit(jax.vmap(jax.grad(end))).lower(KS).compile()
    (tmp_path / "program").write_bytes(pickle.dumps(serialize(program)))
    lines = f"""
import pickle, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load

run = deserialize_and_load(*pickle.load(open({str(tmp_path / "program")!r}, "rb")))
assert run(np.linspace(0.5, 30, 203))[0] == {float(slopes(KS)[0])!r}
slope = 1 / 13
"""
    assert counted(lines)[0] == 0


@pytest.mark.parametrize("throw", [True, False])
def test_an_empty_batch(throw):
    root = lambda p: iad.root_find(lambda y, p: y**3 + y - p, 1.0, p, throw=throw).value
    for fn in (root, lambda k: end(k, throw=throw)):
        assert jax.jit(jax.vmap(jax.grad(fn)))(np.zeros(0)).shape == (0,)
