import contextlib

import jax
import pytest

from tests.compilation import ALWAYS_OPTIMISED, collect_garbage_rarely, compiling_quickly

jax.config.update("jax_enable_x64", True)
collect_garbage_rarely()


def pytest_runtest_setup(item):
    wanted = jax.default_backend() != "cpu" or item.config.option.markexpr == "device"
    if item.get_closest_marker("device") and not wanted:
        pytest.skip("is for an accelerator")


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    optimised = ALWAYS_OPTIMISED or request.node.get_closest_marker("optimised")
    with contextlib.nullcontext() if optimised else compiling_quickly():
        yield
    # Each executable holds memory maps, of which a process has a limited number.
    jax.clear_caches()
