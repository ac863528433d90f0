import contextlib

import pytest

from tests.runtime.state_transfer.peers import Yard


@pytest.fixture
def yard():
    with contextlib.ExitStack() as stack:
        yield Yard(stack)
