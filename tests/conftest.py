import jax
import pytest

from tests.compilation import compile_quickly

jax.config.update("jax_enable_x64", True)
compile_quickly()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    # Each executable holds memory maps, of which a process has a limited number.
    yield
    jax.clear_caches()
