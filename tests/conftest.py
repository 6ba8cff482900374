import functools
import gc
import os
import tempfile

import jax
import pytest

from implicit_ad._compile.interpreter import on_a_long_stack
from tests.scripts import GC_THRESHOLDS

jax.config.update("jax_enable_x64", True)
gc.freeze()
gc.set_threshold(*GC_THRESHOLDS)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="the generators' long runs")


def pytest_configure(config):
    """One compilation cache for the run, which its workers and their children inherit.

    Much of what a test compiles is single operations that another has compiled too.
    The generators' long runs repeat nothing, and would only fill the disk.
    """
    if config.getoption("long"):
        return
    settings = {"jax_persistent_cache_min_compile_time_secs": 0}
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="implicit_ad-tests-")
        config.add_cleanup(folder.cleanup)
        settings["jax_compilation_cache_dir"] = folder.name
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_generate_tests(metafunc):
    """A module's `SEEDS` say how many a `seed` takes, in a quick and a long run."""
    counts = getattr(metafunc.module, "SEEDS", None)
    if counts is not None and "seed" in metafunc.fixturenames:
        length = "long" if metafunc.config.getoption("long") else "quick"
        metafunc.parametrize("seed", range(counts[length]))


def pytest_itemcollected(item):
    item.runtest = functools.partial(on_a_long_stack, item.runtest)


def pytest_collection_finish():
    """The frameworks that have been imported by now hold no garbage."""
    gc.freeze()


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
        gc.collect()
