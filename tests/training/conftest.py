import contextlib
import sys

import pytest

pytest.register_assert_rewrite("tests.training.peers")


@pytest.fixture(scope="session")
def launcher():
    if sys.platform != "linux":
        pytest.skip("forks its peers")
    from bench.processes import Launcher

    # torch imports its compiler when the first optimizer is made, which takes seconds.
    imports = ["torch._dynamo", "torch.distributed.fsdp", "tests.training.epoch_trainer"]
    with contextlib.closing(Launcher(imports=imports)) as launcher:
        yield launcher


@pytest.fixture
def run(launcher, stack):
    from tests.training.peers import Run

    return Run(launcher, stack)
