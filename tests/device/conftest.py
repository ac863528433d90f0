"""These tests run on the device that ZSWARM_TEST_DEVICE names: "sim" or "cuda".

Without it, test_in_child.py runs them on "sim" in a process of their own, because registering a
device changes torch for all other tests.
"""

import os

import pytest

NAME = os.environ.get("ZSWARM_TEST_DEVICE")


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_"):
        return (collection_path.name == "test_in_child.py") == bool(NAME) or None


def pytest_runtest_setup(item):
    if not NAME and item.path.name != "test_in_child.py":
        pytest.skip("set ZSWARM_TEST_DEVICE to sim or cuda")


@pytest.fixture(scope="session", autouse=True)
def registered():
    """Before any test, as autograd counts the devices only once."""
    if NAME == "sim":
        from tests.device.simulated import SimulatedDevice

        return SimulatedDevice()


@pytest.fixture
def device():
    import torch

    return torch.device(NAME, 0)


@pytest.fixture
def sim(registered):
    """The counters. A real device has none."""
    return registered or pytest.skip("needs the simulated device")


@pytest.fixture
def like_mps(sim):
    with sim.like_mps():
        yield


@pytest.fixture
def yard():
    from tests.optim.kit import Yard

    made = Yard()
    yield made
    made.close()
