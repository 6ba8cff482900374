import gc

import jax
import pytest

jax.config.update("jax_enable_x64", True)
# Tracing makes many objects and few cycles.
gc.freeze()
gc.set_threshold(50_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="the generators' long runs")


def pytest_generate_tests(metafunc):
    """A module's `SEEDS` say how many a `seed` takes, in a quick and a long run."""
    counts = getattr(metafunc.module, "SEEDS", None)
    if counts is not None and "seed" in metafunc.fixturenames:
        length = "long" if metafunc.config.getoption("long") else "quick"
        metafunc.parametrize("seed", range(counts[length]))


def pytest_runtest_setup(item):
    wanted = jax.default_backend() != "cpu" or item.config.option.markexpr == "device"
    if item.get_closest_marker("device") and not wanted:
        pytest.skip("is for an accelerator")


def pytest_runtest_teardown(item):
    if item.config.getoption("long"):
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _few_executables():
    """Each holds memory, and memory maps, of which a process has a limited number."""
    yield
    if len(jax.local_devices(backend="cpu")[0].client.live_executables()) > 600:
        jax.clear_caches()
