import importlib

import jax
import pytest


@pytest.fixture
def asdex():
    if jax.__version_info__ < (0, 12):
        return importlib.import_module("asdex")
    reason = "asdex 0.5.2 cannot be imported with JAX 0.12"
    return pytest.importorskip("asdex", reason=reason, exc_type=ImportError)
