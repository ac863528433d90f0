import contextlib

import pytest

from tests.runtime.state_transfer.peers import Cluster


@pytest.fixture
def cluster():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)
