import contextlib
import sys

import pytest

from zswarm import Swarm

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


@pytest.fixture
def lab(stack):
    from bench.netlab import Lab  # Linux only

    return stack.enter_context(Lab())


@pytest.fixture
def start(lab, stack):
    """Start a peer on a host. All threads that it makes later descend from this one's."""

    def start(host, initial=None, **options):
        if initial is None:
            options = {"listen": "0.0.0.0:7000", **options}
        with host.entered():
            swarm = Swarm(initial, secret="k" * 64, **{"shared_memory": False, **options})
        return stack.enter_context(swarm)

    return start
