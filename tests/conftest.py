import contextlib

import jax
import pytest

from tests.compilation import ALWAYS_OPTIMISED, collect_garbage_rarely, compiling_quickly

jax.config.update("jax_enable_x64", True)
collect_garbage_rarely()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    optimised = ALWAYS_OPTIMISED or request.node.get_closest_marker("optimised")
    with contextlib.nullcontext() if optimised else compiling_quickly():
        yield
    # Each executable holds memory maps, of which a process has a limited number.
    jax.clear_caches()
