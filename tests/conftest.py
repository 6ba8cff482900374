import os

import jax
import pytest

jax.config.update("jax_enable_x64", True)
# The suite's time is nearly all compilation. Set this to test the optimised code.
if not os.environ.get("IMPLICIT_AD_TEST_OPTIMISED"):
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    # Each executable holds memory maps, of which a process has a limited number.
    yield
    jax.clear_caches()
