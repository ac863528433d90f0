import pytest

from tests.optim.kit import Yard


@pytest.fixture
def yard():
    made = Yard()
    yield made
    made.close()
