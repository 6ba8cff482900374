import jax
import pytest

from tests.compilation import counting_compilations


@pytest.fixture
def compilations():
    with counting_compilations() as events:
        jax.jit(lambda: 0)()
        assert events.pop()
        yield events
