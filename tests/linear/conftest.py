import pytest


@pytest.fixture
def asdex():
    return pytest.importorskip("asdex", exc_type=ImportError)
