import contextlib
import sys

import pytest

pytest.register_assert_rewrite("tests.field.cast")


@pytest.fixture(scope="session")
def launcher():
    if sys.platform != "linux":
        pytest.skip("forks its peers")
    from bench.processes import Launcher

    with contextlib.closing(Launcher(imports=["tests.field.actor"])) as launcher:
        yield launcher


@pytest.fixture
def cast(launcher, stack):
    from tests.field.cast import Cast

    return Cast(launcher, stack)
