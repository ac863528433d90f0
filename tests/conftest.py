import contextlib
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Many peers share few cores. torch reads these when it is imported, here and in child processes.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

# A shell starts its background jobs with SIGINT ignored, and their children inherit that. With a
# handler in its place, the tests of Ctrl-C work here and in the processes that they start.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.averaging")


def pytest_collection_finish():
    """Spare each garbage collection the walk through all that torch and the frameworks define."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("netns") and not (
        sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip")
    ):
        pytest.skip("network namespaces need Linux, root and iproute2")
    if item.get_closest_marker("fsdp2"):
        from torch.distributed import fsdp

        if not hasattr(fsdp, "fully_shard"):
            pytest.skip("FSDP2 needs torch 2.6")


@pytest.fixture(scope="session", autouse=True)
def state_dir(tmp_path_factory):
    """Keeps lists of members out of the user's own folder."""
    os.environ["ZSWARM_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def quick_start(request):
    """Only for slow tests, so that the others see Python's own way to exit."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("slow"):
            folder = Path(__file__).with_name("quick_start")
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def team(stack):
    from tests.averaging import Team  # not above: torch must see the settings of threads first

    return Team(stack)


@pytest.fixture(scope="module")
def swarms():
    """Four listeners and then two clients, shared by the tests of a module."""
    from zswarm.testing import local_swarm

    with local_swarm(6, clients=[4, 5]) as started:
        yield started
