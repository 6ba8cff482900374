import pytest

from implicit_ad._linear.sparse.pattern import import_asdex


@pytest.fixture
def asdex():
    return import_asdex()
