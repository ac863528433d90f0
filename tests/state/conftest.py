import contextlib

import pytest

from tests.state.yard import Yard


@pytest.fixture
def yard():
    with contextlib.ExitStack() as stack:
        yield Yard(stack)
