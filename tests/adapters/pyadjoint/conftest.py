import pyadjoint
import pytest


@pytest.fixture(autouse=True)
def tape():
    """A fresh tape that is recording."""
    with pyadjoint.set_working_tape() as tape:
        pyadjoint.continue_annotation()
        yield tape
        pyadjoint.pause_annotation()
